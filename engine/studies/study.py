"""The handle through which callers follow, cancel and read a study."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic

from tokenpace.engine.core.errors import Cancelled, Incomplete, StorageError, TokenpaceError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.history.redactor import Redactor
from tokenpace.engine.history.studies import StudyRow, StudyStatus
from tokenpace.engine.history.study_items import StudyItems
from tokenpace.engine.studies.kind import Result, StudyKind, decode
from tokenpace.engine.studies.supervisor import Attempt

log = logging.getLogger(__name__)
LOOK_EVERY_S = 1.0  # short, since on Windows Ctrl-C does not interrupt a wait


class StoredStudy:
    """A study that has ended, or that another process runs. It has the attributes of an Attempt that a Study reads."""

    def __init__(
        self, kind: StudyKind[Any, Any], row: StudyRow, read: Callable[[], StudyRow], cancel: Callable[[], None]
    ) -> None:
        self.kind, self._read, self.cancel = kind, read, cancel
        self.request = decode(kind.request, row.texts["request"])
        self.form = decode(dict[str, Any], row.texts["form"])
        self._result_text: str | None = None
        self.latest: Any = None
        self._read_at = 0.0
        self._take(row)

    @property
    def status(self) -> StudyStatus:
        if not self._status.ended and time.monotonic() - self._read_at >= LOOK_EVERY_S:
            self._read_at = time.monotonic()
            try:
                self._take(self._read())
            except StorageError:
                log.info("Study %s cannot be read just now", self._status.id, exc_info=True)
        return self._status

    @property
    def error(self) -> TokenpaceError | None:
        return self._status.failure

    def wait(self, seen: StudyStatus, least_s: float, most_s: float) -> None:
        time.sleep(most_s)

    def _take(self, row: StudyRow) -> None:
        if (text := row.texts["result"]) != self._result_text:
            self.latest, self._result_text = decode(self.kind.result, text), text
        self._status, self._read_at = row.status, time.monotonic()


class Study(Generic[Result]):
    """A thread-safe handle on a study. Dropping it does not stop the study. After a resume, open a new handle."""

    def __init__(self, source: Attempt | StoredStudy, items: StudyItems, redactor: Redactor) -> None:
        self._source, self._redactor, self.items = source, redactor, items
        self.id, self.kind, self.form = source.status.id, source.kind.name, source.form
        self._shown: tuple[object, Result | None] = None, None
        """The last result that was read, and its redacted copy."""

    @property
    def request(self) -> Any:
        """The request, or None if it could not be stored, as when it held a function."""
        return self._redactor.redact(self._source.request)

    @property
    def status(self) -> StudyStatus:
        return self._redactor.redact(self._current())

    @property
    def done(self) -> bool:
        """Whether the study has ended: finished, failed, cancelled or interrupted."""
        return self._current().ended

    @property
    def latest(self) -> Result | None:
        """The result so far."""
        self._current()
        if (result := self._source.latest) is not self._shown[0]:
            self._shown = result, self._redactor.redact(self._source.kind.shown(result))
        return self._shown[1]

    def cancel(self) -> None:
        if not self.done:
            with self._redactor.redacting_errors():
                self._source.cancel()

    def watch(self, interval_s: float = 0.1) -> Iterator[StudyStatus]:
        """Yields the status at once, then at most once an interval and at least once a second, until the end."""
        return map(self._redactor.redact, self._statuses(interval_s))

    def progress(self) -> Iterator[Progress]:
        """Yields each new report of progress until the study ends."""
        shown = None
        for status in self._statuses(0):
            if status.progress and status.progress != shown and not status.ended:
                shown = status.progress
                yield self._redactor.redact(shown)

    def result(self) -> Result:
        """Waits for the end, and returns the result, which is partial if the study was cut short or is incomplete."""
        try:
            for _ in self._statuses(LOOK_EVERY_S):
                pass
        except KeyboardInterrupt:
            self.cancel()
            raise
        latest, error = self.latest, self._source.error
        with self._redactor.redacting_errors():
            if latest is None or not isinstance(error, Cancelled | Incomplete | None):
                raise error or Cancelled
        return latest

    def _current(self) -> StudyStatus:
        with self._redactor.redacting_errors():
            return self._source.status

    def _statuses(self, interval_s: float) -> Iterator[StudyStatus]:
        while not (status := self._current()).ended:
            yield status
            self._source.wait(status, interval_s, max(interval_s, LOOK_EVERY_S))
        yield status
