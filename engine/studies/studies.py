"""Starts, finds, resumes and deletes one owner's studies."""

import builtins
import logging
import re
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.history.database import Database
from tokenpace.engine.history.history import History
from tokenpace.engine.history.redactor import Redactor
from tokenpace.engine.history.studies import MAX_ROWS, StudyRow, StudyStatus, StudyTable, visitors_studies_beyond
from tokenpace.engine.history.study_items import StudyItems
from tokenpace.engine.studies.kind import StudyContext, StudyKind, encode_result
from tokenpace.engine.studies.study import StoredStudy, Study
from tokenpace.engine.studies.supervisor import Attempt, Supervisor

log = logging.getLogger(__name__)

TITLE_LENGTH = 120
STOP_WAIT_S = 20
_ID = re.compile(r"[0-9a-f]{32}")
_GONE = "There is no such result here. It may have been deleted, or be someone else's."
_RUNNING = "This is still running. Wait for it to end, or stop it."
_CHANGED = "This has just been changed somewhere else. Open it again."
Form = dict[str, Any]


class Scope:
    """The operator's scope, which allows anything. A public server has a subclass of it for each visitor."""

    def __init__(self, owner: str | None = None, redactor: Redactor | None = None) -> None:
        self.owner, self.redactor = owner, redactor or Redactor()

    def allowed(self, request: BaseModel, again: bool = False) -> BaseModel:
        """Returns the request that will really run. `again` marks a stored request that is being resumed."""
        return request

    def admitted(self, kind: StudyKind[Any, Any], start: Callable[[], Attempt]) -> Attempt:
        """Calls `start`, if there is room for more work."""
        return start()


