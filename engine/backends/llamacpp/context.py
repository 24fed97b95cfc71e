"""Wraps llama.cpp's context: the KV cache that all sequences share, and the batch that a step fills."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.llamacpp.library import ThreadPool, library, take_error
from tokenpace.engine.core.errors import ModelError

MAX_STEP_TOKENS = 2048
PASS_TOKENS = 512  # llama.cpp's own default for one pass through the model


class ContextSize(NamedTuple):
    tokens: int
    sequences: int


class Context:
    """A llama.cpp context. Its size is fixed when it is made, and all of its memory is taken at once."""

    def __init__(self, model: int, threads: ThreadPool, vocab_size: int, kv_type: int, room: ContextSize) -> None:
        self._llama = llama = library()
        self.room, self._vocab_size = room, vocab_size
        parameters = llama.llama_context_default_params()
        parameters.n_ctx, parameters.n_seq_max = room
        parameters.n_batch, parameters.n_ubatch = MAX_STEP_TOKENS, PASS_TOKENS
        parameters.n_threads = parameters.n_threads_batch = threads.threads
        parameters.type_k = parameters.type_v = kv_type
        parameters.kv_unified = True  # so that one sequence can have all of it, and a copy takes none
        parameters.swa_full = True  # so that a sliding window can be rewound
        parameters.no_perf = True
        self._context = llama.llama_init_from_model(model, parameters)
        if not self._context:
            raise ModelError(f"llama.cpp has no room for {room.tokens:,} tokens ({take_error()}).")
        threads.attach(self._context)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = batch = llama.llama_batch_init(MAX_STEP_TOKENS, 0, 1)
        # Each reading of a field makes a new object, so they are read once.
        self._ids, self._positions, self._wanted = batch.token, batch.pos, batch.logits
        self._sequences = [batch.seq_id[place] for place in range(MAX_STEP_TOKENS)]
        for place in range(MAX_STEP_TOKENS):
            batch.n_seq_id[place] = 1
        self._logits: tuple[Any, Logits] = (None, np.empty((0, vocab_size), np.float32))

    def decode(self, feeds: Sequence[Feed], sequences: Sequence[int]) -> Logits:
        """Runs one step, and returns the logits as a view of llama.cpp's own buffer."""
        if sum(len(feed.ids) for feed in feeds) > MAX_STEP_TOKENS:
            raise ValueError(f"a step takes at most {MAX_STEP_TOKENS} tokens")
        place = rows = 0
        for feed, sequence in zip(feeds, sequences, strict=True):
            first_wanted = feed.end - feed.keep
            for position, token in enumerate(feed.ids, feed.start):
                self._ids[place], self._positions[place] = token, position
                self._sequences[place][0], self._wanted[place] = sequence, position >= first_wanted
                place += 1
            rows += feed.keep
        self._batch.n_tokens = place
        if status := self._llama.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama.cpp failed with status {status} ({take_error()})")
        return self._view(rows)

    def _view(self, rows: int) -> Logits:
        if not rows:
            return self._logits[1][:0]
        address = ctypes.addressof(self._llama.llama_get_logits(self._context).contents)  # it waits for a GPU
        if self._logits[0] != (address, rows):
            buffer = (ctypes.c_float * (rows * self._vocab_size)).from_address(address)
            self._logits = (address, rows), np.ctypeslib.as_array(buffer).reshape(rows, -1)
        return self._logits[1]

    def forget(self, sequence: int, start: int = 0) -> bool:
        """Drops a sequence's tokens from `start` on. Returns False if the model's state cannot be rewound so."""
        return self._llama.llama_memory_seq_rm(self._memory, sequence, start, -1)

    def share(self, source: int, sequence: int, start: int, end: int) -> None:
        self._llama.llama_memory_seq_cp(self._memory, source, sequence, start, end)

    def move_to(self, other: "Context") -> None:
        """Copies the KV cache into another context, or into this one again, without the holes between its cells."""
        size = self._llama.llama_state_get_size(self._context)
        state = (ctypes.c_uint8 * size)()
        size = self._llama.llama_state_get_data(self._context, state, size)
        if not size or not self._llama.llama_state_set_data(other._context, state, size):
            raise ModelError(f"llama.cpp could not move its KV cache ({take_error()}).")

    def close(self) -> None:
        self._llama.llama_batch_free(self._batch)
        self._llama.llama_free(self._context)
