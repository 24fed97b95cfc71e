"""Runs a GGUF file with llama.cpp, on a GPU if the build has one that can take it."""

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.llamacpp import library
from tokenpace.engine.backends.llamacpp.header import damaged, parts_of, read_header
from tokenpace.engine.backends.llamacpp.kv_cache import PASS_TOKENS, Context, KvCache
from tokenpace.engine.backends.llamacpp.tokenizer import GgufTokenizer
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
# The CPU kernels for these types take tokens in fours and the rest singly, so a step of three is padded to four.
_REPACKED = ("q4_0", "q4_k", "iq4_nl", "mxfp4")
_ROWS_AT_ONCE = 4
Use = Literal["tokenizer", "processor", "gpu"]
_KILLED = -9
_BASE_LIMIT_S, _SLOWEST_BYTES_PER_S = 180, 2 * 10**6
# Covers every byte that UTF-8 uses. If a vocabulary lacks a byte, llama.cpp aborts, but only on text that has it.
_EVERY_BYTE = "".join(map(chr, [*range(0x800), *range(0x800, 0xD800, 0x800), *range(0xE000, 0x110000, 0x1000)]))


def default_threads() -> int:
    """Returns the number of physical cores that this process may use. More threads would only wait for each other."""
    process, cores = psutil.Process(), psutil.cpu_count(logical=False) or 1
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


class LlamaCpp(Backend):
    shares_steps = True

    def __init__(self, path: Path, precision: str, threads: int | None = None, use_gpu: bool = True) -> None:
        threads = threads or default_threads()
        if threads > MAX_THREADS:
            raise InputError(f"llama.cpp takes at most {MAX_THREADS} threads. Ask for fewer.")
        self._opened = ExitStack()
        try:
            self._open(path, precision, threads, library.gpus() if use_gpu else [])
        except BaseException:
            self.close()
            raise

    def _open(self, path: Path, precision: str, threads: int, gpus: list[str]) -> None:
        llama, types, features = library.library(), read_header(path).type_shares(), library.build_features()
        # No mmap: overwriting a mapped file would crash the process, and repacked weights are copied anyway.
        unmapped = {"load_mode": llama.LLAMA_LOAD_MODE_NONE, "lazy_mode": llama.LLAMA_LAZY_MODE_OFF}
        model = library.load_file(path, n_gpu_layers=-1 if gpus else 0, **unmapped)
        self._opened.callback(llama.llama_model_free, model)
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise InputError(f"{path} is not a causal language model. Choose a text-generation model.")
        self.vocab_size = size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.rewinds = not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))
        self.chunk_tokens = PASS_TOKENS if gpus else Backend.chunk_tokens
        self._pads = self.rewinds and not gpus and "REPACK" in features and next(iter(types), None) in _REPACKED
        kv_cache, kv_type = ("f32", llama.GGML_TYPE_F32) if precision == "f32" else ("f16", llama.GGML_TYPE_F16)
        pool = self._opened.enter_context(closing(library.ThreadPool(threads)))
        self._spin_guard = SpinGuard(threads)
        self._cache = KvCache(partial(Context, model, pool, size, kv_type), self.rewinds)
        self._opened.callback(self._cache.close)
        if not np.isfinite(self.step([Feed(0, 0, [0])]).max()):
            raise damaged(path, "its weights give no numbers")
        self.release(0)
        self.warnings = () if gpus else tuple(slow_build_notices(features))
        self.runtime = Runtime(
            backend="llama.cpp",
            device_name="; ".join(gpus) or cpu_name(),
            weights=precision,
            kv_cache=kv_cache,
            threads=threads,
            details={"llama-cpp-python": library.VERSION, "build": features, "tensor_types": types},
        )

    def step(self, feeds: Sequence[Feed]) -> Logits:
        self._spin_guard.adapt()
        if not self._pads or sum(len(feed.ids) for feed in feeds) % _ROWS_AT_ONCE != _ROWS_AT_ONCE - 1:
            return self._cache.step(feeds)
        *others, last = feeds
        logits = self._cache.step([*others, last._replace(ids=[*last.ids, 0], keep=last.keep + 1)])
        self._cache.rewind(last.slot, last.end)
        return logits[:-1]

    def copy(self, source: int, slot: int, length: int) -> None:
        self._cache.copy(source, slot, length)

    def release(self, slot: int) -> None:
        self._cache.release(slot)

    def close(self) -> None:
        self._opened.close()


def open_backend(files: ModelFiles) -> Backend:
    """Opens a GGUF file on a GPU if the build has one that can take it, and otherwise on the processor."""
    if not library.gpus():
        return _open(files, "processor")
    try:
        return _open(files, "gpu")
    except TokenpaceError:
        log.info("%s could not be loaded on a GPU", files.target, exc_info=True)
    backend = _open(files, "processor")
    text = "The GPU could not take this model, so it ran on the processor. Try a lower precision."
    backend.warnings += (Notice(text, "gpu_passed_over"),)
    return backend


def _open(files: ModelFiles, use: Use) -> Backend:
    path = files.folder / files.weights[0]
    try_out(path, use)
    backend = LlamaCpp(path, files.target.precision, files.threads, use_gpu=use == "gpu")
    backend.runtime.details["recipe"] = read_json(files.folder / RECIPE_FILE)
    return backend


def try_out(path: Path, use: Use) -> None:
    """Opens a file in a child process, since llama.cpp aborts on some damage. Each build tries a file only once."""
    read_header(path)
    stats = [path.with_name(name).stat() for name in parts_of(path.name)]
    saved = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    key = repr((str(path), use, saved, library.part_folder().name, library.part_record()))
    passed = library.cache_folder() / "tried" / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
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
    except InputError as error:  # the request is not at fault, and a failure on a GPU must fall back to the CPU
        raise ModelError(str(error)) from None


def open_in_child(report: object, file: str, use: Use) -> None:
    if use == "tokenizer":
        tokenizer = GgufTokenizer(Path(file))
        tokenizer.decode(tokenizer.encode(_EVERY_BYTE, add_special_tokens=True))
        tokenizer.decode(list(tokenizer.vocabulary().values()), with_special=True)
    else:
        LlamaCpp(Path(file), "", use_gpu=use == "gpu").step([Feed(0, 0, [0] * 5, keep=5)])
