"""One target's replies to cases: asked one at a time, or found among those that were measured before."""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Event, Progress, Refused
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.core.policy import EVALUATE, WARM_UP, RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.datasets.dialogue import Dialogue, converse
from tokenpace.engine.datasets.messages import plain_calls
from tokenpace.engine.decoding.choice import rank_answers
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import resolve_requests
from tokenpace.engine.serving.local import Prepared
from tokenpace.engine.serving.remote.failures import EndpointFault
from tokenpace.engine.serving.router import Router
from tokenpace.engine.studies.measurements import conditions, fingerprint, identity

log = logging.getLogger(__name__)
_CELL_FORMAT = 3


@dataclass(frozen=True)
class MeasuredReply:
    """All of a cell that does not depend on the check, so that another check can use it again."""

    reply: str = ""
    ttft_s: float | None = None
    total_s: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cut: bool = False
    cold: bool = False
    busy: bool = False
    error: str | None = None
    run: str | None = None
    log_likelihoods: dict[str, float] | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Respondent:
    """Making one downloads and converts its target, if need be."""

    def __init__(self, router: Router, job: Job, sample: Request, prefix_cache: bool) -> None:
        self._router, self._local, self._job, self._prefix_cache = router, router.local, job, prefix_cache
        self._own = {"target": sample.target, "owner": sample.owner, "reuse_key": None}
        self.target, self._placed = router.check(sample.target), None
        if self.target.remote:
            self._conditions: Any = [str(self.target), router.endpoints[self.target.device].url]
            return
        prepared = self._local.prepare(job, [sample])
        self._placed, (resolved,) = prepared.placed, prepared.requests
        self.target = prepared.placed.option.target
        self._conditions = [
            conditions(self._local, prepared.placed.ready.source),
            [
                identity(self._local, each.ready.source, each.option.target)
                for each in (self._placed, self._placed.draft)
                if each
            ],
            [each and each.model_dump(mode="json") for each in (resolved.template, resolved.fallback_template)],
            self._local.presets.load().model(Target.parse(sample.target).model).tokenizer,
        ]

    def begin_row(self) -> None:
        """Nothing that an earlier row read may make this one look faster."""
        self._own["reuse_key"] = f"{EVALUATE.kind}:{uuid.uuid4().hex}" if self._prefix_cache else None

    def own(self, request: Request) -> Request:
        return request.model_copy(update=self._own)

    def key(self, request: Request, follow_ups: Sequence[str], choices: Sequence[str]) -> str:
        asked = request.model_dump(mode="json", exclude={*self._own}, exclude_defaults=True)
        return fingerprint([_CELL_FORMAT, self._conditions, self._prefix_cache, asked, follow_ups, choices])

    def warm_up(self, request: Request, shared_start: str) -> None:
        """Loads the model and reads what the prompts share, as a service has done before its users come."""
        if self._placed:
            first = request.conversation()[0]
            start = {"system": first.content if first.role == "system" else None, "prompt": f"{shared_start}…"}
            # All else is kept: a template can depend on it, and a grammar's vocabulary is built at its first use.
            short = request.settings.model_copy(update={"max_tokens": 2})
            warming = self.own(request).model_copy(update={**start, "messages": (), "settings": short})
            self._generate(self._job.part(self._progress), [warming], WARM_UP)

    def write(self, request: Request, follow_ups: Sequence[str]) -> MeasuredReply:
        """The last turn's reply."""
        *_, (_, _, outcome) = converse(self._job, self._generate, [Dialogue(self.own(request), tuple(follow_ups))])
        if isinstance(outcome, Refused):
            if isinstance(outcome.error, EndpointFault):
                raise outcome.error
            return MeasuredReply(error=str(outcome.error))
        run = outcome.run
        return MeasuredReply(
            reply=run.text,
            ttft_s=run.total_s if run.answer_ttft_s is None else run.answer_ttft_s,
            total_s=run.total_s,
            prompt_tokens=run.prompt_tokens,
            cached_tokens=run.cached_tokens,
            completion_tokens=run.completion_tokens,
            cut=run.finish_reason == "length",
            cold=run.cold,
            busy=run.contended,
            error=run.error,
            run=run.id,
            tool_calls=plain_calls(run.tool_calls),
            warnings=list(run.warnings),
        )

    def choose(self, request: Request, choices: Sequence[str]) -> MeasuredReply:
        if self._placed is None:
            raise InputError("The check `choice` needs a model on this machine.")
        (resolved,) = resolve_requests([self.own(request)], self._local.presets.load())

        def work(lease: Lease) -> MeasuredReply:
            watch, clock = CpuWatch(), self._local.recorder.clock
            ranking = rank_answers(lease.model, resolved, choices, self._job.cancelled, clock)
            return MeasuredReply(
                reply=ranking.winner,
                ttft_s=ranking.read_s,
                total_s=ranking.total_s,
                prompt_tokens=ranking.prompt_tokens,
                cached_tokens=ranking.cached_tokens,
                completion_tokens=ranking.longest_answer_tokens,
                cold=bool(lease.load_s or lease.model.backend.take_delays()),
                busy=watch.others_were_busy() and not self.target.traits.own_memory,
                log_likelihoods=ranking.log_likelihoods,
                warnings=ranking.warnings,
            )

        try:
            return self._local.use(self._job, self._placed, work)
        except InputError as error:
            log.info("A case could not be ranked", exc_info=True)
            return MeasuredReply(error=str(error))

    def _generate(self, job: Job, requests: Sequence[Request], policy: RunPolicy = EVALUATE) -> None:
        if self._placed is None:
            return self._router.generate(job, requests, policy)
        self._local.generate(
            job, Prepared(self._placed, resolve_requests(requests, self._local.presets.load())), policy
        )

    def _progress(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._job.emit(event)
