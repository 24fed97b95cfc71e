"""Converts and measures whatever is not known yet."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import count
from tokenpace.engine.serving.manager import ModelManager
from tokenpace.engine.serving.router import Router
from tokenpace.engine.studies.advice import estimates
from tokenpace.engine.studies.advice.judgement import best_of_each, judge
from tokenpace.engine.studies.advice.options import (
    PROMPT_TOKENS,
    REPLY_TOKENS,
    Prospect,
    Survey,
    fitting,
    memory_tokens,
    timed_prompts,
)
from tokenpace.engine.studies.advice.records import Loss, Speed
from tokenpace.engine.studies.advice.script import write_script
from tokenpace.engine.studies.advice.spec import Advice, AdviceRequest
from tokenpace.engine.studies.bench.results import BenchReport, BenchResult
from tokenpace.engine.studies.bench.runner import BenchRunner
from tokenpace.engine.studies.bench.spec import Benchmark
from tokenpace.engine.studies.bench.workloads import read_prompts
from tokenpace.engine.studies.footprint import longest_tokens, measure_footprint
from tokenpace.engine.studies.measurements import KeptMeasurements
from tokenpace.engine.studies.quality.measurement import Measurement
from tokenpace.engine.studies.quality.spec import QualityRequest
from tokenpace.engine.studies.task import Publish

log = logging.getLogger(__name__)


class Advisor:
    def __init__(self, router: Router, models: ModelManager, home: Path, request: AdviceRequest) -> None:
        self._router, self._local, self._models = router, router.local, models
        self._request, self._scratch, self._records = request, home / "scratch", KeptMeasurements(home)
        own = request.prompts is not None or request.file is not None
        self._items, self._warnings = read_prompts(request.prompts, request.file, request.column) if own else ([], [])
        survey = Survey(self._local, self._records, request, self._items)
        self._prospects, self._unavailable = survey.prospects, survey.unavailable
        self._fitting = fitting(self._items, self._prospects)
        if left_out := len(self._items) - len(self._fitting):
            self._warnings.append(f"{count(left_out, 'prompt')} may not fit a model's context, and will not be timed.")

    def advice(self) -> Advice:
        """From what is known now."""
        candidates, recommended, reason = judge(self._prospects, self._request)
        return Advice(
            recommended,
            reason,
            candidates,
            self._unavailable,
            estimates.seconds_needed(self._prospects, self._items, self._request.repeats),
            estimates.disk_needed(self._prospects),
            estimates.download_needed(self._prospects),
            self._warnings,
            best_of_each=best_of_each(candidates, self._prospects),
        )

    def run(self, job: Job, publish: Publish[Advice]) -> None:
        publish(self.advice())
        before = {resident.target for resident in self._models.loaded()}
        try:
            self._convert(_stage(job, "Step 1 of 4, files"))
            self._time(_stage(job, "Step 2 of 4, speed"))
            self._weigh(_stage(job, "Step 3 of 4, memory"))
            publish(self.advice())
            for model in dict.fromkeys(prospect.model for prospect in self._needing("quality")):
                self._score(_stage(job, "Step 4 of 4, quality"), model)
        finally:
            publish(advice := self.advice())
            for target in {resident.target for resident in self._models.loaded()} - before:
                self._models.unload(str(target))
        winner = next((p for p in self._prospects if str(p.target) == advice.recommended), None)
        if winner and not winner.stored:  # the plan promised no download or conversion
            gone = f"{winner.target} is no longer stored, so there is no script. Use it once, then ask again."
            publish(replace(advice, warnings=[*advice.warnings, gone]))
        elif winner:
            presets = self._local.presets.load()
            template = presets.model(winner.model).template
            placed = self._local.placer.place(job, winner.name, None)
            publish(replace(advice, script=write_script(placed, template and presets.template(template).jinja)))

    def _needing(self, step: str) -> list[Prospect]:
        return [prospect for prospect in self._prospects if step in prospect.todo]

    def _convert(self, job: Job) -> None:
        """Quantised ones go last, since they can be made from a stored conversion."""
        for prospect in sorted(self._prospects, key=lambda prospect: precision_of(prospect.target).quantised):
            if prospect.todo and not prospect.stored:
                with _failing([prospect]):
                    self._local.placer.place(job, prospect.name, None)
                    prospect.stored = True

    def _time(self, job: Job) -> None:
        """All in one benchmark, so that they take turns."""
        waiting = {str(prospect.target): prospect for prospect in self._needing("speed")}
        if not waiting:
            return
        prompts = [replace(item, settings={}, follow_ups=()) for item in timed_prompts(self._fitting)]
        spec = Benchmark(
            targets=[prospect.name for prospect in waiting.values()],
            workloads=[] if prompts else [f"{PROMPT_TOKENS}x{REPLY_TOKENS}"],
            prompts=prompts or None,
            raw=self._request.raw,
            repeats=self._request.repeats,
            settings=Settings(max_tokens=REPLY_TOKENS, ignore_eos=True, speculate=False),
            pause_s=self._request.pause_s,
        )

        def note(report: BenchReport) -> None:
            for result in report.results:
                prospect = waiting[result.target]
                if result.error:
                    prospect.ruled_out["error"] = result.error
                elif result.repeats == spec.repeats and prospect.speed is None:
                    prospect.speed = _speed(result)
                    if 2 * result.busy_repeats < result.repeats:  # else it says more of the other work
                        prospect.speed.warnings += self._records.save(prospect.speed, prospect.speed_key)

        with _failing(list(waiting.values())):
            BenchRunner(self._router, self._models, spec, job, note).run(speed_only=True)

    def _weigh(self, job: Job) -> None:
        for prospect in self._needing("memory"):
            if prospect.speed:
                tokens, fresh = memory_tokens(prospect.speed, fitting(self._items, [prospect])), self._request.fresh
                prospect.footprint = measure_footprint(self._router, job, prospect.name, tokens=tokens, fresh=fresh)

    def _score(self, job: Job, model: str) -> None:
        waiting = [prospect for prospect in self._needing("quality") if prospect.model == model]
        reference = waiting[0].reference
        request = QualityRequest(
            target=waiting[0].name,
            reference=reference and str(replace(reference, model=model)),
            prompts=self._items or None,
            raw=self._request.raw,
        )
        with _failing(waiting):
            measurement = Measurement(self._local, job, self._scratch)
            outcomes = measurement.measure(request, [prospect.name for prospect in waiting])
            for prospect, outcome in zip(waiting, outcomes, strict=True):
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


def _speed(result: BenchResult) -> Speed:
    prompts = len(result.runs) // result.repeats
    return Speed(
        decode_tps=[speed for speed in result.samples["decode_tps"] if speed],
        ttft_s=max(median(run.ttft_s or 0 for run in result.runs[first::prompts]) for first in range(prompts)),
        disk_bytes=result.runs[0].model_disk_bytes,
        warnings=list(result.warnings),
        longest_tokens=longest_tokens(result.runs),
    )


@contextlib.contextmanager
def _failing(prospects: list[Prospect]) -> Iterator[None]:
    """A failure rules out these options, and the others go on."""
    try:
        yield
    except (InputError, ModelError) as error:
        log.info("Ruled out: %s", ", ".join(prospect.name for prospect in prospects), exc_info=True)
        for prospect in prospects:
            prospect.ruled_out.setdefault("error", str(error))


def _stage(job: Job, name: str) -> Job:
    def note(event: Event) -> None:
        if isinstance(event, Progress):
            job.emit(replace(event, message=f"{name}. {event.message}"))

    return job.part(note)
