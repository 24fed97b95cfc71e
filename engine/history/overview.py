"""Groups runs by target, machine, date and so on, for the tables of medians."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, tzinfo
from functools import cached_property

import numpy as np

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.statistics import Summary, summarize
from tokenpace.engine.history.batches import SeparatedRuns
from tokenpace.engine.history.changes import Change, find_changes
from tokenpace.engine.history.series import WARM, RunSeries
from tokenpace.engine.history.timings import Figure, as_datetime, numbered, split_by

GROUPINGS = ("target", "machine", "workload", "kind", "session", "date", "version")


@dataclass(frozen=True, eq=False)
class RunGroup:
    key: dict[str, str]
    """The group's value for each grouping. An unknown value is empty."""
    condition: str
    """The runs' condition, or empty where runs of all conditions are together."""
    _table: np.ndarray = field(repr=False)
    _positions: np.ndarray = field(repr=False)
    _series: Sequence[RunSeries] = field(repr=False)

    @property
    def runs(self) -> int:
        return len(self._positions)

    def values(self, name: str) -> np.ndarray:
        """Returns each run's `created_at`, `prompt_tokens`, `ttft_s` or `decode_tps`, oldest first, or NaN."""
        return self._table[name][self._positions]

    def summary(self, figure: Figure) -> Summary:
        values = self.values(figure)
        return summarize(values[~np.isnan(values)].tolist())

    def distinct(self, name: str) -> set[str]:
        """Returns the targets, machines, workloads, kinds or sessions among the group's runs."""
        return {getattr(one, name) for one in self._members}

    def marked(self, mark: str) -> int:
        """Returns how many of the group's runs had that condition."""
        places, sizes = (each.tolist() for each in np.unique(self.values("series"), return_counts=True))
        return sum(size for place, size in zip(places, sizes, strict=True) if mark in self._series[place].condition)

    @cached_property
    def _members(self) -> list[RunSeries]:
        return [self._series[position] for position in np.flatnonzero(np.bincount(self.values("series"))).tolist()]


@dataclass(frozen=True)
class BatchTotals:
    """All batches of one target on one machine."""

    target: str
    machine: str
    batches: int
    replies: int
    tokens_per_second: float
    """The median of the batches' rates: all replies' tokens over the whole time, reading the prompts included."""


@dataclass(frozen=True)
class Overview:
    runs: int
    """How many runs match the filters, whether or not they count in the groups."""
    sessions: int
    machines: dict[str, str]
    """Each machine's processor, by the machine's id."""
    groups: list[RunGroup]
    """The groups of warm runs come first, and then those that ran last."""
    changes: list[Change]
    batches: list[BatchTotals]

    @property
    def left_out(self) -> int:
        """How many runs are in no group, because they shared the device."""
        return self.runs - sum(group.runs for group in self.groups)


def build_overview(
    table: np.ndarray,
    series: Sequence[RunSeries],
    separated: SeparatedRuns,
    by: Sequence[str],
    conditions_apart: bool = True,
    zone: tzinfo | None = None,
) -> Overview:
    """Groups the runs in `separated.alone`. Dates are those of `zone`, or of this machine."""
    if unknown := [name for name in by if name not in GROUPINGS]:
        raise InputError(f"Runs cannot be grouped by {unknown[0]!r}. Use {', '.join(GROUPINGS)}.")
    if not (runs := len(table)):
        return Overview(0, 0, {}, [], [], [])
    table = separated.alone
    versions = _version_names({one.versions for one in series})
    keys = [
        {name: versions[one.versions] if name == "version" else getattr(one, name) for name in by if name != "date"}
        for one in series
    ]
    conditions = [one.condition if conditions_apart else "" for one in series]
    numbers = numbered([(*key.values(), each) for key, each in zip(keys, conditions, strict=True)])[table["series"]]
    if "date" in by:
        numbers += len(series) * _local_days(table["created_at"], zone)
    groups, dates, owners = [], table["created_at"], table["series"]
    for positions in split_by(numbers):
        owner = owners[positions[0]]
        day = {"date": str(as_datetime(dates[positions[0]]).astimezone(zone).date())} if "date" in by else {}
        groups.append(RunGroup(keys[owner] | day, conditions[owner], table, positions, series))
    return Overview(
        runs=runs,
        sessions=len({one.session for one in series}),
        machines={one.machine: one.hardware for one in series},
        groups=sorted(groups, key=lambda group: group.condition != WARM),
        changes=find_changes(table, series),
        batches=_batch_totals(separated.batches, series),
    )


def _batch_totals(batches: np.ndarray, series: Sequence[RunSeries]) -> list[BatchTotals]:
    totals = []
    for positions in split_by(numbered([(one.target, one.machine) for one in series])[batches["series"]]):
        own, one = batches.take(positions), series[batches["series"][positions[0]]]
        replies, rate = int(own["batch_size"].sum()), float(np.median(own["decode_tps"]))
        totals.append(BatchTotals(one.target, one.machine, len(own), replies, rate))
    return totals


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
