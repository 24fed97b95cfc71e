"""Keeps llama.cpp's and PyTorch's OpenMP threads from spin-waiting while other programs need the cores.

The threads meet at hundreds of barriers in a step, and spin for milliseconds at each. That is fastest on an idle
machine. On a busy one, they spin away their CPU time while the thread that they wait for has no core, and a step can
take thirty times as long.

GNU OpenMP spins only briefly, and then sleeps, as long as it has more threads than the machine has cores. So a team of
idle threads is kept for as long as the machine is busy. The model's own thread count does not change, since another
count would round its sums differently, and a seeded reply would not repeat.
"""

import ctypes
import os
import re
import threading
import time
from pathlib import Path

from tokenpace.engine.core.machine import CpuWatch

_MAPS = Path("/proc/self/maps")
_SPARE_CORES = 0.35  # Oversubscription by up to this many cores is ignored, as measuring error.
_TEAM_LIFE_S = 30.0  # after the last step that found the machine busy
_TEAM_POLL_S = 0.1


class SpinGuard:
    """Limits spinning in the GNU OpenMP libraries that are already loaded. With any other OpenMP it does nothing."""

    def __init__(self, threads: int) -> None:
        maps = _MAPS.read_text(errors="replace") if _MAPS.exists() and threads > 1 else ""
        self._libraries = [ctypes.CDLL(path) for path in set(re.findall(r"/.*/libgomp[-.][\w.]*$", maps, re.M))]
        self._threads, self._watch = threads, CpuWatch()
        self._team: threading.Thread | None = None
        self._busy_until = 0.0

    def adapt(self) -> None:
        """Starts or ends the idle threads to suit the machine's load. It is cheap, and is called before each step."""
        if not self._libraries or (others := self._watch.cores_of_others()) is None:
            return
        self._watch, is_busy = CpuWatch(), self._threads + others > (os.cpu_count() or 1) + _SPARE_CORES
        self._busy_until = time.monotonic() + _TEAM_LIFE_S if is_busy else 0.0
        if is_busy and not (self._team and self._team.is_alive()):
            self._team = threading.Thread(target=self._keep_team, name="tokenpace-openmp", daemon=True)
            self._team.start()

    def _keep_team(self) -> None:
        """Starts an OpenMP team with a no-op task. OpenMP keeps the team's threads until the calling thread ends."""
        for library in self._libraries:
            library.GOMP_parallel(ctypes.CDLL(None).getpid, None, (os.cpu_count() or 1) + 1, 0)
        while time.monotonic() < self._busy_until:
            time.sleep(_TEAM_POLL_S)
