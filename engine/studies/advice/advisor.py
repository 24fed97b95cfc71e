"""Measures whatever is not known yet, cheapest first, so that little time goes on options that cannot win."""

import logging
from dataclasses import replace

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import count
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.studies.advice import estimates
from tokenpace.engine.studies.advice.automatic import settle_auto
from tokenpace.engine.studies.advice.judgement import best_of_each, eligible, judge
from tokenpace.engine.studies.advice.measuring import Measurer
from tokenpace.engine.studies.advice.options import Prospect, Survey, fitting
from tokenpace.engine.studies.advice.script import write_script
from tokenpace.engine.studies.advice.shortlist import by_model, next_to_judge, update_shortlist
from tokenpace.engine.studies.advice.spec import Advice, AdviceRequest
from tokenpace.engine.studies.bench.workloads import read_prompts
from tokenpace.engine.studies.evaluate.results import EvalReport
from tokenpace.engine.studies.evaluate.runner import EvalRunner
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.kind import StudyContext, StudyTools
from tokenpace.engine.studies.measurements import KeptMeasurements

log = logging.getLogger(__name__)

UNUSED_ANSWERS = "These prompts have expected answers, which were not checked. Give the file as --cases for that."


class Advisor:
    """Making one checks the request, and finds what is known already."""

    def __init__(self, tools: StudyTools, request: AdviceRequest) -> None:
        self._tools, self._request = tools, request
        own = request.prompts is not None or request.file is not None
        self._items, self._warnings = read_prompts(request.prompts, request.file, request.column) if own else ([], [])
        if request.evaluation:
            CaseSet(request.evaluation)
        elif any(item.expected is not None for item in self._items):
            self._warnings.append(UNUSED_ANSWERS)
        survey = Survey(tools.router.local, KeptMeasurements(tools.home), request, self._items)
        self._prospects, self._unavailable = survey.prospects, survey.unavailable
        timed = fitting(self._items, self._prospects, request.reply_tokens)
        if left_out := len(self._items) - len(timed):
            self._warnings.append(f"{count(left_out, 'prompt')} may not fit a model's context, and will not be timed.")
        self._measurer = Measurer(tools, request, self._items, timed)

    def advice(self) -> Advice:
        """From what is known now."""
        prospects, request = self._prospects, self._request
        update_shortlist(prospects, request)
        candidates, recommended, reason = judge(prospects, request)
        if request.evaluation and recommended:
            recommended, reason = None, "The options within the limits are still to be tried on the cases."
        return Advice(
            recommended,
            reason,
            candidates,
            self._unavailable,
            estimates.seconds_needed(prospects, self._items, request),
            estimates.disk_needed(prospects),
            estimates.download_needed(prospects),
            self._warnings,
            best_of_each={} if request.evaluation else best_of_each(prospects, request),
        )

    def run(self, context: StudyContext[Advice]) -> None:
        models = self._tools.models
        before = {resident.target for resident in models.loaded()}
        try:
            try:
                while not (advice := self.advice()).complete:
                    context.publish(advice)
                    self._take_a_step(context.job)
            finally:
                context.publish(advice := self.advice())
            if self._request.evaluation and eligible(self._prospects, self._request):
                advice = self._evaluate(context, advice, self._request.evaluation)
        finally:
            for target in {resident.target for resident in models.loaded()} - before:
                models.unload(str(target))
        context.publish(advice := self._with_auto(advice))
        context.publish(self._with_script(context.job, advice))

    def _take_a_step(self, job: Job) -> None:
        """Each step settles something, and may shorten the list for the next."""
        measurer, request = self._measurer, self._request
        waiting = [prospect for prospect in self._prospects if prospect.todo]
        untimed = [prospect for prospect in waiting if prospect.speed is None]
        if absent := [prospect for prospect in waiting if not prospect.stored]:
            measurer.convert(_stage(job, "Files"), absent)
        elif untimed and self._may_drop(untimed):
            measurer.time(_stage(job, "A first look"), untimed, repeats=1)
        elif not untimed and (wave := next_to_judge(waiting)):
            for prospect in _needing("memory", wave):
                measurer.weigh(_stage(job, "Memory"), prospect)
            for kin in by_model(_needing("quality", wave)).values():
                measurer.score(_stage(job, "Quality"), kin)
        elif due := _needing("speed", waiting):
            measurer.time(_stage(job, "Speed"), due, request.repeats)
        else:
            measurer.sweep_threads(_stage(job, "Threads"), waiting[0])

    def _may_drop(self, untimed: list[Prospect]) -> bool:
        rivals = by_model([prospect for prospect in self._prospects if not prospect.ruled_out])
        return not self._request.every_option and any(not p.named and len(rivals[p.target.model]) > 1 for p in untimed)

    def _evaluate(self, context: StudyContext[Advice], advice: Advice, cases: EvalRequest) -> Advice:
        request, latest = self._request, [advice]

        def note(report: EvalReport) -> None:
            latest[0] = _on_cases(advice, report)
            context.publish(latest[0])

        own = {
            "targets": tuple(prospect.name for prospect in eligible(self._prospects, request)),
            "max_memory": min(filter(None, [request.max_memory, cases.max_memory]), default=None),
            "fresh": request.fresh or cases.fresh,
        }
        EvalRunner(replace(context, job=_stage(context.job, "Cases")), cases.model_copy(update=own), note).run()
        return latest[0]

    def _with_auto(self, advice: Advice) -> Advice:
        placer, groups = self._tools.router.local.placer, by_model(self._prospects)
        try:
            chosen = {model: str(best.target) for model, kin in groups.items() if (best := settle_auto(placer, kin))}
        except StorageError as error:
            log.info("The choice for auto could not be kept", exc_info=True)
            return replace(advice, warnings=[*advice.warnings, str(error)])
        return replace(advice, automatic=chosen)

    def _with_script(self, job: Job, advice: Advice) -> Advice:
        winner = next((p for p in self._prospects if str(p.target) == advice.recommended), None)
        if winner is None:
            return advice
        if not (winner.stored or advice.evaluation):  # the plan promised no download or conversion
            gone = f"{winner.target} is no longer stored, so there is no script. Use it once, then ask again."
            return replace(advice, warnings=[*advice.warnings, gone])
        presets = self._tools.presets.load()
        template = presets.model(winner.model).template
        placed = self._tools.router.local.placer.place(job, winner.name, None)
        return replace(advice, script=write_script(placed, template and presets.template(template).jinja))


def _on_cases(advice: Advice, report: EvalReport) -> Advice:
    """The evaluation's verdict in place of the one by speed."""
    best: dict[str, float] = {}
    for row in report.rows:
        if row.accuracy is not None:
            best[row.target] = max(row.accuracy, best.get(row.target, 0))
    candidates = [replace(candidate, accuracy=best.get(candidate.target)) for candidate in advice.candidates]
    return replace(
        advice, recommended=report.recommended, reason=report.reason, candidates=candidates, evaluation=report
    )


def _needing(step: str, prospects: list[Prospect]) -> list[Prospect]:
    return [prospect for prospect in prospects if step in prospect.todo]


def _stage(job: Job, name: str) -> Job:
    def note(event: Event) -> None:
        if isinstance(event, Progress):
            job.emit(replace(event, message=f"{name}. {event.message}"))

    return job.part(note)
