"""Opens the database at its first use, migrates it, and runs transactions that never wait long for a lock."""

import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.history.schema import REVISION
from tokenpace.engine.history.storage import (
    MIGRATING,
    SqliteStorage,
    Storage,
    StorageFailure,
    StorageStatus,
    log_without_message,
)

log = logging.getLogger(__name__)
LOCK_TIMEOUT_S = 3
BRIEF_TIMEOUT_S = 0.25  # used after a failure, so that a stuck lock delays only the first reply for long
QUEUE_TIMEOUT_S = 30
BUCKET_SLOWNESS = 10
CHUNK = 500  # runs per transaction: few enough that a reply that ends meanwhile can still be stored
HEAVY_CHUNK = 50  # for rows that are loaded whole, since each can hold pictures
FILE_NAME = "tokenpace.db"
SPACE_BUCKET = Path("/data")
GARBLED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""The errors that parsing a damaged row can raise."""
T = TypeVar("T")
_ALEMBIC = threading.Lock()  # Alembic keeps the running migration in a global
_DAMAGED_ROWS_NAMED = 5
_DAMAGE_CONSEQUENCES = {
    "run": "is left out. `tokenpace history delete ID` removes it",
    "chat": "cannot be opened. Delete it from the list of chats",
    "study": "what cannot be read is left out. `tokenpace studies delete ID` removes it",
    "vote": "is not counted",
}


class Damage:
    """Keeps track of the rows that cannot be read, so that one damaged row fails no query."""

    def __init__(self) -> None:
        self._found: frozenset[tuple[str, str]] = frozenset()

    @contextmanager
    def skipped(self, kind: str, row_id: str) -> Iterator[None]:
        """Catches a failure to parse the row in this block. It logs the row's id once, and lets the caller go on."""
        try:
            yield
        except GARBLED as error:
            log_without_message(log, f"A {kind} cannot be read", error)
            if (kind, row_id) not in self._found:
                self._found |= {(kind, row_id)}
                log.warning("%s %r is damaged, and %s.", kind.capitalize(), row_id, _DAMAGE_CONSEQUENCES[kind])

    def ids(self, kind: str) -> list[str]:
        return sorted(row_id for each, row_id in self._found if each == kind)

    def forget(self, kind: str, ids: Iterable[str]) -> None:
        self._found -= {(kind, row_id) for row_id in ids}

    @property
    def notice(self) -> str | None:
        """A sentence that names the damaged rows, if there are any, except for votes, which cannot be deleted."""
        named = [f"{kind} {row_id[:8]}" for kind, row_id in sorted(self._found) if kind != "vote"]
        listed = ", ".join(named[:_DAMAGED_ROWS_NAMED]) + (", …" if len(named) > _DAMAGED_ROWS_NAMED else "")
        return f"These are damaged, and what cannot be read is left out: {listed}." if named else None


