"""The process whose memory `studies.footprint` reports: it answers some requests, and prints the most that it held."""

import json
import sys
from pathlib import Path

import psutil

from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.events import Finished, Refused
from tokenpace.engine.core.request import Request
from tokenpace.engine.engine import Engine


def main(task_file: str, result_file: str) -> None:
    task = json.loads(Path(task_file).read_bytes())
    requests = [Request(**fields) for fields in task["requests"]]
    run_peak = 0
    with Engine(memory_budget=task["memory_budget"], trust_remote_code=task["trust_remote_code"]) as engine:
        for event in engine.stream_batch(requests):
            if isinstance(event, Refused):
                raise event.error
            if isinstance(event, Finished):
                if event.run.error:
                    raise ModelError(event.run.error)
                run_peak = max(run_peak, event.run.peak_memory_bytes or 0)
        # On a device with memory of its own, a run's peak is of that memory.
        peak = run_peak if task["own_memory"] else max(run_peak, _peak_resident_bytes())
    if not peak:
        raise ModelError("The backend does not report its device's memory.")
    Path(result_file).write_text(str(peak))


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would give the parent's peak, which a child inherits here
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(fields.get("VmHWM", "0 kB").split()[0]) * 1024  # a sandbox's kernel may keep none
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main(*sys.argv[1:])
