"""Stores finished runs, and holds them in memory while the database is failing."""

import logging
import threading
import uuid
from collections import deque
from datetime import UTC, datetime
from pathlib import Path

from tokenpace.engine.core.data_folder import make_private
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.database import Database
from tokenpace.engine.history.history import History
from tokenpace.engine.history.transfer import save_runs

log = logging.getLogger(__name__)
MAX_WAITING = 1_000
RETRY_S = 5.0


class Backlog:
    """Tries the waiting runs again every few seconds. Those still waiting at the end are saved as an export file."""

    def __init__(self, database: Database, home: Path) -> None:
        self._database, self._history, self._home = database, History(database), home
        self._waiting: deque[Run] = deque(maxlen=MAX_WAITING)
        self._lock, self._storing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._closed = False

    def add(self, run: Run) -> None:
        try:
            self._history.add(run)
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
            self._export()

    def _export(self) -> None:
        path = self._home / f"unsaved-runs-{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}.jsonl"
        try:
            saved = save_runs(path, self._waiting)
        except InputError:
            log.info("The waiting runs could not be written to a file either", exc_info=True)
            log.warning("%d runs could not be stored, as the database cannot be used.", len(self._waiting))
        else:
            make_private(path)
            self._waiting.clear()
            log.warning(
                "The database cannot be used. Add %d runs later with `tokenpace history import %s`.", saved, path
            )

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
                self._history.add_new(taken)  # an earlier try may have stored some
            except StorageError:
                log.info("%d runs go on waiting for the database", len(taken), exc_info=True)
                self._hold(taken)
