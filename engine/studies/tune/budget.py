"""Keeps a search within its time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.stream import Job
from tokenpace.engine.grid.sending import CancelledWhen

_NOT_COUNTED = ("download", "install")


class TimeBudget:
    """Counts a search's time, apart from downloads, and cancels its `job` when a step's time is up."""

    def __init__(self, study: Job, seconds: float, clock: Callable[[], float]) -> None:
        self.seconds, self._study, self._clock = seconds, study, clock
        self.job = study.part(self._relay)
        self.job.cancelled = CancelledWhen(lambda: study.cancelled.is_set() or self.spent_s > self._limit_s)
        self.note = ""
        """This is added to each message of progress."""
        self._limit_s = math.inf
        self._stopwatch: tuple[float, float | None] = 0.0, None
        """The seconds counted so far, and the clock time of that count. The time is None while counting is paused."""

    @property
    def spent_s(self) -> float:
        counted_s, since = self._stopwatch
        return counted_s if since is None else counted_s + self._clock() - since

    @contextmanager
    def until(self, seconds: float) -> Iterator[None]:
        """Ends the block without an error once the search has used `seconds` in all. A user's cancel still raises."""
        self._limit_s, self._stopwatch = seconds, (self.spent_s, self._clock())
        with suppress(Cancelled):
            yield
        self._study.check_cancelled()

    def _relay(self, event: Event) -> None:
        if isinstance(event, Progress):
            counts = event.stage not in _NOT_COUNTED
            self._stopwatch = self.spent_s, self._clock() if counts else None
            if event.stage == "resolve":  # every request reports this stage, so it is noise
                return
            if counts:
                event = Progress("tune", event.message + self.note, min(self.spent_s / self.seconds, 0.99))
        self._study.emit(event)
