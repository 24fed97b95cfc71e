"""Converts runs to database rows, and back."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC
from typing import Any

import sqlalchemy as sa

from tokenpace.engine.core.notices import WITH_CODES
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.database import CHUNK, Database, insert_new, to_stored_time
from tokenpace.engine.history.parts import Holder, PartWriter, read_whole, select_with
from tokenpace.engine.history.schema import runs, series
from tokenpace.engine.history.series import series_of, work_of

_COLUMNS = {column.name for column in runs.columns} & set(Run.model_fields)


def select_runs() -> sa.Select:
    return select_with(runs, "details")


def read_stored_runs(database: Database, query: sa.Select) -> list[Run]:
    """Returns the runs that the query selects. A damaged row is reported and left out."""
    with database.transaction() as connection:
        rows = read_whole(connection, query, ["details"])
    return list(_to_runs(database, rows))


def insert_runs(connection: sa.Connection, new: Sequence[Run], statement: sa.Insert | None = None) -> None:
    """Inserts runs. Unless another `statement` is given, a run that is stored already is skipped."""
    part_writer = PartWriter()
    details = [
        part_writer.of_value(_holder(run), run.model_dump(mode="json", exclude=_COLUMNS, context=WITH_CODES))
        for run in new
    ]
    rows = [
        run.model_dump(include=_COLUMNS)
        | {"created_at": to_stored_time(run.created_at), "details": its_details, "owner": run.owner, **place}
        for run, its_details, place in zip(new, details, _place(connection, new), strict=True)
    ]
    connection.execute(insert_new(connection, runs) if statement is None else statement, rows)
    part_writer.store(connection)


def place_older_runs(database: Database) -> None:
    """Gives a series and shared parts to the runs that a migration left without. It resumes if interrupted."""
    while True:
        unplaced = sa.and_(runs.c.series.is_(None), runs.c.id.not_in(database.damage.ids("run")))
        with database.transaction() as connection:
            if connection.scalar(sa.select(runs.c.id).where(unplaced).limit(1)) is None:
                return
        with database.transaction(exclusive=True) as connection:  # or a run deleted meanwhile would leave parts
            rows = read_whole(connection, select_runs().where(unplaced).limit(1 + CHUNK // 5), ["details"])
            if not (older := list(_to_runs(database, rows))):
                continue
            part_writer, texts = PartWriter(), {row["id"]: row["details"] for row in rows}
            changes = [
                {"run": run.id, "details": part_writer.of_value(_holder(run), json.loads(texts[run.id])), **place}
                for run, place in zip(older, _place(connection, older), strict=True)
            ]
            connection.execute(runs.update().where(runs.c.id == sa.bindparam("run")), changes)
            part_writer.store(connection)


def _to_runs(database: Database, rows: Iterable[dict[str, Any]]) -> Iterator[Run]:
    for row in rows:
        run = None
        with database.damage.skipped("run", row["id"]):
            fields = {name: row[name] for name in _COLUMNS} | {"created_at": row["created_at"].replace(tzinfo=UTC)}
            run = Run(**fields, **json.loads(row["details"]))
        if run:
            yield run


def _holder(run: Run) -> Holder:
    return Holder("run", run.id, run.owner)


def _place(connection: sa.Connection, new: Sequence[Run]) -> list[dict[str, int]]:
    each = [series_of(run) for run in new]
    places = [{"series": one.id, "work": work_of(run)} for run, one in zip(new, each, strict=True)]
    connection.execute(insert_new(connection, series), [one._asdict() for one in set(each)])
    return places
