"""Runs this process's studies, each on a thread of its own, and keeps saving them on one more."""

import contextlib
import contextvars
import hashlib
import logging
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.stream import POLL_S
from tokenpace.engine.studies.attempt import SAVE_EVERY_S, Attempt
from tokenpace.engine.studies.kind import Work

log = logging.getLogger(__name__)
SILENCE_S = 60


class Presence:
    """Tells whether the process that runs a study is alive, by a lock in the data folder that ends with the process.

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
                log.info("The data folder takes no lock, so only signs of life tell that we run", exc_info=True)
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
    try:
        Path(lock.lock_file).unlink(missing_ok=True)
    except OSError:
        log.info("A runner's lock file stays behind", exc_info=True)


class Supervisor:
    def __init__(self, home: Path) -> None:
        self.presence = Presence(home)
        self.changing = threading.RLock()
        """This lock is held to start, resume, amend or delete a study."""
        self._measuring = threading.Lock()
        self._measurement: Attempt | None = None
        self._attempts: dict[Attempt, threading.Thread] = {}
        self._keeper: threading.Thread | None = None
        self._closed = threading.Event()

    def attempts(self, owner: str | None) -> dict[str, Attempt]:
        """Returns the owner's studies whose latest state is not saved yet, by id."""
        return {each.status.id: each for each in list(self._attempts) if each.owner == owner and not each.settled}

    def start(self, attempt: Attempt, work: Work, claim: Callable[[str], None]) -> Attempt:
        """`claim` is given this runner's name, and raises if the study is not free."""
        with self.changing:
            if self._closed.is_set():
                raise TokenpaceError("This Engine is closed. Make a new one.")
            claim(runner := self.presence.announce())
            attempt.runner = runner
            attempt.save(with_result=True)
            turn = self._measuring_turn(attempt) if attempt.kind.timed else contextlib.nullcontext()
            # The caller's context goes along: ZeroGPU reads from it whose quota to charge.
            steps = (attempt.outer_job.run, lambda job: attempt.run(work, turn))
            thread = threading.Thread(target=contextvars.copy_context().run, args=steps, name="tokenpace-study")
            self._attempts[attempt] = thread
            thread.start()
            if self._keeper is None:
                self._keeper = threading.Thread(target=self._keep, name="tokenpace-keeper", daemon=True)
                self._keeper.start()
        return attempt

    def interrupt(self) -> None:
        with self.changing:
            self._closed.set()
        for attempt in list(self._attempts):
            attempt.cancel(interrupted=True)

    def close(self) -> None:
        self.interrupt()
        attempts, keeper = dict(self._attempts), self._keeper
        for thread in filter(None, [*attempts.values(), keeper]):
            thread.join()
        for attempt in attempts:
            attempt.keep()
            if not attempt.settled:
                log.warning("Study %s could not be saved, as the database cannot be used.", attempt.status.id)
        self._attempts = {}
        self.presence.close()

    @contextlib.contextmanager
    def _measuring_turn(self, attempt: Attempt) -> Iterator[None]:
        """Waits until no other timed study runs, since two at once would disturb each other's figures."""
        said = None
        while not self._measuring.acquire(timeout=POLL_S):
            attempt.job.check_cancelled()
            ahead = self._measurement
            if ahead and said != (message := f"Waiting for {ahead.kind.activity} to end{ahead.estimate}"):
                attempt.job.report("wait", said := message)
        self._measurement = attempt
        try:
            yield
        finally:
            self._measurement = None
            self._measuring.release()

    def _keep(self) -> None:
        while not self._closed.wait(SAVE_EVERY_S):
            for attempt in list(self._attempts):
                attempt.keep()
            with self.changing:
                self._attempts = {
                    a: thread for a, thread in self._attempts.items() if thread.is_alive() or not a.settled
                }
                if not self._attempts:
                    self._keeper = None
                    return
