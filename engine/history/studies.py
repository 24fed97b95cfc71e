"""Stores each study's status, form, request and result."""

import builtins
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, Literal, get_args

import sqlalchemy as sa

from tokenpace.engine.core.errors import Incomplete, InputError, ModelError, StorageError, TokenpaceError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.history.database import Database
from tokenpace.engine.history.parts import Holder, PartWriter, read_whole, release, select_with, undecoded
from tokenpace.engine.history.schema import NO_TIME, may_expire, studies, study_items

StudyState = Literal["waiting", "running", "done", "cancelled", "failed", "interrupted"]
UNDER_WAY = ("waiting", "running")
MAX_ROWS = 2**31 - 1  # what an integer column, or a limit, can hold
_ERRORS = {kind.__name__: kind for kind in (InputError, ModelError, StorageError, Incomplete, TokenpaceError)}
_TEXTS = ("form", "request", "result")
_NOTES = ("progress", "failure")
_BRIEF = [undecoded(c) if c.name in _NOTES else c for c in studies.columns if c.name not in _TEXTS]
DAMAGED = "This study is damaged, or from a newer Tokenpace. Upgrade, or delete it."


@dataclass(frozen=True)
class StudyStatus:
    """A study's state and progress, without its request and result."""

    id: str
    kind: str
    title: str
    created_at: datetime
    updated_at: datetime
    state: StudyState = "waiting"
    outcome: str = ""
    """The result so far, in a few words."""
    progress: Progress | None = None
    failure: TokenpaceError | None = None
    unsaved: str | None = None
    """While the database is failing, a message that says that the study is not saved."""

    @property
    def error(self) -> str | None:
        return str(self.failure) if self.failure else None

    @property
    def ended(self) -> bool:
        return self.state not in UNDER_WAY

    @property
    def resumable(self) -> bool:
        return self.ended and self.state != "done"


@dataclass(frozen=True)
class StudyRow:
    status: StudyStatus
    runner: str
    heard_at: datetime
    texts: dict[str, str | None]
    """The form, the request and the result, as JSON. It is empty unless the whole study was read."""


class StudyTable:
    """One owner's studies. The operator's have no owner."""

    def __init__(self, database: Database, owner: str | None) -> None:
        self._database, self._owner = database, owner

    def find(self, study_id: str, whole: bool = False) -> StudyRow | None:
        query = select_with(studies, *_TEXTS, *_NOTES) if whole else sa.select(*_BRIEF)
        return next(iter(self._rows(query.filter_by(id=study_id, owner=self._owner))), None)

    def list(self, kinds: Sequence[str], limit: int, outcome: str | None) -> builtins.list[StudyRow]:
        query = sa.select(*_BRIEF).filter_by(owner=self._owner).order_by(studies.c.created_at.desc()).limit(limit)
        query = query.where(studies.c.kind.in_(kinds)) if kinds else query
        return self._rows(query if outcome is None else query.filter_by(outcome=outcome))

    def save(self, status: StudyStatus, runner: str, texts: dict[str, str | None]) -> bool:
        """Saves a study and marks its runner as alive. Returns False if another process cancelled it or took over."""
        part_writer = PartWriter()
        values = _values(status) | self._cut(part_writer, status.id, texts)
        with self._database.transaction(write=True) as connection:
            stored = connection.execute(sa.select(*_BRIEF).filter_by(id=status.id)).one_or_none()
            if stored is None:
                if texts.keys() != set(_TEXTS):
                    raise StorageError("The database no longer has this study.")
                connection.execute(studies.insert(), values | self._running(runner) | {"id": status.id})
                part_writer.store(connection)
                return True
            if stored.runner == runner:
                connection.execute(studies.update().filter_by(id=status.id), values)
                part_writer.store(connection, replacing=True)
            return stored.runner == runner and not stored.cancel_asked

    def replace(self, seen: StudyStatus, status: StudyStatus, runner: str, texts: dict[str, str | None]) -> bool:
        """Overwrites a study and returns True, unless someone has changed it since it was `seen`."""
        if_unchanged = self._update(id=seen.id, state=seen.state, updated_at=seen.updated_at)
        part_writer = PartWriter()
        values = _values(status) | self._cut(part_writer, seen.id, texts) | self._running(runner)
        with self._database.transaction(write=True) as connection:
            if done := bool(connection.execute(if_unchanged, values).rowcount):
                part_writer.store(connection, replacing=True)
        return done

    def interrupt(self, row: StudyRow) -> None:
        """Marks a study as interrupted, unless its runner has sent a heartbeat since this row was read."""
        self._database.write(self._update(id=row.status.id, heard_at=row.heard_at).values(state="interrupted"))

    def ask_to_cancel(self, study_id: str) -> None:
        self._database.write(self._update(id=study_id).values(cancel_asked=True))

    def delete(self, study_id: str) -> None:
        with self._database.transaction(write=True) as connection:
            if connection.execute(studies.delete().filter_by(id=study_id, owner=self._owner)).rowcount:
                connection.execute(study_items.delete().filter_by(study=study_id))
                release(connection, [*_TEXTS, "items"], [study_id])
        self._database.damage.forget("study", [study_id])

    def _cut(self, part_writer: PartWriter, study_id: str, texts: dict[str, str | None]) -> dict[str, str | None]:
        return {name: part_writer.of_text(Holder(name, study_id, self._owner), text) for name, text in texts.items()}

    def _running(self, runner: str) -> dict[str, Any]:
        return {"owner": self._owner, "runner": runner, "cancel_asked": False}

    def _update(self, **where: Any) -> sa.Update:
        return studies.update().filter_by(owner=self._owner, **where)

    def _rows(self, query: sa.Select) -> builtins.list[StudyRow]:
        with self._database.transaction() as connection:
            return [self._to_row(row) for row in read_whole(connection, query, _TEXTS)]

    def _to_row(self, row: dict[str, Any]) -> StudyRow:
        """Parses a row. A damaged study is listed as failed, so that it can be deleted."""
        with self._database.damage.skipped("study", row["id"]):
            return _sound_row(row)
        at = row["created_at"] or NO_TIME
        named = (row["id"], str(row["kind"]), str(row["title"]))
        status = StudyStatus(*named, at, at, "failed", failure=StorageError(DAMAGED))
        return StudyRow(status, "", at, {name: "" for name in _TEXTS if name in row})


