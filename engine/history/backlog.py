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
    """Retries unstored runs every few seconds. Any that are still unstored at `close` go into an export file."""

    def __init__(self, database: Database, home: Path) -> None:
        self._database, self._history, self._home = database, History(database), home
        self._waiting: deque[Run] = deque(maxlen=MAX_WAITING)
        self._storing = threading.Lock()
        self._retrying = threading.Lock()  # it is never released, so that only one retrying thread is started
        self._closed = threading.Event()

    def add(self, run: Run) -> None:
        try:
            self._history.add(run)
        except StorageError as error:
            if not self._database.failing:  # the database works, and refused this very run
                raise
            self._waiting.append(run.model_copy(update={"warnings": list(run.warnings)}))
            if self._retrying.acquire(blocking=False):
                threading.Thread(target=self._retry, name="tokenpace-backlog", daemon=True).start()
            raise StorageError(f"{error} The run is stored once the database works again.") from error
        self._store()

    def close(self) -> None:
        self._closed.set()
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

    def _retry(self) -> None:
        while not self._closed.wait(RETRY_S):
            self._store()

    def _store(self) -> None:
        with self._storing:
            held = {run.id: run for run in self._waiting.copy()}
            try:
                self._history.add_new(held.values())  # an earlier try may have stored some
            except StorageError:
                log.info("%d runs go on waiting for the database", len(held), exc_info=True)
                return
            while self._waiting and self._waiting[0].id in held:
                self._waiting.popleft()
