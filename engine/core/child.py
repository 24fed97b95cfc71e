"""Runs a function in a child process, which can be cancelled and cannot take the server down with it.

The parent writes one call to the child's standard input, and the child answers in JSON lines on its standard output.
"""

import contextlib
import errno
import gc
import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any

import psutil

from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError, brief
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import format_size

log = logging.getLogger(__name__)

WATCH_INTERVAL_S = 0.1
_LESS_MEMORY = "Unload models, close other programs or choose a smaller model."


class ChildFailed(ModelError):
    """A library raised an exception in the child, for a reason other than memory or disk."""


class ChildTimedOut(ModelError):
    """The child was stopped at its time limit."""


class ChildCrashed(ModelError):
    """The child ended with neither a result nor an exception, as after a kill or an abort in native code."""

    def __init__(self, stage: str, status: int, last_line: str) -> None:
        super().__init__(
            f"The {stage} process ended with status {status}, often a sign of too little memory. "
            f"Close other programs and try again. {last_line}".strip()
        )
        self.status, self.last_line = status, last_line


def run_in_child(
    job: Job,
    stage: str,
    function: Callable[..., Any] | str,
    arguments: dict[str, Any],
    label: str = "",
    memory_cap: int | None = None,
    time_cap_s: float | None = None,
    *,
    variables: Mapping[str, str] | None = None,
    on_data: Callable[[dict[str, Any]], None] | None = None,
) -> Any:
    """Returns what `function(report, **arguments)` returns. Both must be JSON; a function can be named `module:name`.

    `report(text, fraction, **data)` shows the text as the job's progress, after the label, and gives any data to
    `on_data`. The child has this process's environment and `variables`, and ends when this process does.
    """
    name = function if isinstance(function, str) else f"{function.__module__}:{function.__qualname__}"
    outcome: dict[str, Any] = {}

    def relay(lines: IO[str]) -> None:
        for line in lines:
            with contextlib.suppress(json.JSONDecodeError):  # a kill can cut a line short
                if "progress" not in (message := json.loads(line)):
                    outcome.update(message)
                    return
                job.report(stage, label + message["progress"], message["fraction"])
                if on_data and message["data"]:
                    on_data(message["data"])

    def check_limits(pid: int) -> None:
        if time_cap_s is not None and time.monotonic() - started > time_cap_s:
            raise ChildTimedOut(f"The {stage} process was stopped after {time_cap_s:g} s.")
        if memory_cap is not None and _own_memory(pid) > memory_cap:
            allowed = f"the {format_size(memory_cap)} of memory that it may use"
            raise ModelError(f"The {stage} process needed more than {allowed}. {_LESS_MEMORY}")

    command = python_command(f"import {__name__} as c; c.main({os.getpid()})")
    call, started = json.dumps({"function": name, "arguments": arguments}), time.monotonic()
    with tempfile.TemporaryFile() as printed:
        status = run_process(
            job, command, relay, call, check_limits, stderr=printed, env={**os.environ, **(variables or {})}
        )
        if "result" in outcome:
            return outcome["result"]
        if "error" in outcome:
            log.info("The %s process failed:\n%s", stage, outcome["traceback"])
            kind = {"input": InputError, "model": ModelError}.get(outcome["kind"], ChildFailed)
            raise kind(outcome["error"], outcome.get("code"), field=outcome.get("field"))
        printed.seek(0)
        lines = printed.read().decode(errors="replace").strip().splitlines()
        log.info("The %s process ended with status %s:\n%s", stage, status, "\n".join(lines[-50:]))
        raise ChildCrashed(stage, status, "".join(lines[-1:])[-300:])


def python_command(program: str) -> list[str]:
    """Returns a command that runs the program with this copy of Tokenpace, and nothing from the current folder."""
    package_parent = str(Path(sys.modules["tokenpace"].__path__[0]).parent)
    return [sys.executable, "-P", "-c", f"import sys; sys.path.append({package_parent!r}); {program}"]


def run_process(
    job: Job,
    command: Sequence[object],
    read: Callable[[IO[str]], None],
    standard_input: str = "",
    check: Callable[[int], None] = lambda pid: None,
    **options: Any,
) -> int:
    """Runs a command until `read`, which is given its output on another thread, returns. Returns its exit status.

    If the job is cancelled or `check` raises, the process is killed with all that it started. `options` are Popen's.
    """
    options["start_new_session"] = os.name == "posix"  # Ctrl-C reaches only the parent, which then stops the child
    try:
        process = subprocess.Popen(list(map(str, command)), stdin=PIPE, stdout=PIPE, errors="replace", **options)
    except OSError as error:
        raise ModelError(f"A process could not be started: {error.strerror}. Close other programs.") from error
    with process:
        assert process.stdin
        reader = threading.Thread(target=read, args=(process.stdout,), name="tokenpace-child")
        reader.start()
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(standard_input)
            while reader.is_alive():
                job.check_cancelled()
                check(process.pid)
                reader.join(WATCH_INTERVAL_S)
            with contextlib.suppress(subprocess.TimeoutExpired):  # its own exit status says more than that of a kill
                process.wait(1)
        finally:
            if process.poll() is None:
                kill_with_children(process.pid)
            reader.join()
    return process.returncode


def kill_with_children(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _own_memory(pid: int) -> int:
    """Returns a process's memory without its mapped files, which the system drops when it needs the room."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def main(parent: int) -> None:
    """The child's entry point: runs the function that the parent names, and sends back its result or error."""
    gc.set_threshold(100_000)  # by default, collecting takes a fifth of the time of importing torch and transformers
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print to standard output

    def send(**message: Any) -> None:
        print(json.dumps(message), file=channel, flush=True)

    def report(text: str, fraction: float | None = None, **data: Any) -> None:
        send(progress=text, fraction=fraction, data=data)

    call = json.loads(sys.stdin.read())
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    with contextlib.suppress(OSError):  # if memory runs out, Linux should end this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        send(result=pkgutil.resolve_name(call["function"])(report, **call["arguments"]))
    except Exception as error:
        send(**_describe(error), traceback=traceback.format_exc())
    os._exit(0)


def _exit_with_parent(pid: int) -> None:
    # This polls because on Windows a thread that waits on standard input keeps NumPy and SciPy from loading.
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(WATCH_INTERVAL_S)
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)  # the group has any processes that this one started
    os._exit(1)


def _describe(error: Exception) -> dict[str, str | None]:
    if isinstance(error, TokenpaceError):
        kind = "input" if isinstance(error, InputError) else "model"
        return {"kind": kind, "error": str(error), "code": error.code, "field": error.field}
    if isinstance(error, MemoryError):
        return {"kind": "model", "error": f"There is too little memory. {_LESS_MEMORY}"}
    # A library that writes through C++ streams reports a full disk with no error number.
    no_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if no_room or any(sign in str(error) for sign in ("No space left", "iostream error")):
        advice = "Free some space, or move TOKENPACE_HOME or HF_HOME, and try again."
        return {"kind": "model", "error": f"The disk is full. {advice}"}
    return {"kind": "library", "error": brief(error)}
