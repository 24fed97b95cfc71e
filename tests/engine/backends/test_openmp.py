import os

import psutil
import pytest
import torch  # noqa: F401  (It loads OpenMP.)

from tests.support import wait_until
from tokenpace.engine.backends import openmp


def test_idle_threads_outnumber_the_cores_only_while_other_programs_are_busy(monkeypatch):
    def threads_after(busy_cores):
        monkeypatch.setattr(openmp.CpuWatch, "cores_of_others", lambda self: busy_cores)
        guard.adapt()
        return {thread.id for thread in psutil.Process().threads()}

    cores = os.cpu_count()
    guard = openmp.SpinGuard(max(cores, 2))
    if not guard._libraries or cores < 2:
        pytest.skip("PyTorch does not use GNU OpenMP on several cores here")
    before = threads_after(0.1)
    assert guard._team is None, "a free machine must keep its spinning, which is faster there"
    wait_until(lambda: len(threads_after(1.0) - before) > cores)
    team = threads_after(1.0) - before
    wait_until(lambda: not threads_after(0.1) & team)
