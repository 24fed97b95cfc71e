"""Runs that ended while the database was failing."""

import logging
import threading
from collections import deque

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.database import Database, chunked
from tokenpace.engine.history.rows import insert_runs
from tokenpace.engine.history.schema import runs

log = logging.getLogger(__name__)
MAX_WAITING = 1_000
RETRY_S = 5.0


class Backlog:
    """The newest wait in memory. They are stored with the next run that can be, every few seconds, and at the end."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[Run] = deque(maxlen=MAX_WAITING)
        self._lock, self._storing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._closed = False

    def add(self, run: Run) -> None:
        try:
            with self._database.transaction() as connection:
                insert_runs(connection, [run], runs.insert())
        except StorageError as error:
            if not self._database.failing:  # the database works, and refused this very run
                raise
            self._hold([run.model_copy(update={"warnings": list(run.warnings)})])
            raise StorageError(f"{error} The run is stored once the database works again.") from error
        self._store()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._timer:
                self._timer.cancel()
        self._store()
        if self._waiting:
            log.warning("%d runs could not be stored, as the database cannot be used.", len(self._waiting))

    def _hold(self, held: list[Run]) -> None:
        with self._lock:
            self._waiting.extend(held)
            if self._timer is None and not self._closed:
                self._timer = threading.Timer(RETRY_S, self._retry)
                self._timer.daemon = True
                self._timer.start()

    def _retry(self) -> None:
        with self._lock:
            self._timer = None
        self._store()

    def _store(self) -> None:
        with self._storing:
            with self._lock:
                taken = list(self._waiting)
                self._waiting.clear()
            try:
                for chunk in chunked(taken):
                    with self._database.transaction() as connection:
                        insert_runs(connection, chunk)  # it skips those that an earlier try got in
            except StorageError:
                log.info("%d runs go on waiting for the database", len(taken), exc_info=True)
                self._hold(taken)
