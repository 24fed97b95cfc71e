"""Groups runs by target, machine, date and so on, for the tables of medians."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, tzinfo
from functools import cached_property

import numpy as np

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.statistics import Summary, summarize
from tokenpace.engine.history.changes import Change, find_changes
from tokenpace.engine.history.series import WARM, RunSeries
from tokenpace.engine.history.timings import Figure, Timings, numbered, split_by

GROUPINGS = ("target", "machine", "workload", "kind", "session", "date", "version")


@dataclass(frozen=True, eq=False)
class RunGroup:
    key: dict[str, str]
    """The value that the runs share for each grouping, such as `{"kind": "chat"}`. An unknown value is empty."""
    condition: str
    """The runs' condition, or empty where runs of all conditions are together."""
    _timings: Timings = field(repr=False)

    @property
    def runs(self) -> int:
        return len(self._timings)

    def values(self, name: str) -> np.ndarray:
        """Returns each run's `created_at`, `prompt_tokens`, `ttft_s` or `decode_tps`, oldest first, or NaN."""
        return self._timings[name]

    def summary(self, figure: Figure) -> Summary:
        values = self.values(figure)
        return summarize(values[~np.isnan(values)].tolist())

    def distinct(self, name: str) -> set[str]:
        """Returns the targets, machines, workloads, kinds or sessions among the group's runs."""
        return {getattr(one, name) for one, _ in self._members}

    def marked(self, mark: str) -> int:
        """Returns how many of the group's runs had that condition."""
        return sum(runs for one, runs in self._members if mark in one.condition)

    @cached_property
    def _members(self) -> list[tuple[RunSeries, int]]:
        """Each series in the group, with its number of runs."""
        sizes = np.bincount(self._timings["series"])
        return [(self._timings.series[place], int(sizes[place])) for place in np.flatnonzero(sizes).tolist()]


@dataclass(frozen=True)
class BatchTotals:
    """All batches of one target on one machine."""

    target: str
    machine: str
    batches: int
    replies: int
    tokens_per_second: float
    """The median throughput of the batches: all replies' tokens over the whole time, prefill included."""


@dataclass(frozen=True)
class Overview:
    runs: int
    """How many runs match the filters, whether or not they count in the groups."""
    machines: dict[str, str]
    """Each machine's processor, by the machine's id."""
    groups: list[RunGroup]
    """The groups of warm runs come first. Apart from that, the most recently run come first."""
    changes: list[Change]
    batches: list[BatchTotals]

    @property
    def left_out(self) -> int:
        """How many runs are in no group, because they shared the device."""
        return self.runs - sum(group.runs for group in self.groups)


def build_overview(
    timings: Timings, counted: Timings, by: Sequence[str], zone: tzinfo | None, conditions_apart: bool = True
) -> Overview:
    """Summarises all the `timings`, and groups the `counted` ones. Dates are in `zone`, or in local time."""
    if unknown := [name for name in by if name not in GROUPINGS]:
        raise InputError(f"Runs cannot be grouped by {unknown[0]!r}. Use {', '.join(GROUPINGS)}.")
    versions = _version_names({one.versions for one in timings.series})

    def key_of(one: RunSeries) -> dict[str, str]:
        facts = one._asdict() | {"version": versions[one.versions]}
        return {name: facts[name] for name in by if name != "date"}

    numbers = numbered((*key_of(one).values(), conditions_apart and one.condition) for one in timings.series)
    numbers = numbers[counted["series"]]
    if "date" in by:
        numbers += len(timings.series) * _local_days(counted["created_at"], zone)
    groups = []
    for runs in map(counted.take, split_by(numbers)):
        first = runs.series_at(0)
        day = {"date": str(runs.time_at(0).astimezone(zone).date())} if "date" in by else {}
        groups.append(RunGroup(key_of(first) | day, first.condition if conditions_apart else "", runs))
    batches = timings.batches
    return Overview(
        runs=len(timings),
        machines={one.machine: one.hardware for one in timings.series},
        groups=sorted(groups, key=lambda group: group.condition != WARM),
        changes=find_changes(counted),
        batches=[_totals(batches.take(each)) for each in split_by(batches.numbered("target", "machine"))],
    )


def _totals(batches: Timings) -> BatchTotals:
    replies, rate = int(batches["batch_size"].sum()), float(np.median(batches["decode_tps"]))
    return BatchTotals(batches.series_at(0).target, batches.series_at(0).machine, len(batches), replies, rate)


def _version_names(texts: set[str]) -> dict[str, str]:
    """Names each set of versions by the libraries in which the sets differ."""
    sets = {text: json.loads(text) for text in texts}
    libraries = sorted({name for versions in sets.values() for name in versions})
    differing = [name for name in libraries if len({versions.get(name) for versions in sets.values()}) > 1]
    return {
        text: ", ".join(f"{name} {versions[name]}" for name in differing or ["tokenpace"] if name in versions)
        for text, versions in sets.items()
    }


def _local_days(moments: np.ndarray, zone: tzinfo | None) -> np.ndarray:
    """Numbers each moment by its day in that zone."""
    days: list[date] = np.unique(moments.astype("datetime64[D]")).tolist()
    near = {day + timedelta(shift) for day in days for shift in (0, 1)}
    midnights = sorted(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp() for day in near)
    return np.searchsorted(midnights, moments.astype("datetime64[s]").astype("i8"), side="right")
