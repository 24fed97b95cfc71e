"""Tracks the sequences in llama.cpp's KV cache, which is used as an append-only log and compacted when full.

Attention sums a sequence's cells in storage order. If new tokens filled the holes left by other sequences, rounding
would depend on those sequences, and a seeded reply would not repeat. So only cells at the log's end are freed at once.
Other dead cells are "parked": given to a dummy sequence, which keeps them occupied until the next compaction.
"""

import ctypes
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.llamacpp.library import ThreadPool, library, take_error
from tokenpace.engine.core.errors import ModelError

log = logging.getLogger(__name__)

MAX_STEP_TOKENS = 2048
PASS_TOKENS = 512  # llama.cpp's own default for one pass through the model
KEPT_TOKENS = 8192  # a larger cache shrinks when most of it is free
MAX_SEQUENCES = 255  # llama.cpp's limit, less the dummy sequence for parked cells
_PARKED = 0
_SPARE_SHARE = 0.25  # free after a compaction, so that compactions are rare


class ContextSize(NamedTuple):
    tokens: int
    sequences: int


SMALLEST_SIZE = ContextSize(MAX_STEP_TOKENS, 32)
SMALLEST_RECURRENT_SIZE = ContextSize(MAX_STEP_TOKENS, 1)  # each sequence has a large state, used or not


class Context:
    """Wraps a llama.cpp context. Its size is fixed when it is made, and all of its memory is taken at once."""

    def __init__(self, model: int, threads: ThreadPool, vocab_size: int, kv_type: int, room: ContextSize) -> None:
        self._llama = llama = library()
        self.room, self._vocab_size = room, vocab_size
        parameters = llama.llama_context_default_params()
        parameters.n_ctx, parameters.n_seq_max = room
        parameters.n_batch, parameters.n_ubatch = MAX_STEP_TOKENS, PASS_TOKENS
        parameters.n_threads = parameters.n_threads_batch = threads.threads
        parameters.type_k = parameters.type_v = kv_type
        parameters.kv_unified = True  # one sequence can then use the whole cache, and copies share cells
        parameters.swa_full = True  # so that a sliding window can be rewound
        parameters.no_perf = True
        self._context = llama.llama_init_from_model(model, parameters)
        if not self._context:
            raise ModelError(f"llama.cpp has no room for {room.tokens:,} tokens ({take_error()}).")
        threads.attach(self._context)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = batch = llama.llama_batch_init(MAX_STEP_TOKENS, 0, 1)
        # ctypes makes a new object at each access to a field, so the fields are read once.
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
        """Copies the KV cache into `other`, which may be this same context, and leaves out the holes between cells."""
        size = self._llama.llama_state_get_size(self._context)
        state = (ctypes.c_uint8 * size)()
        size = self._llama.llama_state_get_data(self._context, state, size)
        if not size or not self._llama.llama_state_set_data(other._context, state, size):
            raise ModelError(f"llama.cpp could not move its KV cache ({take_error()}).")

    def close(self) -> None:
        self._llama.llama_batch_free(self._batch)
        self._llama.llama_free(self._context)


