"""The figures of many runs as one array, read from the index alone."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

import numpy as np
import sqlalchemy as sa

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
    ]
)


def read_timings(connection: sa.Connection, wanted: RunFilter, damage: Damage) -> tuple[np.ndarray, list[RunSeries]]:
    """The runs, oldest first, and their series. A run's `series` is a position in that list."""
    alike = wanted.of_series(connection)
    chosen = runs.c.series.in_(sa.select(series.c.id).where(*alike))
    query = sa.select(*(runs.c[name] for name in _ROW.names or ())).where(chosen, *wanted.of_runs())
    try:
        with connection.execute(query) as result:  # the driver's own rows, since SQLAlchemy's would double the time
            table = np.fromiter(result.cursor, _ROW)  # type: ignore[call-overload]
    except GARBLED:
        table = _sound_rows(connection, query, damage)
    with connection.execute(sa.select(series).where(*alike)) as result:
        known = {row[0]: row for row in result.cursor.fetchall()}
    table = table.compress(np.isin(table["series"], np.fromiter(known, "i8")))  # some may have just been deleted
    ids, table["series"] = np.unique(table["series"], return_inverse=True)
    return table.take(np.argsort(table["created_at"].astype("i8"))), [
        RunSeries._make(known[each]) for each in ids.tolist()
    ]


def _sound_rows(connection: sa.Connection, query: sa.Select, damage: Damage) -> np.ndarray:
    sound = []
    with connection.execute(query.add_columns(runs.c.id)) as result:
        for *figures, run_id in result.cursor.fetchall():
            with damage.skipped("run", run_id):
                sound.append(np.array(tuple(figures), _ROW).item())
    return np.array(sound, _ROW)


def numbered(keys: Sequence[object]) -> np.ndarray:
    """Equal keys get equal numbers."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype="i8")


def split_by(keys: np.ndarray, at_least: int = 1) -> list[np.ndarray]:
    """The positions of each key, in order; first the key that came last."""
    order = np.argsort(keys, kind="stable")
    edges = np.flatnonzero(np.r_[True, keys[order[1:]] != keys[order[:-1]], True])
    starts, ends = edges[:-1], edges[1:]
    enough = np.minimum(ends, len(keys)) - starts >= at_least
    parts = [order[start:end] for start, end in zip(starts[enough].tolist(), ends[enough].tolist(), strict=True)]
    return sorted(parts, key=lambda part: -part[-1])


def percentiles_by(keys: np.ndarray, values: np.ndarray, percents: Sequence[float]) -> np.ndarray:
    """A row of percentiles for each key, from the least key up. There is at least one value."""
    sizes = np.unique(keys, return_counts=True)[1]
    ranks = (np.cumsum(sizes) - sizes)[:, None] + np.outer(sizes - 1, percents) / 100
    return np.interp(ranks, np.arange(len(values)), values[np.lexsort((values, keys))])


def as_datetime(moment: np.datetime64) -> datetime:
    return moment.astype(datetime).replace(tzinfo=UTC)
