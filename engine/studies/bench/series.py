"""The repeats of one contender on one workload, and the result that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.statistics import Summary, summarize
from tokenpace.engine.studies.bench.bandwidth import bytes_per_token
from tokenpace.engine.studies.bench.contenders import Contender
from tokenpace.engine.studies.bench.findings import FIGURES, BenchResult
from tokenpace.engine.studies.bench.load import latency_s
from tokenpace.engine.studies.bench.workloads import Workload
from tokenpace.engine.studies.footprint import Footprint

MAX_WARNINGS = 5


@dataclass(frozen=True)
class BenchStep:
    """Every prompt of a workload, once."""

    runs: list[Run]
    seconds: float
    busy: bool

    def figure(self, name: str) -> float | None:
        """The mean over the prompts, so that repeats differ by noise and not by prompt."""
        if name == "throughput_tps":
            return sum(run.completion_tokens for run in self.runs) / self.seconds if self.seconds else None
        return _mean(_each_request(self.runs, name))


@dataclass(eq=False)
class BenchSeries:
    contender: Contender
    workload: Workload
    concurrency: int
    group: int
    requests: list[Request] = field(default_factory=list)
    repeats: list[BenchStep] = field(default_factory=list)
    uncounted: list[Run] = field(default_factory=list)
    error: TokenpaceError | None = None
    request_s: float | None = None
    """What a request took in the last step, for the time left."""
    footprint: Footprint | None = None

    @property
    def size(self) -> int:
        return max(len(self.requests), self.concurrency)

    def result(self, bandwidth: float | None) -> BenchResult:
        runs = [run for step in self.repeats for run in step.runs]
        samples = {name: [step.figure(name) for step in self.repeats] for name in FIGURES}
        figures = {name: summarize(values, _each_request(runs, name)) for name, values in samples.items()}
        speculative = bool(self.workload.requests[0].settings.speculate)
        placed, cold, read = self.contender.placed, self.contender.cold_run, None
        if placed and self.concurrency == 1 and not speculative:  # else one reading of the weights gives several tokens
            read = _mean(bytes_per_token(placed.ready.source, run) for run in runs)
        speed = figures["decode_tps"].median
        flags = self._flags(runs, figures, speculative)
        notes = dict.fromkeys([*self.workload.warnings, *(warning for run in runs for warning in run.warnings)])
        return BenchResult(
            target=str(self.contender.target),
            workload=self.workload.name,
            threads=self.contender.threads,
            concurrency=self.concurrency,
            repeats=len(self.repeats),
            prompt_tokens=_mean(run.prompt_tokens for run in runs),
            completion_tokens=_mean(run.completion_tokens for run in runs),
            **figures,
            peak_memory_bytes=self.footprint.bytes if self.footprint else None,
            bytes_per_token=round(read) if read else None,
            bandwidth_share=speed * read / bandwidth if speed and read and bandwidth else None,
            load_s=cold.load_s if cold else None,
            speculative=speculative,
            busy_repeats=sum(step.busy for step in self.repeats),
            flags=list(flags),
            warnings=[*filter(None, flags.values()), *list(notes)[:MAX_WARNINGS]],
            error=str(self.error) if self.error else None,
            group=self.group,
            samples=samples,
            runs=runs,
            cold_run=cold,
            uncounted_runs=list(self.uncounted),
        )

    def _flags(self, runs: list[Run], figures: dict[str, Summary], speculative: bool) -> dict[str, str]:
        """Each flag that applies, with what it means if that needs saying."""
        flags = {}
        if unsteady := [f"{FIGURES[name].lower()} by {s.variation:.0%}" for name, s in figures.items() if s.unsteady]:
            flags["unsteady"] = f"The repeats vary by over 20%: {', '.join(unsteady[:4])}."
        if busy := sum(step.busy for step in self.repeats):
            flags["busy machine"] = f"Other work took the processor in {busy} of {len(self.repeats)} repeats."
        if speculative:
            guesses = [run.speculation for run in runs if run.speculation]
            guessed, accepted = sum(g.guessed for g in guesses), sum(g.accepted for g in guesses)
            flags["speculative"] = f"Speculation was on: {accepted:,} of {guessed:,} guessed tokens were accepted."
        threads = self.contender.threads
        if threads and runs and (used := runs[0].runtime.threads) not in (None, threads):
            flags["fewer threads"] = f"The backend used {used} threads, not {threads}."
        if self.contender.target.remote:
            flags["includes the network"] = ""
        elif self.footprint and self.footprint.problem:
            flags["memory unknown"] = f"Its memory could not be measured: {self.footprint.problem}"
        if any(run.counts_estimated for run in runs):
            flags["estimated counts"] = ""
        if cached := max((run.cached_tokens for run in runs), default=0):
            flags["cached"] = f"The server reused up to {cached:,} tokens of a prompt."
        asked = (self.workload.prompt_tokens, self.workload.requests[0].settings.max_tokens)
        real = next((got for run in runs if (got := (run.prompt_tokens, run.completion_tokens)) != asked), None)
        if self.workload.prompt_tokens and real:
            flags["inexact"] = f"The lengths came out as {real[0]}x{real[1]}."
        return flags


def _each_request(runs: list[Run], figure: str) -> list[float | None]:
    if figure == "throughput_tps":  # only a whole repeat has one
        return []
    return [latency_s(run) if figure == "latency_s" else getattr(run, figure) for run in runs]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
