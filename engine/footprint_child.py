"""The child process whose peak memory `measures.memory` reports."""

import sys
from pathlib import Path
from typing import Any

import psutil

from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.events import Finished, Refused
from tokenpace.engine.core.request import Request
from tokenpace.engine.engine import Engine


def peak(report: object, requests: list[dict[str, Any]], own_memory: bool, **engine_options: Any) -> int:
    """Answers the requests together, and returns the most memory that this process held."""
    run_peak = 0
    with Engine(**engine_options) as engine:
        for event in engine.stream_batch([Request(**fields) for fields in requests]):
            if isinstance(event, Refused):
                raise event.error
            if isinstance(event, Finished):
                if event.run.error:
                    raise ModelError(event.run.error)
                run_peak = max(run_peak, event.run.peak_memory_bytes or 0)
        # On a device with memory of its own, a run's peak is of that memory.
        most = run_peak if own_memory else max(run_peak, _peak_resident_bytes())
    if not most:
        raise ModelError("The backend does not report its device's memory.")
    return most


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would give the parent's peak, which a child inherits here
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(fields.get("VmHWM", "0 kB").split()[0]) * 1024  # a sandbox's kernel may lack VmHWM
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
