"""The interface to where the database is kept, and SQLite on a disk or a mounted bucket. See also postgres.py."""

import contextlib
import logging
import sqlite3
import traceback
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock

from tokenpace.engine.core.data_folder import make_private

log = logging.getLogger(__name__)
MIGRATING = "tokenpace_migrating"
"""The execution option that marks a migration's statements, which may take long."""


@dataclass(frozen=True)
class StorageStatus:
    location: str
    """The file's path or the server's address, without its password. Only the operator is shown this."""
    temporary: bool
    """A restart wipes the history, as on a Space that has no bucket."""
    notice: str | None
    """What has gone wrong, if anything, in words that any visitor may see."""


@dataclass(frozen=True)
class StorageFailure:
    cause: str
    """Why the database failed. It names no path or host, since visitors see it."""
    way_out: str
    set_aside: str | None = None
    """The new name of a damaged database file, if it was renamed."""


LOCKED = StorageFailure("another program holds its lock", "Close that program, or let it finish.")
_CHECK_DISK = "Check that the disk has room, and that the folder can be written."
_FAILURES = {
    sqlite3.SQLITE_BUSY: LOCKED,
    sqlite3.SQLITE_FULL: StorageFailure("the disk is full", "Free some space."),
    sqlite3.SQLITE_IOERR: StorageFailure("the disk is full or failing", _CHECK_DISK),
    sqlite3.SQLITE_READONLY: StorageFailure("it is read-only", "Change its permissions, or set TOKENPACE_HOME."),
    sqlite3.SQLITE_CANTOPEN: StorageFailure("it cannot be opened", _CHECK_DISK),
}
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last is an unknown file format
_SET_ASIDE_WAIT_S = 5
# A bucket has neither shared memory nor dependable locks between connections.
_BUCKET_PRAGMAS = ("locking_mode = EXCLUSIVE", "journal_mode = DELETE", "mmap_size = 0")


class Storage(ABC):
    engine: sa.Engine
    location: str
    temporary = False
    on_bucket = False
    """A bucket has only one connection, so even readers take turns."""

    def exists(self) -> bool:
        return True

    def connect(self) -> sa.Connection:
        return self.engine.connect()

    @abstractmethod
    def begin(self, connection: sa.Connection, write: bool, wait_s: float) -> None:
        """Starts a transaction. With `write`, it blocks every other writer, in any process, until it ends."""

    @abstractmethod
    def recover(self, error: BaseException) -> StorageFailure:
        """Explains the driver's error, and recovers if it can, as by renaming a damaged file."""

    def close(self) -> None:
        self.engine.dispose()


class SqliteStorage(Storage):
    def __init__(self, path: Path, *, on_bucket: bool = False, temporary: bool = False) -> None:
        self.path, self.location = path, str(path)
        self.on_bucket, self.temporary = on_bucket, temporary
        self.engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            connect_args={"check_same_thread": False},
            poolclass=sa.StaticPool if on_bucket else sa.NullPool,
        )
        sa.event.listen(self.engine, "connect", _read_garbled_text)

    def exists(self) -> bool:
        try:
            return self.path.is_file() and self.path.stat().st_size > 0
        except FileNotFoundError:  # another thread has just set it aside
            return False

    def connect(self) -> sa.Connection:
        if self.on_bucket and not self.exists():
            self.engine.dispose()  # or the pooled connection would go on writing to a deleted file
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.engine.connect()

    def begin(self, connection: sa.Connection, write: bool, wait_s: float) -> None:
        make_private(self.path)  # SQLite gives its journal the same permissions
        # Without secure_delete, a deleted chat's text stays in the file's free pages.
        pragmas = (f"busy_timeout = {wait_s * 1000:.0f}", "secure_delete = ON")
        for pragma in pragmas + (_BUCKET_PRAGMAS if self.on_bucket else ()):
            connection.exec_driver_sql(f"PRAGMA {pragma}").close()
        if write:
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def recover(self, error: BaseException) -> StorageFailure:
        if self.on_bucket:
            self.engine.dispose()
        if isinstance(error, OSError):
            return StorageFailure(error.strerror or "it cannot be opened", _CHECK_DISK)
        if _code(error) in _FAILURES:
            return _FAILURES[_code(error)]
        try:
            return self._set_aside()
        except OSError:
            log.info("A damaged database could not be set aside", exc_info=True)
            return StorageFailure("it is damaged", "Move the file away, and a new one is made.")

    def _set_aside(self) -> StorageFailure:
        """Renames the file if it is damaged, so that a new one can take its place."""
        # Checked again under the lock, since another thread or process may have just put a new file here.
        with contextlib.nullcontext() if self.on_bucket else FileLock(f"{self.path}.lock", _SET_ASIDE_WAIT_S):
            if not (self.exists() and self._is_damaged()):
                return StorageFailure("its contents were not as expected", "If that goes on, move the file away.")
            mark = f"damaged-{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
            kept = self.path.with_name(f"{self.path.stem}.{mark}{self.path.suffix}")
            for ending in ("-journal", "-wal", "-shm", ""):  # the database last, or a new one gets the old journal
                with contextlib.suppress(FileNotFoundError):
                    Path(f"{self.path}{ending}").rename(f"{kept}{ending}")
        return StorageFailure("it was damaged", f"It is kept as {kept.name}, and a new one takes its place.", kept.name)

    def _is_damaged(self) -> bool:
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=1)) as connection:
                if self.on_bucket:
                    connection.execute(f"PRAGMA {_BUCKET_PRAGMAS[0]}")
                return connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message can quote a garbled schema
            log_without_message(log, "The integrity check failed", error)
            return isinstance(error, UnicodeDecodeError) or _code(error) in _DAMAGED


def _read_garbled_text(connection: sqlite3.Connection, record: object) -> None:
    """Replaces bytes that are not UTF-8, so that one damaged title does not fail every query that meets it."""
    connection.text_factory = lambda data: data.decode(errors="replace")


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def log_without_message(logger: logging.Logger, what: str, error: BaseException) -> None:
    """Logs an error's type and traceback, but not its message, which could quote a prompt or a password."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.info("%s\nTraceback (most recent call last):\n%s%s", what, frames, type(error).__name__)
