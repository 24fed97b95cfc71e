"""Installs llama-cpp-python: its official wheel if that suits this processor, and otherwise a native build."""

import json
import logging
import os
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import psutil

from tokenpace.engine.backends.disk import workspace
from tokenpace.engine.backends.llamacpp import library
from tokenpace.engine.backends.llamacpp.library import PACKAGE, VERSION, part_folder
from tokenpace.engine.backends.processor import GET_A_COMPILER, has_compiler, is_apple_silicon, lacks_avx2, unused_by
from tokenpace.engine.core.child import run_in_child
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.core.machine import available_memory
from tokenpace.engine.core.pip import Pip, PipFailed
from tokenpace.engine.core.stream import Job

log = logging.getLogger(__name__)

MAKERS_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
STAGE = "install"
_REQUIREMENT = f"{PACKAGE}=={VERSION}"
_VERBOSE = "`tokenpace --verbose install llamacpp`"
_BYTES_PER_COMPILER = 10**9
_BUILD_STEP = re.compile(r"\[(\d+)/(\d+)\] ")


def prefers_wheel() -> bool:
    """Says whether to try the official wheel first. It uses AVX2 on x86, Metal on a Mac, and neither elsewhere."""
    asked = environment()
    if asked.cmake_args or asked.wheel_index:
        return not asked.cmake_args
    if lacks_avx2():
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
    """Installs llama.cpp atomically. An interrupted build resumes where it stopped."""
    with workspace(job, library.cache_folder(), "installation of llama.cpp", "TOKENPACE_PARTS") as scratch:
        if _is_as_asked():
            return
        staged, pip, work = scratch / "part", Pip(job, scratch), library.cache_folder() / "build"
        try:
            built = not (prefers_wheel() and _take_wheel(job, pip, staged))
            if built:
                _build(job, pip, work, scratch / "wheel")
                _stage(pip, scratch / "wheel", staged)
        except PipFailed as error:
            raise ModelError(
                f"llama.cpp could not be installed ({error}). Check the network and pip's settings, and try again; "
                f"{_VERBOSE} shows the whole error."
            ) from error
        job.report(STAGE, "Checking llama.cpp")
        if (features := features_of(staged)) is None:
            raise ModelError(f"llama.cpp was built, but does not start. {_VERBOSE} shows why.")
        (staged / library.RECORD).write_text(json.dumps({"built": built, "features": features, "asked": _asked()}))
        if part_folder().exists():
            part_folder().rename(scratch / "replaced")
        staged.rename(part_folder())
        shutil.rmtree(work, ignore_errors=True)


def _asked() -> dict[str, str]:
    """Returns the build options that the environment asks for, without the password of any package index."""
    variables = environment()
    asked = {"cmake_args": variables.cmake_args, "wheel_index": re.sub(r"//.*@", "//", variables.wheel_index or "")}
    return {name: value for name, value in asked.items() if value}


def _is_as_asked() -> bool:
    """Says whether the installed llama.cpp can stay: it starts, has the options asked for, and suits the processor."""
    record = library.part_record()
    if not record or _asked() not in ({}, record.get("asked")):
        return False
    features = features_of(part_folder())
    return features is not None and (record.get("built") or not _could_be_better(features, record.get("asked")))


def _could_be_better(features: list[str], asked: object) -> bool:
    return bool(unused_by(features)) and has_compiler() and not asked and not is_apple_silicon()


def _stage(pip: Pip, wheels: Path, staged: Path) -> None:
    """Installs the wheel in `wheels`, and the packages in COMPANIONS, into `staged`, replacing any earlier attempt."""
    shutil.rmtree(staged, ignore_errors=True)
    pip.run("install", "--target", staged, "--no-user", next(wheels.glob("*.whl")), *library.COMPANIONS)
    shutil.rmtree(wheels)


def _take_wheel(job: Job, pip: Pip, staged: Path) -> bool:
    """Installs a prebuilt wheel into `staged`. Returns False if there is none, it fails, or compiling is better."""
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
    _stage(pip, wheels, staged)
    features = features_of(staged)
    if features is None and named:
        raise ModelError("The build from TOKENPACE_WHEEL_INDEX does not start here. Check your GPU's libraries.")
    return features is not None and not _could_be_better(features, named)


def _build(job: Job, pip: Pip, work: Path, wheels: Path) -> None:
    """Compiles a wheel. `work` keeps what an earlier try compiled for the same version, processor and options."""
    if not has_compiler() and os.name != "nt":  # CMake finds Visual Studio off the PATH
        raise ModelError(f"There is no ready-made llama.cpp for this machine. {GET_A_COMPILER}, and try again.")
    stamp, purpose = work / "purpose.json", json.dumps([part_folder().name, _asked()])
    if not stamp.is_file() or stamp.read_text() != purpose:
        shutil.rmtree(work, ignore_errors=True)
        write_atomically(stamp, purpose)
    source = _fetch_source(job, pip, work)
    # llama-cpp-python forces LLAMA_BUILD_COMMON on, which Tokenpace does not need and which doubles the build time.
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
    pip.run("wheel", "--verbose", "--wheel-dir", wheels, *options, source, on_line=show)


def _fetch_source(job: Job, pip: Pip, work: Path) -> Path:
    import tarfile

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


def features_of(part: Path) -> list[str] | None:
    """Returns a build's features, such as AVX2, or None if it does not start. A child process contains any crash."""
    try:
        return run_in_child(Job(), "trial", _read_features, {"part": str(part)})
    except ModelError:  # run_in_child has logged why
        return None


def _read_features(report: object, part: str) -> list[str]:
    sys.path.insert(0, part)
    return library.features_in(str(import_module("llama_cpp").llama_print_system_info()))
