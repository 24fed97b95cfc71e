"""What a benchmark asks for, and what it found. `tokenpace bench --json` prints its BenchResults."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from tokenpace.engine.analysis.baseline import DEFAULT_TOLERANCE, SeriesName, SpeedBaseline
from tokenpace.engine.analysis.significance import slowdown
from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.statistics import MIN_REPEATS, Interval, Ratio, Summary
from tokenpace.engine.core.units import count, format_rate, format_seconds
from tokenpace.engine.core.validation import Text, one_as_tuple
from tokenpace.engine.measures.latency import FIGURES
from tokenpace.engine.studies.prompts import OwnPrompts

DEFAULT_WORKLOAD = "chat"
DEFAULT_REPEATS = 10
_CLAIMS = {"decode_tps": "decodes", "throughput_tps": "serves", "ttft_s": "starts", "latency_s": "answers"}
_BUSY = " The machine was busy, so try it again."


class Benchmark(OwnPrompts):
    """Every target runs every workload at every thread count and concurrency. Own prompts are one more workload."""

    targets: tuple[TargetText, ...] = Field(max_length=64)
    workloads: tuple[Text, ...] = Field(default=(), max_length=64)
    """Presets' names, or exact lengths: 512x128, and 128,512,2048x64 for a sweep. By default, `chat`."""
    repeats: int = Field(default=DEFAULT_REPEATS, ge=1, le=1000)
    threads: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field(default=(), max_length=64)
    concurrency: tuple[Annotated[int, Field(ge=1, le=256)], ...] = Field(default=(1,), max_length=64)
    settings: Settings = Field(default_factory=Settings)
    """These settings override those of a workload, but never an exact length."""
    system: Text | None = None
    template: Text | None = None
    tokenizer: Text | None = None
    owner: Text | None = None
    pause_s: float = Field(default=0.0, ge=0, le=3600)
    """A pause before each timed step, in which a screen can be redrawn or a laptop can cool."""
    baseline: Path | None = None
    """An earlier benchmark's JSON. The result then says which figures have regressed."""
    tolerance: float = Field(default=DEFAULT_TOLERANCE, ge=0, lt=1000)
    """The slowdown from the baseline that still passes, in percent."""

    _several = field_validator("targets", "workloads", "threads", "concurrency", mode="before")(one_as_tuple)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.targets:
            raise ValueError("Name at least one target")
        if not self.concurrency:
            raise ValueError("Name at least one concurrency, such as 1")
        if self.baseline and self.repeats < MIN_REPEATS:
            raise ValueError(f"Comparing with a baseline takes {MIN_REPEATS} repeats or more")
        if self.baseline is None and self.tolerance != DEFAULT_TOLERANCE:
            raise ValueError("A tolerance applies to a baseline. Name one, or leave it out")
        self.check_prompts()
        return self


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
    warnings: list[Notice]
    error: str | None
    group: int
    """Results in the same group were loaded together, and their repeats were interleaved."""
    samples: dict[str, list[float | None]]
    """Each figure's value in each repeat."""
    runs: list[Run]
    cold_run: Run | None
    uncounted_runs: list[Run]

    @property
    def name(self) -> SeriesName:
        return self.target, self.workload, self.threads, self.concurrency

    @property
    def label(self) -> str:
        return self.named(None)

    def named(self, palette: Palette | None) -> str:
        """Returns the target and its thread count, with the target's short name if there is a palette."""
        threads = f", {count(self.threads, 'thread')}" if self.threads else ""
        return (palette.name(self.target) if palette else self.target) + threads

    @property
    def case(self) -> str:
        return self.workload + (f", {self.concurrency} at once" if self.concurrency > 1 else "")

    @property
    def judged_figures(self) -> tuple[str, str]:
        return ("decode_tps", "ttft_s") if self.concurrency == 1 else ("throughput_tps", "latency_s")


@dataclass(frozen=True)
class SpeedComparison:
    """The result that looks best in one figure, against another on the same workload."""

    case: str
    figure: str
    best: str
    other: str
    ratio: Ratio
    """How many times as fast the best is. It has no interval if the repeats are too few."""
    alternated: bool
    busy: bool

    @property
    def faster(self) -> bool:
        """Whether the difference is more than chance."""
        return self.ratio.supported and self.ratio.value > 1

    def __str__(self) -> str:
        on, figure = f"On {self.case}", FIGURES[self.figure].lower()
        if self.ratio.interval is None:
            return f"{on}: too few repeats to compare {self.best} and {self.other} in {figure}."
        interval = " to ".join(f"{end:.2f}" if end < 1000 else "over 1000" for end in self.ratio.interval)
        if not self.faster:
            return f"{on}: no clear difference in {figure} between {self.best} and {self.other} (ratio {interval})."
        doubts = "" if self.alternated else " They could not take turns, so the machine's drift is part of this."
        doubts += _BUSY if self.busy else ""
        claim = f"{_CLAIMS[self.figure]} {self.ratio.value:.2f} times as fast as"
        return f"{on}: {self.best} {claim} {self.other} ({interval}).{doubts}"


