"""The backend that runs a GGUF file with llama.cpp."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.llamacpp.context import PASS_TOKENS, Context
from tokenpace.engine.backends.llamacpp.header import damaged, read_header
from tokenpace.engine.backends.llamacpp.kv_cache import KvCache
from tokenpace.engine.backends.llamacpp.library import ThreadPool, build_features, gpus, library, take_error
from tokenpace.engine.backends.llamacpp.part import VERSION
from tokenpace.engine.backends.openmp import SpinGuard
from tokenpace.engine.backends.processor import slow_build_notices
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.machine import cpu_name
from tokenpace.engine.core.run import Runtime

MAX_THREADS = 512  # llama.cpp's limit
# For these types, the processor's kernels take four tokens at once and the rest singly: three take longer than four.
_REPACKED = ("q4_0", "q4_k", "iq4_nl", "mxfp4")
_ROWS_AT_ONCE = 4


def default_threads() -> int:
    """Returns the number of physical cores that this process may use. More threads would only wait for each other."""
    process, cores = psutil.Process(), psutil.cpu_count(logical=False) or 1
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


class LlamaCpp(Backend):
    shares_steps = True

    def __init__(self, path: Path, precision: str, threads: int | None = None, use_gpu: bool = True) -> None:
        self._llama, self._path = library(), path
        self._model: int | None = None
        self._cache: KvCache | None = None
        self._pool: ThreadPool | None = None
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
        # The file is not mapped: overwriting it would then end the process, and repacked weights are a copy anyway.
        parameters.load_mode, parameters.lazy_mode = llama.LLAMA_LOAD_MODE_NONE, llama.LLAMA_LAZY_MODE_OFF
        take_error()
        self._model = model = llama.llama_model_load_from_file(bytes(self._path), parameters)
        if not model:
            raise explain_failure(self._path, take_error())
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise InputError(f"{self._path} is not a causal language model. Choose a text-generation model.")
        self.vocab_size = size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.rewinds = not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))
        self.chunk_tokens = PASS_TOKENS if gpu_names else Backend.chunk_tokens
        features, types = build_features(), header.type_shares()
        repacked = not gpu_names and "REPACK" in features and next(iter(types), None) in _REPACKED
        self._pads = repacked and self.rewinds
        kv_cache, kv_type = ("f32", llama.GGML_TYPE_F32) if precision == "f32" else ("f16", llama.GGML_TYPE_F16)
        self._pool, self._spin_guard = ThreadPool(threads), SpinGuard(threads)
        self._cache = KvCache(partial(Context, model, self._pool, size, kv_type), self.rewinds)
        if not np.isfinite(self.step([Feed(0, 0, [0])]).max()):
            raise damaged(self._path, "its weights give no numbers")
        self.release(0)
        self.warnings = () if gpu_names else tuple(slow_build_notices(features))
        self.runtime = Runtime(
            backend="llama.cpp",
            device_name="; ".join(gpu_names) or cpu_name(),
            weights=precision,
            kv_cache=kv_cache,
            threads=threads,
            details={"llama-cpp-python": VERSION, "build": features, "tensor_types": types},
        )

    def step(self, feeds: Sequence[Feed]) -> Logits:
        assert self._cache
        self._spin_guard.adapt()
        if not self._pads or sum(len(feed.ids) for feed in feeds) % _ROWS_AT_ONCE != _ROWS_AT_ONCE - 1:
            return self._cache.step(feeds)
        *others, last = feeds
        logits = self._cache.step([*others, last._replace(ids=[*last.ids, 0], keep=last.keep + 1)])
        self._cache.rewind(last.slot, last.end)
        return logits[:-1]

    def copy(self, source: int, slot: int, length: int) -> None:
        assert self._cache
        self._cache.copy(source, slot, length)

    def release(self, slot: int) -> None:
        if self._cache:
            self._cache.release(slot)

    def close(self) -> None:
        if self._cache:
            self._cache.context.close()
        if self._pool:
            self._pool.close()
        if self._model:
            self._llama.llama_model_free(self._model)
        self._cache = self._pool = self._model = None


def explain_failure(path: Path, cause: str) -> TokenpaceError:
    if "alloc" in cause or "out of memory" in cause:
        return ModelError(
            f"There is too little memory to load {path} ({cause}). Unload a model or lower the precision."
        )
    if "unknown model architecture" in cause or "unknown pre-tokenizer" in cause:
        return InputError(f"{path} is of a kind that this llama.cpp does not know ({cause}). Choose another model.")
    return damaged(path, cause)
