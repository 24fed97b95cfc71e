"""The one loop. It admits queued work between two steps, and decodes all that is admitted together.

That is continuous batching. A timed run admits nothing beside it, and so is a batch of one.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tokenpace.engine.core.devices import SYSTEM_MEMORY
from tokenpace.engine.core.stream import Job
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.step import step
from tokenpace.engine.models.placer import Placed
from tokenpace.engine.serving.group import SequenceGroup, settle
from tokenpace.engine.serving.pool import ModelPool

log = logging.getLogger(__name__)

MAX_BATCHED_SEQUENCES = 32

Result = TypeVar("Result")
Stages = Generator[list[SequenceGroup], None, Any]
"""Runs on the scheduler's thread. What it yields is decoded to the end before it goes on."""


@dataclass(frozen=True)
class Demand:
    """What work asks of a batch that it joins."""

    job: Job
    placed: Placed
    sequences: int
    kv_cache_bytes: int
    """An estimate."""


@dataclass(eq=False)
class Work:
    stages: Stages
    activity: str
    """For those who wait behind it."""
    demand: Demand | None = None
    """None has the device to itself."""
    future: "Future[Any]" = field(default_factory=Future)
    groups: list[SequenceGroup] = field(default_factory=list)
    loading: "Future[None] | None" = None
    admitted_at: float | None = None


@dataclass(frozen=True)
class QueuePosition:
    number: int
    """From 1."""
    behind: str
    wait_s: float | None
    """A rough upper estimate, since a reply can end before its limit."""


class Scheduler:
    """Owns a model pool and the one thread that uses it. Work is admitted in order of arrival."""

    def __init__(self, pool: ModelPool) -> None:
        self.pool = pool
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"tokenpace-{pool.memory}")
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="tokenpace-loader")
        self._lock = threading.Lock()
        self._waiting: deque[Work] = deque()
        self._running: list[Work] = []
        self._looping = self._batch_is_full = False
        self._last_took_s: dict[str, float] = {}  # by activity

    def submit(self, work: Work) -> Work:
        with self._lock:
            if not self._looping:
                self._thread.submit(self._loop)
                self._looping = True
            self._waiting.append(work)
        return work

    def call(self, function: Callable[[], Result], activity: str) -> Work:
        """Work that decodes nothing, such as scoring or unloading."""

        def stages() -> Stages:
            yield from ()
            return function()

        return self.submit(Work(stages(), activity))

    def position(self, work: Work) -> QueuePosition | None:
        """None if the work is running, or is about to."""
        with self._lock:
            if work not in self._waiting:
                return None
            earlier = itertools.takewhile(lambda other: other is not work, self._waiting)
            queued = [other for other in earlier if not other.future.cancelled()]
            running = list(self._running)
        ahead = running + queued
        if not ahead or work.loading or (all(each.demand for each in (work, *ahead)) and not self._batch_is_full):
            return None
        estimates = [self._remaining_s(other) for other in ahead]
        known = [seconds for seconds in estimates if seconds is not None]
        wait_s = max(known[: len(running)], default=0) + sum(known[len(running) :]) if known == estimates else None
        behind = next((other for other in ahead if not other.demand), ahead[0]).activity
        return QueuePosition(len(queued) + 1, behind, wait_s)

    def close(self) -> None:
        self._loader.shutdown()
        self.call(lambda: self.pool.unload(lambda target: True), "the server to stop").future.result()
        self._thread.shutdown()

    def _loop(self) -> None:
        while self._has_work():
            self._admit()
            try:
                self._step()
            except BaseException as error:  # a fault of ours; no request may be left waiting for ever
                log.exception("The scheduler failed")
                for work in list(self._running):
                    self._retire(work)
                    work.future.set_exception(error)

    def _has_work(self) -> bool:
        with self._lock:
            self._looping = bool(self._waiting or self._running)
            return self._looping

    def _admit(self) -> None:
        while self._waiting:
            work = self._waiting[0]
            self._batch_is_full = not (work.future.cancelled() or self._has_room(work))
            if self._batch_is_full:
                return
            with self._lock:
                if not self._waiting.popleft().future.set_running_or_notify_cancel():
                    continue
                others = list(self._running)
                self._running.append(work)
            work.admitted_at = time.monotonic()
            self._advance(work)
            for each in (*others, work) if others else ():  # even a request that was refused has held the others up
                for group in each.groups:
                    group.contended = True

    def _has_room(self, work: Work) -> bool:
        if not self._running:
            return True
        demands = [each.demand for each in (*self._running, work) if each.demand]
        if work.demand is None or len(demands) <= len(self._running):
            return False
        decoding = sum(len(group.sequences) for each in self._running for group in each.groups)
        return (
            decoding + work.demand.sequences <= MAX_BATCHED_SEQUENCES
            # A KV pool that grows is there twice for a moment.
            and 2 * sum(demand.kv_cache_bytes for demand in demands) <= self.pool.spare_bytes()
            and self._has_its_model(work, work.demand)
        )

    def _has_its_model(self, work: Work, demand: Demand) -> bool:
        """One that fits beside the others is loaded on another thread, so that the running replies go on."""
        if work.loading:
            return work.loading.done() and self.pool.has(demand.placed)  # a failed load is tried again alone
        if self.pool.has(demand.placed):
            return True
        if not self.pool.fits_beside(demand.placed):
            return False
        if self.pool.memory != SYSTEM_MEMORY:  # a GPU's compiled steps belong to the thread that loaded the model
            return True
        work.loading = self._loader.submit(self.pool.load_beside, demand.job, demand.placed)
        for group in (group for each in self._running for group in each.groups):
            group.contended = True
        return False

    def _step(self) -> None:
        by_model: dict[LoadedModel, list[SequenceGroup]] = {}
        for work in self._running:
            for group in work.groups:
                if group.sequences:
                    by_model.setdefault(group.lease.model, []).append(group)
        for model, groups in by_model.items():
            step(model, [sequence for group in groups for sequence in group.sequences])
            settle(groups)
        for work in list(self._running):
            if not any(group.sequences for group in work.groups):
                self._advance(work)

    def _advance(self, work: Work) -> None:
        """To its next stage, or its end."""
        try:
            work.groups = next(work.stages)
        except StopIteration as end:
            self._last_took_s[work.activity] = time.monotonic() - (work.admitted_at or 0)
            self._retire(work)
            work.future.set_result(end.value)
        except BaseException as error:  # a panic in a Rust library is no Exception; whoever waits raises it
            self._retire(work)
            work.future.set_exception(error)

    def _retire(self, work: Work) -> None:
        with self._lock:
            self._running.remove(work)
        while work.groups:
            work.groups.pop().abandon()
        work.stages.close()

    def _remaining_s(self, work: Work) -> float | None:
        """From the pace of its replies, or else from how long the last work of its kind took."""
        paced = [seconds for group in list(work.groups) if (seconds := group.remaining_s()) is not None]
        if paced or work.activity not in self._last_took_s:
            return max(paced, default=None)
        left_s = self._last_took_s[work.activity] - (time.monotonic() - work.admitted_at if work.admitted_at else 0)
        return left_s if left_s > 0 else None
