"""The SQLite file: opened at first use, and migrated to today's schema."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite

from tokenpace.engine.errors import StorageError

LOCK_TIMEOUT_S = 5


def to_stored_time(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None)


def insert_new(connection: sa.Connection, table: sa.Table) -> sa.Insert:
    """An INSERT that skips rows whose key is taken, even by another process at the same moment."""
    dialect = postgresql if connection.dialect.name == "postgresql" else sqlite
    return dialect.insert(table).on_conflict_do_nothing()


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._engine: sa.Engine | None = None
        self._lock = threading.Lock()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._open().begin() as connection:
                yield connection
        except (sa.exc.DBAPIError, OSError) as error:
            # SQLAlchemy's own message quotes the statement, and with it the prompt.
            cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or error
            raise StorageError(
                f"The database {self.path} cannot be used: {cause}. Check the disk and the folder; "
                "if the file is damaged, move it away and a new one is made."
            ) from None

    def close(self) -> None:
        with self._lock:
            if self._engine:
                self._engine.dispose()

    def _open(self) -> sa.Engine:
        with self._lock:
            if self._engine is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                url = sa.URL.create("sqlite", database=str(self.path))
                engine = sa.create_engine(url, connect_args={"timeout": LOCK_TIMEOUT_S}, poolclass=sa.NullPool)
                with FileLock(f"{self.path}.lock"), engine.begin() as connection:
                    # Python's driver starts no transaction for DDL, so a kill could leave half a schema.
                    connection.exec_driver_sql("BEGIN")
                    self._migrate(connection)
                self._engine = engine
            return self._engine

    def _migrate(self, connection: sa.Connection) -> None:
        from alembic import command, config, util

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        try:
            command.upgrade(settings, "head")
        except util.CommandError:
            raise StorageError(
                f"{self.path} was written by a newer Tokenpace. Upgrade, or point TOKENPACE_HOME elsewhere."
            ) from None
