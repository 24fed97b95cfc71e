"""Turns requests for this machine's devices into work for schedulers: one for system memory, and one for each GPU."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tokenpace.engine.backends.failures import OUT_OF_MEMORY, LoadFailed
from tokenpace.engine.core.devices import Device
from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.core.events import Event, Finished, Refused
from tokenpace.engine.core.policy import BRANCH, REPEAT, RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import ResolvedRequest, resolve_again, resolve_requests
from tokenpace.engine.decoding.scoring import ALTERNATIVES, describe_choice, replay
from tokenpace.engine.models.placer import Placed, Placer
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.group import Generation, SequenceGroup, warm_up_group
from tokenpace.engine.serving.pool import ModelPool, Resident, keys_of
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.scheduler import Scheduler
from tokenpace.engine.serving.work import ModelRequest, Stages, Work, as_stages, unloading

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 3
_RELEASE_WAIT_S = 2

Result = TypeVar("Result")


@dataclass(frozen=True)
class Prepared:
    """Requests for one target whose files are on disk, so that they can run with no download."""

    placed: Placed
    requests: list[ResolvedRequest]


class LocalServer:
    def __init__(self, placer: Placer, presets: PresetStore, recorder: Recorder) -> None:
        self.placer = placer
        self.presets = presets
        self.recorder = recorder
        self._schedulers: dict[str, Scheduler] = {}
        self._devices: dict[str, Device] = {}
        self._lock = threading.Lock()

    def prepare(self, job: Job, requests: Sequence[Request], wait_for_kernel: bool = True) -> Prepared:
        """Downloads and converts all that these requests need. They must share a target."""
        first, resolved = requests[0], resolve_requests(requests, self.presets.load())
        if len({(request.threads, request.settings.draft) for request in requests}) > 1:
            raise InputError("The requests of a batch must name the same draft model and thread count, or none.")
        if first.settings.draft and any(request.settings.speculate is False for request in requests):
            raise InputError("A draft model needs speculative decoding. Turn that on, or leave the draft out.")
        if all(request.all_images for request in requests):
            self.placer.check_sees(first.target)
        placed = self.placer.place(job, first.target, first.tokenizer, first.threads, wait_for_kernel=wait_for_kernel)
        return self._with_draft(job, placed, resolved)

    def generate(self, job: Job, prepared: Prepared, policy: RunPolicy, warm_up: bool = False) -> None:
        """Emits the requests' events, stores their runs, and returns when all have ended."""
        try:
            self._generate(job, prepared, policy, warm_up)
        except LoadFailed as error:
            placed = self.placer.fall_back(job, prepared.placed, error)
            self.generate(job, self._with_draft(job, placed, prepared.requests), policy, warm_up)

    def _generate(self, job: Job, prepared: Prepared, policy: RunPolicy, warm_up: bool) -> None:
        scheduler, queued = self.scheduler(prepared.placed), self.recorder.clock()
        wanted = ModelRequest(job, prepared.placed, policy.live)

        def stages() -> Stages:
            lease = scheduler.lease(wanted, self.recorder.clock() - queued)
            if warm_up and lease.model.cold:
                yield [warm_up_group(generation, lease)]
                job.check_cancelled()
            group = SequenceGroup(generation, lease)
            # The first estimate lacked the tokens of the template, tools, pictures and thinking budget.
            replies = (sequence.reply for sequence in group.sequences)
            work.kv_cache_bytes = _kv_cache_bytes(prepared, (len(reply.prompt.ids) + reply.limit for reply in replies))
            yield [group]

        shared = policy.shared and not warm_up
        activity = job.activity or ("other replies" if shared else "a timed run")
        estimate = _kv_cache_bytes(prepared, (_rough_length(resolved.request) for resolved in prepared.requests))
        work = Work(stages(), activity, [wanted], shared, len(prepared.requests), estimate)
        generation = self._generation(job, prepared, policy, work)
        scheduler.run(job, work)

    def generate_together(self, job: Job, parts: Sequence[tuple[Job, Prepared]], policy: RunPolicy) -> None:
        """Decodes several targets of one scheduler at the same time, each with a job of its own for its events.

        A target that cannot be loaded is Refused. If they do not fit in memory together, none runs.
        """
        scheduler, queued = self.scheduler(parts[0][1].placed), self.recorder.clock()
        models = [ModelRequest(part, prepared.placed) for part, prepared in parts]

        def stages() -> Stages:
            if any(isinstance(each.error, LoadFailed) and each.error.code == OUT_OF_MEMORY for each in models):
                return
            queue_s, ready = self.recorder.clock() - queued - sum(each.load_s for each in models), []
            for wanted, generation in zip(models, generations, strict=True):
                try:
                    lease = scheduler.lease(wanted, queue_s + wanted.load_s)
                except Cancelled:
                    raise
                except TokenpaceError as error:
                    log.info("%s could not be loaded", wanted.placed.option.target, exc_info=True)
                    wanted.job.emit(Refused(error))
                    continue
                if lease.model.cold:
                    yield [warm_up_group(generation, lease)]
                ready.append((generation, lease))
            job.check_cancelled()
            groups = [SequenceGroup(generation, lease) for generation, lease in ready]
            for group in groups:
                group.contended = True
            yield groups

        work = Work(stages(), job.activity or "a comparison", models)
        generations = [self._generation(part, prepared, policy, work) for part, prepared in parts]
        if scheduler.pool.fits_budget(each.placed for each in models):
            scheduler.run(job, work)

    def use(self, job: Job, placed: Placed, work: Callable[[Lease], Result]) -> Result:
        """Calls `work` with the model, alone on the device. It is for scoring and other uses that make no run."""
        scheduler, wanted = self.scheduler(placed), ModelRequest(job, placed)

        def with_model() -> Result:
            lease = scheduler.lease(wanted)
            with lease.model.scoring():
                return work(lease)

        return scheduler.run(job, Work(as_stages(with_model), job.activity or "other work on a model", [wanted]))

    def load(self, job: Job, placed: Placed) -> None:
        """Loads a model while replies go on. If this is cancelled, the model is dropped as soon as it has loaded."""
        scheduler, wanted = self.scheduler(placed), ModelRequest(job, placed, serves=True)
        try:
            scheduler.run(job, Work(as_stages(partial(scheduler.lease, wanted)), "a load", [wanted], shared=True))
        except Cancelled:
            scheduler.submit(unloading(partial(scheduler.pool.release, placed.option.target.__eq__)))
            raise
        except LoadFailed as error:
            self.load(job, self.placer.fall_back(job, placed, error))

    def fit_together(self, placements: Iterable[Placed]) -> bool:
        """Says whether these models can all stay loaded at once, within the budget and the memory that is free."""
        by_pool: dict[ModelPool, list[Placed]] = {}
        for placed in placements:
            by_pool.setdefault(self.scheduler(placed).pool, []).append(placed)
        return all(pool.fits_budget(sharing) and pool.fits_memory(sharing) for pool, sharing in by_pool.items())

    def make_room(self, job: Job, placed: Placed) -> None:
        """Makes room for a study's model without unloading one that is in use, or raises a ModelError."""
        scheduler = self.scheduler(placed)
        pool = scheduler.pool

        def free() -> None:
            if needed := sum(size for _, size in pool.missing(placed)):
                pool.make_room_for_study(job, str(placed.option.target), needed, keys_of(placed), budgeted=True)

        scheduler.run(job, unloading(free))

    def run_in_background(self, job: Job, placed: Placed, function: Callable[[], Result], memory_bytes: int) -> Result:
        """Calls a function that starts a process of `memory_bytes`. Replies go on, but timed work and loads wait."""
        scheduler = self.scheduler(placed)

        def stages() -> Stages:
            what = f"A separate process for {placed.option.target}"
            scheduler.pool.make_room_for_study(job, what, memory_bytes, own=(), budgeted=False)
            return (yield from scheduler.in_background(function))

        activity = job.activity or "a memory measurement"
        return scheduler.run(job, Work(stages(), activity, shared=True, needs_loader=True))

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
        name = placed.option.target.device
        if (device := self._devices.get(name)) is None:  # finding it looks at the disk, too slowly for every request
            device = self._devices[name] = self.placer.device_of(placed)
        with self._lock:
            if device.memory_pool not in self._schedulers:
                pool = ModelPool(device.memory_pool, self.placer.budget(device))
                self._schedulers[device.memory_pool] = Scheduler(pool, self.recorder.clock)
            return self._schedulers[device.memory_pool]

    def residents(self) -> list[Resident]:
        return [resident for scheduler in list(self._schedulers.values()) for resident in scheduler.pool.residents()]

    def unload(self, matches: Callable[[Target], bool]) -> list[Target]:
        """Unloads the matching models, once the work that already needs them has ended."""
        schedulers = list(self._schedulers.values())
        works = [each.submit(unloading(partial(each.pool.unload, matches), blocked_by=matches)) for each in schedulers]
        return [target for work in works for target in work.future.result()]

    def release(self, matches: Callable[[Target], bool]) -> None:
        """Unloads the matching models that only studies have used. It waits only briefly for a busy scheduler."""
        works = [
            each.submit(unloading(partial(each.pool.release, matches))) for each in list(self._schedulers.values())
        ]
        futures.wait([work.future for work in works], _RELEASE_WAIT_S)

    def close(self) -> None:
        while self._schedulers:
            self._schedulers.popitem()[1].close()

    def _with_draft(self, job: Job, placed: Placed, requests: list[ResolvedRequest]) -> Prepared:
        draft = requests[0].request.settings.draft
        return Prepared(self.placer.with_draft(job, placed, draft) if draft else placed, requests)

    def _generation(self, job: Job, prepared: Prepared, policy: RunPolicy, work: Work) -> Generation:
        def emit(event: Event) -> None:
            if isinstance(event, Finished):  # its run is stored on the request's thread
                work.callbacks.put(partial(self.recorder.emit, job, policy, event))
            else:
                job.emit(event)

        make_run, converting = self.recorder.run_maker(policy), self.placer.library.converter.busy.is_set
        return Generation(
            job.part(emit), prepared.placed, prepared.requests, policy, make_run, self.recorder.clock, converting
        )


def _kv_cache_bytes(prepared: Prepared, lengths: Iterable[int]) -> int:
    ready = prepared.placed.ready
    return sum(ready.source.kv_cache_bytes(ready.files.precision, tokens) for tokens in lengths)


def _rough_length(request: Request) -> int:
    """Estimates the tokens of a prompt and its reply from the prompt's bytes, since it is not tokenised yet."""
    text = sum(len(message.content.encode()) for message in request.conversation()) // _BYTES_PER_TOKEN
    return text + len(request.prompt_ids) + (request.settings.max_tokens or DEFAULT_MAX_TOKENS)
