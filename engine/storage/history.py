"""Every run, across sessions."""

import builtins
from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from tokenpace.engine.errors import InputError
from tokenpace.engine.run import Run
from tokenpace.engine.storage.database import Database, to_stored_time
from tokenpace.engine.storage.schema import runs

_COLUMNS = {column.name for column in runs.columns} - {"details"}


@dataclass(frozen=True, slots=True)
class RunFigures:
    """A run without its text, for plots and tables."""

    id: str
    created_at: datetime
    session: str
    kind: str
    target: str
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str
    load_s: float | None
    ttft_s: float | None
    decode_tps: float | None
    cold: bool
    contended: bool
    batch_size: int


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, run: Run) -> None:
        row = run.model_dump(include=_COLUMNS) | {"created_at": to_stored_time(run.created_at)}
        with self._database.transaction() as connection:
            connection.execute(runs.insert(), {**row, "details": run.model_dump(mode="json", exclude=_COLUMNS)})

    def list(self, limit: int | None = None, target: str | None = None) -> builtins.list[Run]:
        """Newest first. `target` is any part of a target's name."""
        query = sa.select(runs)
        if target:
            query = query.where(runs.c.target.icontains(target, autoescape=True))
        return [_to_run(row) for row in self._newest(query, limit)]

    def find(self, ids: Iterable[str]) -> dict[str, Run]:
        query = sa.select(runs).where(runs.c.id.in_(set(ids)))
        return {row["id"]: _to_run(row) for row in self._newest(query, None)}

    def figures(self, limit: int | None = None, with_batches: bool = True) -> builtins.list[RunFigures]:
        query = sa.select(*(runs.c[field.name] for field in fields(RunFigures)))
        if not with_batches:
            query = query.where(runs.c.kind.not_in(["batch", "quality"]))
        return [RunFigures(**row) for row in self._newest(query, limit)]

    def targets(self) -> builtins.list[str]:
        """In the order in which they first ran."""
        query = sa.select(runs.c.target).group_by(runs.c.target).order_by(sa.func.min(runs.c.created_at))
        with self._database.transaction() as connection:
            return builtins.list(connection.scalars(query))

    def count(self) -> int:
        with self._database.transaction() as connection:
            return connection.execute(sa.select(sa.func.count()).select_from(runs)).scalar_one()

    def _newest(self, query: sa.Select, limit: int | None) -> builtins.list[dict[str, Any]]:
        if limit is not None and not 0 <= limit < 2**63:
            raise InputError(f"The limit is a number of runs, so it cannot be {limit}.")
        with self._database.transaction() as connection:
            rows = connection.execute(query.order_by(runs.c.created_at.desc()).limit(limit)).mappings()
            return [{**row, "created_at": row["created_at"].replace(tzinfo=UTC)} for row in rows]


def _to_run(row: dict[str, Any]) -> Run:
    return Run(**row, **row["details"])
