"""Facts about this machine: what it is, how much memory it has, and what else it is doing."""

import contextlib
import ctypes
import hashlib
import os
import platform
import sys
import time
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from tokenpace.engine.core.devices import registered
from tokenpace.engine.core.environment import environment

_LIBRARIES = ("transformers", "tokenizers", "gradio")
_CGROUP = Path("/sys/fs/cgroup")


@cache
def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    """Describes this machine for a run. The host name is hashed, because runs get shared."""
    variables = environment()
    # A container has a new host name at each start.
    name = variables.machine or variables.space_id or platform.node()
    identity = os.fsencode(f"{name}|{cpu_name()}")
    return {
        "id": hashlib.sha256(identity).hexdigest()[:12],
        "cpu": cpu_name(),
        "cores": psutil.cpu_count(logical=False),
        "memory_bytes": total_memory(),
        "os": f"{platform.system()} {platform.machine()}",
    }


def installed_version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def library_versions() -> dict[str, str]:
    names = [*(name for backend in registered() for name in backend.libraries), *_LIBRARIES]
    found = {name: version for name in names if (version := installed_version(name))}
    return {"tokenpace": sys.modules["tokenpace"].__version__, "python": platform.python_version(), **found}


def total_memory() -> int:
    """Returns the memory that can be used, which in a container is its limit and not the host's."""
    total = psutil.virtual_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            return min(total, int((_CGROUP / name).read_text()))
    return total


def available_memory() -> int:
    return min(psutil.virtual_memory().available, total_memory() - process_memory())


def process_memory() -> int:
    return psutil.Process().memory_info().rss


def use_one_heap() -> None:
    """Makes all threads allocate from one heap, unless MALLOC_ARENA_MAX says otherwise.

    glibc gives threads heaps of their own, and each keeps up to 64 MB that `release_freed_memory` cannot hand back.
    Every request has a thread, so a server would grow, and an unloaded model would leave some of its memory behind.
    """
    m_arena_max = -8  # as in malloc.h
    if "MALLOC_ARENA_MAX" not in os.environ:
        with contextlib.suppress(OSError, AttributeError):  # another C library
            ctypes.CDLL("libc.so.6").mallopt(m_arena_max, 1)


def release_freed_memory() -> None:
    """Hands freed memory back to the system, which glibc does only when asked."""
    with contextlib.suppress(OSError, AttributeError):  # another C library
        ctypes.CDLL("libc.so.6").malloc_trim(0)


class CpuWatch:
    """Measures how much CPU other processes have used since this object was made."""

    BUSY_SHARE = 0.25
    MIN_WINDOW_S = 0.2  # the system counts CPU time in ticks of 10 ms

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._others_s = self._other_processes_s()

    def others_were_busy(self) -> bool:
        return (self.cores_of_others() or 0) / (os.cpu_count() or 1) > self.BUSY_SHARE

    def cores_of_others(self) -> float | None:
        """Returns how many cores other processes kept busy on average, or None if it is too soon to tell."""
        elapsed = time.monotonic() - self._started
        return (self._other_processes_s() - self._others_s) / elapsed if elapsed >= self.MIN_WINDOW_S else None

    @staticmethod
    def _other_processes_s() -> float:
        times = psutil.cpu_times()
        return times.user + times.system + getattr(times, "nice", 0.0) - time.process_time()
