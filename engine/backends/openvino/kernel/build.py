"""Compiles the matrix multiplication kernel once for each machine, in the background, and records the outcome.

The builder is a separate process that outlives its parent, so that even a short command leaves a kernel for the next.
It compiles, has `trial.py` check and time the result, and writes a record that every Tokenpace process then reads.
"""

import hashlib
import json
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from dataclasses import asdict, dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from tokenpace.engine.backends.processor import vector_flags
from tokenpace.engine.core.child import ChildCrashed, python_command, run_in_child
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.core.machine import cpu_name, installed_version
from tokenpace.engine.core.stream import POLL_S, Job

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
LIBRARY, RECORD = "kernel.so", "build.json"
TIME_LIMIT_S = 300
# Each instruction set, best first, with the processor's flags that it needs and the compiler's options for it.
INSTRUCTION_SETS = {
    "avx512-vnni": ({"avx512f", "avx512bw", "avx512vl", "avx512_vnni"}, "-mavx512bw -mavx512vl -mavx512vnni"),
    "avx-vnni": ({"avx2", "fma", "avx_vnni"}, "-mavxvnni"),
    "avx2": ({"avx2", "fma"}, ""),
}
_OPTIONS = "-std=c++17 -O3 -mavx2 -mfma -ffp-contract=fast -fwrapv -Wall -Wextra -shared -fPIC"
_TRIAL = "tokenpace.engine.backends.openvino.kernel.trial:try_kernel"
_RETRY = "`tokenpace install openvino` tries again"

_builders: dict[Path, threading.Thread] = {}
_unrecorded: set[Path] = set()  # the folders whose builder ended without a record, as on a full disk
_builders_lock = threading.Lock()


@dataclass(frozen=True)
class Build:
    """The outcome of building the kernel on this machine."""

    name: str | None = None
    """The instruction set and a hash of all that the build depends on. It is None if the kernel is not used."""
    bits: tuple[int, ...] = ()
    """The weight sizes in bits (4, 8) for which the kernel keeps up with OpenVINO's own on this machine."""
    why_not: str | None = None
    """Why the kernel is not used, as a clause for a message."""
    checksum: str = ""
    compiler: str = ""

    def describe(self) -> str:
        if not self.name:
            return f"OpenVINO's own: {self.why_not}"
        return f"{self.name}, for {' and '.join(f'int{bits}' for bits in self.bits)} weights"


PENDING = Build(why_not="Tokenpace's kernel is not compiled yet, which happens with the first compressed model")


def current_build() -> Build:
    """Returns the kernel's state at this moment, without starting anything."""
    if not environment().kernels:
        return Build(why_not="TOKENPACE_KERNELS is 0")
    if sys.platform != "linux" or not instruction_set():
        return Build(why_not="Tokenpace's kernel needs Linux and an x86 processor with AVX2")
    folder = build_folder()
    if (build := read_record(folder)) and (build.name or build.compiler == _stamp(find_compiler())):
        return build
    if not find_compiler():
        return Build(why_not="there is no C++ compiler. Install g++ for faster replies")
    if folder in _unrecorded:
        return Build(why_not=f"Tokenpace's kernel could not be built in {folder}; {_RETRY}")
    return PENDING


def is_expected(bits: float) -> bool:
    """Predicts whether the kernel will multiply weights of this many bits, for estimates of memory and time."""
    build = current_build()
    # An int4 model keeps some of its matrices in int8.
    return bits in (4, 8) if build is PENDING else {bits, 8} <= set(build.bits)


def start_build() -> Build:
    """Starts the builder if it is needed, and returns at once."""
    with _builders_lock:
        folder = build_folder()
        if (build := current_build()) is PENDING and not (folder in _builders and _builders[folder].is_alive()):
            _builders[folder] = threading.Thread(
                target=_run_builder, args=[folder], name="tokenpace-kernel", daemon=True
            )
            _builders[folder].start()
    return build


def finished_build(job: Job) -> Build:
    """Waits for the builder if need be, which takes some seconds once for each machine."""
    if start_build() is PENDING:
        job.report("load", "Compiling a faster matrix product for this processor, once")
        while (builder := _builders[build_folder()]).is_alive():
            job.check_cancelled()
            builder.join(POLL_S)
    return current_build()


def forget_failure() -> None:
    """Forgets a failed build, so that the next request tries again."""
    _unrecorded.clear()
    if (record := read_record(build_folder())) and not record.name:
        (build_folder() / RECORD).unlink(missing_ok=True)


