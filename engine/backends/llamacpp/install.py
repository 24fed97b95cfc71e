"""Installs llama.cpp: its makers' wheel where that suits this processor, and otherwise a native build."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import psutil

from tokenpace.engine.backends.llamacpp.library import (
    COMPANIONS,
    PACKAGE,
    RECORD,
    VERSION,
    cache_folder,
    features_in,
    part_folder,
    part_record,
)
from tokenpace.engine.backends.processor import (
    GET_A_COMPILER,
    has_compiler,
    is_apple_silicon,
    is_x86,
    unused_by,
    vector_flags,
)
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import ModelError, StorageError
from tokenpace.engine.core.machine import available_memory
from tokenpace.engine.core.pip import Pip, PipFailed
from tokenpace.engine.core.stream import Job, locked

log = logging.getLogger(__name__)

MAKERS_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
STAGE = "install"
_REQUIREMENT = f"{PACKAGE}=={VERSION}"
_BYTES_PER_COMPILER = 10**9
_BUILD_STEP = re.compile(r"\[(\d+)/(\d+)\] ")
_PROBE = "import sys; sys.path.insert(0, sys.argv[1]); import llama_cpp as l; print(l.llama_print_system_info())"


def prefers_wheel() -> bool:
    """Says whether to try the makers' wheel first. It uses AVX2 on x86, Metal on a Mac, and nothing elsewhere."""
    asked = environment()
    if asked.cmake_args or asked.wheel_index:
        return not asked.cmake_args
    if is_x86() and "avx2" not in vector_flags():
        return False
    return is_apple_silicon() or not unused_by(["AVX2"]) or not has_compiler()


def describe() -> str:
    how = (
        "Installing it takes a ready-made build if there is one, and otherwise some minutes of compiling"
        if prefers_wheel()
        else "Installing it downloads 80 MB and compiles it for this processor, which takes some minutes"
    )
    return f"llama.cpp runs GGUF files, and is often the fastest at 4 bits. {how}, once."


def install(job: Job) -> None:
    """Installs llama.cpp, whose folder is then whole or absent. A build that was stopped goes on where it was."""
    try:
        with locked(job, cache_folder() / ".lock", "Waiting for another installation of llama.cpp to end"):
            if not _is_as_asked():
                _install(job, cache_folder() / "build")
    except OSError as error:
        raise StorageError(f"Cannot write to {cache_folder()}: {error.strerror}. Free some space there.") from error


def _asked() -> dict[str, str]:
    """Returns the build options that the environment asks for, without the password of any package index."""
    variables = environment()
    asked = {"cmake_args": variables.cmake_args, "wheel_index": re.sub(r"//.*@", "//", variables.wheel_index or "")}
    return {name: value for name, value in asked.items() if value}


def _is_as_asked() -> bool:
    """Says whether the installed llama.cpp can stay: it starts, has the options asked for, and suits the processor."""
    record = part_record()
    if not record or _asked() not in ({}, record.get("asked")):
        return False
    features = _features(part_folder())
    return features is not None and (record.get("built") or not _could_be_better(features, record.get("asked")))


def _could_be_better(features: list[str], asked: object) -> bool:
    return bool(unused_by(features)) and has_compiler() and not asked and not is_apple_silicon()


def _install(job: Job, work: Path) -> None:
    _prepare(work)
    staged, pip = work / "part", Pip(job, work)
    try:
        built = not (prefers_wheel() and _take_wheel(job, pip, staged))
        if built:
            _stage(pip, staged, _build(job, pip, work))
    except PipFailed as error:
        raise ModelError(
            f"llama.cpp could not be installed ({error}). Check the network and pip's settings, and try again; "
            "`tokenpace --verbose install llamacpp` shows the whole error."
        ) from error
    job.report(STAGE, "Checking llama.cpp")
    if (features := _features(staged)) is None:
        raise ModelError("llama.cpp was built, but does not start. `tokenpace --verbose install llamacpp` shows why.")
    (staged / RECORD).write_text(json.dumps({"built": built, "features": features, "asked": _asked()}))
    if part_folder().exists():
        part_folder().rename(work / "replaced")
    staged.rename(part_folder())
    shutil.rmtree(work, ignore_errors=True)