def visitors_studies_beyond(database: Database, kept: int) -> list[tuple[str, str]]:
    """Returns (owner, id) of visitors' studies beyond the `kept` newest. With 0, even pre-upgrade ones are listed."""
    query = sa.select(studies.c.owner, studies.c.id).where(studies.c.owner.is_not(None))
    query = query.where(may_expire(studies.c.updated_at)) if kept else query
    return [(row.owner, row.id) for row in database.read(query.order_by(studies.c.updated_at.desc()).offset(kept))]


def storable(text: str) -> str:
    """Replaces lone surrogates, which a file's name can hold and no database takes."""
    return text.encode(errors="replace").decode()


def _values(status: StudyStatus) -> dict[str, Any]:
    return {
        "kind": status.kind,
        "title": storable(status.title),
        "outcome": storable(status.outcome),
        "state": status.state,
        "created_at": status.created_at,
        "updated_at": status.updated_at,
        "heard_at": datetime.now(UTC),
        "progress": status.progress and asdict(status.progress),
        "failure": status.failure and _stored_failure(status.failure),
    }


def _sound_row(row: dict[str, Any]) -> StudyRow:
    if row["state"] not in get_args(StudyState) or not (row["created_at"] and row["updated_at"] and row["heard_at"]):
        raise ValueError("The state or a time is damaged")
    progress, failure = (row[name] and json.loads(row[name]) for name in _NOTES)
    status = StudyStatus(
        **{name: row[name] for name in ("id", "kind", "title", "created_at", "updated_at", "state", "outcome")},
        progress=Progress(**progress) if progress else None,
        failure=_failure(*failure) if failure else None,
    )
    texts = {name: row[name] for name in _TEXTS if name in row}
    return StudyRow(status, row["runner"], row["heard_at"], texts)


def _stored_failure(failure: TokenpaceError) -> list[str | None]:
    kind = next(name for name, kind in _ERRORS.items() if isinstance(failure, kind))
    return [kind, str(failure), failure.code, failure.field]


def _failure(kind: str, message: str, code: str | None = None, field: str | None = None) -> TokenpaceError:
    return _ERRORS[kind](message, code, field=field)
