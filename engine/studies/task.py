"""Long measurements, which go on whether or not anyone is watching."""

import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.stream import POLL_S, Job, Jobs

Result = TypeVar("Result")
Publish = Callable[[Result], None]


class Task(Generic[Result]):
    """`latest` is the result so far. Any number of threads may follow a task, and dropping it does not end it."""

    def __init__(self, jobs: Jobs, turn: threading.Lock, work: Callable[[Job, Publish[Result]], None]) -> None:
        self.latest: Result | None = None
        self.done = False
        self._progress: Progress | None = None
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._stream = jobs.start(lambda job: self._run(job.part(self._note), turn, work))

    def cancel(self) -> None:
        self._stream.cancel()

    def progress(self) -> Iterator[Progress]:
        """The newest progress, each time that there is some, until the task ends."""
        shown = None
        while True:
            with self._changed:
                while not self.done and self._progress is shown:
                    self._changed.wait(1.0)  # on Windows, Ctrl-C does not interrupt a wait
                if self.done or (shown := self._progress) is None:
                    return
            yield shown

    def result(self) -> Result:
        """Waits for the end. A cancelled task gives what it has, if it has anything."""
        try:
            for _ in self.progress():
                pass
        except KeyboardInterrupt:
            self.cancel()
            raise
        if self.latest is None or not isinstance(self._error, Cancelled | None):
            raise self._error or Cancelled
        return self.latest

    def _note(self, event: Event) -> None:
        if isinstance(event, Progress):
            with self._changed:
                self._progress = event
                self._changed.notify_all()

    def _run(self, job: Job, turn: threading.Lock, work: Callable[[Job, Publish[Result]], None]) -> None:
        try:
            if turn.locked():  # two at once would disturb each other's figures
                job.report("wait", "Waiting for another measurement to end")
            while not turn.acquire(timeout=POLL_S):
                job.check_cancelled()
            try:
                work(job, lambda result: setattr(self, "latest", result))
            finally:
                turn.release()
        except BaseException as error:
            self._error = error
        with self._changed:
            self.done = True
            self._changed.notify_all()
