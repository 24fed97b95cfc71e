"""The rows of a benchmark, and the result that a row's repeats on one workload add up to."""

from dataclasses import dataclass, field

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.notices import Notice, by_severity
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.statistics import Summary, summarize
from tokenpace.engine.grid.gateway import PreparedTarget, ResolvedTarget
from tokenpace.engine.measures import bandwidth
from tokenpace.engine.measures.latency import FIGURES, Timing, mean_of_known
from tokenpace.engine.measures.memory import Footprint
from tokenpace.engine.studies.bench.results import BenchResult
from tokenpace.engine.studies.bench.workloads import Workload

MAX_NOTICES = 5


@dataclass(eq=False)
class BenchRow:
    """A target at one thread count."""

    resolved: ResolvedTarget
    threads: int | None
    group: int = 0
    cold_run: Run | None = None

    @property
    def prepared(self) -> PreparedTarget:
        assert isinstance(self.resolved, PreparedTarget)
        return self.resolved


@dataclass(eq=False)
class BenchSeries:
    """The repeats of one row on one workload, at one concurrency."""

    row: BenchRow
    workload: Workload
    concurrency: int
    requests: list[Request] = field(default_factory=list)
    repeats: list[Timing] = field(default_factory=list)
    uncounted: list[Run] = field(default_factory=list)
    error: TokenpaceError | None = None
    footprint: Footprint = field(default_factory=lambda: Footprint(None))

    @property
    def runs(self) -> list[Run]:
        return [run for timing in self.repeats for run in timing.runs]

    def result(self, bytes_per_s: float | None) -> BenchResult:
        runs, source, cold, read = self.runs, self.row.resolved.source, self.row.cold_run, None
        samples = {name: [timing.mean(name) for timing in self.repeats] for name in FIGURES}
        figures = {
            name: summarize(samples[name], [v for t in self.repeats for v in t.values(name)]) for name in FIGURES
        }
        speculative, speed = bool(self.workload.requests[0].settings.speculate), figures["decode_tps"].median
        if source and self.concurrency == 1 and not speculative:  # else one reading of the weights gives several tokens
            read = mean_of_known(bandwidth.bytes_per_token(source, run) for run in runs)
        flags = self._flags(figures, speculative)
        explained = [Notice(text, flag.replace(" ", "_")) for flag, text in flags.items() if text]
        others = by_severity([*self.workload.warnings, *(warning for run in runs for warning in run.warnings)])
        return BenchResult(
            target=str(self.row.resolved.target),
            workload=self.workload.name,
            threads=self.row.threads,
            concurrency=self.concurrency,
            repeats=len(self.repeats),
            prompt_tokens=mean_of_known(run.prompt_tokens for run in runs),
            completion_tokens=mean_of_known(run.completion_tokens for run in runs),
            **figures,
            peak_memory_bytes=self.footprint.bytes,
            bytes_per_token=round(read) if read else None,
            bandwidth_share=speed * read / bytes_per_s if speed and read and bytes_per_s else None,
            load_s=cold.load_s if cold else None,
            speculative=speculative,
            busy_repeats=sum(timing.busy for timing in self.repeats),
            flags=list(flags),
            warnings=by_severity([*explained, *others[:MAX_NOTICES]]),
            error=str(self.error) if self.error else None,
            group=self.row.group,
            samples=samples,
            runs=runs,
            cold_run=cold,
            uncounted_runs=list(self.uncounted),
        )

    def _flags(self, figures: dict[str, Summary], speculative: bool) -> dict[str, str]:
        """Returns each flag that applies, with a sentence if it needs one."""
        flags, runs, threads = {}, self.runs, self.row.threads
        if unsteady := [f"{FIGURES[name].lower()} by {s.variation:.0%}" for name, s in figures.items() if s.unsteady]:
            flags["unsteady"] = f"The repeats vary by over 20%: {', '.join(unsteady[:4])}."
        if busy := sum(timing.busy for timing in self.repeats):
            flags["busy machine"] = f"Other work took the processor in {busy} of {len(self.repeats)} repeats."
        if speculative:
            proposals = [run.speculation for run in runs if run.speculation]
            proposed, accepted = sum(p.guessed for p in proposals), sum(p.accepted for p in proposals)
            flags["speculative"] = f"Speculative decoding was on: {accepted:,} of {proposed:,} proposals were accepted."
        if threads and runs and (used := runs[0].runtime.threads) not in (None, threads):
            flags["fewer threads"] = f"The backend used {used} threads, not {threads}."
        if self.row.resolved.remote:
            flags["includes the network"] = ""
        for notice in self.footprint.notices:
            flags["memory unknown"] = notice
        if any(run.counts_estimated for run in runs):
            flags["estimated counts"] = ""
        if cached := max((run.cached_tokens for run in runs), default=0):
            flags["cached"] = f"The server reused up to {cached:,} tokens of a prompt."
        asked = (self.workload.prompt_tokens, self.workload.requests[0].settings.max_tokens)
        real = next((got for run in runs if (got := (run.prompt_tokens, run.completion_tokens)) != asked), None)
        if self.workload.prompt_tokens and real:
            flags["inexact"] = f"The lengths came out as {real[0]}x{real[1]}."
        return flags
