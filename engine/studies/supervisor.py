"""Runs this process's studies, each on its own thread. One more thread saves them every few seconds."""

import contextvars
import hashlib
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from tokenpace.engine.core.errors import Cancelled, StorageError, TokenpaceError, brief
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.core.units import format_duration
from tokenpace.engine.history.studies import StudyStatus, StudyTable
from tokenpace.engine.history.study_items import StudyItems
from tokenpace.engine.studies.kind import StudyKind, Work, encode_form, encode_request, encode_result

log = logging.getLogger(__name__)

SAVE_EVERY_S = 5.0
SILENCE_S = 60
SAVING_SHARE = 0.02  # the largest share of a study's time that may be spent on saving its growing result
_UNSAVED = "The database cannot be used just now, so this is not saved yet, and a restart would lose it."
_PREPARATION = ("resolve", "download", "convert", "wait", "load")  # these stages do not predict the time left
_MIN_WATCHED_S = 2.0
_NOTHING_SAVED = object()


class Estimate:
    """Estimates the time that a study has left from the pace at which its stage's fraction has grown."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._since = clock, (0.0, 0.0)
        self._stage, self._fraction = "", 0.0
        self.left_s: float | None = None

    def __str__(self) -> str:
        return "" if self.left_s is None else f" · about {format_duration(self.left_s)} left"

    def added_to(self, progress: Progress) -> Progress:
        if progress.stage in _PREPARATION:  # the pace is taken anew afterwards, so a load does not count
            self._stage = ""
            return progress
        if (fraction := progress.fraction) is None:
            return progress
        now = self._clock()
        if progress.stage != self._stage or fraction < self._fraction:
            self._since = now, fraction
        self._stage, self._fraction = progress.stage, fraction
        seconds, gained = now - self._since[0], fraction - self._since[1]
        is_known = seconds >= _MIN_WATCHED_S and gained > 0 and fraction < 1
        self.left_s = seconds * (1 - fraction) / gained if is_known else None
        return replace(progress, message=f"{progress.message}{self}")


class Attempt:
    """One run of a study. A resume is a new attempt under the same id."""

    def __init__(
        self,
        kind: StudyKind[Any, Any],
        request: BaseModel,
        form: dict[str, Any] | None,
        status: StudyStatus,
        owner: str | None,
        table: StudyTable,
        items: StudyItems,
        streamed: bool,
    ) -> None:
        self.kind, self.request, self.form, self.status, self.owner = kind, request, form, status, owner
        self.items, self._table, self._streamed = items, table, streamed
        self._form_text = encode_form(form)
        self.latest: Any = None
        self.error: BaseException | None = None
        self.runner: str | None = None
        """The name of this process, which is set once the study is accepted. Nothing is saved before that."""
        self.settled = False
        """Whether the database has the study's last state, so that nothing is left to save."""
        self.job = Job()
        self.job.emit, self.job.activity = self._note, kind.activity
        self.estimate = Estimate()
        self._interrupted = False
        self._changed = threading.Condition()
        self._ended = threading.Event()
        self._saving = threading.RLock()
        self._saved_result: Any = _NOTHING_SAVED
        self._result_due = 0.0

    def publish(self, result: Any) -> None:
        with self._changed:
            self.latest = result
            self._update(outcome=self.kind.summary(result))
        if self.kind.timed and time.monotonic() >= self._result_due:
            self.save(with_result=True)

    def cancel(self, interrupted: bool = False) -> None:
        self._interrupted |= interrupted and not self.job.cancelled.is_set()
        self.job.cancelled.set()

    def wait(self, seen: StudyStatus, least_s: float, most_s: float) -> None:
        """Waits for a status change. For the first `least_s` only the study's end wakes it, to keep watching cheap."""
        if not self._ended.wait(least_s):
            with self._changed:
                self._changed.wait_for(lambda: self.status is not seen, most_s - least_s)

    def run(self, work: Work, turn: AbstractContextManager[object]) -> None:
        ending: dict[str, Any] = {"state": "done"}
        try:
            with turn:
                self._update(state="running", progress=None)
                work()
        except Cancelled as error:
            self.error, ending = error, {"state": "interrupted" if self._interrupted else "cancelled"}
        except BaseException as error:
            log.info("Study %s failed", self.status.id, exc_info=True)
            failure = error if isinstance(error, TokenpaceError) else TokenpaceError(brief(error))
            self.error, ending = error, {"state": "failed", "failure": failure}
        with self._saving:  # saved first, so that whoever sees the end can open it anywhere
            ended = replace(self.status, **ending, progress=None, updated_at=datetime.now(UTC))
            self._update(**vars(ended) | {"unsaved": self._write(ended, with_result=True)})
        self._ended.set()
        self.job.outbox.put(self.error)  # this ends the stream, if there is one

    def heartbeat(self) -> None:
        """Saves what has changed, and so shows other processes that the study is alive."""
        self.save(with_result=self.status.ended or (not self.kind.timed and time.monotonic() >= self._result_due))

    def save(self, with_result: bool) -> None:
        with self._saving:
            if self.runner and not self.settled:
                unsaved = self._write(self.status, with_result)
                if unsaved != self.status.unsaved:
                    self._update(unsaved=unsaved, updated_at=self.status.updated_at)

    @contextmanager
    def abandoned(self) -> Iterator[None]:
        """Stops this attempt from being saved again, once the block has deleted or replaced its study."""
        with self._saving:
            yield
            self.settled = True

    def texts(self) -> dict[str, str | None]:
        return {
            "form": self._form_text,
            "request": encode_request(self.request),
            "result": encode_result(self.kind.result, self.latest),
        }

    def _write(self, status: StudyStatus, with_result: bool) -> str | None:
        """Saves the study, and returns a message for its owner if that fails."""
        assert self.runner
        result, began = self.latest, time.monotonic()
        try:
            texts: dict[str, str | None] = {}
            if self._saved_result is _NOTHING_SAVED:
                texts = self.texts()
            elif with_result and result is not self._saved_result:
                texts = {"result": encode_result(self.kind.result, result)}
            self.items.flush()
            if not self._table.save(status, self.runner, texts) and not status.ended:
                self.cancel()
        except StorageError:
            log.info("Study %s could not be saved", status.id, exc_info=True)
            self._saved_result = _NOTHING_SAVED  # the next write saves everything, as the database may be a new one
            self._result_due = time.monotonic() + SAVE_EVERY_S
            return _UNSAVED
        except Exception:  # a fault of ours, which must neither end the study nor leave its watchers waiting
            log.warning("Study %s holds something that cannot be stored.", status.id, exc_info=True)
            return _UNSAVED
        if texts:
            self._saved_result = result
            self._result_due = time.monotonic() + (time.monotonic() - began) / SAVING_SHARE
        self.settled = status.ended
        return None

    def _note(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._update(progress=self.estimate.added_to(event))
        if self._streamed:
            self.job.outbox.put(event)

    def _update(self, **changes: Any) -> None:
        with self._changed:
            self.status = replace(self.status, **{"updated_at": datetime.now(UTC), **changes})
            self._changed.notify_all()


class Presence:
    """Tells whether the process that runs a study is alive, by a file lock that is released when the process dies.

    A process elsewhere, which shares only the database, is taken for dead once it has been silent for SILENCE_S.
    """

    def __init__(self, home: Path) -> None:
        self._folder = home / "locks"
        self._here = hashlib.sha256(socket.gethostname().encode() + os.fsencode(home)).hexdigest()[:16]
        self._name: str | None = None
        self._held: FileLock | None = None

    def announce(self) -> str:
        """Takes this process's lock if it has none yet, and returns the name under which it runs studies."""
        if self._name is None:
            self._name = f"{self._here}-{uuid.uuid4().hex}"
            try:
                self._held = self._take(self._name)
            except OSError:
                log.info("The data folder takes no lock, so only heartbeats show that we are alive", exc_info=True)
                self._name = uuid.uuid4().hex
        return self._name

    def is_alive(self, runner: str, heard_at: datetime) -> bool:
        if runner.startswith(self._here):
            try:
                _remove(self._take(runner))
                return False
            except Timeout:
                return True
            except OSError:
                log.info("The lock of runner %s cannot be tried", runner, exc_info=True)
        return (datetime.now(UTC) - heard_at).total_seconds() < SILENCE_S

    def close(self) -> None:
        if held := self._held:
            self._held = None
            _remove(held)

    def _take(self, runner: str) -> FileLock:
        lock = FileLock(self._folder / f"runner-{runner}", timeout=0, thread_local=False)
        lock.acquire()
        return lock


def _remove(lock: FileLock) -> None:
    lock.release()
    with suppress(OSError):  # a lock file that stays behind does no harm
        Path(lock.lock_file).unlink()


class Supervisor:
    """Starts the studies of one Engine, saves them every few seconds, and ends them when it closes."""

    def __init__(self, home: Path) -> None:
        self.presence = Presence(home)
        self.changing = threading.RLock()
        """This lock is held to start, resume, amend or delete a study."""
        self._measuring = threading.Lock()
        self._measurement: Attempt | None = None
        self._attempts: dict[Attempt, threading.Thread] = {}
        self._saver = threading.Thread(target=self._save_regularly, name="tokenpace-saver", daemon=True)
        self._closed = threading.Event()

    def attempts(self, owner: str | None) -> dict[str, Attempt]:
        """Returns the owner's studies whose latest state is not saved yet, by id."""
        return {each.status.id: each for each in list(self._attempts) if each.owner == owner and not each.settled}

    def start(self, attempt: Attempt, work: Work, claim: Callable[[str], None]) -> Attempt:
        """Runs an attempt on a new thread. `claim` gets this process's name first, and raises if the study is taken."""
        with self.changing:
            if self._closed.is_set():
                raise TokenpaceError("This Engine is closed. Make a new one.")
            runner = self.presence.announce()
            claim(runner)
            attempt.runner = runner
            attempt.save(with_result=True)
            turn = self._measuring_turn(attempt) if attempt.kind.timed else nullcontext()
            # The caller's context variables are copied, since ZeroGPU reads from them whose quota to charge.
            run = partial(contextvars.copy_context().run, attempt.run, work, turn)
            thread = threading.Thread(target=run, name="tokenpace-study")
            self._attempts[attempt] = thread
            thread.start()
            if not self._saver.is_alive():
                self._saver.start()
        return attempt

    def interrupt(self) -> None:
        with self.changing:
            self._closed.set()
        for attempt in list(self._attempts):
            attempt.cancel(interrupted=True)

    def close(self) -> None:
        self.interrupt()
        attempts = dict(self._attempts)
        for thread in filter(threading.Thread.is_alive, [*attempts.values(), self._saver]):
            thread.join()
        for attempt in attempts:
            attempt.heartbeat()
            if not attempt.settled:
                log.warning("Study %s could not be saved, as the database cannot be used.", attempt.status.id)
        self._attempts = {}
        self.presence.close()

    @contextmanager
    def _measuring_turn(self, attempt: Attempt) -> Iterator[None]:
        """Waits until no other timed study runs, since two at once would disturb each other's figures."""
        while not self._measuring.acquire(timeout=POLL_S):
            attempt.job.check_cancelled()
            if ahead := self._measurement:
                message = f"Waiting for {ahead.kind.activity} to end{ahead.estimate}"
                if attempt.status.progress != Progress("wait", message):
                    attempt.job.report("wait", message)
        self._measurement = attempt
        try:
            yield
        finally:
            self._measurement = None
            self._measuring.release()

    def _save_regularly(self) -> None:
        while not self._closed.wait(SAVE_EVERY_S):
            for attempt, thread in list(self._attempts.items()):
                attempt.heartbeat()
                if attempt.settled and not thread.is_alive():
                    del self._attempts[attempt]
