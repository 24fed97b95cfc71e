"""What the benchmarks share."""

import math
import statistics
import subprocess
import sys
from collections.abc import Sequence

import psutil
from scipy import stats

from tokenpace.engine.machine import describe_machine, library_versions

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STORY = "Write a long story about a lighthouse keeper."
TOKENPACE = (sys.executable, "-m", "tokenpace")


def print_setup() -> None:
    print(describe_machine(), library_versions(), sep="\n", end="\n\n")


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The geometric mean of paired ratios, with a 95% Student-t interval."""
    logs = [math.log(a / b) for a, b in zip(numerators, denominators, strict=True)]
    mean = statistics.fmean(logs)
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return f"{math.exp(mean):.2f} ({math.exp(mean - margin):.2f} to {math.exp(mean + margin):.2f})"


def peak_memory(process: "subprocess.Popen[str]") -> int:
    """The process's resident memory at its highest so far. Linux keeps that figure; elsewhere it is the present one."""
    if sys.platform != "linux":
        return psutil.Process(process.pid).memory_info().rss
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), 0)