class KvCache:
    def __init__(self, make_context: Callable[[ContextSize], Context], rewinds: bool) -> None:
        """`rewinds` is False for a recurrent model, whose state cannot be cut back or parked."""
        self._make_context, self._parks = make_context, rewinds
        self._smallest = SMALLEST_SIZE if rewinds else SMALLEST_RECURRENT_SIZE
        self.context = make_context(self._smallest)
        self._numbers: dict[int, int] = {}  # slot → llama.cpp's sequence id
        self._lengths: dict[int, int] = {}
        self._cells = 0  # an upper bound on the cells in the log
        self._tail: tuple[int, int] | None = None  # the sole owner of the log's last cells: (slot, first position)

    def step(self, feeds: Sequence[Feed]) -> Logits:
        for feed in feeds:
            self.rewind(feed.slot, feed.start)
        tokens, last = sum(len(feed.ids) for feed in feeds), feeds[-1]
        self._make_room(tokens)
        if len(feeds) > 1 or not self._tail or self._tail[0] != last.slot:
            self._tail = last.slot, last.start
        # Counted before decoding: a failed step may have written some tokens, which the next rewind then removes.
        self._cells += tokens
        self._lengths.update((feed.slot, feed.end) for feed in feeds)
        return self.context.decode(feeds, [self._numbers[feed.slot] for feed in feeds])

    def rewind(self, slot: int, length: int) -> None:
        """Cuts a slot back to this many tokens, after opening it if it is new."""
        if slot not in self._numbers:
            self._open(slot)
        number, end = self._numbers[slot], self._lengths[slot]
        if length >= end:
            return
        if self._tail and self._tail[0] == slot:
            freed_from = max(length, self._tail[1])
            self._tail = self._tail if length > self._tail[1] else None
        else:
            freed_from = end
        if self._parks and length < freed_from:
            self.context.share(number, _PARKED, length, freed_from)
        if not self.context.forget(number, length):
            raise ValueError("this model's state cannot be rewound")
        self._cells -= end - (freed_from if self._parks else length)
        self._lengths[slot] = length

    def copy(self, source: int, slot: int, length: int) -> None:
        self.rewind(slot, 0)
        self._make_room(0)
        self.context.share(self._numbers[source], self._numbers[slot], 0, length)
        self._lengths[slot] = length
        if self._tail and self._tail[0] == source:
            self._tail = source, max(length, self._tail[1])

    def release(self, slot: int) -> None:
        if slot not in self._numbers:
            return
        if self._lengths[slot]:
            self.rewind(slot, 0)
        del self._numbers[slot], self._lengths[slot]
        used, room = sum(self._lengths.values()), self.context.room
        if not used:
            self._drop_parked()
        if room.tokens > max(KEPT_TOKENS, 4 * used) or (room.sequences > self._smallest.sequences and not used):
            try:
                self._compact(self._room_for(used))
            except ModelError:
                log.info("The KV cache keeps its size", exc_info=True)

    def close(self) -> None:
        self._numbers.clear()  # so that releasing a slot afterwards does nothing
        self.context.close()
        del self.context

    def _open(self, slot: int) -> None:
        if len(self._numbers) == MAX_SEQUENCES:
            raise ModelError(f"llama.cpp holds at most {MAX_SEQUENCES} sequences. Send fewer at once.")
        taken = {*self._numbers.values(), *([_PARKED] if self._parks else [])}
        self._numbers[slot] = next(number for number in itertools.count() if number not in taken)
        self._lengths[slot] = 0

    def _make_room(self, more_tokens: int) -> None:
        room = self.context.room
        if self._cells + more_tokens > room.tokens or max(self._numbers.values()) >= room.sequences:
            used = min(self._cells, sum(self._lengths.values()))
            self._compact(ContextSize(*map(max, room, self._room_for(used + more_tokens))))

    def _room_for(self, tokens: int) -> ContextSize:
        needed = ContextSize(int(tokens * (1 + _SPARE_SHARE)), max(self._numbers.values(), default=0) + 1)
        return ContextSize(
            *(max(least, 1 << (n - 1).bit_length()) for n, least in zip(needed, self._smallest, strict=True))
        )

    def _drop_parked(self) -> None:
        if self._parks:
            self.context.forget(_PARKED)
        self._cells = min(self._cells, sum(self._lengths.values()))

    def _compact(self, room: ContextSize) -> None:
        """Compacts the log into a context of this size. If that context cannot be made, the old one stays."""
        old = self.context
        new = old if room == old.room else self._make_context(room)
        try:
            self._drop_parked()
            if self._cells:
                old.move_to(new)
            self.context = new
        finally:
            if new is not old:
                (old if self.context is new else new).close()
