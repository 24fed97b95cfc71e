"""Runs a GGUF file with llama.cpp, on a GPU if the build has one that can take it."""

import hashlib
import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.llamacpp.header import damaged, parts_of, read_header
from tokenpace.engine.backends.llamacpp.kv_cache import PASS_TOKENS, Context, KvCache
from tokenpace.engine.backends.llamacpp.library import (
    VERSION,
    ThreadPool,
    build_features,
    cache_folder,
    gpus,
    library,
    load_file,
    part_folder,
    part_record,
)
from tokenpace.engine.backends.openmp import SpinGuard
from tokenpace.engine.backends.processor import slow_build_notices
from tokenpace.engine.backends.provider import RECIPE_FILE, ModelFiles
from tokenpace.engine.core.child import ChildCrashed, ChildFailed, ChildTimedOut, run_in_child
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.machine import cpu_name
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.run import Runtime
from tokenpace.engine.core.stream import Job

log = logging.getLogger(__name__)

MAX_THREADS = 512  # llama.cpp's limit
# For these types, the processor's kernels take four tokens at once and the rest singly: three take longer than four.
_REPACKED = ("q4_0", "q4_k", "iq4_nl", "mxfp4")
_ROWS_AT_ONCE = 4
Use = Literal["tokenizer", "processor", "gpu"]
_KILLED = -9
_BASE_LIMIT_S, _SLOWEST_BYTES_PER_S = 180, 2 * 10**6
# Every byte that UTF-8 can hold: a vocabulary that lacks one makes llama.cpp abort only when it meets it.
_EVERY_BYTE = "".join(map(chr, [*range(0x800), *range(0x800, 0xD800, 0x800), *range(0xE000, 0x110000, 0x1000)]))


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
        # The file is not mapped: overwriting it would then end the process, and repacked weights are a copy anyway.
        unmapped = {"load_mode": llama.LLAMA_LOAD_MODE_NONE, "lazy_mode": llama.LLAMA_LAZY_MODE_OFF}
        self._model = model = load_file(self._path, n_gpu_layers=-1 if gpu_names else 0, **unmapped)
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


def open_backend(files: ModelFiles) -> Backend:
    if not gpus():
        return _open(files, use_gpu=False)
    try:
        return _open(files, use_gpu=True)
    except TokenpaceError:
        log.info("%s could not be loaded on a GPU", files.target, exc_info=True)
    backend = _open(files, use_gpu=False)
    text = "The GPU could not take this model, so it ran on the processor. Try a lower precision."
    backend.warnings += (Notice(text, "gpu_passed_over"),)
    return backend


def _open(files: ModelFiles, use_gpu: bool) -> Backend:
    path = files.folder / files.weights[0]
    try_out(path, "gpu" if use_gpu else "processor")
    backend = LlamaCpp(path, files.target.precision, files.threads, use_gpu)
    backend.runtime.details["recipe"] = read_json(files.folder / RECIPE_FILE)
    return backend


def try_out(path: Path, use: Use) -> None:
    """Opens the file in a child process, unless it has passed before with this build of llama.cpp."""
    read_header(path)
    stats = [path.with_name(name).stat() for name in parts_of(path.name)]
    saved = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    key = repr((str(path), use, saved, part_folder().name, part_record()))
    passed = cache_folder() / "tried" / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
    if passed.exists():
        return
    _run(path, use, _BASE_LIMIT_S + sum(stat.st_size for stat in stats) / _SLOWEST_BYTES_PER_S)
    try:
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    except OSError:
        log.info("The trial of %s could not be noted, and will be repeated", path, exc_info=True)


def _run(path: Path, use: Use, limit_s: float) -> None:
    arguments, variables = {"file": str(path), "use": use}, {"GGML_NO_BACKTRACE": "1"}  # or it would start a debugger
    try:
        run_in_child(Job(), "trial", open_in_child, arguments, time_cap_s=limit_s, variables=variables)
    except ChildTimedOut:
        raise damaged(path, f"it had not loaded after {limit_s:.0f} s") from None
    except ChildFailed as error:
        raise damaged(path, str(error)[:200]) from None
    except ChildCrashed as crash:
        if crash.status == _KILLED:
            advice = "Unload a model or lower the precision."
            raise ModelError(f"There is too little memory to load {path}. {advice}") from None
        cause = crash.last_line.rpartition("/")[2].strip()[:200]
        raise damaged(path, cause or f"llama.cpp crashed with status {crash.status}") from None
    except InputError as error:  # the request is not at fault, and a GPU's refusal must let the processor try
        raise ModelError(str(error)) from None


def open_in_child(report: object, file: str, use: Use) -> None:
    from tokenpace.engine.backends.llamacpp.tokenizer import GgufTokenizer

    if use == "tokenizer":
        tokenizer = GgufTokenizer(Path(file))
        tokenizer.decode(tokenizer.encode(_EVERY_BYTE, add_special_tokens=True))
        tokenizer.decode(list(tokenizer.vocabulary().values()), with_special=True)
    else:
        LlamaCpp(Path(file), "", use_gpu=use == "gpu").step([Feed(0, 0, [0] * 5, keep=5)])