def instruction_set() -> str | None:
    return next((name for name, (needs, _) in INSTRUCTION_SETS.items() if needs <= vector_flags()), None)


def find_compiler() -> list[str] | None:
    """Returns the command that CXX names, or else the first of the usual compilers."""
    commands = [shlex.split(named)] if (named := environment().cxx) else [["g++"], ["c++"], ["clang++"]]
    return next(([path, *options] for program, *options in commands if (path := shutil.which(program))), None)


def build_folder(name: str | None = None) -> Path:
    return environment().parts_folder / "kernel" / (name or _build_name())


def compile_command(compiler: list[str], instructions: str, output: Path, *sources: str) -> list[str]:
    """Returns the command that compiles some of the sources against the headers and libraries in OpenVINO's wheel."""
    spec = find_spec("openvino")
    assert spec and spec.origin
    wheel = Path(spec.origin).parent
    libraries = [*(wheel / "libs").glob("libopenvino.so*"), *(wheel / "libs").glob("libtbb.so*")]
    options = [*_OPTIONS.split(), *INSTRUCTION_SETS[instructions][1].split(), "-isystem", wheel / "include"]
    files = [*(SOURCES / name for name in sources), *libraries, "-o", output]
    # No rpath is set, so the kernel uses the libraries that `import openvino` has loaded, in any virtual environment.
    return [*compiler, *map(str, options + files)]


def read_record(folder: Path) -> Build | None:
    """Returns None if there is no record, or if it or the library is damaged."""
    try:
        fields = json.loads((folder / RECORD).read_text())
        build = Build(**fields | {"bits": tuple(fields["bits"])})
        return build if not build.name or build.checksum == _checksum(folder / LIBRARY) else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


@cache
def _build_name() -> str:
    sources = [(SOURCES / name).read_text() for name in ("product.h", "product.cpp", "operation.cpp")]
    key = repr((sources, _OPTIONS, installed_version("openvino"), cpu_name(), platform.libc_ver()))
    return f"tokenpace-{instruction_set()}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def _checksum(library: Path) -> str:
    status = library.stat()
    return _checksum_of_version(library, status.st_mtime_ns, status.st_size)


@cache
def _checksum_of_version(library: Path, modified_ns: int, size: int) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()


def _stamp(compiler: list[str] | None) -> str:
    """Identifies a compiler, so that a build that failed is tried again with another or a newer one."""
    return repr((compiler, compiler and Path(compiler[0]).stat().st_mtime_ns))


def _run_builder(folder: Path) -> None:
    command = python_command(f"import {__name__} as build; build.main()")
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.info("The kernel's builder failed: %s", getattr(error, "stderr", error))
    if not read_record(folder):
        _unrecorded.add(folder)


def main() -> None:
    """Builds the kernel unless another process has done so meanwhile. This is the builder's entry point."""
    os.nice(5)  # a reply may be under way
    folder, compiler = build_folder(), find_compiler()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if compiler and current_build() is PENDING:
            build = _build(compiler, folder)
            write_atomically(folder / RECORD, json.dumps(asdict(build) | {"compiler": _stamp(compiler)}))


def _build(compiler: list[str], folder: Path) -> Build:
    library, messages = folder / LIBRARY, folder / "compiler.log"
    library.unlink(missing_ok=True)  # A process that has it loaded keeps the old file.
    command = compile_command(compiler, instruction_set() or "", library, "product.cpp", "operation.cpp")
    try:
        with messages.open("wb") as output:
            subprocess.run(command, stdout=output, stderr=output, timeout=TIME_LIMIT_S, check=True)
        bits = run_in_child(Job(), "trial", _TRIAL, {"library": str(library)}, time_cap_s=TIME_LIMIT_S)
    except subprocess.SubprocessError:
        return Build(why_not=f"Tokenpace's kernel did not compile, as {messages} shows; {_RETRY}")
    except TokenpaceError as error:
        cause = f"it ended with status {error.status}" if isinstance(error, ChildCrashed) else error
        return Build(why_not=f"Tokenpace's kernel failed its check ({cause}); {_RETRY}")
    if not bits:
        return Build(why_not="they are faster than Tokenpace's kernel on this processor", checksum=_checksum(library))
    return Build(folder.name, tuple(bits), checksum=_checksum(library))
