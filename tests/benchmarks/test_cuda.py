import json
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_dry_run_meets_its_limits():
    command = [sys.executable, "-m", "benchmarks.cuda", "--dry", "--tiny", "--json"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    counted = json.loads(ran.stdout)
    assert (counted["compilations_at_load"], counted["recompilations"]) == (1, 0)
    assert (counted["attention"], counted["most_sequences_in_a_step"]) == ("flash", 32)
    assert 1 <= counted["kv_read_over_live"] <= 2
    assert 0.9 < counted["peak_over_estimate"] <= 1.05
