"""Opens the database at its first use, migrates it, and runs transactions that never wait long for a lock."""

import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.history.damage import Damage
from tokenpace.engine.history.schema import REVISION
from tokenpace.engine.history.sqlite import SqliteStorage
from tokenpace.engine.history.storage import MIGRATING, Storage, StorageFailure, StorageStatus, log_without_message

log = logging.getLogger(__name__)
LOCK_TIMEOUT_S = 3
BRIEF_TIMEOUT_S = 0.25  # after a failure, so that only one chat waits long for a lock that stays
QUEUE_TIMEOUT_S = 30
CHUNK = 500  # runs in one transaction, so that a reply that ends meanwhile can still be stored
HEAVY_CHUNK = 50  # rows that are in memory whole, as each can hold pictures
FILE_NAME = "tokenpace.db"
SPACE_BUCKET = Path("/data")
T = TypeVar("T")
_GARBLED = (json.JSONDecodeError, UnicodeDecodeError)
_ALEMBIC = threading.Lock()  # it keeps the running migration in a global


def to_stored_time(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None)


def insert_new(connection: sa.Connection, table: sa.Table) -> sa.Insert:
    """Returns an INSERT that skips rows whose key is taken, even by another process at the same moment."""
    return _insert(connection, table).on_conflict_do_nothing()


def insert_or_replace(connection: sa.Connection, table: sa.Table) -> sa.Insert:
    """Returns an INSERT that overwrites a row whose key is taken, if its values differ."""
    insert = _insert(connection, table)
    new = {column.name: insert.excluded[column.name] for column in table.columns if not column.primary_key}
    differs = sa.or_(*(table.c[name].is_distinct_from(value) for name, value in new.items()))
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=new, where=differs)


def _insert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)


@dataclass
class _Use:
    """Notes whether a transaction has taken the write lock."""

    writes: bool = False


class Database:
    def __init__(self, storage: Storage | Path) -> None:
        self._storage = SqliteStorage(storage) if isinstance(storage, Path) else storage
        self._migrated = False
        self._writer = threading.Lock()
        self._unwritable: str | None = None
        self._unreadable: str | None = None
        self._set_aside: str | None = None
        self.damage = Damage()
        driver = self._storage.engine.dialect.loaded_dbapi
        self._failures = (sa.exc.DBAPIError, sa.exc.TimeoutError, driver.Error, OSError, *_GARBLED)
        sa.event.listen(self._storage.engine, "before_cursor_execute", self._before_statement)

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
        return StorageStatus(self._storage.location, self._storage.temporary, " ".join(notices) or None)

    @property
    def path(self) -> Path | None:
        return self._storage.path

    @property
    def failing(self) -> bool:
        return bool(self._unwritable or self._unreadable or self._set_aside)

    def is_at(self, path: Path) -> bool:
        return self.path is not None and self.path.exists() and path.exists() and path.samefile(self.path)

    @contextmanager
    def transaction(self, exclusive: bool = False) -> Iterator[sa.Connection]:
        """Opens a transaction, which takes the write lock at its first write, or at once if `exclusive`.

        Never nest two.
        """
        try:
            with self._storage.turn(self._wait_s):
                self._prepare()
                with self._connection() as connection:
                    if exclusive:
                        self._lock(connection)
                    yield connection
        except TimeoutError as error:
            self._unwritable = str(error)
            raise self._error(StorageFailure(str(error), "Try again soon.")) from error

    def close(self) -> None:
        self._storage.close()

    @property
    def _wait_s(self) -> float:
        return BRIEF_TIMEOUT_S if self._unwritable or self._unreadable else LOCK_TIMEOUT_S

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        use = _Use()
        try:
            with self._storage.connect(self._wait_s) as connection:
                yield connection.execution_options(use=use)
                connection.commit()
        except (sa.exc.IntegrityError, sa.exc.DataError) as error:
            log_without_message(log, "The database refused a record", error)
            refused = StorageFailure(f"it refused this record ({type(error.orig).__name__})", "Others are still saved.")
            raise self._error(refused) from None
        except self._failures as error:
            log_without_message(log, "The database failed", error)
            raise self._failed(self._storage.recover(getattr(error, "orig", None) or error), use.writes) from None
        else:
            self._unreadable = None
            if use.writes:
                self._unwritable = None
        finally:
            if use.writes:
                self._writer.release()

    def _failed(self, failure: StorageFailure, writing: bool) -> StorageError:
        self._migrated = False  # it may be a new database that answers next
        error = self._error(failure)
        if failure.set_aside:
            self._set_aside, self._unwritable, self._unreadable = failure.set_aside, None, None
            log.warning("%s", error)
        elif writing:
            self._unwritable = failure.cause
        else:
            self._unreadable = failure.cause
        return error

    def _error(self, failure: StorageFailure) -> StorageError:
        return StorageError(f"The database {self._storage.location} cannot be used: {failure.cause}. {failure.way_out}")

    def _before_statement(self, connection: sa.Connection, *details: Any) -> None:
        context = details[3]
        if context.isinsert or context.isupdate or context.isdelete:
            self._lock(connection)

    def _lock(self, connection: sa.Connection) -> None:
        use = connection.get_execution_options()["use"]
        if not use.writes:
            self._wait_for_own_writers()
            use.writes = True
            self._storage.lock(connection, self._wait_s)

    def _wait_for_own_writers(self) -> None:
        """Waits for this process's other writers. Their queue moves, so it gets longer than another program's lock."""
        deadline = time.monotonic() + QUEUE_TIMEOUT_S
        while not self._writer.acquire(timeout=BRIEF_TIMEOUT_S):
            if self._unwritable or time.monotonic() > deadline:
                self._unwritable = cause = self._unwritable or "it is too slow"
                raise self._error(StorageFailure(cause, "Try again soon."))

    def _prepare(self) -> None:
        if self._migrated and self._storage.exists():
            return
        set_aside = self._set_aside
        try:
            self._migrate()
        except StorageError:
            if self._set_aside == set_aside:
                raise
            log.info("A new database takes the place of a damaged one", exc_info=True)
            self._migrate()

    def _migrate(self) -> None:
        with self._connection() as connection:
            has_version = sa.inspect(connection).has_table("alembic_version")
            if not has_version or connection.scalar(sa.text("SELECT version_num FROM alembic_version")) != REVISION:
                self._upgrade(connection)
        self._migrated = True

    def _upgrade(self, connection: sa.Connection) -> None:
        from alembic import command, config, util  # slow to import, and most starts need none of it

        settings = config.Config(attributes={"connection": connection.execution_options(**{MIGRATING: True})})
        settings.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        self._lock(connection)  # it also starts the transaction, without which a kill could leave half a schema
        log.info("Upgrading the database to revision %s", REVISION)
        try:
            with _ALEMBIC:
                command.upgrade(settings, "head")
        except util.CommandError as error:
            newer = StorageFailure("it was written by a newer Tokenpace", "Upgrade, or keep history elsewhere.")
            raise self._failed(newer, writing=True) from error


def chunked(items: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk


def choose_storage(home: Path) -> Storage:
    variables = environment()
    if url := variables.database_url:
        from tokenpace.engine.history.postgres import PostgresStorage  # spares SQLite's users the driver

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
