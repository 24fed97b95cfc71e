"""Advice is a search: it measures what is not known yet, cheapest first, and drops the options that cannot win."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from statistics import median
from typing import Any

from tokenpace.engine.analysis.verdict import Miss
from tokenpace.engine.backends.provider import precision_of
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import ModelError, StorageError, TokenpaceError
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.grid.cache import Cache, fingerprint
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.grid.sending import isolated
from tokenpace.engine.measures.bandwidth import usable_cores
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.measures.memory import cached_footprint, measure_footprint
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.studies.advice import estimates
from tokenpace.engine.studies.advice.candidates import (
    CandidateState,
    Loss,
    Speed,
    ThreadSweep,
    by_model,
    next_to_judge,
    thread_counts,
    update_shortlist,
)
from tokenpace.engine.studies.advice.records import PROMPT_TOKENS, Advice, AdviceRequest
from tokenpace.engine.studies.advice.verdict import best_of_each, choice_for_auto, describe, eligible, judge
from tokenpace.engine.studies.bench.records import Benchmark, BenchResult
from tokenpace.engine.studies.bench.study import Bench, longest_tokens
from tokenpace.engine.studies.evaluate.records import EvalReport, EvalRequest
from tokenpace.engine.studies.evaluate.study import Evaluation
from tokenpace.engine.studies.kind import StudyContext, StudyKind, Work
from tokenpace.engine.studies.quality import Quality, QualityRequest, reference_notices

log = logging.getLogger(__name__)

_UNUSED_ANSWERS = "These prompts have expected answers, which were not checked. Give them as cases for that."


class Advisor:
    """Searches for the best way to run some models. The constructor only checks the request and reads the cache."""

    def __init__(self, gateway: Gateway, request: AdviceRequest) -> None:
        self._gateway, self._request = replace(gateway, may_evict=False), request
        self._cache = Cache(gateway.home, fresh=request.fresh)
        self._items, self._notices = request.read_prompts()
        by_length = sorted(self._items, key=lambda item: item.characters)
        self._timed = [by_length[at] for at in sorted({0, len(by_length) // 2, len(by_length) - 1}) if by_length]
        """The shortest, the middle and the longest of the user's prompts."""
        if request.evaluation:
            CaseSet(request.evaluation)
        elif any(item.expected is not None for item in self._items):
            self._notices.append(Notice(_UNUSED_ANSWERS, "not_checked", field="evaluation"))
        self._unavailable: list[str] = []
        found = (candidate for name in request.models for candidate in self._options_of(name))
        self._candidates = list({candidate.target: candidate for candidate in found}.values())

    def advice(self) -> Advice:
        """Returns the advice that follows from what is known so far."""
        candidates, request = self._candidates, self._request
        update_shortlist(candidates, request)
        best, verdict = judge(candidates, request)
        each = {} if request.evaluation else best_of_each(candidates, request)
        waiting = [candidate for candidate in candidates if candidate.todo]
        return Advice(
            recommended=str(best.target) if best else None,
            reason=str(verdict),
            conclusion=verdict,
            candidates=describe(candidates, request),
            unavailable=list(dict.fromkeys(self._unavailable)),
            needs_s=estimates.seconds_needed(waiting, self._items, self._timed, request),
            needs_disk_bytes=estimates.disk_needed(waiting),
            needs_download_bytes=estimates.download_needed(waiting),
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
                advice = self.advice()
                context.publish(advice)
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
                self._unavailable.append(f"{target.device}{precision}: {option.unavailable}")
                continue
            is_named = AUTO not in (asked.device, asked.precision)
            candidate = CandidateState(resolved, self._gateway.is_stored(resolved), is_named)
            if option and option.problem:
                over = (option.memory_bytes or 1) / (option.budget_bytes or 1)
                candidate.ruled_out.append(Miss("memory", option.problem, over))
            else:
                self._recall(candidate)
            yield candidate

    def _recall(self, candidate: CandidateState) -> None:
        """Fills in what the cache knows of a candidate, and rules it out if its weights alone are too large."""
        gateway, cache, request, resolved = self._gateway, self._cache, self._request, candidate.resolved
        candidate.reference = reference = gateway.reference_for(resolved)
        preset = gateway.presets.model(Target.parse(resolved.name).model)
        template = preset.template and fingerprint(gateway.presets.template(preset.template).model_dump())
        common = gateway.cache_key(resolved) | {"tokenizer": preset.tokenizer, "template": template, "raw": request.raw}
        timed = [item.identity() for item in self._timed] or request.prompt_tokens or PROMPT_TOKENS
        scored = [item.identity() for item in self._items] or built_in_texts("quality")
        speed_key = common | {"prompts": fingerprint([timed, request.reply_tokens]), "cores": usable_cores()}
        speed_key |= {"users": request.users} if request.users > 1 else {}
        keys = candidate.keys
        keys |= {
            Speed: speed_key,
            ThreadSweep: speed_key | {"threads": thread_counts(request), "repeats": request.repeats},
            Loss: common | {"prompts": fingerprint(scored), "reference": gateway.identity(reference)},
        }
        candidate.speed, candidate.loss = cache.find(Speed, keys[Speed]), cache.find(Loss, keys[Loss])
        if speed := candidate.speed:
            candidate.rough = len(speed.decode_tps) < request.repeats
            candidate.sweep = cache.find(ThreadSweep, keys[ThreadSweep])
            candidate.footprint = cached_footprint(gateway, cache, resolved, speed.longest_tokens or 0, request.users)
        if candidate.target == reference.target:
            candidate.loss = Loss(kl_mean=0, top1_agreement=1, warnings=reference_notices(reference.target))
        candidate.reused = bool(candidate.speed and not candidate.rough and candidate.loss and candidate.footprint)
        least = int((candidate.source.parameters or 0) * precision_of(candidate.target).bits / 8)
        if not candidate.reused and (limit := request.max_memory) and least > limit:
            why = f"its weights alone, at least {format_size(least)}, are over the memory limit of {format_size(limit)}"
            candidate.ruled_out.append(Miss("memory", why, least / limit))

    def _take_a_step(self, job: Job) -> None:
        """Measures the cheapest thing that is missing, which may shorten the list for the next step."""
        request, waiting = self._request, [candidate for candidate in self._candidates if candidate.todo]
        untimed, rivals = [c for c in waiting if not c.speed], by_model(c for c in self._candidates if not c.ruled_out)
        if absent := [candidate for candidate in waiting if not candidate.stored]:
            # Quantised options go last, since they can be made from a stored conversion.
            for candidate in sorted(absent, key=lambda candidate: precision_of(candidate.target).quantised):
                with _ruling_out(candidate):
                    self._gateway.prepare(_stage(job, "Files"), candidate.resolved)
                    candidate.stored = True
        elif not request.every_option and any(not c.named and len(rivals[c.target.model]) > 1 for c in untimed):
            self._time(_stage(job, "A first look"), untimed, repeats=1)
        elif not untimed and (wave := next_to_judge(waiting)):
            for candidate in (candidate for candidate in wave if "memory" in candidate.todo):
                self._measure_memory(_stage(job, "Memory"), candidate)
            for kin in by_model(candidate for candidate in wave if "quality" in candidate.todo).values():
                self._measure_drift(_stage(job, "Quality"), kin)
        elif due := [candidate for candidate in waiting if "speed" in candidate.todo]:
            self._time(_stage(job, "Speed"), due, request.repeats)
        else:
            self._try_threads(_stage(job, "Threads"), waiting[0])

    def _time(self, job: Job, candidates: Sequence[CandidateState], repeats: int) -> None:
        """Times the candidates in one benchmark, so that their repeats are interleaved."""
        with _ruling_out(*candidates):
            for candidate, result in zip(candidates, self._bench(job, candidates, repeats=repeats), strict=True):
                with _ruling_out(candidate):
                    candidate.speed, candidate.rough = _speed(result), repeats < self._request.repeats
                    candidate.busy = _was_busy(result)
                    if not result.busy_repeats:
                        candidate.speed.warnings += self._cache.save(candidate.speed, candidate.keys[Speed])

    def _try_threads(self, job: Job, candidate: CandidateState) -> None:
        def note(error: TokenpaceError) -> None:  # the candidate still runs with its default thread count
            self._notices.append(Notice(f"Thread counts were not tried on {candidate.target}. {error}", error.code))

        candidate.sweep = ThreadSweep(speeds={})
        with isolated(note):
            results = self._bench(job, [candidate], repeats=self._request.repeats, threads=candidate.threads_to_try)
            speeds = {result.threads or 0: _speed(result) for result in results}
            candidate.busy = any(map(_was_busy, results))  # beside other work, fewer threads always win
            if not candidate.busy:
                candidate.sweep = ThreadSweep(speeds=speeds)
            if not any(result.busy_repeats for result in results):
                self._cache.save(candidate.sweep, candidate.keys[ThreadSweep])

    def _bench(self, job: Job, candidates: Sequence[CandidateState], **fields: Any) -> list[BenchResult]:
        request, prompts = self._request, [replace(item, settings={}, follow_ups=()) for item in self._timed]
        spec = Benchmark(
            targets=[candidate.resolved.name for candidate in candidates],
            workloads=[] if prompts else [f"{request.prompt_tokens or PROMPT_TOKENS}x{request.reply_tokens}"],
            prompts=prompts or None,
            settings=Settings(max_tokens=request.reply_tokens, ignore_eos=True, speculate=False),
            concurrency=request.users,
            **request.model_dump(include={"raw", "pause_s"}) | fields,
        )
        return Bench(job, self._gateway, spec, lambda report: None).time()

    def _measure_memory(self, job: Job, candidate: CandidateState) -> None:
        with _ruling_out(candidate):
            target, tokens = self._gateway.prepare(job, candidate.resolved), candidate.best_speed.longest_tokens
            candidate.footprint = measure_footprint(job, target, self._cache, tokens or 0, self._request.users)

    def _measure_drift(self, job: Job, kin: Sequence[CandidateState]) -> None:
        """Measures the KL divergence of one model's candidates, which all share one pass of the reference."""
        names = {"target": kin[0].resolved.name, "reference": kin[0].reference and kin[0].reference.name}
        with _ruling_out(*kin):
            request = QualityRequest(**names, prompts=self._items or None, raw=self._request.raw)
            quality = Quality(job, self._gateway, request)
            for candidate, drift in zip(kin, quality.measure([each.resolved for each in kin]), strict=True):
                with _ruling_out(candidate):
                    figures = drift.figures()
                    candidate.loss = Loss(**figures, kl_ci95=figures["ci95"]["kl_mean"], warnings=quality.notices)
                    candidate.loss.warnings += self._cache.save(candidate.loss, candidate.keys[Loss])

    def _evaluate(self, context: StudyContext[Advice], advice: Advice, cases: EvalRequest) -> Advice:
        """Evaluates the candidates that are within the limits, and returns the advice with that verdict."""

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
        """Makes `auto` take each model's fastest option that drifts little, and yields the model with that option."""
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


def _ruling_out(*candidates: CandidateState) -> AbstractContextManager[None]:
    """Rules these candidates out if the block fails, so that the others go on."""

    def rule_out(error: TokenpaceError) -> None:
        if isinstance(error, StorageError):  # a full disk is not the candidate's fault
            raise error
        for candidate in candidates:
            candidate.ruled_out.append(Miss("error", str(error), 1))

    return isolated(rule_out)


def _was_busy(result: BenchResult) -> bool:
    return 2 * result.busy_repeats >= result.repeats


def _speed(result: BenchResult) -> Speed:
    if result.error or not any(result.samples["decode_tps"]):
        raise ModelError(result.error or "It wrote too little to be timed.")
    waits: dict[int, list[float]] = {}
    for run in result.runs:
        waits.setdefault(run.prompt_tokens, []).append((run.ttft_s or 0) + run.queue_s * (result.concurrency > 1))
    return Speed(
        decode_tps=list(filter(None, result.samples["decode_tps"])),
        reply_s=list(filter(None, result.samples["latency_s"])),
        ttft_s=max(map(median, waits.values())),
        disk_bytes=result.runs[0].model_disk_bytes or 0,
        warnings=result.warnings,
        longest_tokens=longest_tokens(result.runs),
        threads=result.runs[0].runtime.threads,
    )


def _stage(job: Job, name: str) -> Job:
    def note(event: Event) -> None:
        if isinstance(event, Progress):
            job.emit(replace(event, message=f"{name}. {event.message}"))

    return job.part(note)


def _prepare(request: AdviceRequest, context: StudyContext[Advice]) -> Work:
    Advisor(context.gateway, request)
    # The first Advisor only checks the request. This one is made later, to see what studies ahead of it have cached.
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
