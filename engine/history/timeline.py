"""Builds the data of History's plots: a line for each target, with a bounded number of points.

The x axis is divided into visits. A visit is a session's runs with no long pause among them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo

import numpy as np

from tokenpace.engine.history.overview import Overview, build_overview
from tokenpace.engine.history.series import RunSeries, marks_in
from tokenpace.engine.history.timings import FIGURES, PAUSE, Figure, Timings, split_by

MAX_LINES = 8
SEPARATE_VISITS = 20  # this many of the newest visits get a band each; all earlier visits share one
SEPARATE_STEPS, EARLIER_STEPS = 80, 30  # the most x positions for the newest visits, and for the earlier ones
LENGTH_STEPS = 20
SPREAD = (10, 50, 90)


@dataclass(frozen=True)
class Band:
    """The x positions that one visit takes, or that all the earlier visits share."""

    steps: range
    visits: int


@dataclass(frozen=True)
class TimelinePoint:
    """One point in a plot: the 10th, 50th and 90th percentile of a figure, over the runs at one x position."""

    place: int
    runs: int
    low: float
    median: float
    high: float
    prompt_tokens: int
    """The median length of the runs' prompts."""
    conditions: dict[str, int]
    """How many of the runs had each condition."""


@dataclass(frozen=True)
class Line:
    target: str
    machine: str
    """The machine's id if the target ran on several machines. Otherwise it is empty."""
    by_step: dict[Figure, list[TimelinePoint]]
    first_token_by_length: list[TimelinePoint]
    throughput_spread: tuple[float, ...]
    """The 5th, 25th, 50th, 75th and 95th percentile, or nothing if no run has a throughput."""
    batches: list[TimelinePoint]
    """A point for each batch, with its total rate as the median and its number of replies as `runs`."""


@dataclass(frozen=True)
class Timeline:
    """The data of History's plots. Runs are spaced evenly, since on a time axis each visit would shrink to one dot."""

    steps: list[datetime]
    """When the first run at each x position began."""
    bands: list[Band]
    lines: list[Line]
    """The lines of the most recently run targets."""
    lines_left_out: int
    overview: Overview

    @property
    def visits(self) -> int:
        return sum(band.visits for band in self.bands)


def build_timeline(timings: Timings, counted: Timings, by: Sequence[str], zone: tzinfo | None) -> Timeline:
    """Lays out the runs that are `counted`, and a mark for each batch among all the `timings`."""
    overview = build_overview(timings, counted, by, zone, conditions_apart=False)
    table = np.concatenate([counted.table, timings.batches.table])
    if not len(table):
        return Timeline([], [], [], 0, overview)
    order = np.argsort(table["created_at"], kind="stable")
    shown, is_batch = Timings(table, timings.series).take(order), order >= len(counted)
    steps, bands = _lay_out(_visits(shown))
    each_line = split_by(shown.numbered("target", "machine"))
    conditions, lines = _conditions(timings.series), []
    for positions in each_line[:MAX_LINES]:
        first = shown.series_at(positions[0])
        alone, batched = positions[~is_batch[positions]], positions[is_batch[positions]]
        runs, replies = shown.take(alone), np.bincount(steps[batched], shown["batch_size"][batched])
        batches = _points(shown.take(batched), steps[batched], "decode_tps", {})
        elsewhere = any(one.target == first.target and one.machine != first.machine for one in timings.series)
        rates = runs["decode_tps"][~np.isnan(runs["decode_tps"])]
        lines.append(
            Line(
                target=first.target,
                machine=(first.machine or "unknown") if elsewhere else "",
                by_step={figure: _points(runs, steps[alone], figure, conditions) for figure in FIGURES},
                first_token_by_length=_points(runs, _length_steps(runs["prompt_tokens"]), "ttft_s", conditions),
                throughput_spread=tuple(np.percentile(rates, [5, 25, 50, 75, 95]).tolist()) if len(rates) else (),
                batches=[replace(point, runs=int(replies[point.place])) for point in batches],
            )
        )
    return Timeline(
        steps=[shown.time_at(position) for position in np.unique(steps, return_index=True)[1]],
        bands=bands,
        lines=sorted(lines, key=lambda line: (line.target, line.machine)),
        lines_left_out=len(each_line) - len(lines),
        overview=overview,
    )


