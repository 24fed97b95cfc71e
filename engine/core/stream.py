"""The channel between work on another thread and whoever reads its events."""

import contextvars
import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.events import Event, Progress, Refused

log = logging.getLogger(__name__)

POLL_S = 0.05
_ABANDONED = "tokenpace-abandoned"


class Job:
    """The worker's end of a stream of events. Emitting never blocks, so a slow reader cannot slow the model."""

    def __init__(self) -> None:
        self.outbox: queue.SimpleQueue[Event | BaseException | None] = queue.SimpleQueue()
        self.cancelled = threading.Event()
        self.emit: Callable[[Event], None] = self.outbox.put
        self.activity: str | None = None
        """What this job is, such as "a benchmark", for the message that queued requests show."""

    def part(self, emit: Callable[[Event], None]) -> "Job":
        """Returns a job that is cancelled with this one, but sends its events to `emit`."""
        part = Job()
        part.cancelled, part.emit, part.activity = self.cancelled, emit, self.activity
        return part

    def report(self, stage: str, message: str, fraction: float | None = None) -> None:
        self.emit(Progress(stage, message, fraction))

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def run(self, work: Callable[["Job"], object]) -> None:
        try:
            work(self)
        except BaseException as error:
            if not isinstance(error, Cancelled):
                log.info("A job failed", exc_info=True)
            self.outbox.put(error)
        else:
            self.outbox.put(None)


class Stream:
    """The events of a running job, to iterate over. Closing or dropping the stream cancels the job."""

    def __init__(self, job: Job, raise_refusals: bool = False) -> None:
        self._job = job
        self._raise_refusals = raise_refusals
        self._ended = False

    def cancel(self) -> None:
        """Cancels the job, from any thread. A reply under way still ends with Finished, and keeps its text."""
        self._job.cancelled.set()

    close = __del__ = cancel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        item = None if self._ended else self._job.outbox.get()
        if isinstance(item, Refused) and self._raise_refusals:
            item = item.error
        if item is None or isinstance(item, BaseException):
            self._ended = True
            raise item or StopIteration
        return item

    def chunks(self, interval_s: float = POLL_S) -> Generator[list[Event], None, None]:
        """Yields the events that have arrived, at most once an interval, for readers that redraw a screen."""
        with self:
            for first in self:
                due = time.monotonic() + interval_s
                events = [first]
                try:
                    while not self._job.outbox.empty():
                        events.append(next(self))
                except StopIteration:
                    pass
                except BaseException:
                    yield events
                    raise
                yield events
                if not self._ended:
                    time.sleep(max(0.0, due - time.monotonic()))


class Jobs:
    """Starts each job on a thread of its own, and can cancel them all."""

    def __init__(self) -> None:
        self._running: dict[Job, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closed = False

    def start(self, work: Callable[[Job], object], raise_refusals: bool = False) -> Stream:
        job = Job()

        def run() -> None:
            job.run(work)
            with self._lock:
                del self._running[job]

        with self._lock:
            if self._closed:
                raise TokenpaceError("This Engine is closed. Make a new one.")
            # The caller's contextvars are copied, because ZeroGPU reads from them whose quota to charge.
            self._running[job] = threading.Thread(
                target=contextvars.copy_context().run, args=(run,), name="tokenpace-job"
            )
            self._running[job].start()
        return Stream(job, raise_refusals)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running = dict(self._running)
        for job in running:
            job.cancelled.set()
        for thread in running.values():
            thread.join()


def abandon(thread: threading.Thread) -> None:
    """Marks a thread whose work cannot be interrupted and whose result is not wanted, such as a cancelled load."""
    thread.name = _ABANDONED


def has_abandoned_threads() -> bool:
    """Says whether Python would wait at exit for work that nobody wants."""
    return any(thread.name == _ABANDONED for thread in threading.enumerate())


@contextmanager
def locked(job: Job, path: Path, waiting_message: str) -> Iterator[None]:
    """Holds a lock across processes. The wait for it is reported, and can be cancelled."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    announced = False
    while not lock.is_locked:
        job.check_cancelled()
        try:
            lock.acquire(timeout=POLL_S)
        except Timeout:
            if not announced:
                job.report("wait", waiting_message)
            announced = True
    try:
        yield
    finally:
        lock.release()
