"""Stores the history on a PostgreSQL server, which several replicas can share."""

import logging
import threading
import time
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.abc import RV, Buffer, PQGen
from psycopg.types.string import StrDumperUnknown

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.history.storage import LOCKED, MIGRATING, Storage, StorageFailure, log_without_message

log = logging.getLogger(__name__)
WRITERS_LOCK = int.from_bytes(b"tokenpac")
ANSWER_S = 2  # timeout to connect, or to ping an idle connection; libpq's minimum
SILENCE_S = 10
MIGRATION_SILENCE_S = 600
ABANDONED_S = 30  # after this, the server ends the transaction of a replica that froze while holding the lock
RETRY_S = 1
_BAD_URL = (
    "TOKENPACE_DATABASE_URL should look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
    "In a name or a password, write @ as %40, / as %2F and % as %25."
)


class PostgresStorage(Storage):
    def __init__(self, url: str) -> None:
        parsed = _parse(url)
        self.location = sa.URL.create(
            "postgresql", parsed.username, None, parsed.host, parsed.port, parsed.database
        ).render_as_string()
        given = (parsed.password, *(v for k, vs in parsed.normalized_query.items() if "password" in k for v in vs))
        self._secrets = [secret for secret in given if secret]
        self._outage: str | None = None
        self._connect_s = ANSWER_S
        self._watching = threading.Lock()
        self._closed = threading.Event()
        try:
            self.engine = sa.create_engine(parsed, pool_pre_ping=True, pool_timeout=SILENCE_S)
        except sa.exc.ArgumentError:
            raise InputError(_BAD_URL) from None
        sa.event.listen(self.engine, "do_connect", self._dial)
        sa.event.listen(self.engine, "before_cursor_execute", _before_statement)
        sa.event.listen(self.engine, "checkin", _on_idle)

    def begin(self, connection: sa.Connection, write: bool, wait_s: float) -> None:
        if not write:
            return
        # One writer at a time, as in SQLite, so that the same queries are right on both and none can deadlock.
        # All three last only for the transaction, as a connection pooler such as PgBouncer requires.
        connection.exec_driver_sql(
            f"SET LOCAL lock_timeout = {wait_s * 1000:.0f}; "
            f"SET LOCAL idle_in_transaction_session_timeout = {ABANDONED_S * 1000}; "
            f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})"
        )

    def recover(self, error: BaseException) -> StorageFailure:
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return LOCKED
        said = str(error)
        for secret in self._secrets:
            said = said.replace(secret, "…")
        said = said.partition("\n")[0].rstrip(".")[:300]  # later lines can quote a row
        cause = "the server refused" if getattr(error, "sqlstate", None) else "there is no connection to the server"
        return StorageFailure(cause, f"Check the server and TOKENPACE_DATABASE_URL ({said}).")

    def close(self) -> None:
        self._closed.set()
        super().close()

    def _dial(self, dialect: object, record: object, args: list[Any], given: dict[str, Any]) -> "_Connection":
        """Connects. After one slow failure, other callers fail at once while `_watch` retries in the background."""
        if outage := self._outage:
            raise psycopg.OperationalError(outage)
        options = {"connect_timeout": self._connect_s, **given, "client_encoding": "utf8", "prepare_threshold": None}
        began = time.monotonic()
        try:
            connection = _Connection.connect(*args, **options)
        except psycopg.OperationalError as error:
            if time.monotonic() - began > ANSWER_S / 2 and self._watching.acquire(blocking=False):
                self._outage = str(error)
                threading.Thread(target=self._watch, args=(args, options), name="tokenpace-db", daemon=True).start()
            raise
        connection.adapters.register_dumper(str, _WithoutNul)
        return connection

    def _watch(self, args: list[Any], options: dict[str, Any]) -> None:
        # A longer timeout than callers get, since a server that sleeps when idle can take a while to wake.
        patient: dict[str, Any] = {**options, "connect_timeout": SILENCE_S}
        while not self._closed.is_set():
            try:
                began = time.monotonic()
                psycopg.connect(*args, **patient).close()
                if time.monotonic() - began > ANSWER_S:  # else a slow server would never be reached
                    self._connect_s = SILENCE_S
                break
            except psycopg.Error as error:
                log_without_message(log, "PostgreSQL still does not answer", error)
            self._closed.wait(RETRY_S)
        self._outage = None
        self._watching.release()


class _Connection(psycopg.Connection):
    """A connection that gives up on a silent server. TCP's timeouts miss one that is frozen, or behind a proxy."""

    patience_s: float = SILENCE_S

    def wait(self, gen: PQGen[RV], *args: Any, **options: Any) -> RV:
        return super().wait(self._until_silent(gen), *args, **options)

    def _until_silent(self, steps: PQGen[RV]) -> PQGen[RV]:
        heard = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.patience_s:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no answer in {self.patience_s:g} s")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


class _WithoutNul(StrDumperUnknown):
    """Replaces NUL, which PostgreSQL's text cannot hold. Prompts and replies keep theirs, as they are JSON."""

    def dump(self, obj: str) -> Buffer | None:
        return super().dump(obj.replace("\0", "\ufffd"))


def _before_statement(_: object, cursor: Any, statement: str, values: object, context: Any, many: bool) -> None:
    cursor.connection.patience_s = MIGRATION_SILENCE_S if context.execution_options.get(MIGRATING) else SILENCE_S


def _on_idle(connection: Any, record: object) -> None:
    if connection:
        connection.patience_s = ANSWER_S


def _parse(text: str) -> sa.URL:
    """Parses the database's URL. An error quotes none of it, as any part of a mistyped URL may be the password."""
    try:
        url = sa.make_url(text.strip().strip("'\""))
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(_BAD_URL) from None
    if url.get_backend_name() not in ("postgres", "postgresql") or text.count("@") > (url.username is not None):
        raise InputError(_BAD_URL)
    return url.set(drivername="postgresql+psycopg")
