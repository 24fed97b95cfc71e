"""Stores, lists, summarises, exports and deletes the runs of all sessions."""

import builtins
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import sqlalchemy as sa
from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import WITH_CODES
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.database import HEAVY_CHUNK, Database, chunked, insert
from tokenpace.engine.history.filters import Choices, RunFilter, read_choices
from tokenpace.engine.history.overview import Overview, build_overview
from tokenpace.engine.history.parts import Holder, PartWriter, read_whole, release, select_with
from tokenpace.engine.history.schema import runs, series
from tokenpace.engine.history.series import series_of, work_of
from tokenpace.engine.history.timeline import Timeline, build_timeline
from tokenpace.engine.history.timings import Timings, read_timings
from tokenpace.engine.history.transfer import read_runs, save_runs, write_runs

PLACED_AT_ONCE = 100
_COLUMNS = set(runs.columns.keys()) & set(Run.model_fields)
"""The fields of a run that have a column of their own. The others are in `details`."""
_WHOLE_RUNS = select_with(runs, "details")


class RunSpeed(BaseModel):
    target: str
    condition: str
    completion_tokens: int
    decode_tps: float | None


@dataclass(frozen=True)
class Imported:
    added: int
    duplicates: int


class History:
    """The stored runs. Wherever a method takes `filters`, they are the fields of a RunFilter."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, run: Run) -> None:
        with self._database.transaction(write=True) as connection:
            _insert_runs(connection, [run])

    def add_new(self, some: Iterable[Run]) -> int:
        """Stores the runs whose ids are new, and returns how many those were."""
        added = 0
        for chunk in chunked(some, HEAVY_CHUNK):
            first_of_each = {run.id: run for run in reversed(chunk)}
            with self._database.transaction(write=True) as connection:
                known = set(connection.scalars(sa.select(runs.c.id).where(runs.c.id.in_(first_of_each))))
                if new := [run for run in first_of_each.values() if run.id not in known]:
                    _insert_runs(connection, new)
            added += len(new)
        return added

    def list(self, limit: int | None = None, target: str | None = None, **filters: Any) -> builtins.list[Run]:
        """Returns the runs, newest first. `target` is any part of a target's name."""
        return self._read_runs(_newest(self._filtered(_WHOLE_RUNS, filters | {"target": target}), limit))

    def find(self, ids: Iterable[str]) -> dict[str, Run]:
        queries = (_newest(_WHOLE_RUNS.where(runs.c.id.in_(chunk))) for chunk in chunked(set(ids)))
        return {run.id: run for query in queries for run in self._read_runs(query)}

    def each(self, ids: Sequence[str]) -> Iterator[Run]:
        """Yields the runs with these ids, holding only a few in memory at a time."""
        for chunk in chunked(ids, HEAVY_CHUNK):
            yield from self.find(chunk).values()

    def ids(self, **filters: Any) -> builtins.list[str]:
        return [row.id for row in self._database.read(_newest(self._filtered(sa.select(runs.c.id), filters)))]

    def page(self, offset: int, limit: int, /, **filters: Any) -> builtins.list[str]:
        """Returns the ids of `limit` runs, from the `offset`-th newest on."""
        query = _newest(self._filtered(sa.select(runs.c.id), filters), limit).order_by(runs.c.id).offset(offset)
        return [row.id for row in self._database.read(query)]

    def count(self, **filters: Any) -> int:
        return self._database.read(self._filtered(sa.select(sa.func.count()).select_from(runs), filters))[0][0]

    def recent_speeds(self, limit: int) -> builtins.list[RunSpeed]:
        """Returns the speeds of this machine's newest runs, leaving out those of batches and quality measurements."""
        own = self._filtered(sa.select(runs.c.id), {"machine": "this"}).where(runs.c.kind.not_in(["batch", "quality"]))
        query = sa.select(*runs.c["id", "target", "completion_tokens", "decode_tps"], series.c.condition)
        query = query.where(runs.c.series == series.c.id, runs.c.id.in_(_newest(own, limit)))
        found = []
        for row in self._database.read(query):
            with self._database.damage.skipped("run", row.id):
                found.append(RunSpeed(**row._asdict()))
        return found

    def overview(self, by: Sequence[str] = ("target", "machine"), shared: bool = True, **filters: Any) -> Overview:
        """Groups the runs, with a group for each condition, and finds where the same work became slower or faster.

        Without `shared`, runs that shared the device are in no group.
        """
        wanted = RunFilter(**filters)
        return build_overview(*self._timings(wanted, shared), [by] if isinstance(by, str) else by, wanted.zone)

    def timeline(self, by: Sequence[str] = ("target",), shared: bool = False, **filters: Any) -> Timeline:
        """Returns what the History tab shows: a line for each target across visits, and groups of mixed conditions."""
        wanted = RunFilter(**filters)
        return build_timeline(*self._timings(wanted, shared), by, wanted.zone)

    def choices(self, **filters: Any) -> Choices:
        """Returns the values that each filter can be set to."""
        self._place_older_runs()
        with self._database.transaction() as connection:
            return read_choices(connection, RunFilter(**filters))

    def targets(self) -> builtins.list[str]:
        """Returns the targets in the order in which they first ran."""
        self._place_older_runs()
        first = sa.select(sa.func.min(runs.c.created_at)).where(runs.c.series == series.c.id).scalar_subquery()
        query = sa.select(series.c.target).group_by(series.c.target).order_by(sa.func.min(first))
        return [row.target for row in self._database.read(query)]

    def export(self, file: str | os.PathLike[str] | TextIO, **filters: Any) -> int:
        """Writes the runs, newest first, and returns how many. A named file is replaced only once all are written."""
        chosen = self.each(self.ids(**filters))
        if not isinstance(file, str | os.PathLike):
            return write_runs(file, chosen)
        path, database = Path(file), Path(self._database.storage.location)
        if path.exists() and (not path.is_file() or (database.exists() and path.samefile(database))):
            raise InputError(f"{path} is a folder, a device or the database itself. Name a file for the export.")
        return save_runs(path, chosen)

    def merge(self, *files: str | os.PathLike[str]) -> Imported:
        """Imports the runs whose ids are new. If any file has a fault, nothing is imported."""
        total = sum(1 for file in files for _ in read_runs(Path(file)))
        added = self.add_new(run for file in files for run in read_runs(Path(file)))
        return Imported(added, total - added)

    def delete(self, ids: Iterable[str]) -> int:
        """Deletes the runs, and returns how many there were. Chats and votes that name them are kept."""
        deleted = 0
        for chunk in chunked([ids] if isinstance(ids, str) else ids):
            with self._database.transaction(write=True) as connection:
                touched = set(connection.scalars(sa.select(runs.c.series).where(runs.c.id.in_(chunk))))
                deleted += connection.execute(runs.delete().where(runs.c.id.in_(chunk))).rowcount
                release(connection, ["run"], chunk)
                in_use = sa.exists().where(runs.c.series == series.c.id)
                connection.execute(series.delete().where(series.c.id.in_(touched), ~in_use))
            self._database.damage.forget("run", chunk)
        return deleted

    def _timings(self, wanted: RunFilter, shared: bool) -> tuple[Timings, Timings]:
        """Returns the figures of all the runs that match, and of those among them that count in medians."""
        self._place_older_runs()
        with self._database.transaction() as connection:
            timings = read_timings(connection, wanted, self._database.damage)
        return timings, timings if shared or wanted.condition == "contended" else timings.alone

    def _filtered(self, query: sa.Select, filters: dict[str, Any]) -> sa.Select:
        wanted = RunFilter(**filters)
        self._place_older_runs()
        with self._database.transaction() as connection:
            if alike := wanted.of_series(connection):
                query = query.where(runs.c.series.in_(sa.select(series.c.id).where(*alike)))
        return query.where(*wanted.of_runs())

    def _read_runs(self, query: sa.Select) -> builtins.list[Run]:
        with self._database.transaction() as connection:
            rows = read_whole(connection, query, ["details"])
        return self._to_runs(rows)

    def _to_runs(self, rows: Iterable[dict[str, Any]]) -> builtins.list[Run]:
        """Parses rows into runs. A damaged row is reported and left out."""
        found = []
        for row in rows:
            with self._database.damage.skipped("run", row["id"]):
                found.append(Run(**{name: row[name] for name in _COLUMNS}, **json.loads(row["details"])))
        return found

    def _place_older_runs(self) -> None:
        """Finishes migrating old runs: puts each in its series and deduplicates its prompt. It can be resumed."""
        while True:
            unplaced = sa.and_(runs.c.series.is_(None), runs.c.id.not_in(self._database.damage.ids("run")))
            if not self._database.read(sa.select(runs.c.id).where(unplaced).limit(1)):
                return
            with self._database.transaction(write=True) as connection:
                rows = read_whole(connection, _WHOLE_RUNS.where(unplaced).limit(PLACED_AT_ONCE), ["details"])
                if older := self._to_runs(rows):
                    details = {row["id"]: row["details"] for row in rows}
                    changes = _place(connection, older, [json.loads(details[run.id]) for run in older])
                    update = runs.update().where(runs.c.id == sa.bindparam("run"))
                    connection.execute(update, [{"run": run.id, **changes[run.id]} for run in older])


