"""The one object that the page, the commands and programs all use."""

import os
import queue
import time
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import platformdirs

from tokenpace.engine.batch.records import BatchRecord
from tokenpace.engine.batch.runner import BatchResult, BatchRunner
from tokenpace.engine.batch.spec import Batch
from tokenpace.engine.devices import Device
from tokenpace.engine.errors import InputError, StorageError
from tokenpace.engine.events import Finished
from tokenpace.engine.generation import Context, Generation, Order
from tokenpace.engine.host import ModelHost, withdraw_if_cancelled
from tokenpace.engine.machine import describe_machine, library_versions, total_memory
from tokenpace.engine.models.manager import ModelManager
from tokenpace.engine.presets import Presets, PresetStore
from tokenpace.engine.request import Request
from tokenpace.engine.run import Run
from tokenpace.engine.storage.conversations import Conversations
from tokenpace.engine.storage.database import Database
from tokenpace.engine.storage.history import History
from tokenpace.engine.stream import POLL_S, Job, Jobs, Stream
from tokenpace.engine.target import Target
from tokenpace.engine.units import parse_size

DEFAULT_BUDGET_SHARE = 0.8


class Engine:
    """Safe to share between threads. Use it in a `with` block, or call `close`, to free its models."""

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        memory_budget: int | str | None = None,
        trust_remote_code: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        folder = home or os.environ.get("TOKENPACE_HOME") or platformdirs.user_data_dir("tokenpace", appauthor=False)
        self.home = Path(folder).expanduser().resolve()
        self.session = uuid.uuid4().hex[:12]
        self._clock = clock
        self._jobs = Jobs()
        self._host = ModelHost(self.home, _budget_bytes(memory_budget), trust_remote_code, clock)
        self._database = Database(self.home / "tokenpace.db")
        self.presets = PresetStore(self.home / "presets")
        self.models = ModelManager(self._host, self.presets, self._jobs)
        self.history = History(self._database)
        self.conversations = Conversations(self._database)

    def stream(self, request: Request, *, kind: str = "generate") -> Stream:
        """Yields Progress, then Started, Deltas and Finished; or raises, if the reply cannot start."""
        return self._jobs.start(lambda job: self._generate(job, [request], kind), raise_refusals=True)

    def stream_batch(self, requests: Sequence[Request], *, kind: str = "batch") -> Stream:
        """Decodes requests for one target together. Each ends with its own Finished or Refused."""
        requests = list(requests)
        if len({(request.target, request.tokenizer) for request in requests}) != 1:
            raise InputError("A batch needs at least one request, and all must name the same target and tokenizer.")
        return self._jobs.start(lambda job: self._generate(job, requests, kind))

    def generate(self, request: Request) -> Run:
        with self.stream(request) as stream:
            return next(event.run for event in stream if isinstance(event, Finished))

    def batch(self, batch: Batch) -> BatchResult:
        """Runs to the end. Records go to the output file, or into the result if there is none."""
        runner = BatchRunner(self, batch)
        for event in runner:
            if isinstance(event, BatchRecord) and batch.output is None:
                runner.result.records.append(event)
        return runner.result

    def devices(self) -> list[Device]:
        return self._host.devices()

    def close(self) -> None:
        self._jobs.close()
        self._host.close()
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _provenance(self) -> tuple[dict[str, Any], dict[str, str]]:
        return describe_machine(), library_versions()

    def _generate(self, job: Job, requests: list[Request], kind: str) -> None:
        presets = self.presets.load()
        orders = [_order(request, presets) for request in requests]
        placed = self._host.place(job, Target.parse(requests[0].target), presets, requests[0].tokenizer)
        warnings = (*placed.warnings, *presets.problems)
        converting = self._host.library.converter.busy.is_set
        context = Context(self.session, kind, *self._provenance, warnings, self._clock, converting)
        # Runs are stored from this thread, so that the worker never waits for the disk.
        finished: queue.SimpleQueue[Finished | None] = queue.SimpleQueue()
        future = self._host.submit(job, placed, lambda turn: Generation(job, turn, context, finished.put).run(orders))
        future.add_done_callback(lambda _: finished.put(None))
        while True:
            try:
                event = finished.get(timeout=POLL_S)
            except queue.Empty:
                withdraw_if_cancelled(job, future)
                continue
            if event is None:
                return future.result()
            try:
                self.history.add(event.run)
            except StorageError as error:
                event.run.warnings.append(f"This run was not stored. {error}")
            job.emit(event)


def _order(request: Request, presets: Presets) -> Order:
    fallback = presets.model(Target.parse(request.target).model).template
    return Order(request, *(presets.template(name) if name else None for name in (request.template, fallback)))


def _budget_bytes(budget: int | str | None) -> int:
    if budget is None:
        budget = os.environ.get("TOKENPACE_MEMORY_BUDGET") or int(total_memory() * DEFAULT_BUDGET_SHARE)
    if isinstance(budget, str):
        try:
            return parse_size(budget)
        except InputError as error:
            raise InputError(f"Memory budget: {error}") from None
    if budget <= 0:
        raise InputError(f"The memory budget must be above zero, not {budget}.")
    return budget