def _prepare(work: Path) -> None:
    """Clears the build folder, but keeps what an earlier try compiled for the same version, processor and options."""
    stamp, purpose = work / "purpose.json", json.dumps([part_folder().name, _asked()])
    reusable = stamp.is_file() and stamp.read_text() == purpose
    for stale in [work / name for name in ("part", "wheel", "replaced")] if reusable else [work]:
        shutil.rmtree(stale, ignore_errors=True)
    work.mkdir(exist_ok=True)
    stamp.write_text(purpose)


def _stage(pip: Pip, staged: Path, wheel: Path) -> None:
    shutil.rmtree(staged, ignore_errors=True)
    pip.run("install", "--target", staged, "--no-user", wheel, *COMPANIONS)
    wheel.unlink()


def _take_wheel(job: Job, pip: Pip, staged: Path) -> bool:
    job.report(STAGE, "Looking for a ready-made build of llama.cpp")
    named, wheels = environment().wheel_index, staged.with_name("wheel")
    makers = f"{MAKERS_INDEX}/{'metal' if is_apple_silicon() else 'cpu'}"
    index = named or (None if pip.has_own_index() else makers)
    try:
        options = ("--only-binary", ":all:", "--retries", 1, "--dest", wheels)
        pip.run("download", *options, *(("--index-url", index) if index else ()), _REQUIREMENT)
    except PipFailed as error:
        if named:
            raise ModelError(f"TOKENPACE_WHEEL_INDEX gave no {_REQUIREMENT} for this machine ({error}).") from error
        log.info("There is no wheel of llama.cpp to be had", exc_info=True)
        return False
    _stage(pip, staged, next(wheels.glob("*.whl")))
    features = _features(staged)
    if features is None and named:
        raise ModelError("The build from TOKENPACE_WHEEL_INDEX does not start here. Check your GPU's libraries.")
    return features is not None and not _could_be_better(features, named)


def _build(job: Job, pip: Pip, work: Path) -> Path:
    if not has_compiler() and os.name != "nt":  # CMake finds Visual Studio off the PATH
        raise ModelError(f"There is no ready-made llama.cpp for this machine. {GET_A_COMPILER}, and try again.")
    source = _fetch_source(job, pip, work)
    # llama-cpp-python forces the library of llama.cpp's programs on, which would double the time.
    library_only = work / "library-only.cmake"
    if not library_only.exists():
        library_only.write_text("set(LLAMA_BUILD_COMMON OFF)\n")
    compilers = max(1, min(psutil.cpu_count() or 1, available_memory() // _BYTES_PER_COMPILER))
    settings = {
        "build-dir": work / "tree",
        "cmake.verbose": "false",
        "cmake.targets": "llama",
        "cmake.define.LLAVA_BUILD": "OFF",
        "cmake.define.CMAKE_PROJECT_INCLUDE": library_only,
        "cmake.define.CMAKE_JOB_POOLS": f"compilers={compilers}",
        "cmake.define.CMAKE_JOB_POOL_COMPILE": "compilers",
    }

    def show(line: str) -> None:
        if step := _BUILD_STEP.search(line):
            job.report(STAGE, "Compiling llama.cpp for this processor, once", int(step[1]) / int(step[2]))

    job.report(STAGE, "Preparing to compile llama.cpp")
    options = (f"--config-settings={name}={value}" for name, value in settings.items())
    pip.run("wheel", "--verbose", "--wheel-dir", work / "wheel", *options, source, on_line=show)
    return next((work / "wheel").glob("*.whl"))


def _fetch_source(job: Job, pip: Pip, work: Path) -> Path:
    source, download = work / f"llama_cpp_python-{VERSION}", work / "download"
    if not source.exists():
        job.report(STAGE, "Downloading llama.cpp's source")
        shutil.rmtree(download, ignore_errors=True)
        pip.run("download", "--no-binary", PACKAGE, "--dest", download, _REQUIREMENT)
        with tarfile.open(next(download.iterdir())) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
            archive.extractall(download)
        (download / source.name).rename(source)
        shutil.rmtree(download)
    return source


def _features(part: Path) -> list[str] | None:
    """Returns a build's features, or None if it does not start. A child process asks, in case the build crashes."""
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE, part], capture_output=True, errors="replace")
    if probe.returncode:
        log.info("llama.cpp in %s ended with status %s:\n%s", part, probe.returncode, probe.stderr)
        return None
    return features_in(probe.stdout)


def installed_features() -> list[str] | None:
    """Returns the features of the installed llama.cpp, or None if it does not start."""
    return _features(part_folder())
