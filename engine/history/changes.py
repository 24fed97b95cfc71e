"""Finds when the same work became slower or faster."""

import itertools
import json
from dataclasses import dataclass
from datetime import datetime
from statistics import geometric_mean

import numpy as np

from tokenpace.engine.core.statistics import Interval, ratio
from tokenpace.engine.history.series import WARM
from tokenpace.engine.history.timings import FIGURES, PAUSE, Figure, Timings, split_by

MIN_RUNS = 5  # on each side
MIN_FACTOR = 1.1
CONFIDENCE = 0.99  # strict, because many comparisons are made
VISITS = 5  # on each side, at most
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


def find_changes(timings: Timings) -> list[Change]:
    """Returns the changes, newest first. It compares only warm runs of the same work, target and machine."""
    warm = timings.where(timings.has(lambda one: one.condition == WARM))
    sessions, setups = warm.numbered("session"), warm.numbered("versions", "revision")
    changes: list[Change] = []
    for work in split_by(warm["work"] ^ warm.numbered("target", "machine"), 2 * MIN_RUNS)[:MAX_WORKS]:
        # Skip library versions with few runs, so that the versions before and after them can be compared.
        _, setup, uses = np.unique(setups[work], return_inverse=True, return_counts=True)
        for figure in FIGURES:
            chosen = work[(uses[setup] >= MIN_RUNS) & (warm[figure][work] > 0)]
            if len(chosen) >= 2 * MIN_RUNS:
                changes += _changes_in(warm.take(chosen), figure, sessions[chosen], setups[chosen])
    return sorted(changes, key=lambda change: change.at, reverse=True)


def _changes_in(runs: Timings, figure: Figure, sessions: np.ndarray, setups: np.ndarray) -> list[Change]:
    """Compares runs of the same work across each change of versions, and among the newest versions' latest visits.

    Runs in one visit are correlated, so a test on single runs would report noise as a change.
    """
    new_setup = np.r_[True, setups[1:] != setups[:-1]]
    starts = np.flatnonzero(new_setup | np.r_[True, (np.diff(sessions) != 0) | (np.diff(runs["created_at"]) > PAUSE)])
    edges = [*starts.tolist(), len(runs)]  # the first run of each visit
    eras = [*np.flatnonzero(new_setup[starts]).tolist(), len(starts)]  # the first visit with each set of versions
    levels = (np.add.reduceat(np.log(runs[figure]), starts) / np.diff(edges)).tolist()

    def change_at(first: int, at: int, end: int) -> Change | None:
        first, end = max(first, at - VISITS), min(end, at + VISITS)
        old, new = levels[first:at], levels[at:end]
        noise = max(max(old) - min(old), max(new) - min(new))
        if abs(sum(new) / len(new) - sum(old) / len(old)) <= 2 * noise:
            return None
        return _compare(runs, figure, edges[first], edges[at], edges[end])

    at_new_versions = map(change_at, eras, eras[1:], eras[2:])
    latest = (change_at(eras[-2], at, eras[-1]) for at in range(eras[-1] - 1, eras[-2], -1)[:VISITS])
    return [*filter(None, at_new_versions), *itertools.islice(filter(None, latest), 1)]


def _compare(runs: Timings, figure: Figure, first: int, at: int, end: int) -> Change | None:
    """Returns the change from the runs before `at` to those after, if it is both large and statistically supported."""
    before, after = runs[figure][first:at].tolist(), runs[figure][at:end].tolist()
    if min(len(before), len(after)) < MIN_RUNS:
        return None
    found = ratio(after, before, confidence=CONFIDENCE)
    if not (found.interval and found.supported and max(found.value, 1 / found.value) >= MIN_FACTOR):
        return None
    was, now = runs.series_at(first), runs.series_at(at)
    old, new = ({**json.loads(one.versions), "model": one.revision or None} for one in (was, now))
    return Change(
        target=now.target,
        machine=now.machine,
        workload=now.workload or None,
        prompt_tokens=int(runs["prompt_tokens"][at]),
        figure=figure,
        at=runs.time_at(at),
        before=geometric_mean(before),
        after=geometric_mean(after),
        interval=found.interval,
        runs=(len(before), len(after)),
        versions={name: (old.get(name), new.get(name)) for name in sorted(old | new) if old.get(name) != new.get(name)},
    )
