"""Deletes visitors' oldest runs, chats and studies when a public server holds more than its limits allow."""

import logging
import threading
import time
from collections import OrderedDict, deque

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.limits import REMEMBERED_CLIENTS, Caller, Limits
from tokenpace.engine.studies.studies import Scope

log = logging.getLogger(__name__)
TRIM_EVERY_S = 60


class Retention:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine, self._limits = engine, limits
        self._started: OrderedDict[str, deque[tuple[str, str]]] = OrderedDict()
        self._lock = threading.Lock()
        self._trim_due = 0.0

    def note_work(self) -> None:
        """Applies the limits on runs, chats and pictures, at most once a minute."""
        with self._lock:
            if time.monotonic() < self._trim_due:
                return
            self._trim_due = time.monotonic() + TRIM_EVERY_S
        try:
            self._engine.trim_visitors_history(self._limits.kept_runs, self._limits.kept_chats)
            self._engine.trim_visitors_pictures(self._limits.kept_picture_bytes, self._limits.kept_picture_bytes_each)
        except TokenpaceError:
            log.info("Visitors' oldest runs and chats could not be deleted", exc_info=True)

    def note_study(self, caller: Caller, study_id: str) -> None:
        """Applies the limits on studies. A client's own oldest are deleted first, so it cannot evict the others'."""
        self.note_work()
        with self._lock:
            own = self._started.setdefault(caller.client, deque())
            self._started.move_to_end(caller.client)
            if len(self._started) > REMEMBERED_CLIENTS:
                self._started.popitem(last=False)
            if (entry := (caller.owner, study_id)) in own:
                own.remove(entry)
            own.append(entry)
            oldest = own.popleft() if len(own) > self._limits.kept_studies_each else None
        try:
            if oldest and (theirs := self._engine.studies.within(Scope(oldest[0]))).status(oldest[1]).ended:
                theirs.delete(oldest[1])
        except TokenpaceError:
            log.info("A client's oldest study is gone already, or could not be deleted", exc_info=True)
        try:
            self._engine.studies.trim_visitors(self._limits.kept_studies)
        except TokenpaceError:
            log.info("Visitors' oldest studies could not be deleted", exc_info=True)
