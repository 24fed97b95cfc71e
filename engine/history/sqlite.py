"""Stores the history in a SQLite file, on a disk or on a mounted bucket."""

import contextlib
import logging
import sqlite3
import threading
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock

from tokenpace.engine.core.data_folder import make_private
from tokenpace.engine.history.storage import Storage, StorageFailure, log_without_message

log = logging.getLogger(__name__)
# A bucket has neither shared memory nor dependable locks between connections.
_BUCKET_PRAGMAS = ("locking_mode = EXCLUSIVE", "journal_mode = DELETE", "mmap_size = 0")
_BUCKET_SLOWNESS = 10
_SET_ASIDE_WAIT_S = 5
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_CHECK_DISK = "Check that the disk has room, and that the folder can be written."
_FAILURES = {
    sqlite3.SQLITE_BUSY: StorageFailure("another program holds its lock", "Close that program, or let it finish."),
    sqlite3.SQLITE_FULL: StorageFailure("the disk is full", "Free some space."),
    sqlite3.SQLITE_IOERR: StorageFailure("the disk is full or failing", _CHECK_DISK),
    sqlite3.SQLITE_READONLY: StorageFailure("it is read-only", "Change its permissions, or set TOKENPACE_HOME."),
    sqlite3.SQLITE_CANTOPEN: StorageFailure("it cannot be opened", _CHECK_DISK),
}


class SqliteStorage(Storage):
    path: Path

    def __init__(self, path: Path, *, on_bucket: bool = False, temporary: bool = False) -> None:
        self.path, self.location, self.temporary = path, str(path), temporary
        self._only_connection = threading.Lock() if on_bucket else None
        self.engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            connect_args={"check_same_thread": False},
            poolclass=sa.StaticPool if on_bucket else sa.NullPool,
        )
        sa.event.listen(self.engine, "connect", _read_garbled_text)

    @contextlib.contextmanager
    def turn(self, wait_s: float) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._only_connection:
                if not self._only_connection.acquire(timeout=wait_s * _BUCKET_SLOWNESS):
                    raise TimeoutError("it is busy, or the bucket does not answer")
                stack.callback(self._only_connection.release)
            yield

    def exists(self) -> bool:
        try:
            return self.path.is_file() and self.path.stat().st_size > 0
        except FileNotFoundError:  # another thread has just set it aside
            return False

    def connect(self, wait_s: float) -> sa.Connection:
        if self._only_connection and not self.exists():
            self.engine.dispose()  # else it would go on writing to a file that was removed
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(self.engine.connect())
            make_private(self.path)  # a journal is given the same rights
            # Without secure_delete, a deleted chat's text stays in the file's free pages.
            pragmas = (f"busy_timeout = {wait_s * 1000:.0f}", "secure_delete = ON")
            for pragma in (*pragmas, *(_BUCKET_PRAGMAS if self._only_connection else ())):
                connection.exec_driver_sql(f"PRAGMA {pragma}").close()
            stack.pop_all()
        return connection

    def lock(self, connection: sa.Connection, wait_s: float) -> None:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {wait_s * 1000:.0f}").close()
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def recover(self, error: BaseException) -> StorageFailure:
        if self._only_connection:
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
        with contextlib.nullcontext() if self._only_connection else FileLock(f"{self.path}.lock", _SET_ASIDE_WAIT_S):
            if not (self.exists() and self._is_damaged()):
                return StorageFailure("its contents were not as expected", "If that goes on, move the file away.")
            mark = f"damaged-{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
            kept = self.path.with_name(f"{self.path.stem}.{mark}{self.path.suffix}")
            for ending in ("-journal", "-wal", "-shm", ""):  # the file last, so that no new one meets the old journal
                with contextlib.suppress(FileNotFoundError):
                    Path(f"{self.path}{ending}").rename(f"{kept}{ending}")
        return StorageFailure("it was damaged", f"It is kept as {kept.name}, and a new one takes its place.", kept.name)

    def _is_damaged(self) -> bool:
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=1)) as connection:
                if self._only_connection:
                    connection.execute(f"PRAGMA {_BUCKET_PRAGMAS[0]}")
                return connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]
        except sqlite3.Error as error:
            log_without_message(log, "The integrity check failed", error)
            return _code(error) in (*_DAMAGE, sqlite3.SQLITE_ERROR)  # the last is an unknown file format
        except UnicodeDecodeError as error:  # SQLite's message quoted a garbled schema
            log_without_message(log, "The integrity check failed", error)
            return True


def _read_garbled_text(connection: sqlite3.Connection, record: object) -> None:
    """Replaces bytes that are not UTF-8, so that one damaged title does not fail every query that meets it."""
    connection.text_factory = lambda data: data.decode(errors="replace")


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
