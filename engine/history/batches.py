"""Separates the runs that had the device to themselves from those that shared it.

A reply in a batch of eight runs at about an eighth of the batch's rate, so its own speed says little about its target.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenpace.engine.history.series import RunSeries
from tokenpace.engine.history.timings import numbered, split_by

BATCH_GAP_S = 10
"""A longer pause between runs ends a batch."""


class SeparatedRuns(NamedTuple):
    alone: np.ndarray
    batches: np.ndarray
    """One row for each batch: `decode_tps` is its total rate, prompts included, and `batch_size` its replies."""


def separate_runs(table: np.ndarray, series: Sequence[RunSeries]) -> SeparatedRuns:
    """Runs that other programs slowed are left out too, unless their target has no better ones on that machine."""

    def of_each_run(values: Sequence[object] | np.ndarray) -> np.ndarray:
        return np.asarray(values)[table["series"]]

    if not len(table):
        return SeparatedRuns(table, table)
    batched = (table["batch_size"] > 1) | of_each_run([one.is_batch for one in series])
    busy = ~batched & of_each_run(["contended" in one.condition for one in series])
    targets = of_each_run(numbered([(one.target, one.machine) for one in series]))
    has_better = np.isin(targets, targets[~batched & ~busy & ~np.isnan(table["decode_tps"])])
    sources = of_each_run(numbered([(one.target, one.machine, one.session, one.kind) for one in series]))
    timed = batched & (table["total_s"] > 0)
    runs = table.compress(timed)
    batches = np.concatenate([table[:0], *(_batches(runs.take(each)) for each in split_by(sources[timed]))])
    return SeparatedRuns(table.compress(~batched & ~(busy & has_better)), np.sort(batches, order="created_at"))


def _batches(runs: np.ndarray) -> np.ndarray:
    """Sums up runs of one target and session, which are oldest first."""
    starts = (runs["created_at"] - runs["created_at"][0]) / np.timedelta64(1, "s")
    ends = np.maximum.accumulate(starts + runs["total_s"])
    ended_before = np.r_[-np.inf, ends[:-1]]
    firsts = np.flatnonzero(starts - ended_before > BATCH_GAP_S)
    working_s = np.add.reduceat(ends - np.maximum(starts, ended_before), firsts)
    batches = runs.take(firsts)
    batches["completion_tokens"] = np.add.reduceat(runs["completion_tokens"], firsts)
    batches["batch_size"] = np.diff(np.r_[firsts, len(runs)])
    batches["total_s"], batches["ttft_s"] = working_s, np.nan
    batches["decode_tps"] = batches["completion_tokens"] / np.maximum(working_s, 1e-9)
    return batches