def _insert_runs(connection: sa.Connection, new: Sequence[Run]) -> None:
    placed = _place(connection, new, [run.model_dump(mode="json", exclude=_COLUMNS, context=WITH_CODES) for run in new])
    rows = [{name: getattr(run, name) for name in _COLUMNS} | placed[run.id] for run in new]
    connection.execute(runs.insert(), rows)


def _place(
    connection: sa.Connection, some: Sequence[Run], details: Sequence[dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Stores the series and shared parts of these runs. Returns the columns that refer to them, by each run's id."""
    part_writer, needed, columns = PartWriter(), set(), {}
    for run, its_details in zip(some, details, strict=True):
        its_series = series_of(run)
        needed.add(its_series)
        stored = part_writer.of_value(Holder("run", run.id, run.owner), its_details)
        columns[run.id] = {"series": its_series.id, "work": work_of(run), "details": stored}
    connection.execute(insert(connection, series).on_conflict_do_nothing(), [one._asdict() for one in needed])
    part_writer.store(connection)
    return columns


def _newest(query: sa.Select, limit: int | None = None) -> sa.Select:
    if limit is not None and not 0 <= limit < 2**63:
        raise InputError(f"The limit is a number of runs, so it cannot be {limit}.")
    return query.order_by(runs.c.created_at.desc()).limit(limit)
