"""Keeps a search within its time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.stream import POLL_S, Job

_NOT_COUNTED = ("download", "install")


class TimeBudget:
    """Its `job` is cancelled when the time is up, or when the study is. The clock stands still during downloads."""

    def __init__(self, study: Job, seconds: float) -> None:
        self.seconds, self.spent_s, self._study = seconds, 0.0, study
        self.job = study.part(self._relay)
        self.job.cancelled = threading.Event()
        self.note = ""
        """This is added to each message of progress."""
        self._limit_s, self._paused = seconds, False
        self._lock = threading.Lock()

    @property
    def left_s(self) -> float:
        return self.seconds - self.spent_s

    @contextmanager
    def running(self) -> Iterator[None]:
        ended = threading.Event()

        def watch() -> None:
            last = time.monotonic()
            while not ended.wait(POLL_S):
                last, before = time.monotonic(), last
                self.spent_s += 0 if self._paused else last - before
                with self._lock:
                    if self._study.cancelled.is_set() or self.spent_s > self._limit_s:
                        self.job.cancelled.set()

        watcher = threading.Thread(target=watch, name="tokenpace-budget")
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()

    @contextmanager
    def until(self, seconds: float) -> Iterator[None]:
        """Ends the block quietly once so many seconds of the whole search have passed. A study's cancel is raised."""
        with self._lock:
            self._limit_s = seconds
            self.job.cancelled.clear()
        with suppress(Cancelled):
            yield
        self._study.check_cancelled()

    def _relay(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._paused = event.stage in _NOT_COUNTED
            if event.stage == "resolve":  # it comes with every request
                return
            if not self._paused:
                event = Progress("tune", event.message + self.note, min(self.spent_s / self.seconds, 0.99))
        self._study.emit(event)
