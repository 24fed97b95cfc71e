"""The scheduler starts queued work between two decode steps, and decodes all running replies together.

That is continuous batching. Its rules:

- Shared work, such as a chat, starts as soon as its model is loaded and the batch has room.
- Exclusive work, such as a timed run, starts when all that arrived before it has ended. Shared work that arrives
  meanwhile still starts, and is paused while the exclusive work runs.
- Models load on another thread, one at a time, while replies go on. Nothing is timed during a load.
- If the oldest work lacks room, nothing else starts until it has room, so no work waits for ever.
"""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import Empty
from typing import Any

from tokenpace.engine.backends.provider import ReadyModel
from tokenpace.engine.core.devices import SYSTEM_MEMORY
from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.stream import POLL_S, Job, abandon
from tokenpace.engine.core.units import format_duration
from tokenpace.engine.decoding.model import Lease, LoadedModel
from tokenpace.engine.decoding.step import step
from tokenpace.engine.serving.group import SequenceGroup, record_step
from tokenpace.engine.serving.pool import ModelPool
from tokenpace.engine.serving.work import ModelRequest, Obstacle, Stages, Work, as_stages

log = logging.getLogger(__name__)

MAX_BATCHED_SEQUENCES = 32
KV_POOL_FACTOR = 2  # a KV pool doubles when it is full, so it can be twice the size of what it holds
_REPORT_EVERY_S = 1.0


@dataclass(frozen=True)
class _Load:
    """A model that the loader thread is reading."""

    wanted: ModelRequest
    ready: ReadyModel
    steps_before: int


