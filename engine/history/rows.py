"""Runs as the database holds them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC
from typing import TypeVar

import sqlalchemy as sa

from tokenpace.engine.core.run import Run
from tokenpace.engine.history.database import Database, insert_new, to_stored_time
from tokenpace.engine.history.schema import runs, series
from tokenpace.engine.history.series import series_of, work_of

CHUNK = 500  # runs in one transaction, so that a reply that ends meanwhile can still be stored
_COLUMNS = {column.name for column in runs.columns} & set(Run.model_fields)
T = TypeVar("T")


def chunked(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, CHUNK)):
        yield chunk


def to_run(row: sa.RowMapping) -> Run:
    fields = {name: row[name] for name in _COLUMNS} | {"created_at": row["created_at"].replace(tzinfo=UTC)}
    return Run(**fields, **row["details"])


def insert_runs(connection: sa.Connection, new: Sequence[Run], statement: sa.Insert | None = None) -> None:
    """Unless another `statement` is given, a run that is there already is skipped."""
    rows = [
        run.model_dump(include=_COLUMNS)
        | {"created_at": to_stored_time(run.created_at), "details": run.model_dump(mode="json", exclude=_COLUMNS)}
        | {"owner": run.owner, **place}
        for run, place in zip(new, _place(connection, new), strict=True)
    ]
    connection.execute(insert_new(connection, runs) if statement is None else statement, rows)


def place_older_runs(database: Database) -> None:
    """Gives a series to the runs that an earlier release stored. It can be interrupted, and goes on next time."""
    while True:
        with database.transaction() as connection:
            rows = connection.execute(sa.select(runs).where(runs.c.series.is_(None)).limit(CHUNK)).mappings()
            if not (older := [to_run(row) for row in rows]):
                return
            places = [{"run": run.id, **place} for run, place in zip(older, _place(connection, older), strict=True)]
            connection.execute(runs.update().where(runs.c.id == sa.bindparam("run")), places)


def _place(connection: sa.Connection, new: Sequence[Run]) -> list[dict[str, int]]:
    each = [series_of(run) for run in new]
    places = [{"series": one.id, "work": work_of(run)} for run, one in zip(new, each, strict=True)]
    connection.execute(insert_new(connection, series), [one._asdict() for one in set(each)])
    return places