@dataclass(frozen=True)
class SpeedChange:
    """One figure against the same figure in a baseline."""

    label: str
    case: str
    figure: str
    slowdown: float
    """How many times as long the same work takes as in the baseline."""
    interval: Interval | None
    """This is None if the repeats are too few."""
    regressed: bool
    busy: bool
    in_doubt: bool = False
    """Whether the figure looks slower, but the repeats vary too much to tell. A CI gate must not pass then."""

    def __str__(self) -> str:
        what = f"{self.label} on {self.case}: {FIGURES[self.figure].lower()}"
        if self.interval is None:
            return f"{what} has too few repeats to compare."
        low, high = self.interval
        found = f"{self.slowdown:.2f} times as long as in the baseline ({low:.2f} to {high:.2f})"
        doubt = _BUSY if self.busy else ""
        return f"{what} has regressed, to {found}.{doubt}" if self.regressed else f"{what} takes {found}."


@dataclass(frozen=True)
class BenchReport:
    results: list[BenchResult]
    bandwidth_bytes_per_s: float | None
    complete: bool
    """False while the benchmark runs, after a cancel, and if a target failed."""
    changes: list[SpeedChange] = field(default_factory=list)
    """Each figure against the baseline, if there is one."""
    warnings: list[Notice] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return self.conclusion.exit_status

    @property
    def conclusion(self) -> Verdict:
        """The verdict, which never recommends a model, since speed says nothing of what a model can do."""
        palette = Palette(result.target for result in self.results)
        found = sorted(self.comparisons(palette), key=lambda comparison: not comparison.faster)
        lines = [str(each) for each in found if each.case == found[0].case][:4]
        if not lines and (timed := next((result for result in self.results if result.repeats), None)):
            speed, first = format_rate(timed.decode_tps.median), format_seconds(timed.ttft_s.median)
            lines = [f"On {timed.case}: {timed.named(palette)} decodes {speed}, with the first token after {first}."]
        if not self.complete or any(result.error for result in self.results):
            failed = [f"{r.named(palette)} on {r.case}: {r.error}" for r in self.results if r.error][:3]
            headline = "Some targets did not finish." if failed else "Not every repeat has been timed."
            return Verdict("incomplete", headline, (*failed, *lines))
        if regressed := [str(change) for change in self.changes if change.regressed]:
            return Verdict("reject", "This is slower than the baseline.", tuple(regressed))
        if doubts := tuple(str(change) for change in self.changes if change.in_doubt):
            headline = "No verdict: this looks slower than the baseline, but the times vary too much to tell."
            return Verdict("incomplete", headline, doubts, ("Use more repeats, or a quieter machine.",))
        if self.changes:
            return Verdict("measured", "Nothing is clearly slower than the baseline.", tuple(lines))
        return Verdict("measured", lines[0], tuple(lines[1:]))

    def comparisons(self, palette: Palette | None = None) -> list[SpeedComparison]:
        """Compares the best result with each other result, for every workload and figure."""
        found = []
        for case, figure in dict.fromkeys((r.case, figure) for r in self.results for figure in r.judged_figures):
            rivals = [result for result in self.results if result.case == case and any(result.samples[figure])]
            ranked = sorted(rivals, key=lambda result: getattr(result, figure).mean, reverse=figure.endswith("_tps"))
            for other in ranked[1:]:
                best, pairs = ranked[0], math.comb(len(rivals), 2)
                alternated, busy = best.group == other.group, bool(best.busy_repeats or other.busy_repeats)
                ratio = slowdown(figure, other.samples[figure], best.samples[figure], alternated, pairs)
                names = best.named(palette), other.named(palette)
                found.append(SpeedComparison(case, figure, *names, ratio, alternated, busy))
        return found

    def against(self, baseline: str | os.PathLike[str], tolerance: float = DEFAULT_TOLERANCE) -> list[SpeedChange]:
        """Returns how each figure has changed since an earlier benchmark's JSON. `tolerance` is in percent."""
        return self.changes_from(SpeedBaseline(Path(baseline), tolerance, (result.name for result in self.results)))

    def changes_from(self, baseline: SpeedBaseline) -> list[SpeedChange]:
        compared = [
            (result, figure)
            for result in self.results
            for figure in result.judged_figures
            if any(baseline.samples.get(result.name, {}).get(figure, [])) and any(result.samples[figure])
        ]
        changes = []
        for result, figure in compared:
            before = baseline.samples[result.name][figure]
            ratio = slowdown(figure, result.samples[figure], before, comparisons=len(compared))
            is_slower = ratio.value > baseline.allowed_slowdown
            change = SpeedChange(
                result.label,
                result.case,
                figure,
                ratio.value,
                ratio.interval,
                regressed=is_slower and ratio.supported,
                busy=bool(result.busy_repeats),
                in_doubt=is_slower and ratio.interval is None,
            )
            changes.append(change)
        return changes

    def export(self, path: str | os.PathLike[str], *, palette: Palette | None = None) -> None:
        """Writes every run to a .csv or .jsonl file, or the report to a .md or .html file."""
        from tokenpace.ui.report.files import export

        export(self, Path(path), palette)