class Scheduler:
    """Owns a model pool, and the one thread that decodes with its models."""

    def __init__(self, pool: ModelPool, clock: Callable[[], float]) -> None:
        self.pool = pool
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"tokenpace-{pool.memory}")
        self._lock = threading.Lock()
        self._queue: list[Work] = []  # running and waiting, in order of arrival
        self._changed = threading.Event()  # waiting work may be able to start
        self._loader: tuple[threading.Thread, Future[Any]] | None = None
        self._load: _Load | None = None
        self._looping = False
        self._steps = 0
        self._last_took_s: dict[str, float] = {}  # by activity

    def submit(self, work: Work) -> Work:
        work.future.add_done_callback(lambda _: self._changed.set())
        with self._lock:
            if not self._looping:
                self._thread.submit(self._loop)
                self._looping = True
            self._queue.append(work)
        self._changed.set()
        return work

    def run(self, job: Job, work: Work) -> Any:
        """Runs the work and returns its result. While it is queued, the job gets progress and can cancel it at once."""
        job.check_cancelled()
        callbacks = work.callbacks  # if the future held the work, that cycle would keep the result in memory
        self.submit(work).future.add_done_callback(lambda _: callbacks.put(None))
        said, due = None, 0.0
        while True:
            if is_queued := work.started_at is None:
                if job.cancelled.is_set() and work.future.cancel():
                    raise Cancelled
                if time.monotonic() >= due and (message := self._describe_wait(work)):
                    if message != said:
                        job.report("wait", message)
                    said, due = message, time.monotonic() + _REPORT_EVERY_S
            try:
                callback = callbacks.get(timeout=POLL_S if is_queued else None)
            except Empty:
                continue
            if callback is None:
                return work.future.result()
            callback()

    def lease(self, wanted: ModelRequest, waited_s: float = 0.0) -> Lease:
        """Gives running work a model that it asked for, or raises the error of its load."""
        wanted.job.check_cancelled()
        if wanted.error:
            raise wanted.error
        model, *drafts = self.pool.take(wanted.placed, wanted.serves)
        for draft in drafts:
            model.check_draft(draft)
        queue_s, running = max(0.0, waited_s - wanted.load_s), self._running()
        # Compiling would stall other replies, so it is put off until some work has the device to itself.
        if len(running) == 1 or not running[0].shared:
            for each in (model, *drafts):
                if each.backend.needs_preparing:
                    wanted.job.report("load", f"Compiling {each.target}")
                    self._timed_as_load(wanted, each.backend.prepare)
        return Lease(model, wanted.load_s, queue_s, next(iter(drafts), None), self._make_room_for_kv(wanted, model))

    def kv_cache_allowance(self) -> int:
        """Returns the most bytes that the KV pools can take for the running work and the prefix caches."""
        return KV_POOL_FACTOR * (sum(work.kv_cache_bytes for work in self._running()) + self.pool.kept_prefix_bytes())

    def in_background(self, function: Callable[[], Any]) -> Stages:
        """Calls the function on the loader's thread. Use it with `yield from`, in work that has `needs_loader`."""
        future = self._start_loader(function)
        while not future.done():
            yield None
        return future.result()

    def close(self) -> None:
        """Unloads every model. A load cannot be cut short, so one that is under way is left to end by itself."""

        def stop() -> None:
            if self._loader and self._load:
                abandon(self._loader[0])
                self._loader[1].add_done_callback(lambda done: done.exception() or done.result().backend.close())
            self._loader = self._load = None
            self.pool.unload(lambda target: True)

        work = Work(as_stages(stop), "the server to stop", shared=True, blocked_by=lambda target: True)
        self.submit(work).future.result()
        self._thread.shutdown()

    def _loop(self) -> None:
        while self._has_work():
            try:
                if self._changed.is_set():
                    self._changed.clear()
                    self._finish_load()
                    self._admit()
                if not self._step() and (self._queue or self._loader):
                    self._changed.wait()
            except BaseException as error:  # a fault of ours; no request may be left waiting for ever
                log.exception("The scheduler failed")
                for work in self._running() or list(self._queue):
                    self._end(work, error=error)
                self._changed.set()

    def _has_work(self) -> bool:
        with self._lock:
            self._looping = bool(self._queue or self._loader)
            return self._looping

    def _running(self) -> list[Work]:
        """Returns the work that has started, paused or not."""
        return [work for work in list(self._queue) if work.started_at is not None]

    def _before(self, work: Work) -> list[Work]:
        return list(itertools.takewhile(lambda other: other is not work, list(self._queue)))

    # Starting work

    def _admit(self) -> None:
        for work in list(self._queue):
            if work.future.cancelled():
                self._end(work)
        for work in list(self._queue):
            is_oldest = work is self._queue[0]
            if work.started_at is None and (work.shared or is_oldest):
                try:
                    work.obstacle = self._find_obstacle(work)
                    if work.obstacle is None:
                        self._start(work)
                except BaseException as error:
                    log.exception("The scheduler could not start some work")
                    self._end(work, error=error)
            if self._queue and work is self._queue[0] and _holds_up_the_rest(work):
                return

    def _find_obstacle(self, work: Work) -> Obstacle | None:
        """Returns what keeps the work from starting, or None. If a model is missing and fits, this starts its load."""
        others = [other for other in (*self._before(work), *self._running()) if other is not work]
        if work.blocked_by and any(work.blocked_by(target) for other in others for target in other.targets):
            return "room"
        if work.shared and not self._batch_has_room(work):
            return "room"
        for wanted in work.models:
            if wanted.error or not (missing := self.pool.missing(wanted.placed)):
                continue
            if self._loader:
                return "own load" if self._load and self._load.wanted is wanted else "loader"
            ready, size = missing[0]
            try:
                spared = {key for other in others for key in other.keys}
                if not self.pool.make_room(wanted.job, ready.files.target, size, work.keys, spared):
                    return "room"
            except TokenpaceError as error:
                log.info("There is no room for %s", ready.files.target, exc_info=True)
                wanted.error = error
                continue
            self._begin_load(wanted, ready, size)
            return "own load"
        return "loader" if self._loader and (work.needs_loader or not work.shared) else None

    def _batch_has_room(self, work: Work) -> bool:
        running = self._running()
        decoding = sum(other.decoding for other in running)
        if not (decoding and work.sequences):
            return True
        kv_cache_bytes = sum(each.kv_cache_bytes for each in (*running, work))
        fits = KV_POOL_FACTOR * kv_cache_bytes <= self.pool.spare_bytes()
        return fits and decoding + work.sequences <= MAX_BATCHED_SEQUENCES

    def _start(self, work: Work) -> None:
        if not work.future.set_running_or_notify_cancel():
            return self._end(work)
        others = [other for other in self._running() if other.decoding]
        work.started_at = time.monotonic()
        self.pool.pinned |= work.keys
        self._advance(work)
        for other in others:  # even a request that was refused has held the others up
            other.mark_contended()
        if others and work.shared:
            work.mark_contended()

    # Loading

    def _begin_load(self, wanted: ModelRequest, ready: ReadyModel, size: int) -> None:
        wanted.job.report("load", f"Loading {ready.files.target}")
        self._start_loader(lambda: self._timed_as_load(wanted, partial(self.pool.load, ready, size)))
        self._load = _Load(wanted, ready, self._steps)

    def _timed_as_load(self, wanted: ModelRequest, function: Callable[[], Any]) -> Any:
        began = self._clock()
        result = function()
        wanted.load_s += self._clock() - began
        return result

    def _make_room_for_kv(self, wanted: ModelRequest, model: LoadedModel) -> int | None:
        """Makes room for KV caches on a GPU, and returns the longest sequence that fits. On the CPU it returns None."""
        if self.pool.memory == SYSTEM_MEMORY or not model.kv_token_bytes:
            return None
        self.pool.make_room_for_kv(wanted.job, lambda: self.kv_cache_allowance() <= self.pool.kv_room(), wanted.serves)
        tokens = max(self.pool.kv_room() // model.kv_token_bytes, 1)
        return 1 << (tokens.bit_length() - 1) if model.backend.rewinds else tokens  # a pool's size is a power of two

    def _start_loader(self, function: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            self._changed.set()

        thread = threading.Thread(target=run, name="tokenpace-loader")
        thread.start()
        self._loader = thread, future
        return future

    def _finish_load(self) -> None:
        if not (self._loader and self._loader[1].done()):
            return
        future, load = self._loader[1], self._load
        self._loader = self._load = None
        if load is None:
            return
        if error := future.exception():
            load.wanted.error = error
            return
        model = future.result()
        if self._steps != load.steps_before:
            model.growth_bytes = None  # the process has also grown for the replies that ran meanwhile
        needed = {key for work in list(self._queue) for key in work.keys}
        self.pool.add(load.ready, model, needed, load.wanted.serves)

    # Running work

    def _step(self) -> bool:
        """Decodes one step for all work that is not paused. Returns False if there was nothing to decode."""
        running = self._running()
        is_paused = bool(running) and not running[0].shared
        by_model: dict[LoadedModel, list[SequenceGroup]] = {}
        for work in running:
            if self._loader:
                work.mark_contended()
            for group in work.groups:
                if group.sequences and (not (is_paused and work.shared) or group.cancelled):
                    by_model.setdefault(group.lease.model, []).append(group)
        before = sum(work.decoding for work in running)
        for model, groups in by_model.items():
            step(model, [sequence for group in groups for sequence in group.sequences])
            record_step(groups)
            self._steps += 1
        if sum(work.decoding for work in running) < before:
            self._changed.set()
        for work in running:
            if not work.decoding:
                self._advance(work)
        return bool(by_model)

    def _advance(self, work: Work) -> None:
        """Runs the work until it has replies to decode, waits for a background task, or ends."""
        try:
            while (groups := next(work.stages)) is not None:
                work.groups = groups
                if work.decoding:
                    break
        except StopIteration as end:
            self._last_took_s[work.activity] = time.monotonic() - (work.started_at or 0)
            self._end(work, end.value)
        except BaseException as error:  # a Rust panic is not an Exception; the waiting thread raises it again
            self._end(work, error=error)

    def _end(self, work: Work, result: Any = None, error: BaseException | None = None) -> None:
        with self._lock:
            self._queue = [other for other in self._queue if other is not work]
        self.pool.pinned = {key for other in self._running() for key in other.keys}
        try:
            while work.groups:
                work.groups.pop().abandon()
            work.stages.close()
        except Exception:
            log.exception("The scheduler could not clear up after some work")
        with contextlib.suppress(InvalidStateError):  # it was cancelled while it waited
            work.future.set_exception(error) if error else work.future.set_result(result)

    # Describing the wait to queued work

    def _describe_wait(self, work: Work) -> str | None:
        """Says what the work waits for, or None if it is about to start or its own model is loading. Thread-safe."""
        earlier = [other for other in self._before(work) if not other.future.done()]
        if work.started_at is not None or work.obstacle == "own load":
            return None
        if work.obstacle == "loader" or (earlier and not work.shared and earlier[0].obstacle == "loader"):
            return f"Waiting for {'a model to load' if self._load else 'a memory measurement'}: number 1 in the queue"
        if work.shared and work.obstacle is None:
            if not (earlier and _holds_up_the_rest(earlier[0])):
                return None
            earlier = [earlier[0], *itertools.takewhile(lambda other: not other.shared, earlier[1:])]
        running = self._running() if work.obstacle else [other for other in earlier if other.started_at is not None]
        queued = [other for other in earlier if other not in running]
        if not (ahead := running + queued):
            return None
        estimates = [self._remaining_s(other) for other in ahead]
        known = [seconds for seconds in estimates if seconds is not None]
        wait_s = max(known[: len(running)], default=0) + sum(known[len(running) :])  # replies may end before that
        how_long = f", for up to about {format_duration(wait_s)}" if known == estimates else ""
        behind = next((other for other in ahead if not other.shared), ahead[0]).activity
        return f"Waiting for {behind}{how_long}: number {len(queued) + 1} in the queue"

    def _remaining_s(self, work: Work) -> float | None:
        """Estimates the work's time left from its replies' pace, or else from how long the last of its kind took."""
        paced = [seconds for group in list(work.groups) if (seconds := group.remaining_s()) is not None]
        if paced or work.activity not in self._last_took_s:
            return max(paced, default=None)
        left_s = self._last_took_s[work.activity] - (time.monotonic() - work.started_at if work.started_at else 0)
        return left_s if left_s > 0 else None


def _holds_up_the_rest(oldest: Work) -> bool:
    """Says whether later work must wait, because the oldest lacks room or is running alone."""
    return oldest.obstacle == "room" or (oldest.started_at is not None and not oldest.shared)