class Studies:
    """`engine.studies`: the studies of one owner, whether this process runs them or the database holds them."""

    def __init__(
        self,
        kinds: Sequence[StudyKind[Any, Any]],
        gateway: Gateway,
        history: History,
        database: Database,
        supervisor: Supervisor,
        scope: Scope,
    ) -> None:
        self._kinds, self._history, self._database, self._supervisor = kinds, history, database, supervisor
        self._gateway = replace(gateway, owner=scope.owner)
        self._scope, self._owner, self._redactor = scope, scope.owner, scope.redactor
        self._table = StudyTable(database, scope.owner)

    @property
    def kinds(self) -> builtins.list[str]:
        return [kind.name for kind in self._kinds]

    def within(self, scope: Scope) -> "Studies":
        return Studies(self._kinds, self._gateway, self._history, self._database, self._supervisor, scope)

    def start(self, request: BaseModel, *, form: Form | None = None, keep_files: bool = False) -> Study[Any]:
        """Starts a study. With `keep_files`, its input is copied into its folder, and its output goes there."""
        with self._redactor.redacting_errors():
            return self._shown(self._start(request, form, keep_files, streamed=False))

    def stream(self, request: BaseModel) -> Stream:
        """Starts a study whose every event is streamed. Closing or dropping the stream cancels it."""
        with self._redactor.redacting_errors():
            return Stream(self._start(request, None, keep_files=False, streamed=True).job)

    def open(self, study_id: str) -> Study[Any]:
        with self._redactor.redacting_errors():
            return self._shown(self._source(study_id))

    def status(self, study_id: str) -> StudyStatus:
        with self._redactor.redacting_errors():
            return self._redactor.redact((self._attempts().get(study_id) or self._row(study_id, whole=False)).status)

    def list(
        self, kinds: Sequence[str] = (), *, limit: int = 50, offset: int = 0, outcome: str | None = None
    ) -> builtins.list[StudyStatus]:
        """Returns the studies' statuses, newest first."""
        if limit < 0 or offset < 0:
            raise InputError("The limit and the offset are numbers of studies, from 0 up.")
        kinds = [kinds] if isinstance(kinds, str) else kinds
        statuses = (attempt.status for attempt in self._attempts().values())
        here = {s.id: s for s in statuses if (not kinds or s.kind in kinds) and outcome in (None, s.outcome)}
        with self._redactor.redacting_errors():
            try:
                rows = self._table.list(kinds, min(offset + limit, MAX_ROWS), outcome)
            except StorageError:
                if not here:
                    raise
                log.info("Only the studies of this process can be listed", exc_info=True)
                rows = []
        found = {row.status.id: self._checked(row).status for row in rows} | here
        return self._redactor.redact(sorted(found.values(), key=lambda s: s.created_at, reverse=True)[offset:][:limit])

    def latest(self, kind: str) -> Study[Any] | None:
        return next((self.open(status.id) for status in self.list([kind], limit=1)), None)

    def resume(self, study_id: str, request: BaseModel | None = None, *, form: Form | None = None) -> Study[Any]:
        """Continues a study under its id, from where it stopped or, given a request, with further work."""
        with self._redactor.redacting_errors():
            earlier = self._ended(study_id)
            if request is None and not earlier.status.resumable:
                raise InputError("This has finished, so there is nothing to resume.")
            if request is None and earlier.request is None:
                raise InputError("This was started from a program, with what cannot be stored. Run that again.")
            request = self._scope.allowed(request or earlier.request, again=request is None)
            if self._kind_of(request) is not earlier.kind:
                raise InputError(f"This is {earlier.kind.activity}, and cannot go on as anything else.")
            status = replace(earlier.status, state="waiting", progress=None, failure=None, updated_at=datetime.now(UTC))
            return self._shown(self._launch(request, earlier.form if form is None else form, status, earlier=earlier))

    def amend(self, study_id: str, change: Callable[[Any], Any]) -> Study[Any]:
        """Replaces an ended study's result with `change(result)`. Concurrent calls take turns."""
        with self._redactor.redacting_errors(), self._supervisor.changing:
            if unsaved := self._attempts().get(study_id):
                unsaved.heartbeat()
            source = self._ended(study_id)
            if isinstance(source, Attempt):
                raise StorageError(f"{source.status.unsaved} Try again soon.")
            changed = replace(source.status, updated_at=datetime.now(UTC))
            if not self._replace_result(source, changed, change(source.latest), self._supervisor.presence.announce()):
                raise InputError(_CHANGED)
            return self.open(study_id)

    def delete(self, study_id: str) -> None:
        """Stops a study, and removes it with its items, its folder and its unsaved adapters. Its runs stay."""
        deadline = time.monotonic() + STOP_WAIT_S
        if not self.status(study_id).ended:
            study = self.open(study_id)
            study.cancel()
            if not next(s for s in study.watch() if s.ended or time.monotonic() > deadline).ended:
                raise InputError("This is still stopping. Delete it when it has stopped.")
        with self._redactor.redacting_errors(), self._supervisor.changing:
            if not self.status(study_id).ended:
                raise InputError(_RUNNING)
            unsaved = self._attempts().get(study_id)
            with unsaved.abandoned() if unsaved else nullcontext():
                self._table.delete(study_id)
        for trained in list(self._folder(study_id).glob("lora-*")):
            self._gateway.tasks.discard(trained)  # also removes its conversions, unless a saved task uses them
        shutil.rmtree(self._folder(study_id), ignore_errors=True)

    def kept_file(self, study_id: str, name: str) -> Path | None:
        """Returns where `keep_files` put the request's `file` or `output`. Never show this path to a visitor."""
        files = (self._folder(self.status(study_id).id) / name).glob("*")
        # A batch's table has a shorter name than the file of records that lies beside it.
        return min(files, key=lambda path: len(path.name), default=None)

    def trim_visitors(self, kept: int) -> int:
        """Deletes visitors' ended studies, except the newest `kept`, and returns how many it deleted."""
        deleted = 0
        for owner, study_id in visitors_studies_beyond(self._database, kept):
            if (theirs := self.within(Scope(owner))).status(study_id).ended:
                theirs.delete(study_id)
                deleted += 1
        return deleted

    def _start(self, request: BaseModel, form: Form | None, keep_files: bool, streamed: bool) -> Attempt:
        kind, now = self._kind_of(request), datetime.now(UTC)
        request = self._scope.allowed(request)
        title = " ".join(kind.title(request).split())
        title = title if len(title) <= TITLE_LENGTH else title[: TITLE_LENGTH - 1] + "…"
        status = StudyStatus(uuid.uuid4().hex, kind.name, title, now, now)
        folder = self._folder(status.id)
        try:
            return self._launch(_kept_in(folder, request) if keep_files else request, form, status, streamed)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _launch(
        self, request: BaseModel, form: Form | None, status: StudyStatus, streamed: bool = False, earlier: Any = None
    ) -> Attempt:
        """Checks the request and starts its work. `earlier` is the Attempt or StoredStudy that is being resumed."""
        kind = self._kind_of(request)
        items = earlier.items if isinstance(earlier, Attempt) else StudyItems(self._database, status.id, self._owner)
        attempt = Attempt(kind, request, form, status, self._owner, self._table, items, streamed)
        attempt.latest = earlier and earlier.latest
        context = StudyContext(
            gateway=self._gateway,
            history=self._history,
            job=attempt.job,
            folder=self._folder(status.id),
            publish=attempt.publish,
            earlier=attempt.latest,
            items=items,
            redactor=self._redactor,
        )
        work, claim = kind.prepare(request, context), partial(self._take_over, earlier, attempt)
        return self._scope.admitted(kind, lambda: self._supervisor.start(attempt, work, claim))

    def _take_over(self, earlier: Attempt | StoredStudy | None, attempt: Attempt, runner: str) -> None:
        """Claims a resumed study for `attempt`. It raises if someone else has resumed or changed the study first."""
        if earlier is None:
            return
        seen = earlier.status
        if isinstance(earlier, Attempt) and self._attempts().get(seen.id) is earlier:
            with earlier.abandoned():
                log.info("Study %s goes on from memory, as the database is failing", seen.id)
        elif seen.id in self._attempts() or not self._table.replace(seen, attempt.status, runner, attempt.texts()):
            raise InputError(_CHANGED)

    def _ended(self, study_id: str) -> Attempt | StoredStudy:
        if not (source := self._source(study_id)).status.ended:
            raise InputError(_RUNNING)
        return source

    def _source(self, study_id: str) -> Attempt | StoredStudy:
        return self._attempts().get(study_id) or self._stored(self._row(study_id))

    def _stored(self, row: StudyRow) -> StoredStudy:
        study_id, kind = row.status.id, next((kind for kind in self._kinds if kind.name == row.status.kind), None)
        if kind is None:
            raise StorageError("This study is from a newer Tokenpace. Upgrade, or delete it.")
        return StoredStudy(kind, row, partial(self._row, study_id), partial(self._table.ask_to_cancel, study_id))

    def _row(self, study_id: str, whole: bool = True) -> StudyRow:
        if not _ID.fullmatch(study_id) or (row := self._table.find(study_id, whole)) is None:
            raise InputError(_GONE)
        return self._checked(row, whole)

    def _checked(self, row: StudyRow, whole: bool = False) -> StudyRow:
        """Returns the row, after marking its study as interrupted if its process has died."""
        if row.status.ended or self._supervisor.presence.is_alive(row.runner, row.heard_at):
            return row
        try:
            self._table.interrupt(row)
            if any(kind.recover for kind in self._kinds if kind.name == row.status.kind):
                self._recover(row.status.id)
            return self._table.find(row.status.id, whole) or row
        except StorageError:
            log.info("Study %s cannot be marked as interrupted", row.status.id, exc_info=True)
            return replace(row, status=replace(row.status, state="interrupted"))

    def _recover(self, study_id: str) -> None:
        """Corrects the result of a study whose process was killed, from the files that it wrote."""
        row, items = self._table.find(study_id, whole=True), StudyItems(self._database, study_id, self._owner)
        if not (row and row.status.ended):
            return
        study = self._stored(row)
        if study.kind.recover and study.request and study.latest:
            with suppress(InputError, OSError):  # its files cannot be read, so the saved result stands
                result = study.kind.recover(study.request, study.latest, items)
                items.flush()
                self._replace_result(study, row.status, result, row.runner)

    def _replace_result(self, study: StoredStudy, status: StudyStatus, result: Any, runner: str) -> bool:
        """Stores another result for an ended study. Returns False if the study has changed since it was read."""
        texts = {"result": encode_result(study.kind.result, result)}
        return self._table.replace(study.status, replace(status, outcome=study.kind.summary(result)), runner, texts)

    def _shown(self, source: Attempt | StoredStudy) -> Study[Any]:
        study_id = source.status.id
        items = source.items if isinstance(source, Attempt) else StudyItems(self._database, study_id, self._owner)
        return Study(source, items.redacted(self._redactor), self._redactor)

    def _attempts(self) -> dict[str, Attempt]:
        return self._supervisor.attempts(self._owner)

    def _kind_of(self, request: BaseModel) -> StudyKind[Any, Any]:
        if (kind := next((kind for kind in self._kinds if isinstance(request, kind.request)), None)) is None:
            known = ", ".join(kind.request.__name__ for kind in self._kinds)
            raise InputError(f"A {type(request).__name__} starts no study. These do: {known}.")
        return kind

    def _folder(self, study_id: str) -> Path:
        return self._gateway.studies_folder / study_id


def _kept_in(folder: Path, request: BaseModel) -> BaseModel:
    """Copies a request's files into the study's folder, since an upload is temporary and a resume may come late."""
    moved = {}
    for name, path in request:
        if isinstance(path, Path):
            moved[name] = kept = folder / name / path.name
            try:
                kept.parent.mkdir(parents=True)
                if name != "output":
                    shutil.copyfile(path, kept)
            except FileNotFoundError:
                raise InputError(f"{path.name} is no longer there. Choose the file again.") from None
            except OSError as error:
                raise StorageError(f"Cannot write {kept}: {error.strerror}. Check the disk and the folder.") from None
    return request.model_copy(update=moved)
