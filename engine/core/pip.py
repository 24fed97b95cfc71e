"""Runs pip or uv, which know the user's package index, proxy and certificates, as a step that can be cancelled."""

import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from tokenpace.engine.core.child import run_process
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.stream import Job

log = logging.getLogger(__name__)

_INDEX_SETTING = re.compile(r"^[\w:]+\.(index-url|extra-index-url|no-index)=", re.MULTILINE)


class PipFailed(ModelError):
    """An installation failed. The message is the line of the installer's output that best tells why."""


class Pip:
    """Runs this environment's pip, or one that is made in `scratch` if the environment has none."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self._job = job
        self._python = sys.executable
        if not find_spec("pip"):  # as in an environment that uv made
            venv.create(scratch / "pip", with_pip=True)
            self._python = str(scratch / "pip" / ("Scripts" if os.name == "nt" else "bin") / "python")

    def has_own_index(self) -> bool:
        """Whether the user has set pip's `index-url`, `extra-index-url` or `no-index`."""
        settings = subprocess.run([self._python, "-P", "-m", "pip", "config", "list"], capture_output=True, text=True)
        return bool(_INDEX_SETTING.search(settings.stdout))

    def run(self, verb: str, *arguments: object, on_line: Callable[[str], None] = lambda line: None) -> None:
        command = [self._python, "-P", "-m", "pip", verb, "--no-deps", "--no-input", "--disable-pip-version-check"]
        _run(self._job, "pip", [*command, *arguments], on_line)


def install_into(job: Job, folder: Path, requirements: Sequence[str], scratch: Path) -> None:
    """Installs exactly these wheels into a folder, with uv or pip, whichever the user has set up."""
    options = ["--target", folder, "--only-binary", ":all:", *requirements]
    uv = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")
    if uv and _was_installed_by_uv() and not (find_spec("pip") and Pip(job, scratch).has_own_index()):
        # Copied, so that the folder outlives uv's cache.
        how = ["--python", sys.executable, "--no-deps", "--link-mode", "copy"]
        _run(job, "uv", [uv, "pip", "install", *how, *options], lambda line: None)
    else:
        Pip(job, scratch).run("install", "--no-user", "--no-compile", "--retries", 1, *options)


def _was_installed_by_uv() -> bool:
    return (distribution("psutil").read_text("INSTALLER") or "").strip() == "uv"


def _run(job: Job, name: str, command: Sequence[object], on_line: Callable[[str], None]) -> None:
    last_lines: deque[str] = deque(maxlen=200)

    def read(lines: Iterable[str]) -> None:
        for line in lines:
            last_lines.append(line.strip())
            on_line(line)

    if status := run_process(job, command, read, stderr=subprocess.STDOUT):
        log.info("%s ended with:\n%s", name, "\n".join(last_lines))
        causes = (line for line in last_lines if re.search(r"(?i)\berror\b|no space left", line))
        raise PipFailed(next(causes, f"{name} ended with status {status}")[:300])
