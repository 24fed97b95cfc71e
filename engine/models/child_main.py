"""The child's side: reads one task from standard input, and reports on standard output as JSON lines."""

import contextlib
import errno
import gc
import json
import os
import pkgutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import psutil

from tokenpace.engine.core.errors import InputError, TokenpaceError, brief

PARENT_POLL_S = 0.1


def main() -> None:
    gc.set_threshold(100_000)  # by default, collecting takes a fifth of the time of importing torch and transformers
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print to standard output

    def send(**message: Any) -> None:
        print(json.dumps(message), file=channel, flush=True)

    task = json.loads(sys.stdin.read())
    threading.Thread(target=_exit_with_parent, args=(task["parent"],), daemon=True).start()
    with contextlib.suppress(OSError):  # if memory runs out, Linux should end this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        function = pkgutil.resolve_name(task["function"])
        function(lambda text, fraction=None: send(progress=text, fraction=fraction), **task["arguments"])
    except Exception as error:
        kind, message = _explain(error)
        send(kind=kind, error=message, traceback=traceback.format_exc())
    else:
        send(done=True)
    os._exit(0)


def _exit_with_parent(pid: int) -> None:
    """Polls: on Windows, a thread that waits on standard input keeps NumPy and SciPy from loading."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(PARENT_POLL_S)
    os._exit(1)


def _explain(error: Exception) -> tuple[str, str]:
    if isinstance(error, TokenpaceError):
        return "input" if isinstance(error, InputError) else "model", str(error)
    if isinstance(error, MemoryError):
        return (
            "model",
            "There is too little memory. Unload models, close other programs or choose a smaller model.",
        )
    # A library that writes through C++ streams reports a full disk without its name.
    no_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if no_room or any(sign in str(error) for sign in ("No space left", "iostream error")):
        return "model", "The disk is full. Free some space, or move TOKENPACE_HOME or HF_HOME, and try again."
    return "library", brief(error)