class Database:
    """Runs transactions, turns every failure into a StorageError, and remembers whether the last ones worked."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.damage = Damage()
        self._migrated = False
        self._turn = threading.RLock()
        self._unwritable: str | None = None
        self._unreadable: str | None = None
        self._set_aside: str | None = None
        of_driver = (sa.exc.DBAPIError, sa.exc.TimeoutError, storage.engine.dialect.loaded_dbapi.Error)
        self._failures = (*of_driver, OSError, json.JSONDecodeError, UnicodeDecodeError)

    @property
    def status(self) -> StorageStatus:
        notices = []
        if self._unwritable:
            notices.append(f"Runs and chats are not being saved, as the database cannot be used: {self._unwritable}.")
        elif self._unreadable:
            notices.append(f"The database cannot be read, so runs and chats may not be saved: {self._unreadable}.")
        if self._set_aside:
            notices.append(f"The history was damaged, so a new one was begun. The old is kept as {self._set_aside}.")
        if self.damage.notice:
            notices.append(self.damage.notice)
        return StorageStatus(self.storage.location, self.storage.temporary, " ".join(notices) or None)

    @property
    def failing(self) -> bool:
        return bool(self._unwritable or self._unreadable or self._set_aside)

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sa.Connection]:
        """Opens a transaction. With `write`, it blocks every other writer until it ends. Never nest transactions."""
        with self._own_turn() if write or self.storage.on_bucket else nullcontext():
            if not (self._migrated and self.storage.exists()):
                self._prepare()
            with self._connection(write) as connection:
                yield connection

    def read(self, query: sa.Select) -> Sequence[sa.Row]:
        """Returns the rows of one query."""
        with self.transaction() as connection:
            return connection.execute(query).all()

    def write(self, *statements: sa.Executable) -> None:
        """Runs the statements in one transaction."""
        with self.transaction(write=True) as connection:
            for statement in statements:
                connection.execute(statement)

    @contextmanager
    def _own_turn(self) -> Iterator[None]:
        """Waits for this process's other threads, and for longer than for another program, whose lock may be stuck."""
        deadline = time.monotonic() + QUEUE_TIMEOUT_S
        while not self._turn.acquire(timeout=BRIEF_TIMEOUT_S * (BUCKET_SLOWNESS if self.storage.on_bucket else 1)):
            if self._unwritable or time.monotonic() > deadline:
                self._unwritable = cause = self._unwritable or "it is busy, or does not answer"
                raise self._error(StorageFailure(cause, "Try again soon."))
        try:
            yield
        finally:
            self._turn.release()

    @contextmanager
    def _connection(self, write: bool) -> Iterator[sa.Connection]:
        wait_s = BRIEF_TIMEOUT_S if self._unwritable or self._unreadable else LOCK_TIMEOUT_S
        try:
            with self.storage.connect() as connection:
                self.storage.begin(connection, write, wait_s)
                yield connection
                connection.commit()
        except (sa.exc.IntegrityError, sa.exc.DataError) as error:
            log_without_message(log, "The database refused a record", error)
            refused = StorageFailure(f"it refused this record ({type(error.orig).__name__})", "Others are still saved.")
            raise self._error(refused) from None
        except self._failures as error:
            log_without_message(log, "The database failed", error)
            raise self._failed(self.storage.recover(getattr(error, "orig", None) or error), write) from None
        self._unreadable = None
        if write:
            self._unwritable = None

    def _failed(self, failure: StorageFailure, write: bool) -> StorageError:
        """Notes a failure for `status`, and returns the error to raise."""
        self._migrated = False  # the database may have been replaced by the time it works again
        error = self._error(failure)
        if failure.set_aside:
            self._set_aside, self._unwritable, self._unreadable = failure.set_aside, None, None
            log.warning("%s", error)
        elif write:
            self._unwritable = failure.cause
        else:
            self._unreadable = failure.cause
        return error

    def _error(self, failure: StorageFailure) -> StorageError:
        return StorageError(f"The database {self.storage.location} cannot be used: {failure.cause}. {failure.way_out}")

    def _prepare(self) -> None:
        set_aside = self._set_aside
        try:
            self._migrate()
        except StorageError:
            if self._set_aside == set_aside:
                raise
            log.info("A new database takes the place of a damaged one", exc_info=True)
            self._migrate()
        self._migrated = True

    def _migrate(self) -> None:
        with self._connection(write=False) as connection:
            has_version = sa.inspect(connection).has_table("alembic_version")
            if has_version and connection.scalar(sa.text("SELECT version_num FROM alembic_version")) == REVISION:
                return
        from alembic import command, config, util  # slow to import, and most starts need none of it

        log.info("Upgrading the database to revision %s", REVISION)
        # It is all one transaction, so a kill leaves no half of a schema.
        with self._own_turn(), self._connection(write=True) as connection, _ALEMBIC:
            settings = config.Config(attributes={"connection": connection.execution_options(**{MIGRATING: True})})
            settings.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:
                newer = StorageFailure("it was written by a newer Tokenpace", "Upgrade, or keep history elsewhere.")
                raise self._failed(newer, write=True) from error


def insert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """Returns an INSERT that can say what happens on a conflict, which each database spells in its own way."""
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)


def chunked(items: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk


def choose_storage(home: Path) -> Storage:
    variables = environment()
    if url := variables.database_url:
        from tokenpace.engine.history.postgres import PostgresStorage  # only PostgreSQL users import its driver

        return PostgresStorage(url)
    on_space = variables.on_a_space
    if variables.bucket:
        bucket = variables.bucket.resolve()
        if not bucket.is_dir():
            raise InputError(f"TOKENPACE_BUCKET names {bucket}, which is not a folder. Mount the bucket there first.")
    elif on_space and os.path.ismount(SPACE_BUCKET) and os.access(SPACE_BUCKET, os.W_OK):
        bucket = SPACE_BUCKET
    else:
        return SqliteStorage(home / FILE_NAME, temporary=on_space)
    folder = home if home.is_relative_to(bucket) else bucket / "tokenpace"
    return SqliteStorage(folder / FILE_NAME, on_bucket=True)
