"""`engine.guide` says whether a model would fit on this machine and how fast it would be, before any download."""

import logging
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import psutil

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.history.history import History
from tokenpace.engine.measures.bandwidth import measure_bandwidth, usable_cores
from tokenpace.engine.models.placement import Option, choose
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.models.search import Listing, recommended, search_hub

log = logging.getLogger(__name__)

RECENT_RUNS = 500
MIN_TOKENS = 8
_PLAIN = {"warm", "cold", "cached"}  # these conditions affect only the first token, not the decode speed
BANDWIDTH_SHARES = (0.3, 0.85)  # the likely decode speed, as a share of the memory bandwidth limit
# A step has costs that do not grow with the model, so speed falls more slowly than size rises.
SIZE_EXPONENTS = (0.6, 1.0)
MARGIN = 1.15
BUSY_PERCENT = 40
BYTES_PER_S_OF_A_CORE, MOST_CORES = 12e9, 5  # a guess, for when bandwidth cannot be measured


@dataclass(frozen=True)
class ExpectedSpeed:
    """The range in which a target's decode speed is expected, in tokens a second."""

    low: float
    high: float
    basis: Literal["own runs", "other runs", "bandwidth", "cores"]

    @property
    def measured(self) -> bool:
        return self.basis == "own runs"


class Speeds:
    """Estimates decode speeds from the history at this moment, or else from the memory's bandwidth."""

    def __init__(
        self, history: History, find: Callable[[str], Source | None], bandwidth: Callable[[], float | None]
    ) -> None:
        self._medians, self._find, self._bandwidth = _median_rates(history), cache(find), cache(bandwidth)

    def of(self, source: Source, target: Target) -> ExpectedSpeed | None:
        if rate := self._medians.get(target):
            return ExpectedSpeed(rate, rate, "own runs")
        if not source.parameters or source.experts:  # a mixture of experts reads only some of its weights
            return None
        return self._from_other_runs(source.parameters, target) or self._from_memory(source.parameters, target)

    def _from_other_runs(self, parameters: int, target: Target) -> ExpectedSpeed | None:
        alike = []
        for other, rate in self._medians.items():
            source = self._find(other.model) if replace(other, model=target.model) == target else None
            if source and source.parameters and not source.experts:
                alike.append((source.parameters / parameters, rate))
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
    """Returns each target's median speed over replies that ran alone and wrote one token a step."""
    try:
        runs = history.recent_speeds(RECENT_RUNS)
    except StorageError:
        log.info("Speeds are estimated without the history", exc_info=True)
        return {}
    rates = defaultdict(list)
    for run in runs:
        if run.decode_tps and run.completion_tokens >= MIN_TOKENS and set(run.condition.split(", ")) <= _PLAIN:
            rates[run.target].append(run.decode_tps)
    return {Target.recorded(target): statistics.median(each) for target, each in rates.items()}


@dataclass(frozen=True)
class Outlook:
    """A forecast for one model on this machine: its download size, how it would run, and how fast."""

    model: str
    about: str
    parameters: int | None
    download_bytes: int | None
    option: Option | None
    """The option that `auto` would choose, or else one that needs an install or more memory. None if there is none."""
    speed: ExpectedSpeed | None


class ModelGuide:
    """`engine.guide`: the outlook of the recommended models, and of those that a search of the Hub finds."""

    def __init__(self, placer: Placer, history: History) -> None:
        self._placer, self._history = placer, history
        self._bandwidth: float | None = None
        self._measuring = threading.Lock()

    def recommended(self) -> list[Outlook]:
        """Returns the outlook of each recommended model, with no use of the network."""
        return self._outlooks(recommended())

    def search(self, words: str) -> list[Outlook]:
        return self._outlooks(search_hub(words))

    def speeds(self, model: str) -> dict[Target, ExpectedSpeed]:
        """Returns the expected speed of each way in which a model that has been looked up can run here."""
        if (source := self._known(model)) is None:
            return {}
        speeds = Speeds(self._history, self._known, self._measure_bandwidth)
        usable = (option.target for option in self._placer.options(source) if not option.problem)
        return {target: speed for target in usable if (speed := speeds.of(source, target))}

    def _outlooks(self, listings: list[Listing]) -> list[Outlook]:
        speeds, outlooks = Speeds(self._history, self._known, self._measure_bandwidth), []
        for each in listings:
            source = each.source
            option = _best(source.name, self._placer.options(source))
            speed = speeds.of(source, option.target) if option and option.fits else None
            outlooks.append(Outlook(source.name, each.about, source.parameters, each.download_bytes, option, speed))
        return outlooks

    def _measure_bandwidth(self) -> float | None:
        """Measures the memory bandwidth once, and only while the CPU is idle, since other work would distort it."""
        with self._measuring:
            if self._bandwidth is None and psutil.cpu_percent(0.1) < BUSY_PERCENT:
                self._bandwidth = measure_bandwidth()
            return self._bandwidth

    def _known(self, model: str) -> Source | None:
        try:
            return self._placer.offline_library.find(model)
        except (TokenpaceError, OSError):
            log.debug("A model is no longer on this machine", exc_info=True)
            return None


def _best(model: str, options: list[Option]) -> Option | None:
    try:
        return choose(Target(model), options)
    except TokenpaceError:
        log.debug("%s cannot run here", model, exc_info=True)
        if installable := next((option for option in options if option.install and option.fits is not False), None):
            return installable
        too_large = [option for option in options if not option.unavailable and option.fits is False]
        return min(too_large, key=lambda option: option.memory_bytes or 0, default=None)
