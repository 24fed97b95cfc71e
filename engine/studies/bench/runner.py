"""Runs a benchmark: prepares every target, loads and warms each, and then lets them take turns."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from tokenpace.engine.core.errors import Cancelled, InputError, ModelError, TokenpaceError
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.core.policy import BENCH, LOAD
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_duration
from tokenpace.engine.models.loading import import_backend
from tokenpace.engine.serving.manager import ModelManager
from tokenpace.engine.serving.router import Router
from tokenpace.engine.studies.bench import bandwidth
from tokenpace.engine.studies.bench.contenders import Contender, groups_that_fit
from tokenpace.engine.studies.bench.load import send_all
from tokenpace.engine.studies.bench.results import BenchReport, BenchResult
from tokenpace.engine.studies.bench.series import BenchSeries, BenchStep
from tokenpace.engine.studies.bench.spec import Benchmark
from tokenpace.engine.studies.bench.workloads import never_seen, resolve_workloads, with_later_turns
from tokenpace.engine.studies.footprint import longest_tokens, measure_footprint
from tokenpace.engine.studies.kind import Publish

log = logging.getLogger(__name__)


class BenchRunner:
    def __init__(
        self, router: Router, models: ModelManager, spec: Benchmark, job: Job, publish: Publish[BenchReport]
    ) -> None:
        self._router, self._clock, self._models = router, router.local.recorder.clock, models
        self._spec, self._job, self._publish = spec, job, publish
        self._results: dict[BenchSeries, BenchResult] = {}
        self._failures: dict[Target, TokenpaceError] = {}
        self._bandwidth: float | None = None
        self._workloads = resolve_workloads(spec, router.local.presets.load())
        self._named = self._check_targets()

    def run(self, speed_only: bool = False) -> None:
        spec = self._spec
        contenders = list(self._prepare())
        groups = groups_that_fit(contenders, self._router.local)
        group_of = {contender: number for number, group in enumerate(groups) for contender in group}
        cases = itertools.product(self._workloads, sorted(set(spec.concurrency)), contenders)
        everything = [BenchSeries(contender, workload, n, group_of[contender]) for workload, n, contender in cases]
        self._results = {series: series.result(None) for series in everything}
        for series in everything:
            with self._attempt(series):
                series.error = self._failures.get(series.contender.target)
                series.requests = [] if series.error else series.contender.requests(series.workload)
        with_bandwidth = not speed_only and any(s.contender.on_cpu and not s.error for s in everything)
        if with_bandwidth:
            self._measure_bandwidth()
        for number, group in enumerate(groups):
            self._run_group(group, [series for series in everything if series.group == number])
        if everything[0].error and not any(series.repeats for series in everything):
            raise everything[0].error
        if with_bandwidth:  # again, since a machine's speed drifts and this is to be a ceiling
            self._measure_bandwidth()
        for series in everything:
            if series.repeats and not speed_only:
                with self._attempt(series):
                    self._measure_memory(series)
        self._publish(BenchReport([series.result(self._bandwidth) for series in everything], self._bandwidth, True))

    def _check_targets(self) -> dict[str, Target]:
        """Before anything is converted."""
        spec = self._spec
        named = {name: self._router.check(name) for name in spec.targets}
        for name, target in named.items():
            if not target.remote:
                named[name] = self._models.check(target.model).choose(target.device, target.precision).target
        if spec.threads and not any(Contender(target, name).on_cpu for name, target in named.items()):
            raise InputError("A thread count applies only to targets on this machine's CPU, and there is none.")
        return named

    def _prepare(self) -> Iterator[Contender]:
        """Everything is converted before any timing."""
        spec, found = self._spec, dict[Target, Contender]()
        for name, target in self._named.items():
            placed = None
            try:
                placed = None if target.remote else self._router.local.placer.place(self._job, name, spec.tokenizer)
            except ModelError as error:
                log.info("%s could not be prepared", target, exc_info=True)
                self._failures[target] = error
            if placed:  # now, or the first target's load time would include it
                import_backend(placed.option.target)
            real = placed.option.target if placed else target
            found.setdefault(real, Contender(real, name, placed))
        for place, threads in enumerate(sorted(set(spec.threads)) or [0]):
            for contender in found.values():
                if contender.on_cpu or not place:
                    yield replace(contender, threads=threads if threads and contender.on_cpu else None)

    def _measure_bandwidth(self) -> None:
        self._announce("Measuring the memory bandwidth")
        self._bandwidth = max(self._bandwidth or 0, bandwidth.measure_bandwidth() or 0) or None

    def _run_group(self, group: list[Contender], members: list[BenchSeries]) -> None:
        for contender in group:
            for series in members:
                if series.contender is contender and not series.error:
                    with self._attempt(series):
                        self._warm_up(series)
        for repeat in range(self._spec.repeats):
            for start in range(0, len(members), len(group)):
                rivals, first = members[start : start + len(group)], repeat % len(group)
                for series in rivals[first:] + rivals[:first]:  # each goes first in turn
                    if not series.error:
                        with self._attempt(series):
                            self._repeat(series, repeat)

    def _warm_up(self, series: BenchSeries) -> None:
        contender = series.contender
        if first := contender.cold_run is None:
            if contender.placed and self._spec.owner is None:  # a visitor would make everyone wait for the reload
                self._models.unload(str(contender.target))
            self._announce(f"Loading {contender.target}, and timing its first run")
            (contender.cold_run,) = self._step(series, 1, 1).runs
            series.uncounted.clear()
        series.requests = with_later_turns(self._router, self._job, series.workload, series.requests)
        if first and series.concurrency == 1:
            return
        self._announce(f"Warming up {contender.target} on {series.workload.name}")
        self._step(series, series.concurrency, series.concurrency)

    def _repeat(self, series: BenchSeries, repeat: int) -> None:
        result = self._results[series]
        self._announce(f"Repeat {repeat + 1} of {self._spec.repeats}: {result.case} on {result.label}")
        for _ in range(2):  # other work may have unloaded the model, or the backend may have had to compile
            step = self._step(series, series.size, series.concurrency)
            if not any(run.cold for run in step.runs):
                series.repeats.append(step)
                del series.uncounted[-len(step.runs) :]
                return
        raise ModelError("Other work keeps unloading this model. Let that work end, or raise the memory budget.")

    def _step(self, series: BenchSeries, size: int, concurrency: int) -> BenchStep:
        """Its runs are left among the uncounted, where they stay if it is cut short."""
        requests = list(itertools.islice(itertools.cycle(series.requests), size))
        if series.contender.target.remote:
            requests = [never_seen(request) for request in requests]
        policy, cpu, began = BENCH if concurrency == 1 else LOAD, CpuWatch(), self._clock()
        runs = send_all(self._router, self._job, requests, concurrency, policy, series.uncounted.append)
        seconds, others_busy = self._clock() - began, cpu.others_were_busy()
        series.request_s = (seconds - max(run.load_s or 0 for run in runs)) / size
        shared = (others_busy and series.contender.on_cpu) or (concurrency == 1 and any(run.contended for run in runs))
        return BenchStep(runs, seconds, shared)

    def _measure_memory(self, series: BenchSeries) -> None:
        """After all timing, since it may unload a model to make room."""
        spec, runs = self._spec, [run for step in series.repeats for run in step.runs]
        series.footprint = measure_footprint(
            self._router,
            self._job,
            series.requests[0].target,
            tokens=longest_tokens(runs),
            users=series.concurrency,
            tokenizer=spec.tokenizer,
            draft=series.requests[0].settings.draft,
        )

    @contextlib.contextmanager
    def _attempt(self, series: BenchSeries) -> Iterator[None]:
        """A failure ends this series and leaves the others running."""
        try:
            yield
        except Cancelled:
            raise
        except TokenpaceError as error:
            log.info("%s failed on %s", series.contender.target, series.workload.name, exc_info=True)
            series.error = error
        finally:
            self._results[series] = series.result(self._bandwidth)
            self._publish(BenchReport(list(self._results.values()), self._bandwidth, False))

    def _announce(self, message: str) -> None:
        repeats, live = self._spec.repeats, [series for series in self._results if not series.error]
        timed = [series for series in live if series.request_s is not None]

        def step_s(series: BenchSeries) -> float:
            alike = [series] if series in timed else [s for s in timed if s.workload is series.workload] or timed
            return fmean(s.request_s or 0 for s in alike) * series.size + self._spec.pause_s

        if timed and (left := sum(step_s(series) * (repeats - len(series.repeats)) for series in live)):
            message += f" · about {format_duration(left)} left"
        self._job.report("bench", message, sum(len(series.repeats) for series in live) / (repeats * len(live) or 1))
        self._job.cancelled.wait(self._spec.pause_s)
        self._job.check_cancelled()
