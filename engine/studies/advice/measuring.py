"""The advisor's measurements. Each fills in its options, and keeps what it found."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.studies.advice.options import Prospect, memory_tokens, sweep_key, timed_prompts
from tokenpace.engine.studies.advice.records import Loss, Speed, ThreadSweep
from tokenpace.engine.studies.advice.spec import PROMPT_TOKENS, AdviceRequest
from tokenpace.engine.studies.bench.findings import BenchResult
from tokenpace.engine.studies.bench.results import BenchReport
from tokenpace.engine.studies.bench.runner import BenchRunner
from tokenpace.engine.studies.bench.spec import Benchmark
from tokenpace.engine.studies.footprint import longest_tokens, measure_footprint
from tokenpace.engine.studies.kind import Publish, StudyTools
from tokenpace.engine.studies.measurements import KeptMeasurements
from tokenpace.engine.studies.quality.measurement import Measurement
from tokenpace.engine.studies.quality.spec import QualityRequest

log = logging.getLogger(__name__)


class Measurer:
    def __init__(self, tools: StudyTools, request: AdviceRequest, items: list[Item], fitting: list[Item]) -> None:
        self._tools, self._request, self._items, self._fitting = tools, request, items, fitting
        self._records = KeptMeasurements(tools.home)

    def convert(self, job: Job, prospects: Sequence[Prospect]) -> None:
        """Quantised ones go last, since they can be made from a stored conversion."""
        for prospect in sorted(prospects, key=lambda prospect: precision_of(prospect.target).quantised):
            with _failing([prospect]):
                self._tools.router.local.placer.place(job, prospect.name, None)
                prospect.stored = True

    def time(self, job: Job, prospects: Sequence[Prospect], repeats: int) -> None:
        """All in one benchmark, so that they take turns."""
        waiting = {str(prospect.target): prospect for prospect in prospects}

        def note(report: BenchReport) -> None:
            for result in report.results:
                if (result.error or result.repeats == repeats) and (prospect := waiting.pop(result.target, None)):
                    self._take_speed(prospect, result)

        try:
            self._bench(job, prospects, repeats, (), note)
        except (InputError, ModelError) as error:
            _rule_out(list(waiting.values()), error)

    def sweep_threads(self, job: Job, prospect: Prospect) -> None:
        reports: list[BenchReport] = []
        try:
            self._bench(job, [prospect], self._request.repeats, prospect.threads_to_try, reports.append)
        except (InputError, ModelError):  # it still runs with its own count
            log.info("Thread counts could not be tried on %s", prospect.name, exc_info=True)
            prospect.sweep = ThreadSweep(speeds={})
            return
        results = [result for result in reports[-1].results if not result.error]
        if not all(map(_is_worth_keeping, results)):  # beside other work, fewer threads always win
            prospect.sweep, prospect.disturbed = ThreadSweep(speeds={}), True
            return
        prospect.sweep = ThreadSweep(speeds={result.threads or 0: _speed(result) for result in results})
        self._records.save(prospect.sweep, sweep_key(prospect, self._request))

    def weigh(self, job: Job, prospect: Prospect) -> None:
        prospect.footprint = measure_footprint(
            self._tools.router,
            job,
            prospect.name,
            tokens=memory_tokens(prospect, self._items),
            users=self._request.users,
            fresh=self._request.fresh,
        )

    def score(self, job: Job, kin: Sequence[Prospect]) -> None:
        """Options of one model, against one reading by its reference."""
        reference = kin[0].reference
        request = QualityRequest(
            target=kin[0].name,
            reference=reference and str(replace(reference, model=kin[0].model)),
            prompts=self._items or None,
            raw=self._request.raw,
        )
        with _failing(kin):
            measurement = Measurement(self._tools.router.local, job, self._tools.home / "scratch")
            outcomes = measurement.measure(request, [prospect.name for prospect in kin])
            for prospect, outcome in zip(kin, outcomes, strict=True):
                if isinstance(outcome, TokenpaceError):
                    prospect.ruled_out["error"] = str(outcome)
                    continue
                prospect.loss = Loss(
                    kl_mean=outcome.kl_mean,
                    kl_ci95=outcome.ci95["kl_mean"],
                    top1_agreement=outcome.top1_agreement,
                    warnings=outcome.warnings,
                )
                prospect.loss.warnings += self._records.save(prospect.loss, prospect.loss_key)

    def _bench(
        self, job: Job, prospects: Sequence[Prospect], repeats: int, threads: Sequence[int], note: Publish[BenchReport]
    ) -> None:
        request = self._request
        prompts = [replace(item, settings={}, follow_ups=()) for item in timed_prompts(self._fitting)]
        spec = Benchmark(
            targets=[prospect.name for prospect in prospects],
            workloads=[] if prompts else [f"{request.prompt_tokens or PROMPT_TOKENS}x{request.reply_tokens}"],
            prompts=prompts or None,
            raw=request.raw,
            repeats=repeats,
            threads=threads,
            concurrency=request.users,
            settings=Settings(max_tokens=request.reply_tokens, ignore_eos=True, speculate=False),
            pause_s=request.pause_s,
        )
        BenchRunner(self._tools.router, self._tools.models, spec, job, note).run(speed_only=True)

    def _take_speed(self, prospect: Prospect, result: BenchResult) -> None:
        if result.error or not any(result.samples["decode_tps"]):
            prospect.ruled_out["error"] = result.error or "It wrote too little to be timed."
            return
        prospect.speed, prospect.glanced = _speed(result), result.repeats < self._request.repeats
        prospect.disturbed = not _is_worth_keeping(result)
        if not prospect.disturbed:
            prospect.speed.warnings += self._records.save(prospect.speed, prospect.speed_key)


def _is_worth_keeping(result: BenchResult) -> bool:
    """Otherwise it says more of the other work."""
    return 2 * result.busy_repeats < result.repeats


def _speed(result: BenchResult) -> Speed:
    waits: dict[int, list[float]] = {}
    for run in result.runs:
        waits.setdefault(run.prompt_tokens, []).append(
            (run.ttft_s or 0) + (run.queue_s if result.concurrency > 1 else 0)
        )
    return Speed(
        decode_tps=[speed for speed in result.samples["decode_tps"] if speed],
        ttft_s=max(map(median, waits.values())),
        disk_bytes=result.runs[0].model_disk_bytes or 0,
        warnings=list(result.warnings),
        longest_tokens=longest_tokens(result.runs),
        reply_s=[seconds for seconds in result.samples["latency_s"] if seconds],
        threads=result.runs[0].runtime.threads,
    )


@contextlib.contextmanager
def _failing(prospects: Sequence[Prospect]) -> Iterator[None]:
    try:
        yield
    except (InputError, ModelError) as error:
        _rule_out(prospects, error)


def _rule_out(prospects: Sequence[Prospect], error: TokenpaceError) -> None:
    """The other options go on."""
    log.info("Ruled out: %s", ", ".join(prospect.name for prospect in prospects), exc_info=error)
    for prospect in prospects:
        prospect.ruled_out.setdefault("error", str(error))
