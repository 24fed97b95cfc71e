"""The timings of many runs in one NumPy array, split into runs that had the device alone and runs in batches.

A reply in a batch of eight runs at about an eighth of the batch's rate, so its own speed says little about its target.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter
from typing import Literal

import numpy as np
import sqlalchemy as sa

from tokenpace.engine.core.policy import BATCH
from tokenpace.engine.history.database import GARBLED, Damage
from tokenpace.engine.history.filters import RunFilter
from tokenpace.engine.history.schema import runs, series
from tokenpace.engine.history.series import RunSeries

Figure = Literal["ttft_s", "decode_tps"]
FIGURES: tuple[Figure, ...] = ("decode_tps", "ttft_s")
BATCH_GAP_S = 10
"""A longer pause between runs ends a batch."""
PAUSE = np.timedelta64(30, "m")
"""A longer pause between a session's runs ends a visit."""
# An unknown figure is NaN.
_COLUMNS = {
    "series": "i8",
    "created_at": "M8[us]",
    "work": "i8",
    "prompt_tokens": "i8",
    "ttft_s": "f8",
    "decode_tps": "f8",
}
_BATCH_COLUMNS = {"batch_size": "i8", "completion_tokens": "i8", "total_s": "f8"}
"""The index lacks these columns, so they are read only for runs that may have been in a batch. The others get 0."""
_ROW = np.dtype([*_COLUMNS.items(), *_BATCH_COLUMNS.items()])


@dataclass(frozen=True, eq=False)
class Timings:
    """A table with a row for each run, oldest first. A run's `series` is a position in the list of series."""

    table: np.ndarray
    series: Sequence[RunSeries]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table[column]

    def take(self, positions: np.ndarray) -> "Timings":
        return Timings(self.table.take(positions), self.series)

    def where(self, chosen: np.ndarray) -> "Timings":
        return Timings(self.table.compress(chosen), self.series)

    def series_at(self, position: int) -> RunSeries:
        return self.series[self["series"][position]]

    def time_at(self, position: int) -> datetime:
        return self["created_at"][position].astype(datetime).replace(tzinfo=UTC)

    def has(self, test: Callable[[RunSeries], bool]) -> np.ndarray:
        """Says of each run whether its series passes the test."""
        return np.array([test(one) for one in self.series], bool)[self["series"]]

    def numbered(self, *facts: str) -> np.ndarray:
        """Returns a group number for each run. Runs get the same number if their series agree in these fields."""
        return numbered(map(attrgetter(*facts), self.series))[self["series"]]

    @cached_property
    def alone(self) -> "Timings":
        """The runs that were in no batch. Contended runs are included only if their target has no uncontended run."""
        unbatched = self.where(~self._batched)
        busy = unbatched.has(lambda one: "contended" in one.condition)
        targets = unbatched.numbered("target", "machine")
        has_better = np.isin(targets, targets[~busy & ~np.isnan(unbatched["decode_tps"])])
        return unbatched.where(~(busy & has_better))

    @cached_property
    def batches(self) -> "Timings":
        """One row for each batch: `decode_tps` is its throughput, prefill included, and `batch_size` its replies."""
        timed = self.where(self._batched & (self["total_s"] > 0))
        sources = split_by(timed.numbered("target", "machine", "session", "kind"))
        totals = np.concatenate([self.table[:0], *(_batch_totals(timed.table.take(each)) for each in sources)])
        return Timings(np.sort(totals, order="created_at"), self.series)

    @cached_property
    def _batched(self) -> np.ndarray:
        return (self["batch_size"] > 1) | self.has(lambda one: one.is_batch)


def _batch_totals(runs: np.ndarray) -> np.ndarray:
    """Splits the runs of one target and session into batches, and returns a row for each."""
    starts = (runs["created_at"] - runs["created_at"][0]) / np.timedelta64(1, "s")
    ends = np.maximum.accumulate(starts + runs["total_s"])
    ended_before = np.r_[-np.inf, ends[:-1]]
    firsts = np.flatnonzero(starts - ended_before > BATCH_GAP_S)
    working_s = np.add.reduceat(ends - np.maximum(starts, ended_before), firsts)
    batches = runs.take(firsts)
    batches["batch_size"] = np.diff(np.r_[firsts, len(runs)])
    batches["decode_tps"] = np.add.reduceat(runs["completion_tokens"], firsts) / np.maximum(working_s, 1e-9)
    return batches


def read_timings(connection: sa.Connection, wanted: RunFilter, damage: Damage) -> Timings:
    alike = wanted.of_series(connection)
    shared = series.c.condition.contains("contended") | (series.c.kind == BATCH.kind)
    tables = []
    for which, more in ((shared, runs.c[*_BATCH_COLUMNS]), (~shared, [sa.text("0") for _ in _BATCH_COLUMNS])):
        chosen = runs.c.series.in_(sa.select(series.c.id).where(which, *alike))
        query = sa.select(*runs.c[*_COLUMNS], *more).where(chosen, *wanted.of_runs())
        tables.append(_read_rows(connection, query, damage))
    table = np.concatenate(tables)
    with connection.execute(sa.select(series).where(*alike)) as result:
        known = {row[0]: row for row in result.cursor.fetchall()}
    table = table.compress(np.isin(table["series"], np.fromiter(known, "i8")))  # some may have just been deleted
    ids, table["series"] = np.unique(table["series"], return_inverse=True)
    its_series = [RunSeries._make(known[each]) for each in ids.tolist()]
    return Timings(table, its_series).take(np.argsort(table["created_at"].astype("i8")))


def _read_rows(connection: sa.Connection, query: sa.Select, damage: Damage) -> np.ndarray:
    """Reads all rows at once, or if that fails one by one, leaving out those that are damaged."""
    # These are the driver's own rows, since SQLAlchemy's would double the time.
    with contextlib.suppress(*GARBLED), connection.execute(query) as result:
        return np.fromiter(result.cursor, _ROW)  # type: ignore[call-overload]
    sound = []
    with connection.execute(query.add_columns(runs.c.id)) as result:
        for *figures, run_id in result.cursor.fetchall():
            with damage.skipped("run", run_id):
                sound.append(np.array(tuple(figures), _ROW).item())
    return np.array(sound, _ROW)


def numbered(keys: Iterable[object]) -> np.ndarray:
    """Numbers the keys so that equal keys get equal numbers."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype="i8")


def split_by(keys: np.ndarray, at_least: int = 1) -> list[np.ndarray]:
    """Returns the positions at which each key occurs. The key that occurs last comes first."""
    if not len(keys):
        return []
    order = np.argsort(keys, kind="stable")
    edges = np.flatnonzero(np.r_[True, keys[order[1:]] != keys[order[:-1]], True])
    starts, ends = edges[:-1], edges[1:]
    enough = ends - starts >= at_least
    parts = [order[start:end] for start, end in zip(starts[enough].tolist(), ends[enough].tolist(), strict=True)]
    return sorted(parts, key=lambda part: -part[-1])
