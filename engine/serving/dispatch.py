"""Takes requests to a worker, and the runs that come back to the history."""

import queue
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tokenpace.engine.core.errors import InputError, ModelError, StorageError
from tokenpace.engine.core.events import Finished
from tokenpace.engine.core.machine import describe_machine, library_versions
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.decoding.alternatives import ALTERNATIVES, describe_choice
from tokenpace.engine.decoding.orders import SHARED_KINDS, Order
from tokenpace.engine.decoding.scoring import replay
from tokenpace.engine.history.history import History
from tokenpace.engine.models.memory import kv_cache_bytes
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.generation import Context, Generation
from tokenpace.engine.serving.host import ModelHost, Placed, Turn, Waiting
from tokenpace.engine.serving.sharing import Ticket
from tokenpace.engine.text.prompt import Prompt

_BYTES_PER_TOKEN = 3
Deliver = Callable[[Finished], None]


class Dispatcher:
    def __init__(self, host: ModelHost, presets: PresetStore, history: History) -> None:
        self.host = host
        self.presets = presets
        self.session = uuid.uuid4().hex[:12]
        self.watchers: list[Callable[[Run], None]] = []
        self._history = history

    def orders(self, requests: Sequence[Request]) -> list[Order]:
        presets = self.presets.load()

        def order(request: Request) -> Order:
            names = (request.template, presets.model(Target.parse(request.target).model).template)
            template, fallback = (presets.template(name) if name else None for name in names)
            return Order(request, template, fallback)

        return [order(request) for request in requests]

    def place(self, job: Job, target: str, tokenizer: str | None, threads: int | None = None) -> Placed:
        presets = self.presets.load()
        placed = self.host.place(job, Target.parse_local(target), presets, tokenizer)
        ready = replace(placed.ready, files=replace(placed.ready.files, threads=threads))
        return replace(placed, ready=ready, warnings=(*placed.warnings, *presets.problems))

    def context(self, kind: str, placed: Placed) -> Context:
        converting = self.host.library.converter.busy.is_set
        return Context(self.session, kind, *self.provenance, placed.warnings, self.host.clock, converting)

    def generate(self, job: Job, placed: Placed, orders: Sequence[Order], kind: str, warm_up: bool = False) -> None:
        placed = self._with_draft(job, placed, orders)
        context, host, worker = self.context(kind, placed), self.host, self.host.worker(placed)

        def alone(turn: Turn, deliver: Deliver) -> None:
            generation = Generation(job, turn, context, deliver)
            if warm_up:
                generation.warm_up(orders[0])
            generation.run(orders)

        def join(deliver: Deliver) -> Future:
            queued = host.clock()

            def start() -> Generation:
                generation = Generation(job, host.take_turn(job, placed, host.clock() - queued), context, deliver)
                generation.start(orders)
                return generation

            return worker.share(
                Ticket(len(orders), _state_bytes(placed, orders), partial(worker.has, placed.needs), start)
            )

        if kind in SHARED_KINDS and not warm_up:
            self.collect(job, join)
        else:
            self.collect(job, lambda deliver: host.submit(job, placed, lambda turn: alone(turn, deliver)))

    def _with_draft(self, job: Job, placed: Placed, orders: Sequence[Order]) -> Placed:
        names = {None if o.request.settings.speculate is False else o.request.settings.draft for o in orders}
        if len(names) > 1:
            raise InputError("The requests of a batch must name the same draft model, or none.")
        if not names or (name := names.pop()) is None:
            return placed
        wanted, target = Target.parse_local(name), placed.option.target
        wanted = replace(wanted, device=target.device) if wanted.device == AUTO else wanted
        draft = self.place(job, str(wanted), None, placed.ready.files.threads)
        worker, both = self.host.worker(placed), replace(placed, draft=draft)
        if draft.option.target == target or self.host.worker(draft) is not worker:
            raise InputError(f"The draft must be a smaller model or precision, on {target.device} too.")
        if sum(size or 0 for _, size in both.needs) > worker.budget_bytes:
            raise ModelError(f"There is too little memory for {target} and its draft together. Leave the draft out.")
        return both

    def collect(self, job: Job, start: Callable[[Deliver], Future]) -> None:
        """Stores and emits runs from this thread, so that the worker never waits for the disk."""
        finished: queue.SimpleQueue[Finished | None] = queue.SimpleQueue()
        future = start(finished.put)
        future.add_done_callback(lambda _: finished.put(None))
        waiting = Waiting(job, future, self.host)
        while True:
            try:
                event = finished.get(timeout=POLL_S)
            except queue.Empty:
                waiting.look()
                continue
            if event is None:
                return future.result()
            self.store(event.run)
            job.emit(event)

    def store(self, run: Run) -> None:
        for watcher in self.watchers:
            watcher(run)
        try:
            self._history.add(run)
        except StorageError as error:
            run.warnings.append(f"This run was not stored. {error}")

    def place_again(self, job: Job, run: Run) -> Placed:
        placed = self.place(job, run.target, run.tokenizer)
        if placed.ready.source.revision != run.revision or placed.recipe != run.runtime.details.get("recipe", {}):
            raise InputError(f"{run.target} has changed since this reply was written. Generate the reply again.")
        return placed

    def inspect(self, job: Job, run: Run) -> None:
        def work(turn: Turn) -> Finished:
            model, choices = turn.model, []
            steps = replay(model, run.prompt_token_ids, run.token_ids, job.cancelled)
            for token, logits in zip(run.token_ids, steps, strict=False):
                choices.append(describe_choice(logits, token, model.tokenizer))
                job.report("score", "Replaying the reply", len(choices) / len(run.token_ids))
            return Finished(run, choices=tuple(choices))

        job.emit(self.host.use(job, self.place_again(job, run), work))

    def branch(self, job: Job, run: Run, forced: tuple[int, ...]) -> None:
        self.generate(job, self.place_again(job, run), [_order_again(run, forced, logprobs=ALTERNATIVES)], "branch")

    def repeat(self, job: Job, run: Run) -> None:
        order = _order_again(run, tuple(run.token_ids[: run.forced_tokens]), workload=run.workload)
        threads = run.runtime.details.get("threads_asked")
        self.generate(job, self.place(job, run.target, run.tokenizer, threads), [order], "repeat", warm_up=True)

    @cached_property
    def provenance(self) -> tuple[dict[str, Any], dict[str, str]]:
        return describe_machine(), library_versions()


def _state_bytes(placed: Placed, orders: Sequence[Order]) -> int:
    """Before the prompts are tokenised, so from their length."""
    total = 0
    for request in (order.request for order in orders):
        tokens = sum(len(message.content.encode()) for message in request.conversation()) // _BYTES_PER_TOKEN
        tokens += request.settings.max_tokens or DEFAULT_MAX_TOKENS
        total += kv_cache_bytes(placed.ready.source, placed.option.target.precision, tokens)
    return total


def _order_again(run: Run, forced: tuple[int, ...], **fields: Any) -> Order:
    request = Request(
        target=run.target,
        prompt=run.prompt,
        raw=True,
        tokenizer=run.tokenizer,
        settings=run.settings,
        reuse_key=None,
        owner=run.owner,
        **fields,
    )
    return Order(request, None, None, Prompt(run.prompt, list(run.prompt_token_ids)), forced)
