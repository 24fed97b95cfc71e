"""What the benchmarks share."""

import math
import statistics
import subprocess
import sys
from collections.abc import Sequence

import psutil
from scipy import stats

from tokenpace.engine.backends.processor import vector_flags
from tokenpace.engine.core.machine import describe_machine, library_versions

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STORY = "Write a long story about a lighthouse keeper."
TOKENPACE = (sys.executable, "-m", "tokenpace")


def print_setup() -> None:
    print(describe_machine(), " ".join(sorted(vector_flags())), library_versions(), sep="\n", end="\n\n")


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean, and the ends of its 95% Student-t interval."""
    logs = [math.log(value) for value in values]
    mean = statistics.fmean(logs)
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Of paired rounds."""
    return "{:.2f} ({:.2f} to {:.2f})".format(*interval([a / b for a, b in zip(numerators, denominators, strict=True)]))


def verdict(values: Sequence[float], target: float, at_most: bool = False) -> str:
    """Decided only if the whole interval lies on one side of the target."""
    _, low, high = interval(values)
    if low < target < high:
        return "undecided"
    return "met" if (high <= target if at_most else low >= target) else "missed"


def peak_memory(process: "subprocess.Popen[str] | psutil.Process") -> int:
    """The process's resident memory at its highest so far. Linux keeps that figure; elsewhere it is the present one."""
    if sys.platform != "linux":
        return psutil.Process(process.pid).memory_info().rss
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), 0)
