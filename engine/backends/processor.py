"""Finds the processor's vector instructions, and whether a build of llama.cpp uses them."""

import platform
import re
import shutil
from collections.abc import Collection
from functools import cache
from importlib import import_module
from pathlib import Path

from tokenpace.engine.core.notices import Notice

GET_A_COMPILER = (
    "Install a C++ compiler (Linux: g++; macOS: `xcode-select --install`; Windows: Visual Studio's Build Tools)"
)
_CPU_INFO = Path("/proc/cpuinfo")
_VECTOR_FLAG = re.compile(r"(avx|amx|ssse|sse4|fma|f16c|bmi|asimd|sve|sme|i8mm|bf16)\w*")
# Maps the CPU flag of each instruction set that llama.cpp can use to llama.cpp's name for that set.
_KERNELS = {
    "avx2": "AVX2",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


@cache
def vector_flags() -> frozenset[str]:
    if _CPU_INFO.exists():
        words = _CPU_INFO.read_text().split()
    else:
        features = import_module("numpy._core._multiarray_umath").__cpu_features__
        words = [name.lower().replace("512vnni", "512_vnni") for name, present in features.items() if present]
    return frozenset(filter(_VECTOR_FLAG.fullmatch, words))


def unused_by(build: Collection[str]) -> list[str]:
    """Returns the instruction sets that this processor has, but that a llama.cpp build with these features lacks."""
    return [name for flag, name in _KERNELS.items() if flag in vector_flags() and name not in build]


def slow_build_notices(build: Collection[str]) -> list[str]:
    """Returns a warning if a llama.cpp build with these features is slower than this processor allows."""
    if not (unused := unused_by(build)) or is_apple_silicon():
        return []
    command = "`CMAKE_ARGS=-DGGML_NATIVE=ON tokenpace install llamacpp`"
    way_out = f"Build it here with {command}." if has_compiler() else f"{GET_A_COMPILER}, then run {command}."
    text = f"llama.cpp was built without this processor's {', '.join(unused)}, and is slower for it. {way_out}"
    return [Notice(text, "slow_build")]


def has_compiler() -> bool:
    return any(map(shutil.which, ("c++", "g++", "clang++", "cl")))


def is_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def lacks_avx2() -> bool:
    """Says whether this is an x86 processor that is too old for a build with AVX2."""
    return platform.machine().lower() in ("x86_64", "amd64") and "avx2" not in vector_flags()
