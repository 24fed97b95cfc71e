"""How fast a model would write on this machine, before it has been downloaded."""

import logging
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import psutil

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.target import Target
from tokenpace.engine.history.history import History
from tokenpace.engine.measures.bandwidth import measure_bandwidth, usable_cores

log = logging.getLogger(__name__)

RECENT_RUNS = 500
MIN_TOKENS = 8
_PLAIN = {"warm", "cold", "cached"}  # conditions that bear on the first token only
BANDWIDTH_SHARES = (0.3, 0.85)  # of the limit that memory sets; docs/performance.md has the measured ones
# A step has costs that do not grow with the model, so speed falls more slowly than size rises.
SIZE_EXPONENTS = (0.6, 1.0)
MARGIN = 1.15
BUSY_PERCENT = 40
BYTES_PER_S_OF_A_CORE, MOST_CORES = 12e9, 5  # a guess, for when bandwidth cannot be measured


@dataclass(frozen=True)
class ExpectedSpeed:
    """In tokens a second."""

    low: float
    high: float
    basis: Literal["own runs", "other runs", "bandwidth", "cores"]

    @property
    def measured(self) -> bool:
        return self.basis == "own runs"


class MemoryBandwidth:
    """Measured once, and never while something else is running, which it would slow and be slowed by."""

    def __init__(self) -> None:
        self._measured: float | None = None
        self._lock = threading.Lock()

    def __call__(self) -> float | None:
        with self._lock:
            if self._measured is None and psutil.cpu_percent(0.1) < BUSY_PERCENT:
                self._measured = measure_bandwidth()
            return self._measured


class Speeds:
    """For one list, from the history as it is now."""

    def __init__(
        self, history: History, parameters_of: Callable[[str], int | None], bandwidth: Callable[[], float | None]
    ) -> None:
        self._medians = _median_rates(history)
        self._parameters_of, self._bandwidth = parameters_of, bandwidth

    def of(self, source: Source, target: Target) -> ExpectedSpeed | None:
        if rate := self._medians.get(target):
            return ExpectedSpeed(rate, rate, "own runs")
        if not source.parameters or source.experts:  # a mixture of experts reads only some of its weights
            return None
        return self._from_other_runs(source.parameters, target) or self._from_memory(source.parameters, target)

    def _from_other_runs(self, parameters: int, target: Target) -> ExpectedSpeed | None:
        alike = [
            (size / parameters, rate)
            for other, rate in self._medians.items()
            if (other.device, other.precision) == (target.device, target.precision)
            and (size := self._parameters_of(other.model))
        ]
        if not alike:
            return None
        ratio, rate = min(alike, key=lambda pair: max(pair[0], 1 / pair[0]))
        low, high = sorted(rate * ratio**exponent for exponent in SIZE_EXPONENTS)
        return ExpectedSpeed(low / MARGIN, high * MARGIN, "other runs")

    def _from_memory(self, parameters: int, target: Target) -> ExpectedSpeed | None:
        precision = target.traits.precision(target.precision)
        # Weights that are cast as they load may have no fast kernel, and memory is then not what sets the speed.
        has_kernels = target.traits.converts or target.precision in target.traits.preferred[:1]
        if not (precision and target.traits.is_cpu and has_kernels):
            return None
        measured = self._bandwidth()
        bandwidth = measured or BYTES_PER_S_OF_A_CORE * min(usable_cores(), MOST_CORES)
        low, high = (share * bandwidth / (parameters * precision.bytes_per_parameter) for share in BANDWIDTH_SHARES)
        return ExpectedSpeed(low, high, "bandwidth" if measured else "cores")


def _median_rates(history: History) -> dict[Target, float]:
    """Of replies that had this machine to themselves, and wrote one token a step."""
    try:
        runs = history.figures(RECENT_RUNS, with_batches=False, machine="this")
    except StorageError:
        log.info("Speeds are estimated without the history", exc_info=True)
        return {}
    rates = defaultdict(list)
    for run in runs:
        if run.decode_tps and run.completion_tokens >= MIN_TOKENS and set(run.condition.split(", ")) <= _PLAIN:
            rates[run.target].append(run.decode_tps)
    return {Target.recorded(target): statistics.median(each) for target, each in rates.items()}
