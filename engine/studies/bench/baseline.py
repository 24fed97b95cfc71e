"""A benchmark against an earlier one: what has become slower."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, NonNegativeFloat, TypeAdapter, ValidationError

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_text
from tokenpace.engine.core.statistics import MIN_REPEATS, Interval
from tokenpace.engine.studies.bench.findings import FIGURES, BenchFindings, BenchResult, compare_samples

DEFAULT_TOLERANCE = 5.0
"""In percent. A machine's speed drifts from day to day, which the repeats of one day cannot show."""


class _Earlier(BaseModel, allow_inf_nan=False):
    """As much of a BenchResult's JSON as is compared."""

    target: str
    workload: str
    threads: int | None
    concurrency: int
    samples: dict[str, list[NonNegativeFloat | None]]


@dataclass(frozen=True)
class SpeedChange:
    label: str
    case: str
    figure: str
    slowdown: float
    """How many times as long the same work now takes."""
    interval: Interval | None
    """None when there are too few repeats to tell."""
    regressed: bool
    busy: bool

    def __str__(self) -> str:
        what = f"{self.label} on {self.case}: {FIGURES[self.figure].lower()}"
        if self.interval is None:
            return f"{what} has too few repeats to compare."
        low, high = self.interval
        found = f"{self.slowdown:.2f} times as long as in the baseline ({low:.2f} to {high:.2f})"
        if not self.regressed:
            return f"{what} has not regressed, at {found}."
        return f"{what} has regressed, to {found}." + (" The machine was busy, so try it again." if self.busy else "")


class Baseline:
    def __init__(self, path: Path, tolerance: float = DEFAULT_TOLERANCE) -> None:
        if not 0 <= tolerance < 1000:
            raise InputError(f"The tolerance is a percentage from 0 up, such as 5, not {tolerance:g}.")
        try:
            results = TypeAdapter(list[_Earlier]).validate_json(read_text(path))
        except ValidationError as error:
            raise InputError(f"{path} is not a benchmark's result. Save one with bench --json.") from error
        self._path, self._tolerance = path, tolerance
        self._samples = {_identity(result): result.samples for result in results}
        if not any(len(values) >= MIN_REPEATS for samples in self._samples.values() for values in samples.values()):
            raise InputError(f"{path} has too few repeats to compare with. Make it again with {MIN_REPEATS} or more.")

    def missing(self, findings: BenchFindings) -> list[BenchResult]:
        """The results that it has nothing to compare with."""
        return [result for result in findings.results if _identity(result) not in self._samples]

    def changes(self, findings: BenchFindings) -> list[SpeedChange]:
        compared = [
            (result, figure, earlier)
            for result in findings.results
            for figure in result.judged_figures
            if any(earlier := self._samples.get(_identity(result), {}).get(figure, [])) and any(result.samples[figure])
        ]
        if not compared:
            held = "; ".join(f"{target} on {workload}" for target, workload, *_ in list(self._samples)[:4])
            raise InputError(f"{self._path} has none of these targets and workloads. It has {held}.")
        return [self._change(*entry, comparisons=len(compared)) for entry in compared]

    def _change(self, result: BenchResult, figure: str, earlier: list[float | None], comparisons: int) -> SpeedChange:
        now = result.samples[figure]
        above, below = (now, earlier) if figure.endswith("_s") else (earlier, now)
        found = compare_samples(above, below, paired=False, pairs=comparisons)
        regressed = found.supported and found.value > 1 + self._tolerance / 100
        busy = bool(result.busy_repeats)
        return SpeedChange(result.label, result.case, figure, found.value, found.interval, regressed, busy)


def _identity(result: BenchResult | _Earlier) -> tuple[str, str, int | None, int]:
    return result.target, result.workload, result.threads, result.concurrency
