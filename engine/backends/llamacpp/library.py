"""Finds and imports llama-cpp-python, and binds the few calls of llama.cpp that it lacks."""

import ctypes
import hashlib
import logging
import platform
import re
import sys
import threading
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType
from typing import Any

from tokenpace.engine.backends.llamacpp.header import damaged
from tokenpace.engine.backends.processor import vector_flags
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError, ModelError, NotInstalled
from tokenpace.engine.core.files import read_json

log = logging.getLogger(__name__)

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
COMPANIONS = ("diskcache==5.6.3", "gguf==0.19.0")
"""Installed with llama-cpp-python: its only dependency that Tokenpace lacks, and the writer of GGUF files."""
RECORD = "installed.json"
_LOG_ERROR = 4
_GPU_TYPES = (1, 2)  # discrete and integrated
_POINTER = ctypes.c_void_p
_errors = threading.local()
"""Holds each thread's first error line, since llama.cpp gives the reason for a failure only in its log."""


def cache_folder() -> Path:
    """Returns where llama.cpp is installed: outside the virtual environment, so that every checkout shares it."""
    return environment().parts_folder / "llamacpp"


def part_folder() -> Path:
    """Returns llama.cpp's folder for this processor. Machines can share a disk, and a build crashes on an older CPU."""
    key = repr((platform.system(), sorted(vector_flags()), COMPANIONS))
    return cache_folder() / f"{VERSION}-{platform.machine()}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"


def part_record() -> dict[str, Any]:
    """Returns the record of how llama.cpp was installed, which is empty if it was not."""
    return read_json(part_folder() / RECORD)


def is_installed() -> bool:
    return (part_folder() / RECORD).is_file() or _is_in_the_environment()


@cache
def _is_in_the_environment() -> bool:
    """Says whether the user has installed this very version with pip, apart from Tokenpace's own installation."""
    folders = [folder for folder in sys.path if not Path(folder, RECORD).is_file()]
    versions = {name: [found.version for found in distributions(name=name, path=folders)] for name in (PACKAGE, "gguf")}
    return VERSION in versions[PACKAGE][:1] and bool(versions["gguf"])


class _ThreadPoolParameters(ctypes.Structure):
    _fields_ = (
        ("cpumask", ctypes.c_bool * 512),
        ("n_threads", ctypes.c_int),
        ("priority", ctypes.c_int),
        ("poll", ctypes.c_uint32),
        ("strict_cpu", ctypes.c_bool),
        ("paused", ctypes.c_bool),
    )


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, _POINTER)
def _on_log(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        line = text.decode(errors="replace").strip()
        vars(_errors).setdefault("first", line)
        log.info("llama.cpp: %s", line)


def take_error() -> str:
    """Returns the first error that llama.cpp logged on this thread since the last call, which is the root cause."""
    first = vars(_errors).pop("first", "it gave no reason")
    return re.sub(r"^(\w+: )?(error loading model: )?", "", first)[:300]


def import_part(name: str) -> ModuleType:
    """Imports a module that is installed with llama.cpp, or says how to install it."""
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


def load_file(path: Path, **parameters: object) -> int:
    """Loads a GGUF file and returns a pointer to the model. `parameters` override fields of `llama_model_params`."""
    llama = library()
    changed = llama.llama_model_default_params()
    for name, value in parameters.items():
        setattr(changed, name, value)
    take_error()
    if model := llama.llama_model_load_from_file(bytes(path), changed):
        return model
    cause = take_error()
    if "alloc" in cause or "out of memory" in cause:
        raise ModelError(f"There is too little memory to load {path} ({cause}). Unload a model or lower the precision.")
    if "unknown model architecture" in cause or "unknown pre-tokenizer" in cause:
        raise InputError(f"{path} is of a kind that this llama.cpp does not know ({cause}). Choose another model.")
    raise damaged(path, cause)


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
    """Keeps llama.cpp's threads alive between steps. A build without OpenMP would otherwise recreate them each step."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        defaults = _function("ggml-base", "ggml_threadpool_params_default", _ThreadPoolParameters, ctypes.c_int)
        self._pool = _function("ggml-cpu", "ggml_threadpool_new", _POINTER, _POINTER)(ctypes.byref(defaults(threads)))

    def attach(self, context: int) -> None:
        _function("llama", "llama_attach_threadpool", None, _POINTER, _POINTER, _POINTER)(context, self._pool, None)

    def close(self) -> None:
        _function("ggml-cpu", "ggml_threadpool_free", None, _POINTER)(self._pool)
