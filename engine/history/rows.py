"""Runs as the database holds them."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC
from typing import TypeVar

import sqlalchemy as sa

from tokenpace.engine.core.run import Run
from tokenpace.engine.history.database import Database, insert_new, to_stored_time
from tokenpace.engine.history.discreet import log_without_message
from tokenpace.engine.history.schema import runs, series
from tokenpace.engine.history.series import series_of, work_of

log = logging.getLogger(__name__)
CHUNK = 500  # runs in one transaction, so that a reply that ends meanwhile can still be stored
_COLUMNS = {column.name for column in runs.columns} & set(Run.model_fields)
T = TypeVar("T")


def chunked(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, CHUNK)):
        yield chunk


def select_runs() -> sa.Select:
    """With the details still undecoded, so that one garbled row fails by itself."""
    undecoded = sa.cast(runs.c.details, sa.Text().with_variant(sa.LargeBinary(), "sqlite")).label("details")
    return sa.select(*(column for column in runs.columns if column.name != "details"), undecoded)


def to_runs(database: Database, rows: Iterable[sa.RowMapping]) -> Iterator[Run]:
    """A damaged row is reported, and left out."""
    for row in rows:
        try:
            fields = {name: row[name] for name in _COLUMNS} | {"created_at": row["created_at"].replace(tzinfo=UTC)}
            run = Run(**fields, **json.loads(row["details"]))
        except (ValueError, TypeError, RecursionError) as error:
            log_without_message(log, "A run cannot be read", error)
            database.note_damaged(row["id"])
        else:
            yield run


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
            unplaced = select_runs().where(runs.c.series.is_(None), runs.c.id.not_in(list(database.damaged_runs)))
            if not (rows := connection.execute(unplaced.limit(CHUNK)).mappings().all()):
                return
            if not (older := list(to_runs(database, rows))):
                continue
            places = [{"run": run.id, **place} for run, place in zip(older, _place(connection, older), strict=True)]
            connection.execute(runs.update().where(runs.c.id == sa.bindparam("run")), places)


def _place(connection: sa.Connection, new: Sequence[Run]) -> list[dict[str, int]]:
    each = [series_of(run) for run in new]
    places = [{"series": one.id, "work": work_of(run)} for run, one in zip(new, each, strict=True)]
    connection.execute(insert_new(connection, series), [one._asdict() for one in set(each)])
    return places
