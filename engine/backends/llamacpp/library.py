"""Imports llama-cpp-python from where it was installed, and binds the few calls of llama.cpp that it lacks."""

import ctypes
import logging
import re
import sys
import threading
from collections import deque
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from tokenpace.engine.backends.llamacpp.part import RECORD, is_installed, part_folder
from tokenpace.engine.core.errors import NotInstalled

log = logging.getLogger(__name__)

_LOG_ERROR = 4
_GPU_TYPES = (1, 2)  # with memory of its own, and integrated
_POINTER = ctypes.c_void_p


class _ThreadPoolParameters(ctypes.Structure):
    _fields_ = (
        ("cpumask", ctypes.c_bool * 512),
        ("n_threads", ctypes.c_int),
        ("priority", ctypes.c_int),
        ("poll", ctypes.c_uint32),
        ("strict_cpu", ctypes.c_bool),
        ("paused", ctypes.c_bool),
    )


class _Errors(threading.local):
    """Collects each thread's error lines, since llama.cpp gives the reason for a failure only in its log."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque(maxlen=4)


_errors = _Errors()


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, _POINTER)
def _on_log(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        _errors.lines.append(line := text.decode(errors="replace").strip())
        log.info("llama.cpp: %s", line)


def take_error() -> str:
    """Returns the first error that llama.cpp logged on this thread since the last call. Later ones follow from it."""
    first = _errors.lines[0] if _errors.lines else "it gave no reason"
    _errors.lines.clear()
    return re.sub(r"^(\w+: )?(error loading model: )?", "", first)[:300]


def import_part(name: str) -> ModuleType:
    folder = part_folder()
    if (folder / RECORD).is_file() and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if not is_installed():
        raise NotInstalled("llamacpp", "llama.cpp")
    return import_module(name)


@cache
def library() -> Any:
    llama = import_part("llama_cpp.llama_cpp")
    llama.llama_log_set(ctypes.cast(_on_log, llama.llama_log_callback), None)
    llama.llama_backend_init()
    return llama


def features_in(system_info: str) -> list[str]:
    return re.findall(r"(\w+) = 1\b", system_info)


def build_features() -> list[str]:
    return features_in(library().llama_print_system_info().decode())


@cache
def _function(part: str, name: str, result: Any, *arguments: Any) -> Any:
    """Binds a C function. Only Windows loads the library named by `part`: elsewhere that would be a second copy."""
    llama, load = library(), import_part("llama_cpp._ctypes_extensions").load_shared_library
    function = (load(part, llama._base_path) if sys.platform == "win32" else llama._lib)[name]
    function.restype, function.argtypes = result, arguments
    return function


def gpus() -> list[str]:
    """Returns the names of the GPUs that this build can use, such as "CUDA0, NVIDIA L4"."""

    def text(name: str, device: int) -> str:
        return _function("ggml-base", name, ctypes.c_char_p, _POINTER)(device).decode(errors="replace")

    count = _function("ggml", "ggml_backend_dev_count", ctypes.c_size_t)()
    devices = map(_function("ggml", "ggml_backend_dev_get", _POINTER, ctypes.c_size_t), range(count))
    return [
        f"{text('ggml_backend_dev_name', device)}, {text('ggml_backend_dev_description', device)}"
        for device in devices
        if _function("ggml-base", "ggml_backend_dev_type", ctypes.c_int, _POINTER)(device) in _GPU_TYPES
    ]


class ThreadPool:
    """Keeps llama.cpp's threads. Without it, a build that lacks OpenMP starts and ends them in every step."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        defaults = _function("ggml-base", "ggml_threadpool_params_default", _ThreadPoolParameters, ctypes.c_int)
        self._pool = _function("ggml-cpu", "ggml_threadpool_new", _POINTER, _POINTER)(ctypes.byref(defaults(threads)))

    def attach(self, context: int) -> None:
        _function("llama", "llama_attach_threadpool", None, _POINTER, _POINTER, _POINTER)(context, self._pool, None)

    def close(self) -> None:
        _function("ggml-cpu", "ggml_threadpool_free", None, _POINTER)(self._pool)
        self._pool = None
