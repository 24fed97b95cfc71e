"""Advice is a search: it measures what is not known yet, cheapest first, and drops the options that cannot win."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from tokenpace.engine.analysis.limits import Miss
from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.studies.advice import estimates
from tokenpace.engine.studies.advice.candidates import (
    CandidateState,
    by_model,
    next_to_judge,
    update_shortlist,
)
from tokenpace.engine.studies.advice.measuring import Measurements
from tokenpace.engine.studies.advice.results import Advice
from tokenpace.engine.studies.advice.spec import AdviceRequest
from tokenpace.engine.studies.advice.verdict import best_of_each, choice_for_auto, describe, eligible, judge
from tokenpace.engine.studies.evaluate.results import EvalReport
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.evaluate.study import Evaluation
from tokenpace.engine.studies.kind import StudyContext, StudyKind, Work

log = logging.getLogger(__name__)

_UNUSED_ANSWERS = "These prompts have expected answers, which were not checked. Give them as cases for that."


class Advisor:
    """Making one checks the request and looks up what is known already. It reads no weights."""

    def __init__(self, gateway: Gateway, request: AdviceRequest) -> None:
        self._gateway, self._request = replace(gateway, may_evict=False), request
        self._measurements = Measurements(self._gateway, request)
        self._notices = self._measurements.notices
        if request.evaluation:
            CaseSet(request.evaluation)
        elif any(item.expected is not None for item in self._measurements.items):
            self._notices.append(Notice(_UNUSED_ANSWERS, "not_checked", field="evaluation"))
        self._unavailable: dict[str, None] = {}
        found = (candidate for name in request.models for candidate in self._options_of(name))
        self._candidates = list({candidate.target: candidate for candidate in found}.values())

    def advice(self) -> Advice:
        """Returns the advice that follows from what is known so far."""
        candidates, request = self._candidates, self._request
        update_shortlist(candidates, request)
        best, verdict = judge(candidates, request)
        each = {} if request.evaluation else best_of_each(candidates, request)
        return Advice(
            recommended=str(best.target) if best else None,
            reason=str(verdict),
            conclusion=verdict,
            candidates=describe(candidates, request),
            unavailable=list(self._unavailable),
            needs_s=estimates.seconds_needed(candidates, self._measurements.items, self._measurements.timed, request),
            needs_disk_bytes=estimates.disk_needed(candidates),
            needs_download_bytes=estimates.download_needed(candidates),
            warnings=self._notices,
            best_of_each={model: str(candidate.target) for model, candidate in each.items()},
        )

    def run(self, context: StudyContext[Advice]) -> None:
        try:
            try:
                while not (advice := self.advice()).complete:
                    context.publish(advice)
                    self._take_a_step(context.job)
            finally:
                context.publish(advice := self.advice())
            if self._request.evaluation and eligible(self._candidates, self._request):
                advice = self._evaluate(context, advice, self._request.evaluation)
        finally:
            for resolved in {e.target: e for c in self._candidates for e in (c.resolved, c.reference) if e}.values():
                self._gateway.unload(resolved)
        automatic = dict(self._settle_auto())
        context.publish(replace(advice, automatic=automatic, script=self._script(context.job, advice)))

    def _options_of(self, name: str) -> Iterator[CandidateState]:
        asked = Target.parse(name)
        for resolved in self._gateway.expand(name, self._request.every_option):
            option, target = resolved.option, resolved.target
            if option and option.unavailable:
                precision = f"/{target.precision}" if option.budget_bytes and not option.install else ""
                self._unavailable[f"{target.device}{precision}: {option.unavailable}"] = None
                continue
            candidate = CandidateState(
                resolved, self._gateway.is_stored(resolved), AUTO not in (asked.device, asked.precision)
            )
            if option and option.problem:
                over = (option.memory_bytes or 1) / (option.budget_bytes or 1)
                candidate.ruled_out.append(Miss("memory", option.problem, over))
            else:
                self._measurements.recall(candidate)
            yield candidate

    def _take_a_step(self, job: Job) -> None:
        """Each step settles something, and may shorten the list for the next."""
        request, waiting = self._request, [candidate for candidate in self._candidates if candidate.todo]
        untimed, rivals = [c for c in waiting if not c.speed], by_model(c for c in self._candidates if not c.ruled_out)
        if absent := [candidate for candidate in waiting if not candidate.stored]:
            # Quantised options go last, since they can be made from a stored conversion.
            for candidate in sorted(absent, key=lambda candidate: precision_of(candidate.target).quantised):
                self._measurements.fetch(_stage(job, "Files"), candidate)
        elif not request.every_option and any(not c.named and len(rivals[c.target.model]) > 1 for c in untimed):
            self._measurements.time(_stage(job, "A first look"), untimed, repeats=1)
        elif not untimed and (wave := next_to_judge(waiting)):
            for candidate in (candidate for candidate in wave if "memory" in candidate.todo):
                self._measurements.measure_memory(_stage(job, "Memory"), candidate)
            for kin in by_model(candidate for candidate in wave if "quality" in candidate.todo).values():
                self._measurements.measure_drift(_stage(job, "Quality"), kin)
        elif due := [candidate for candidate in waiting if "speed" in candidate.todo]:
            self._measurements.time(_stage(job, "Speed"), due, request.repeats)
        else:
            self._measurements.try_threads(_stage(job, "Threads"), waiting[0])

    def _evaluate(self, context: StudyContext[Advice], advice: Advice, cases: EvalRequest) -> Advice:
        """Tries the candidates within the limits on the cases, whose verdict then is the advisor's."""

        def combined(report: EvalReport) -> Advice:
            rows = sorted(report.rows, key=lambda row: row.accuracy or 0)
            accuracies = {row.target: row.accuracy for row in rows}
            candidates = [replace(each, accuracy=accuracies.get(each.target)) for each in advice.candidates]
            verdict = {name: getattr(report, name) for name in ("recommended", "reason", "conclusion")}
            return replace(advice, **verdict, candidates=candidates, evaluation=report)

        request = self._request
        limit = min(filter(None, [request.max_memory, cases.max_memory]), default=None)
        cases = cases.model_copy(update={"max_memory": limit, "fresh": request.fresh or cases.fresh})
        own = replace(context, job=_stage(context.job, "Cases"), gateway=self._gateway)
        evaluation = Evaluation(own, cases, lambda report: context.publish(combined(report)))
        evaluation.add_targets(candidate.resolved.name for candidate in eligible(self._candidates, request))
        return combined(evaluation.run_all())

    def _settle_auto(self) -> Iterator[tuple[str, str]]:
        for model, kin in by_model(self._candidates).items():
            try:
                if choice := choice_for_auto(kin, self._gateway.resolve(f"{model}@{AUTO}").target):
                    self._gateway.recommend(choice[0].resolved, choice[0].threads, choice[1])
                    yield model, str(choice[0].target)
            except TokenpaceError as error:
                log.info("The choice for auto could not be made for %s", model, exc_info=True)
                self._notices += [error.notice] if isinstance(error, StorageError) else []

    def _script(self, job: Job, advice: Advice) -> str | None:
        winner = next((c.resolved for c in self._candidates if str(c.target) == advice.recommended), None)
        if winner and not self._gateway.is_stored(winner):  # the plan promised no download or conversion
            gone = f"{winner.target} is not stored any more, so there is no script. Use it once, then ask again."
            self._notices.append(Notice(gone, "no_script"))
            return None
        return self._gateway.prepare(job, winner).script() if winner else None


def _stage(job: Job, name: str) -> Job:
    def note(event: Event) -> None:
        if isinstance(event, Progress):
            job.emit(replace(event, message=f"{name}. {event.message}"))

    return job.part(note)


def _prepare(request: AdviceRequest, context: StudyContext[Advice]) -> Work:
    Advisor(context.gateway, request)
    # It is made again when its turn has come, so that it finds what an earlier study has measured.
    return lambda: Advisor(context.gateway, request).run(context)


ADVICE_STUDY = StudyKind(
    name="advice",
    request=AdviceRequest,
    result=Advice,
    activity="the advisor's measurements",
    title=lambda request: ", ".join(map(short_name, request.models)),
    outcome=lambda advice: f"Run {short_name(advice.recommended)}" if advice.recommended else "No recommendation",
    prepare=_prepare,
    timed=True,
)
