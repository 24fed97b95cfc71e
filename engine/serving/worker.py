"""The thread that owns the models in one pool of memory. Work on it takes turns, in order of arrival."""

import gc
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from tokenpace.engine.backends.devices import free_memory, release_memory
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.decoding.model import LoadedModel, load_model
from tokenpace.engine.models.library import ReadyModel
from tokenpace.engine.serving.sharing import SharedTurn, Ticket

Result = TypeVar("Result")


@dataclass(frozen=True)
class Resident:
    """A loaded model, as seen from outside its worker."""

    target: Target
    memory_bytes: int | None
    """An estimate."""
    measured_bytes: int | None
    runtime: str


class Worker:
    def __init__(self, pool: str, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._pool = pool
        self._executor = ThreadPoolExecutor(1, thread_name_prefix=f"tokenpace-{pool}")
        self._models: dict[tuple[object, ...], LoadedModel] = {}  # least recently used first
        self._lock = threading.Lock()
        self._unfinished: dict[Future, SharedTurn | None] = {}  # in order of arrival
        self._shared: SharedTurn | None = None  # one that can still be joined, as nothing is queued behind it

    def submit(self, work: Callable[[], Result]) -> "Future[Result]":
        with self._lock:
            self._shared = None
            return self._note(self._executor.submit(work), None)

    def share(self, ticket: Ticket) -> "Future[None]":
        with self._lock:
            if not (self._shared and self._shared.join(ticket)):
                self._shared = SharedTurn(self._spare_bytes)
                self._shared.join(ticket)
                self._executor.submit(self._shared.run)
            return self._note(ticket.future, self._shared)

    def place_in_queue(self, future: Future) -> int | None:
        """From 1; None if it is running, or is about to."""
        unfinished = dict(self._unfinished)
        if future not in unfinished or future.running():
            return None
        ahead = [
            other for other in itertools.takewhile(lambda other: other is not future, unfinished) if not other.done()
        ]
        turn = unfinished[future]
        if not ahead or (turn and not turn.full and all(unfinished[other] is turn for other in ahead)):
            return None
        return 1 + sum(not other.running() for other in ahead)

    def _note(self, future: Future, turn: SharedTurn | None) -> Future:
        self._unfinished[future] = turn
        future.add_done_callback(self._unfinished.pop)
        return future

    def residents(self) -> list[Resident]:
        with self._lock:
            models = list(self._models.values())
        return [
            Resident(model.target, model.memory_bytes, model.measured_memory(), model.backend.runtime.summary())
            for model in models
        ]

    def has(self, wanted: Sequence[tuple[ReadyModel, int | None]]) -> bool:
        return all(_key(ready) in self._models for ready, _ in wanted)

    def _spare_bytes(self) -> int:
        return self.budget_bytes - self._used_bytes()

    def _used_bytes(self) -> int:
        return sum(model.memory_bytes or 0 for model in self._models.values())

    def acquire(
        self, job: Job, ready: ReadyModel, memory_bytes: int | None, spared: Sequence[LoadedModel] = ()
    ) -> tuple[LoadedModel, bool]:
        """On the worker: the model, and whether it had to be loaded."""
        key = _key(ready)
        with self._lock:
            if key in self._models:
                self._models[key] = self._models.pop(key)
                return self._models[key], False
        self._make_room(job, ready.files.target, memory_bytes or 0, spared)
        job.report("load", f"Loading {ready.files.target}")
        try:
            model = load_model(ready)
        except Exception:
            self._executor.submit(self._clean_up)  # later, when the error no longer holds what was loaded
            raise
        model.memory_bytes = memory_bytes
        self._drop(lambda other: other.target == model.target)  # another revision, tokenizer or thread count
        with self._lock:
            self._models[key] = model
        return model, True

    def holds(self, model: LoadedModel) -> bool:
        return any(other is model for other in self._models.values())

    def unload(self, matches: Callable[[Target], bool]) -> list[Target]:
        """Waits for the replies ahead of it."""
        return self.submit(lambda: self._drop(lambda model: matches(model.target))).result()

    def close(self) -> None:
        self.unload(lambda target: True)
        self._executor.shutdown()

    def _make_room(self, job: Job, target: Target, needed: int, spared: Sequence[LoadedModel]) -> None:
        def free() -> int:
            return free_memory(self._pool)

        if needed > free() + self._used_bytes():  # refused while the loaded models are still there
            raise ModelError(
                f"There is too little memory for {target}: it needs about {format_size(needed)}, and other programs "
                f"leave {format_size(free() + self._used_bytes())}. Close some, or choose a lower precision."
            )
        for oldest in [model.target for model in self._models.values() if model not in spared]:
            if self._used_bytes() + needed > self.budget_bytes or needed > free():
                job.report("load", f"Unloading {oldest} to make room")
                self._drop(lambda model: model.target == oldest)  # noqa: B023

    def _clean_up(self) -> None:
        gc.collect()
        release_memory(self._pool)

    def _drop(self, matches: Callable[[LoadedModel], bool]) -> list[Target]:
        with self._lock:
            dropped = [self._models.pop(key) for key, model in list(self._models.items()) if matches(model)]
        targets = [model.target for model in dropped]
        while dropped:
            dropped.pop().backend.close()
        if targets:
            self._clean_up()
        return targets


def _key(ready: ReadyModel) -> tuple[object, ...]:
    return ready.files.target, ready.source.revision, ready.files.folder, ready.tokenizer_folder, ready.files.threads
