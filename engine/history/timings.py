"""Reads the figures of many runs into one array, without their texts."""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

import numpy as np
import sqlalchemy as sa

from tokenpace.engine.core.policy import BATCH
from tokenpace.engine.history.damage import GARBLED, Damage
from tokenpace.engine.history.filters import RunFilter
from tokenpace.engine.history.schema import runs, series
from tokenpace.engine.history.series import RunSeries

Figure = Literal["ttft_s", "decode_tps"]
FIGURES: tuple[Figure, ...] = ("decode_tps", "ttft_s")
# An unknown figure is NaN.
_ROW = np.dtype(
    [
        ("series", "i8"),
        ("created_at", "datetime64[us]"),
        ("work", "i8"),
        ("prompt_tokens", "i8"),
        ("ttft_s", "f8"),
        ("decode_tps", "f8"),
        ("batch_size", "i8"),
        ("completion_tokens", "i8"),
        ("total_s", "f8"),
    ]
)
# The index lacks these columns, so they are read only for runs that may have been in a batch. The others get these.
_FOR_BATCHES = {"batch_size": "1", "completion_tokens": "0", "total_s": "0.0"}


def read_timings(connection: sa.Connection, wanted: RunFilter, damage: Damage) -> tuple[np.ndarray, list[RunSeries]]:
    """Returns the runs, oldest first, and their series. A run's `series` is a position in that list."""
    alike = wanted.of_series(connection)
    shared, tables = series.c.condition.contains("contended") | (series.c.kind == BATCH.kind), []
    for which, constants in ((shared, {}), (~shared, _FOR_BATCHES)):
        columns = (
            sa.literal_column(constants[name]) if name in constants else runs.c[name] for name in _ROW.names or ()
        )
        chosen = runs.c.series.in_(sa.select(series.c.id).where(which, *alike))
        tables.append(_read_rows(connection, sa.select(*columns).where(chosen, *wanted.of_runs()), damage))
    table = np.concatenate(tables)
    with connection.execute(sa.select(series).where(*alike)) as result:
        known = {row[0]: row for row in result.cursor.fetchall()}
    table = table.compress(np.isin(table["series"], np.fromiter(known, "i8")))  # some may have just been deleted
    ids, table["series"] = np.unique(table["series"], return_inverse=True)
    return table.take(np.argsort(table["created_at"].astype("i8"))), [
        RunSeries._make(known[each]) for each in ids.tolist()
    ]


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


def numbered(keys: Sequence[object]) -> np.ndarray:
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


def percentiles_by(keys: np.ndarray, values: np.ndarray, percents: Sequence[float]) -> np.ndarray:
    """Returns a row of percentiles for each key, from the least key up. There must be at least one value."""
    sizes = np.unique(keys, return_counts=True)[1]
    ranks = (np.cumsum(sizes) - sizes)[:, None] + np.outer(sizes - 1, percents) / 100
    return np.interp(ranks, np.arange(len(values)), values[np.lexsort((values, keys))])


def as_datetime(moment: np.datetime64) -> datetime:
    return moment.astype(datetime).replace(tzinfo=UTC)
