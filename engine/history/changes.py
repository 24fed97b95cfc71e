"""Finds when the same work became slower or faster."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from tokenpace.engine.core.statistics import Interval, ratio
from tokenpace.engine.history.series import WARM, RunSeries
from tokenpace.engine.history.timings import FIGURES, Figure, as_datetime, numbered, split_by

MIN_RUNS = 5  # on each side
MIN_FACTOR = 1.1
CONFIDENCE = 0.99  # many comparisons are made, so each is strict
VISITS = 5  # on each side, at most
PAUSE = np.timedelta64(30, "m")
MAX_WORKS = 300


@dataclass(frozen=True)
class Change:
    target: str
    machine: str
    workload: str | None
    prompt_tokens: int
    figure: Figure
    at: datetime
    before: float
    after: float
    """`before` and `after` are geometric means."""
    interval: Interval
    """The confidence interval of after ÷ before."""
    runs: tuple[int, int]
    versions: dict[str, tuple[str | None, str | None]]
    """The old and new version of each library that changed. The model's revision is under "model"."""

    @property
    def slower(self) -> bool:
        return (self.after > self.before) == (self.figure == "ttft_s")


def find_changes(table: np.ndarray, series: Sequence[RunSeries]) -> list[Change]:
    """Returns the changes, newest first. It compares only warm runs of the same work, target and machine."""
    warm = table.compress(np.array([one.condition == WARM for one in series])[table["series"]])
    places = numbered([(one.target, one.machine) for one in series])
    sessions = numbered([one.session for one in series])
    setups = numbered([(one.versions, one.revision) for one in series])
    changes: list[Change] = []
    for positions in split_by(warm["work"] ^ places[warm["series"]], 2 * MIN_RUNS)[:MAX_WORKS]:
        work = warm.take(positions)
        # Versions that were hardly used would keep those before and after them from being compared.
        _, setup, uses = np.unique(setups[work["series"]], return_inverse=True, return_counts=True)
        work = work.compress(uses[setup] >= MIN_RUNS)
        for figure in FIGURES:
            if len(runs := work.compress(work[figure] > 0)) >= 2 * MIN_RUNS:
                shifts = _shifts(runs, figure, sessions[runs["series"]], setups[runs["series"]])
                changes += [_change(runs, figure, series, *shift) for shift in shifts]
    return sorted(changes, key=lambda change: change.at, reverse=True)


def _shifts(
    runs: np.ndarray, figure: Figure, sessions: np.ndarray, setups: np.ndarray
) -> Iterator[tuple[slice, slice, Interval]]:
    """Looks at each change of versions, and between the latest visits since the last one.

    Runs in one visit are correlated, so a test on single runs would report noise as a change.
    """
    new_setup = np.r_[True, setups[1:] != setups[:-1]]
    starts = np.flatnonzero(new_setup | np.r_[True, (np.diff(sessions) != 0) | (np.diff(runs["created_at"]) > PAUSE)])
    edges, values = [*starts.tolist(), len(runs)], runs[figure]
    levels = (np.add.reduceat(np.log(values), starts) / np.diff(edges)).tolist()
    eras = [*np.flatnonzero(new_setup[starts]).tolist(), len(starts)]

    def shift(first: int, at: int, end: int) -> tuple[slice, slice, Interval] | None:
        first, end = max(first, at - VISITS), min(end, at + VISITS)
        before, after = slice(edges[first], edges[at]), slice(edges[at], edges[end])
        old, new = levels[first:at], levels[at:end]
        noise = max(max(old) - min(old), max(new) - min(new))
        if abs(sum(new) / len(new) - sum(old) / len(old)) <= 2 * noise:
            return None
        if min(len(values[before]), len(values[after])) < MIN_RUNS:
            return None
        found = ratio(values[after].tolist(), values[before].tolist(), confidence=CONFIDENCE)
        large = max(found.value, 1 / found.value) >= MIN_FACTOR
        return (before, after, found.interval) if large and found.supported and found.interval else None

    yield from filter(None, itertools.starmap(shift, zip(eras, eras[1:], eras[2:], strict=False)))
    latest = (shift(eras[-2], at, eras[-1]) for at in range(eras[-1] - 1, eras[-2], -1)[:VISITS])
    yield from itertools.islice(filter(None, latest), 1)


def _change(
    runs: np.ndarray, figure: Figure, series: Sequence[RunSeries], before: slice, after: slice, interval: Interval
) -> Change:
    first = runs[after.start]
    was, now = series[runs[before.start]["series"]], series[first["series"]]
    old, new = ({**json.loads(one.versions), "model": one.revision or None} for one in (was, now))
    return Change(
        target=now.target,
        machine=now.machine,
        workload=now.workload or None,
        prompt_tokens=int(first["prompt_tokens"]),
        figure=figure,
        at=as_datetime(first["created_at"]),
        before=float(np.exp(np.log(runs[figure][before]).mean())),
        after=float(np.exp(np.log(runs[figure][after]).mean())),
        interval=interval,
        runs=(before.stop - before.start, after.stop - after.start),
        versions={name: (old.get(name), new.get(name)) for name in sorted(old | new) if old.get(name) != new.get(name)},
    )
