"""A benchmark prepares every target, loads and warms each, and then interleaves their repeats.

A resumed benchmark starts its timing again, since repeats that are hours apart are not comparable.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from tokenpace.engine.analysis.baseline import SpeedBaseline
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.notices import Notice, by_severity
from tokenpace.engine.core.policy import BENCH, LOAD, WARM_UP
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.statistics import Summary, summarize
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import count
from tokenpace.engine.grid.cache import Cache
from tokenpace.engine.grid.gateway import Gateway, PreparedTarget, ResolvedTarget
from tokenpace.engine.grid.sending import Dialogue, isolated, send, with_own_defaults
from tokenpace.engine.measures import bandwidth
from tokenpace.engine.measures.latency import FIGURES, Timing, mean_of_known, numbered, time_requests
from tokenpace.engine.measures.memory import Footprint, measure_footprint
from tokenpace.engine.studies.bench.records import Benchmark, BenchReport, BenchResult
from tokenpace.engine.studies.bench.workloads import Workload, resolve_workloads
from tokenpace.engine.studies.kind import Publish, StudyKind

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

    def fail(self, error: TokenpaceError) -> None:
        self.error = error

    @property
    def runs(self) -> list[Run]:
        return [run for timing in self.repeats for run in timing.runs]

    def result(self, bytes_per_s: float | None) -> BenchResult:
        runs, source, cold, read = self.runs, self.row.resolved.source, self.row.cold_run, None
        samples = {name: [timing.mean(name) for timing in self.repeats] for name in FIGURES}
        figures = {f: summarize(samples[f], [value for t in self.repeats for value in t.values(f)]) for f in FIGURES}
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
        real = next((got for got in ((r.prompt_tokens, r.completion_tokens) for r in runs) if got != asked), None)
        if self.workload.prompt_tokens and real:
            flags["inexact"] = f"The lengths came out as {real[0]}x{real[1]}."
        return flags


class Bench:
    """Times every target on every workload. The constructor checks the targets, the workloads and the baseline."""

    def __init__(self, job: Job, gateway: Gateway, spec: Benchmark, publish: Publish[BenchReport]) -> None:
        self._job, self._gateway, self._spec, self._publish = job, gateway, spec, publish
        workloads = resolve_workloads(spec, gateway.presets)
        targets = {resolved.target: resolved for resolved in map(gateway.resolve, spec.targets)}
        if spec.threads and not any(target.traits.is_cpu for target in targets):
            raise InputError("A thread count applies only to targets on this machine's CPU.", field="threads")
        self._rows = [
            BenchRow(resolved, threads if target.traits.is_cpu else None)
            for place, threads in enumerate(sorted(set(spec.threads)) or [None])
            for target, resolved in targets.items()
            if target.traits.is_cpu or not place
        ]
        grid = itertools.product(workloads, sorted(set(spec.concurrency)), self._rows)
        self._series = [BenchSeries(row, workload, concurrency) for workload, concurrency, row in grid]
        self._results = {series: series.result(None) for series in self._series}
        names = [result.name for result in self._results.values()]
        self._baseline = SpeedBaseline(spec.baseline, spec.tolerance, names) if spec.baseline else None
        self._bandwidth: float | None = None

    def run(self) -> None:
        """Times everything, and also measures the memory bandwidth and each target's peak memory."""
        groups = self._prepare()
        self._measure_bandwidth()
        self._take_turns(groups)
        self._measure_bandwidth()  # again, since a machine's speed drifts and the limit must be its best
        self._do(self._measure_memory, self._series)
        results = [series.result(self._bandwidth) for series in self._series]
        report = BenchReport(results, self._bandwidth, not any(result.error for result in results))
        if baseline := self._baseline:
            absent = (f"{r.label} on {r.case}" for r in results if r.name not in baseline.samples)
            warnings = [Notice(f"The baseline does not have {name}.", "not_in_baseline") for name in absent]
            report = replace(report, changes=report.changes_from(baseline), warnings=warnings)
        self._publish(report)

    def time(self) -> list[BenchResult]:
        """Times everything, without measuring the memory bandwidth or peak memory."""
        self._take_turns(self._prepare())
        return list(self._results.values())

    def _do(self, step: Callable[[BenchSeries], None], each: Iterable[BenchSeries]) -> None:
        """Does a step for each series that has not failed, and publishes it. A failure ends only its own series."""
        for series in (series for series in each if not series.error):
            try:
                with isolated(series.fail):
                    step(series)
            finally:
                self._results[series] = series.result(self._bandwidth)
                self._publish(BenchReport(list(self._results.values()), self._bandwidth, False))

    def _prepare(self) -> list[list[BenchRow]]:
        """Converts everything before any timing, and returns the groups of rows that can stay loaded together."""
        self._do(self._fetch, self._series)

        def fits(group: list[BenchRow], row: BenchRow) -> bool:  # a target is loaded with one thread count at a time
            alone = all(other.resolved.target != row.resolved.target for other in group)
            return alone and self._gateway.fit_together(each.prepared for each in (*group, row))

        groups: dict[int, list[BenchRow]] = {}
        for row in (row for row in self._rows if isinstance(row.resolved, PreparedTarget)):
            row.group = next((number for number, group in groups.items() if fits(group, row)), len(groups))
            groups.setdefault(row.group, []).append(row)
        return list(groups.values())

    def _fetch(self, series: BenchSeries) -> None:
        row, gateway, spec = series.row, self._gateway, self._spec
        if not isinstance(row.resolved, PreparedTarget):
            ready = gateway.prepare(self._job, row.resolved, spec.tokenizer)  # here `auto` may fall back
            exact = replace(ready, name=ready.exact_name)
            row.resolved = gateway.prepare(self._job, exact, spec.tokenizer, spec.settings.draft, row.threads)
        series.requests = series.workload.requests_for(row.prepared, row.threads)

    def _measure_bandwidth(self) -> None:
        if any(series.row.resolved.target.traits.is_cpu and not series.error for series in self._series):
            self._announce("load", "Measuring the memory bandwidth")
            self._bandwidth = max(self._bandwidth or 0, bandwidth.measure_bandwidth() or 0) or None

    def _measure_memory(self, series: BenchSeries) -> None:
        sizes = (longest_tokens(series.runs), series.concurrency, series.requests[:4])
        series.footprint = measure_footprint(self._job, series.row.prepared, Cache(self._gateway.home), *sizes)

    def _take_turns(self, groups: list[list[BenchRow]]) -> None:
        for group in groups:
            members = [series for series in self._series if series.row in group]
            self._do(self._warm_up, sorted(members, key=lambda series: group.index(series.row)))
            for repeat, start in itertools.product(range(self._spec.repeats), range(0, len(members), len(group))):
                rivals, first = members[start : start + len(group)], repeat % len(group)
                self._do(self._repeat, rivals[first:] + rivals[:first])  # each goes first in turn
        if (error := self._series[0].error) and not any(series.repeats for series in self._series):
            raise error

    def _warm_up(self, series: BenchSeries) -> None:
        row, follow_ups = series.row, series.workload.follow_ups
        is_first = row.cold_run is None
        if is_first:
            if self._gateway.may_evict:
                self._gateway.unload(row.resolved, even_if_in_use=True)
            self._announce("load", f"Loading {row.resolved.target}, and timing its first run")
            (row.cold_run,) = self._time(series, 1, 1).runs
            series.uncounted.clear()
        if any(follow_ups):  # later turns need the target's earlier replies, which are written once, untimed
            self._job.report("load", f"Letting {row.resolved.target} answer the chats' earlier turns")
            chats = send(self._job, row.prepared, map(Dialogue, series.requests, follow_ups), WARM_UP)
            series.requests = [request for chat in chats if chat.last_run() for request, _ in chat.turns]
        if not is_first or series.concurrency > 1:
            self._announce("load", f"Warming up {row.resolved.target} on {series.workload.name}")
            self._time(series, series.concurrency, series.concurrency)

    def _repeat(self, series: BenchSeries) -> None:
        result, repeat = self._results[series], len(series.repeats) + 1
        self._announce("bench", f"Repeat {repeat} of {self._spec.repeats}: {result.case} on {result.label}")
        for _ in range(2):  # other work may have unloaded the model, or the backend may have had to compile
            timing = self._time(series, max(len(series.requests), series.concurrency), series.concurrency)
            if not any(run.cold for run in timing.runs):
                series.repeats.append(timing)
                del series.uncounted[-len(timing.runs) :]
                return
        raise ModelError("Other work keeps unloading this model. Let that work end, or raise the memory budget.")

    def _time(self, series: BenchSeries, size: int, users: int) -> Timing:
        """Times `size` requests. Their runs go into `uncounted`, and `_repeat` removes them if the repeat counts."""
        requests = list(itertools.islice(itertools.cycle(series.requests), size))
        if series.row.resolved.target.remote:  # a server's prompt cache cannot be turned off from here
            requests = list(map(numbered, requests))
        policy = with_own_defaults(BENCH if users == 1 else LOAD, self._spec.settings)
        return time_requests(self._job, series.row.prepared, requests, users, policy, series.uncounted.append)

    def _announce(self, stage: str, message: str) -> None:
        done = [len(series.repeats) / self._spec.repeats for series in self._series if not series.error]
        self._job.report(stage, message, mean_of_known(done))
        self._job.cancelled.wait(self._spec.pause_s)
        self._job.check_cancelled()


def longest_tokens(runs: list[Run]) -> int:
    return max((run.prompt_tokens + run.completion_tokens for run in runs), default=0)


BENCH_STUDY = StudyKind(
    name="bench",
    request=Benchmark,
    result=BenchReport,
    activity="a benchmark",
    title=lambda request: ", ".join(map(short_name, request.targets)),
    outcome=lambda report: count(sum(result.repeats for result in report.results), "timed repeat"),
    prepare=lambda request, context: Bench(context.job, context.gateway, request, context.publish).run,
    timed=True,
)
