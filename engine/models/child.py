"""Runs a task in a child process, which can be cancelled and cannot take the server down with it."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import format_size

log = logging.getLogger(__name__)

WATCH_INTERVAL_S = 0.1


class TaskFailed(ModelError):
    """A library raised in the child, for a reason other than memory or disk."""


def run_in_child(
    job: Job,
    stage: str,
    function: Callable[..., None],
    arguments: dict[str, Any],
    label: str = "",
    memory_cap: int | None = None,
    time_cap_s: float | None = None,
) -> None:
    """Calls `function(report, **arguments)`. What it reports is shown after the label."""
    task = {"function": f"{function.__module__}:{function.__qualname__}", "arguments": arguments, "parent": os.getpid()}
    outcome: dict[str, Any] = {}
    # The child finds this same copy of Tokenpace, installed or not, and nothing from the current folder.
    package_parent = str(Path(sys.modules["tokenpace"].__path__[0]).parent)
    start = f"import sys; sys.path.append({package_parent!r}); import tokenpace.engine.models.child_main as t; t.main()"
    with (
        tempfile.TemporaryFile() as printed,
        subprocess.Popen(
            [sys.executable, "-P", "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=printed,
            start_new_session=os.name == "posix",  # Ctrl-C reaches only the parent, which cancels in order
        ) as child,
    ):
        assert child.stdin and child.stdout
        reader = threading.Thread(target=_relay, args=(child.stdout, job, stage, label, outcome))
        reader.start()
        try:
            child.stdin.write(json.dumps(task).encode())
            child.stdin.close()
            _watch(child, job, memory_cap, time_cap_s)
        finally:
            child.kill()
            reader.join()
        if "error" in outcome:
            log.info("The %s process failed:\n%s", stage, outcome["traceback"])
            raise {"input": InputError, "model": ModelError}.get(outcome["kind"], TaskFailed)(outcome["error"])
        if "done" not in outcome:
            printed.seek(0)
            lines = printed.read().decode(errors="replace").strip().splitlines()
            log.info("The %s process ended with status %s:\n%s", stage, child.returncode, "\n".join(lines[-50:]))
            raise ModelError(
                f"The {stage} process ended with status {child.returncode}, often a sign of too little memory. "
                f"Close other programs and try again. {''.join(lines[-1:])[-300:]}".strip()
            )


def _relay(lines: IO[bytes], job: Job, stage: str, label: str, outcome: dict[str, Any]) -> None:
    for line in lines:
        with contextlib.suppress(ValueError):  # a line cut short by a kill
            message = json.loads(line)
            if "progress" in message:
                job.report(stage, label + message["progress"], message["fraction"])
            else:
                outcome.update(message)


def _watch(child: "subprocess.Popen[bytes]", job: Job, memory_cap: int | None, time_cap_s: float | None) -> None:
    started = time.monotonic()
    process = psutil.Process(child.pid)
    while child.poll() is None:
        job.cancelled.wait(WATCH_INTERVAL_S)
        job.check_cancelled()
        if time_cap_s is not None and time.monotonic() - started > time_cap_s:
            raise ModelError(
                f"The conversion was stopped after {time_cap_s:g} s. Raise TOKENPACE_CONVERT_TIMEOUT to allow more."
            )
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            # Mapped files are left out: the system drops them when it needs the room.
            if memory_cap is not None and memory.rss - getattr(memory, "shared", 0) > memory_cap:
                raise ModelError(
                    f"The conversion needed more than the {format_size(memory_cap)} of memory that it may use. "
                    "Unload models, close other programs or choose a smaller model."
                )
