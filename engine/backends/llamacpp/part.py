"""Says where llama.cpp is installed: outside the virtual environment, so that every checkout on a machine shares it."""

import hashlib
import platform
import sys
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.processor import vector_flags
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.files import read_json

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
COMPANIONS = ("diskcache==5.6.3", "gguf==0.19.0")
"""These are installed with it: its one dependency that Tokenpace lacks, and the writer of GGUF files."""
RECORD = "installed.json"


def cache_folder() -> Path:
    return environment().parts_folder / "llamacpp"


def part_folder() -> Path:
    """Returns llama.cpp's folder for this processor. A shared disk may meet a lesser one, where a build would crash."""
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
