"""Stores, lists, sums up, exports and deletes the runs of all sessions."""

import builtins
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import sqlalchemy as sa
from pydantic import TypeAdapter

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.batches import SeparatedRuns, separate_runs
from tokenpace.engine.history.database import HEAVY_CHUNK, Database, chunked
from tokenpace.engine.history.filters import Choices, RunFilter, read_choices
from tokenpace.engine.history.overview import Overview, build_overview
from tokenpace.engine.history.parts import release
from tokenpace.engine.history.rows import insert_runs, place_older_runs, read_stored_runs, select_runs
from tokenpace.engine.history.schema import runs, series
from tokenpace.engine.history.series import WARM, RunSeries
from tokenpace.engine.history.timeline import Timeline, build_timeline
from tokenpace.engine.history.timings import read_timings
from tokenpace.engine.history.transfer import read_runs, save_runs, write_runs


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
    machine: str = ""
    workload: str = ""
    condition: str = WARM


_FIGURES = TypeAdapter(RunFigures)


@dataclass(frozen=True)
class Imported:
    added: int
    duplicates: int


class History:
    """Wherever a method takes `filters`, they are the fields of a RunFilter."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, run: Run) -> None:
        with self._database.transaction() as connection:
            insert_runs(connection, [run], runs.insert())

    def list(self, limit: int | None = None, target: str | None = None, **filters: Any) -> builtins.list[Run]:
        """Returns the runs, newest first. `target` is any part of a target's name."""
        query = select_runs().where(*self._clauses(RunFilter(target=target, **filters)))
        return read_stored_runs(self._database, _newest(query, limit))

    def find(self, ids: Iterable[str]) -> dict[str, Run]:
        queries = (_newest(select_runs().where(runs.c.id.in_(chunk))) for chunk in chunked(set(ids)))
        return {run.id: run for query in queries for run in read_stored_runs(self._database, query)}

    def figures(
        self, limit: int | None = None, with_batches: bool = True, *, offset: int = 0, **filters: Any
    ) -> builtins.list[RunFigures]:
        clauses = self._clauses(RunFilter(**filters))
        if not with_batches:
            clauses.append(runs.c.kind.not_in(["batch", "quality"]))
        page = _newest(sa.select(runs.c.id).where(*clauses), limit).order_by(runs.c.id).offset(offset)
        columns = ((runs if field.name in runs.c else series).c[field.name] for field in fields(RunFigures))
        query = sa.select(*columns).join_from(runs, series, runs.c.series == series.c.id).where(runs.c.id.in_(page))
        found = []
        for row in self._rows(_newest(query).order_by(runs.c.id)):
            with self._database.damage.skipped("run", row["id"]):
                found.append(_FIGURES.validate_python({**row, "created_at": row["created_at"].replace(tzinfo=UTC)}))
        return found

    def ids(self, **filters: Any) -> builtins.list[str]:
        query = _newest(sa.select(runs.c.id).where(*self._clauses(RunFilter(**filters))))
        with self._database.transaction() as connection:
            return builtins.list(connection.scalars(query))

    def targets(self) -> builtins.list[str]:
        """Returns the targets in the order in which they first ran."""
        place_older_runs(self._database)
        first = sa.select(sa.func.min(runs.c.created_at)).where(runs.c.series == series.c.id).scalar_subquery()
        query = sa.select(series.c.target).group_by(series.c.target).order_by(sa.func.min(first))
        return [row["target"] for row in self._rows(query)]

    def count(self, **filters: Any) -> int:
        query = sa.select(sa.func.count()).select_from(runs).where(*self._clauses(RunFilter(**filters)))
        with self._database.transaction() as connection:
            return connection.execute(query).scalar_one()

    def overview(self, by: Sequence[str] = ("target", "machine"), shared: bool = True, **filters: Any) -> Overview:
        """Groups the runs, each condition apart, and finds where the same work became slower or faster.

        Without `shared`, runs that shared the device are in no group.
        """
        wanted = RunFilter(**filters)
        return build_overview(*self._timings(wanted, shared), [by] if isinstance(by, str) else by, zone=wanted.zone)

    def timeline(self, by: Sequence[str] = ("target",), shared: bool = False, **filters: Any) -> Timeline:
        """Returns what the History tab shows: a line for each target across visits, and groups of mixed conditions."""
        wanted = RunFilter(**filters)
        return build_timeline(*self._timings(wanted, shared), by, wanted.zone)

    def choices(self, without: Iterable[str] = (), **filters: Any) -> Choices:
        """Returns the values that each filter can be set to."""
        place_older_runs(self._database)
        with self._database.transaction() as connection:
            return read_choices(connection, RunFilter(without=without, **filters))

    def export(self, file: str | os.PathLike[str] | TextIO, **filters: Any) -> int:
        """Writes the runs, newest first, and returns how many. A named file is replaced only once all are written."""
        chosen = self.each(self.ids(**filters))
        if not isinstance(file, str | os.PathLike):
            return write_runs(file, chosen)
        path = Path(file)
        if path.exists() and (not path.is_file() or self._database.is_at(path)):
            raise InputError(f"{path} is a folder, a device or the database itself. Name a file for the export.")
        return save_runs(path, chosen)

    def merge(self, *files: str | os.PathLike[str]) -> Imported:
        """Imports the runs whose ids are new. If any file has a fault, nothing is imported."""
        paths = [Path(file) for file in files]
        total, added = sum(1 for path in paths for _ in read_runs(path)), 0
        for chunk in chunked((run for path in paths for run in read_runs(path)), HEAVY_CHUNK):
            first_of_each = {run.id: run for run in reversed(chunk)}
            with self._database.transaction() as connection:
                known = set(connection.scalars(sa.select(runs.c.id).where(runs.c.id.in_(first_of_each))))
                if new := [run for run in first_of_each.values() if run.id not in known]:
                    insert_runs(connection, new)
            added += len(new)
        return Imported(added, total - added)

    def delete(self, ids: Iterable[str]) -> int:
        """Deletes the runs, and returns how many there were. Chats and votes that name them are kept."""
        deleted = 0
        for chunk in chunked([ids] if isinstance(ids, str) else ids):
            with self._database.transaction() as connection:
                touched = set(connection.scalars(sa.select(runs.c.series).where(runs.c.id.in_(chunk))))
                deleted += connection.execute(runs.delete().where(runs.c.id.in_(chunk))).rowcount
                release(connection, ["run"], chunk)
                in_use = sa.exists().where(runs.c.series == series.c.id)
                connection.execute(series.delete().where(series.c.id.in_(touched), ~in_use))
            self._database.damage.forget("run", chunk)
        return deleted

    def each(self, ids: Sequence[str]) -> Iterator[Run]:
        for chunk in chunked(ids, HEAVY_CHUNK):
            yield from self.find(chunk).values()

    def _timings(self, wanted: RunFilter, shared: bool) -> tuple[np.ndarray, builtins.list[RunSeries], SeparatedRuns]:
        place_older_runs(self._database)
        with self._database.transaction() as connection:
            table, its_series = read_timings(connection, wanted, self._database.damage)
        separated = separate_runs(table, its_series)
        if shared or wanted.condition == "contended":
            separated = separated._replace(alone=table)
        return table, its_series, separated

    def _clauses(self, wanted: RunFilter) -> builtins.list[sa.ColumnElement[bool]]:
        place_older_runs(self._database)
        with self._database.transaction() as connection:
            alike = wanted.of_series(connection)
        return [*wanted.of_runs(), *([runs.c.series.in_(sa.select(series.c.id).where(*alike))] if alike else [])]

    def _rows(self, query: sa.Select) -> Sequence[sa.RowMapping]:
        with self._database.transaction() as connection:
            return connection.execute(query).mappings().all()


def _newest(query: sa.Select, limit: int | None = None) -> sa.Select:
    if limit is not None and not 0 <= limit < 2**63:
        raise InputError(f"The limit is a number of runs, so it cannot be {limit}.")
    return query.order_by(runs.c.created_at.desc()).limit(limit)
