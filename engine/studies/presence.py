"""Whether the process that runs a study is still alive."""

import hashlib
import logging
import os
import socket
import uuid
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)
SILENCE_S = 60


class Presence:
    """A runner holds a lock in its data folder, which ends with its process, and not before, however busy that is.

    A runner elsewhere, which shares only the database, is taken for dead once it has been silent for SILENCE_S.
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
