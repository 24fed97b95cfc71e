"""This machine as the router sees it: a scheduler for each memory, and the work that requests make for them."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tokenpace.engine.backends.failures import LoadFailed
from tokenpace.engine.backends.memory import kv_cache_bytes
from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.core.events import Event, Finished, Refused
from tokenpace.engine.core.policy import BRANCH, REPEAT, RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.decoding.alternatives import ALTERNATIVES, describe_choice
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import ResolvedRequest, resolve_again, resolve_requests
from tokenpace.engine.decoding.scoring import replay
from tokenpace.engine.models.placer import Placed, Placer
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.group import RunContext, SequenceGroup, warm_up_group
from tokenpace.engine.serving.pool import ModelPool, Resident
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.scheduler import Demand, Scheduler, Stages, Work
from tokenpace.engine.serving.waiting import Chores, wait_for

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 3

Result = TypeVar("Result")


@dataclass(frozen=True)
class Prepared:
    """Requests for one target, with its files on disk."""

    placed: Placed
    requests: list[ResolvedRequest]


class LocalServer:
    def __init__(self, placer: Placer, presets: PresetStore, recorder: Recorder) -> None:
        self.placer = placer
        self.presets = presets
        self.recorder = recorder
        self._schedulers: dict[str, Scheduler] = {}
        self._lock = threading.Lock()

    def prepare(self, job: Job, requests: Sequence[Request]) -> Prepared:
        """The requests share a target. Every download and conversion that they need happens here."""
        first, resolved = requests[0], resolve_requests(requests, self.presets.load())
        if len({(request.threads, request.settings.draft) for request in requests}) > 1:
            raise InputError("The requests of a batch must name the same draft model and thread count, or none.")
        if first.settings.draft and any(request.settings.speculate is False for request in requests):
            raise InputError("A draft model needs speculative decoding. Turn that on, or leave the draft out.")
        if all(request.all_images for request in requests):
            self.placer.check_sees(first.target)
        return self._with_draft(job, self.placer.place(job, first.target, first.tokenizer, first.threads), resolved)

    def generate(self, job: Job, prepared: Prepared, policy: RunPolicy, warm_up: bool = False) -> None:
        """Emits the requests' events, stores their runs, and returns when all have ended."""
        try:
            self._generate(job, prepared, policy, warm_up)
        except LoadFailed as error:
            placed = self.placer.fall_back(job, prepared.placed, error)
            self.generate(job, self._with_draft(job, placed, prepared.requests), policy, warm_up)

    def _generate(self, job: Job, prepared: Prepared, policy: RunPolicy, warm_up: bool) -> None:
        scheduler, chores, queued = self.scheduler(prepared.placed), Chores(), self.recorder.clock()
        context = self._context(policy, prepared.placed)

        def stages() -> Stages:
            lease = scheduler.pool.lease(job, prepared.placed, self.recorder.clock() - queued)
            if warm_up and lease.model.cold:
                yield [warm_up_group(job, lease, context, prepared.requests[0])]
                job.check_cancelled()
            yield [SequenceGroup(self._storing(job, chores, policy), lease, context, prepared.requests)]

        demand = _demand(job, prepared) if policy.shared and not warm_up else None
        work = Work(stages(), job.activity or ("other replies" if demand else "a timed run"), demand)
        wait_for(job, scheduler, scheduler.submit(work), chores)

    def generate_together(self, job: Job, parts: Sequence[tuple[Job, Prepared]], policy: RunPolicy) -> None:
        """Several targets of one scheduler in one batch, each with a job of its own for its events.

        One that cannot be loaded is Refused. If they do not fit in memory together, none runs.
        """
        scheduler, chores, queued = self.scheduler(parts[0][1].placed), Chores(), self.recorder.clock()

        def stages() -> Stages:
            queue_s, ready = self.recorder.clock() - queued, []
            for part, prepared in parts:
                try:
                    lease = scheduler.pool.lease(part, prepared.placed, queue_s)
                except Cancelled:
                    raise
                except TokenpaceError as error:
                    log.info("%s could not be loaded", prepared.placed.option.target, exc_info=True)
                    part.emit(Refused(error))
                    continue
                context = self._context(policy, prepared.placed)
                if lease.model.cold:
                    yield [warm_up_group(part, lease, context, prepared.requests[0])]
                ready.append((self._storing(part, chores, policy), lease, context, prepared.requests))
            job.check_cancelled()
            if all(scheduler.pool.holds(lease) for _, lease, _, _ in ready):
                groups = [SequenceGroup(*arguments) for arguments in ready]
                for group in groups:
                    group.contended = True
                yield groups

        if scheduler.pool.has_room_for(prepared.placed for _, prepared in parts):
            wait_for(job, scheduler, scheduler.submit(Work(stages(), job.activity or "a comparison")), chores)

    def use(self, job: Job, placed: Placed, work: Callable[[Lease], Result]) -> Result:
        """The model to itself, for work that is not a run."""
        scheduler = self.scheduler(placed)

        def with_model() -> Result:
            lease = scheduler.pool.lease(job, placed, 0.0)
            with lease.model.scoring():
                return work(lease)

        return wait_for(job, scheduler, scheduler.call(with_model, job.activity or "other work on a model"))

    def inspect(self, job: Job, run: Run) -> None:
        def work(lease: Lease) -> Finished:
            model, choices = lease.model, []
            steps = replay(model, run.prompt_token_ids, run.token_ids, job.cancelled, run.images)
            for token, logits in zip(run.token_ids, steps, strict=False):
                choices.append(describe_choice(logits, token, model.tokenizer))
                job.report("score", "Replaying the reply", len(choices) / len(run.token_ids))
            return Finished(run, choices=tuple(choices))

        job.emit(self.use(job, self.placer.place_again(job, run), work))

    def branch(self, job: Job, run: Run, forced: tuple[int, ...]) -> None:
        again = resolve_again(run, forced, logprobs=ALTERNATIVES)
        self.generate(job, self._with_draft(job, self.placer.place_again(job, run), [again]), BRANCH)

    def repeat(self, job: Job, run: Run) -> None:
        again = resolve_again(run, tuple(run.token_ids[: run.forced_tokens]), workload=run.workload)
        placed = self.placer.place(job, run.target, run.tokenizer, run.runtime.details.get("threads_asked"))
        self.generate(job, self._with_draft(job, placed, [again]), REPEAT, warm_up=True)

    def scheduler(self, placed: Placed) -> Scheduler:
        device = self.placer.device_of(placed)
        with self._lock:
            if device.memory_pool not in self._schedulers:
                pool = ModelPool(device.memory_pool, self.placer.budget(device), self.recorder.clock)
                self._schedulers[device.memory_pool] = Scheduler(pool)
            return self._schedulers[device.memory_pool]

    def residents(self) -> list[Resident]:
        return [resident for scheduler in list(self._schedulers.values()) for resident in scheduler.pool.residents()]

    def unload(self, matches: Callable[[Target], bool]) -> list[Target]:
        """Waits for the work that is ahead of it."""
        schedulers = list(self._schedulers.values())
        calls = [each.call(partial(each.pool.unload, matches), "a model to be unloaded") for each in schedulers]
        return [target for call in calls for target in call.future.result()]

    def close(self) -> None:
        while self._schedulers:
            self._schedulers.popitem()[1].close()

    def _with_draft(self, job: Job, placed: Placed, requests: list[ResolvedRequest]) -> Prepared:
        draft = requests[0].request.settings.draft
        return Prepared(self.placer.with_draft(job, placed, draft) if draft else placed, requests)

    def _context(self, policy: RunPolicy, placed: Placed) -> RunContext:
        recorder, converting = self.recorder, self.placer.library.converter.busy.is_set
        return RunContext(
            recorder.session, policy, *recorder.provenance, placed.warnings, recorder.clock, converting, placed.reason
        )

    def _storing(self, job: Job, chores: Chores, policy: RunPolicy) -> Job:
        """The same job, but a run is stored, on the request's thread, before anyone hears that it has finished."""

        def store(event: Finished) -> None:
            self.recorder.store(event.run, policy)
            job.emit(event)

        def emit(event: Event) -> None:
            if isinstance(event, Finished):
                chores.put(partial(store, event))
            else:
                job.emit(event)

        return job.part(emit)


def _demand(job: Job, prepared: Prepared) -> Demand:
    """Before the prompts are tokenised, so from their length."""
    placed, total = prepared.placed, 0
    for request in (resolved.request for resolved in prepared.requests):
        tokens = sum(len(message.content.encode()) for message in request.conversation()) // _BYTES_PER_TOKEN
        tokens += len(request.prompt_ids)
        tokens += request.settings.max_tokens or DEFAULT_MAX_TOKENS
        total += kv_cache_bytes(placed.ready.source, placed.ready.files.precision, tokens)
    return Demand(job, placed, len(prepared.requests), total)