def _visits(runs: Timings) -> np.ndarray:
    """Returns each run's visit, numbered from the first. A visit is a session's runs with no long pause among them."""
    sessions = runs.numbered("session")
    order = np.argsort(sessions, kind="stable")
    begins = np.r_[True, (np.diff(sessions[order]) != 0) | (np.diff(runs["created_at"][order]) > PAUSE)]
    numbers = np.argsort(np.argsort(order[begins]))
    visits = np.empty(len(runs), "i8")
    visits[order] = numbers[np.cumsum(begins) - 1]
    return visits


def _lay_out(visits: np.ndarray) -> tuple[np.ndarray, list[Band]]:
    """Returns each run's x position, and the bands. A long visit's runs share positions, to leave room for others."""
    sizes = np.bincount(visits)
    earlier = max(0, len(sizes) - SEPARATE_VISITS)
    bands = [Band(range(min(earlier, EARLIER_STEPS)), earlier)] if earlier else []
    steps = visits * min(earlier, EARLIER_STEPS) // max(earlier, 1)
    widest = max(n for n in range(1, SEPARATE_STEPS + 1) if np.minimum(sizes[earlier:], n).sum() <= SEPARATE_STEPS)
    for visit, size in enumerate(sizes[earlier:].tolist(), earlier):
        start, width = bands[-1].steps.stop if bands else 0, min(size, widest)
        steps[visits == visit] = start + np.arange(size) * width // size
        bands.append(Band(range(start, start + width), 1))
    return steps, bands


def _length_steps(lengths: np.ndarray) -> np.ndarray:
    distinct, steps = np.unique(lengths, return_inverse=True)
    if len(distinct) <= LENGTH_STEPS:
        return steps
    return (lengths - distinct[0]) * LENGTH_STEPS // (distinct[-1] - distinct[0] + 1)


def _conditions(series: Sequence[RunSeries]) -> dict[str, np.ndarray]:
    """Returns, for each condition, which series have it."""
    texts, places = np.unique([one.condition for one in series], return_inverse=True)
    marks = [marks_in(text) for text in texts.tolist()]
    return {name: np.array([name in each for each in marks])[places] for name in sorted(set().union(*marks))}


def _points(
    runs: Timings, places: np.ndarray, figure: Figure, conditions: dict[str, np.ndarray]
) -> list[TimelinePoint]:
    """Returns one point, a median with its spread, for each x position. Runs that lack the figure are left out."""
    known = ~np.isnan(runs[figure])
    if not known.any():
        return []
    runs, places = runs.where(known), places[known]
    spreads = _percentiles_by(places, runs[figure], SPREAD).tolist()
    lengths = _percentiles_by(places, runs["prompt_tokens"], [50])[:, 0].tolist()
    sizes = np.bincount(places)
    marked = {name: np.bincount(places, has[runs["series"]]).astype(int).tolist() for name, has in conditions.items()}
    points = []
    for place, (low, median, high), length in zip(np.flatnonzero(sizes).tolist(), spreads, lengths, strict=True):
        marks = {name: counts[place] for name, counts in marked.items() if counts[place]}
        points.append(TimelinePoint(place, int(sizes[place]), low, median, high, round(length), marks))
    return points


def _percentiles_by(keys: np.ndarray, values: np.ndarray, percents: Sequence[float]) -> np.ndarray:
    """Returns a row of percentiles for each key, from the least key up. There must be at least one value."""
    sizes = np.unique(keys, return_counts=True)[1]
    ranks = (np.cumsum(sizes) - sizes)[:, None] + np.outer(sizes - 1, percents) / 100
    return np.interp(ranks, np.arange(len(values)), values[np.lexsort((values, keys))])
