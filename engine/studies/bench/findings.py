"""What a benchmark finds. docs/benchmarks.md defines every field."""

import math
from dataclasses import dataclass

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.statistics import CONFIDENCE, MIN_REPEATS, Interval, Ratio, Summary, ratio
from tokenpace.engine.core.units import count

WIDEST_USEFUL = 4
"""An interval that reaches from half as fast to twice as fast only says that more repeats are needed."""
FIGURES = {
    "ttft_s": "First token",
    "total_s": "Total time",
    "prefill_tps": "Prefill",
    "decode_tps": "Decode",
    "latency_s": "Latency",
    "throughput_tps": "Throughput",
}


@dataclass(frozen=True)
class BenchResult:
    """One target on one workload, at one thread count and one concurrency."""

    target: str
    workload: str
    threads: int | None
    concurrency: int
    repeats: int
    prompt_tokens: float | None
    completion_tokens: float | None
    ttft_s: Summary
    total_s: Summary
    prefill_tps: Summary
    decode_tps: Summary
    latency_s: Summary
    throughput_tps: Summary
    peak_memory_bytes: int | None
    bytes_per_token: int | None
    bandwidth_share: float | None
    load_s: float | None
    speculative: bool
    busy_repeats: int
    flags: list[str]
    warnings: list[str]
    error: str | None
    group: int
    """Results with the same group took turns."""
    samples: dict[str, list[float | None]]
    """Each figure, repeat by repeat."""
    runs: list[Run]
    cold_run: Run | None
    uncounted_runs: list[Run]

    @property
    def label(self) -> str:
        return self.target + (f", {count(self.threads, 'thread')}" if self.threads else "")

    def named(self, palette: Palette | None) -> str:
        """The label, with the target's short name if there is a palette."""
        return palette.name(self.target) + self.label.removeprefix(self.target) if palette else self.label

    @property
    def case(self) -> str:
        return self.workload + (f", {self.concurrency} at once" if self.concurrency > 1 else "")

    @property
    def judged_figures(self) -> tuple[str, str]:
        return ("decode_tps", "ttft_s") if self.concurrency == 1 else ("throughput_tps", "latency_s")


@dataclass(frozen=True)
class SpeedVerdict:
    """The result that looks best on one figure, against another."""

    case: str
    figure: str
    best: str
    other: str
    times: float
    interval: Interval | None
    """None when there are too few repeats."""
    faster: bool
    """Whether the data supports it."""
    alternated: bool
    busy: bool


@dataclass(frozen=True)
class BenchFindings:
    results: list[BenchResult]
    bandwidth_bytes_per_s: float | None
    complete: bool
    """False while it runs, and after a cancel."""

    def verdicts(self) -> list[SpeedVerdict]:
        cases: dict[str, list[BenchResult]] = {}
        for result in self.results:
            cases.setdefault(result.case, []).append(result)
        return [
            verdict
            for results in cases.values()
            for figure in results[0].judged_figures
            for verdict in _judge([result for result in results if getattr(result, figure).median], figure)
        ]


def compare_samples(a: list[float | None], b: list[float | None], paired: bool, pairs: int) -> Ratio:
    """Picking the best of several is looking at every pair, so the interval widens with their number."""
    confidence = 1 - (1 - CONFIDENCE) / pairs
    both = [(x, y) for x, y in zip(a, b, strict=False) if x and y]
    paired = paired and bool(both)
    xs, ys = zip(*both, strict=True) if paired else (tuple(filter(None, a)), tuple(filter(None, b)))
    found = ratio(xs, ys, paired=paired, confidence=confidence)
    if found.interval is None or min(len(xs), len(ys)) < MIN_REPEATS:
        return Ratio(found.value, None)
    low, high = found.interval
    return found if found.supported or high / low < WIDEST_USEFUL else Ratio(found.value, None)


def _judge(results: list[BenchResult], figure: str) -> list[SpeedVerdict]:
    is_time, pairs = figure.endswith("_s"), math.comb(len(results), 2)
    ranked = sorted(results, key=lambda result: getattr(result, figure).mean, reverse=not is_time)
    verdicts = []
    for other in ranked[1:]:
        best, alternated = ranked[0], ranked[0].group == other.group
        above, below = (other, best) if is_time else (best, other)
        found = compare_samples(above.samples[figure], below.samples[figure], alternated, pairs)
        faster, busy = found.supported and found.value > 1, bool(best.busy_repeats or other.busy_repeats)
        verdicts.append(
            SpeedVerdict(
                best.case, figure, best.label, other.label, found.value, found.interval, faster, alternated, busy
            )
        )
    return verdicts
