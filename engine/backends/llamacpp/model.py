"""A GGUF file, open in llama.cpp."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.llamacpp.context import MAX_STEP_TOKENS, PASS_TOKENS, Context, Room
from tokenpace.engine.backends.llamacpp.header import damaged, read_header
from tokenpace.engine.backends.llamacpp.library import ThreadPool, build_features, gpus, library, take_error
from tokenpace.engine.backends.llamacpp.part import VERSION
from tokenpace.engine.backends.llamacpp.processor import shortfalls
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.machine import cpu_name
from tokenpace.engine.core.run import Runtime

log = logging.getLogger(__name__)

SMALLEST_ROOM = Room(MAX_STEP_TOKENS, 32)
SMALLEST_RECURRENT_ROOM = Room(MAX_STEP_TOKENS, 1)  # each sequence has a large state, used or not
KEPT_TOKENS = 8192  # a larger cache shrinks when most of it is free
MAX_SEQUENCES = 256  # llama.cpp's limit
MAX_THREADS = 512  # likewise


def default_threads() -> int:
    """One for each core that this process may use: more only wait for each other."""
    process, cores = psutil.Process(), psutil.cpu_count(logical=False) or 1
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


class LlamaCpp(Backend):
    shares_steps = True
    proposal_cost = 0.2

    def __init__(self, path: Path, precision: str, threads: int | None = None, use_gpu: bool = True) -> None:
        self._llama, self._path = library(), path
        self._model: int | None = None
        self._context: Context | None = None
        self._pool: ThreadPool | None = None
        self._sequences: dict[int, int] = {}  # slot → llama.cpp's number for it
        self._lengths: dict[int, int] = {}
        if (threads or 0) > MAX_THREADS:
            raise InputError(f"llama.cpp takes at most {MAX_THREADS} threads. Ask for fewer.")
        try:
            self._open(precision, threads or default_threads(), gpus() if use_gpu else [])
        except BaseException:
            self.close()
            raise

    def _open(self, precision: str, threads: int, gpu_names: list[str]) -> None:
        llama, header = self._llama, read_header(self._path)
        parameters = llama.llama_model_default_params()
        parameters.n_gpu_layers = -1 if gpu_names else 0
        # Not mapped: a mapped file that is overwritten would end the process, and repacked weights are a copy anyway.
        parameters.load_mode, parameters.lazy_mode = llama.LLAMA_LOAD_MODE_NONE, llama.LLAMA_LAZY_MODE_OFF
        take_error()
        self._model = model = llama.llama_model_load_from_file(bytes(self._path), parameters)
        if not model:
            raise explain_failure(self._path, take_error())
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise InputError(f"{self._path} is not a causal language model. Choose a text-generation model.")
        self.vocab_size = self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.rewinds = not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))
        self.chunk_tokens = PASS_TOKENS if gpu_names else Backend.chunk_tokens
        self._smallest = SMALLEST_ROOM if self.rewinds else SMALLEST_RECURRENT_ROOM
        kv_cache, self._kv_type = ("f32", llama.GGML_TYPE_F32) if precision == "f32" else ("f16", llama.GGML_TYPE_F16)
        self._pool = ThreadPool(threads)
        self._resize(self._smallest)
        if not np.isfinite(self.step([Feed(0, 0, [0])]).max()):
            raise damaged(self._path, "its weights give no numbers")
        self.release(0)
        features = build_features()
        self.warnings = () if gpu_names else tuple(shortfalls(features))
        self.runtime = Runtime(
            backend="llama.cpp",
            device_name="; ".join(gpu_names) or cpu_name(),
            weights=precision,
            kv_cache=kv_cache,
            threads=threads,
            details={"llama-cpp-python": VERSION, "build": features, "tensor_types": header.type_shares()},
        )

    def step(self, feeds: Sequence[Feed]) -> Logits:
        for feed in feeds:
            self._rewind(feed.slot, feed.start)
        context = self._with_room(sum(len(feed.ids) for feed in feeds))
        sequences = [self._sequences[feed.slot] for feed in feeds]
        try:
            return context.decode(feeds, sequences)
        finally:  # a step that failed may have written some, which the next rewinding then removes
            self._lengths.update((feed.slot, feed.end) for feed in feeds)

    def copy(self, source: int, slot: int, length: int) -> None:
        self._rewind(slot, 0)
        self._with_room(length).share(self._sequences[source], self._sequences[slot], length)
        self._lengths[slot] = length

    def release(self, slot: int) -> None:
        if slot not in self._sequences or self._context is None:
            return
        self._rewind(slot, 0)
        del self._sequences[slot], self._lengths[slot]
        used, room = sum(self._lengths.values()), self._context.room
        if room.tokens > max(KEPT_TOKENS, 4 * used) or (room.sequences > self._smallest.sequences and not used):
            try:
                self._resize(self._room_for(used))
            except TokenpaceError:
                log.info("The KV cache keeps its size", exc_info=True)

    def close(self) -> None:
        if self._context:
            self._context.close()
        if self._pool:
            self._pool.close()
        if self._model:
            self._llama.llama_model_free(self._model)
        self._context = self._pool = self._model = None

    def _rewind(self, slot: int, length: int) -> None:
        if slot not in self._sequences:
            if len(self._sequences) == MAX_SEQUENCES:
                raise ModelError(f"llama.cpp holds at most {MAX_SEQUENCES} sequences. Send fewer at once.")
            taken = set(self._sequences.values())
            self._sequences[slot] = next(number for number in itertools.count() if number not in taken)
            self._lengths[slot] = 0
        if length < self._lengths[slot]:
            assert self._context
            if not self._context.forget(self._sequences[slot], length):
                raise ValueError("this model's state cannot be rewound")
            self._lengths[slot] = length

    def _with_room(self, more_tokens: int) -> Context:
        """Tokens that sequences share are counted for each, so the cache is never found full."""
        assert self._context
        tokens, room = sum(self._lengths.values()) + more_tokens, self._context.room
        if tokens > room.tokens or len(self._sequences) > room.sequences:
            self._resize(Room(*map(max, room, self._room_for(tokens))))
        return self._context

    def _room_for(self, tokens: int) -> Room:
        needed = Room(tokens, max(self._sequences.values(), default=0) + 1)
        return Room(*(max(least, 1 << (n - 1).bit_length()) for n, least in zip(needed, self._smallest, strict=True)))

    def _resize(self, room: Room) -> None:
        """If it fails, the old context stands."""
        assert self._model and self._pool
        old = self._context
        new = Context(self._model, room, self._pool, self._vocab_size, self._kv_type)
        try:
            if old and any(self._lengths.values()):
                old.move_to(new)
        except BaseException:
            new.close()
            raise
        self._context = new
        if old:
            old.close()


def explain_failure(path: Path, cause: str) -> TokenpaceError:
    if "alloc" in cause or "out of memory" in cause:
        return ModelError(
            f"There is too little memory to load {path} ({cause}). Unload a model or lower the precision."
        )
    if "unknown model architecture" in cause or "unknown pre-tokenizer" in cause:
        return InputError(f"{path} is of a kind that this llama.cpp does not know ({cause}). Choose another model.")
    return damaged(path, cause)
