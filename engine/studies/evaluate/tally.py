"""A row's cells, reduced to a few numbers each as they come, so that memory hardly grows with the cases."""

from collections import Counter

import numpy as np

from tokenpace.engine.core.statistics import percentile
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count
from tokenpace.engine.studies.bench.capacity import Capacity
from tokenpace.engine.studies.evaluate.cells import MeasuredReply
from tokenpace.engine.studies.evaluate.results import OTHER, EvalRow
from tokenpace.engine.studies.evaluate.significance import UNCHECKED, Outcomes, wilson

MAX_WARNINGS = 3


class RowTally:
    def __init__(self, target: Target, variant: str, variant_name: str, cases: int) -> None:
        self.target, self.variant, self.variant_name = target, variant, variant_name
        self.outcomes: Outcomes = np.full(cases, UNCHECKED, dtype=np.int8)
        self.confusion: Counter[tuple[str, str]] = Counter()
        self.capacity: list[Capacity] = []
        self.memory_bytes: int | None = None
        self.error: str | None = None
        self.notes: list[str] = []
        self.done = self.longest_tokens = self.longest_reply_tokens = 0
        self._times = np.full((cases, 2), np.nan)  # to the first token, and to the last
        self._cold = np.zeros(cases, dtype=bool)
        self._counts: Counter[str] = Counter()
        self._first_error: str | None = None
        self._warnings: dict[str, None] = {}

    def add(self, number: int, measured: MeasuredReply, passed: bool | None, reused: bool) -> None:
        self.done += 1
        self.outcomes[number] = UNCHECKED if passed is None else passed
        if measured.error:
            self._counts["errors"] += 1
            self._first_error = self._first_error or measured.error
            return
        self._times[number], self._cold[number] = (measured.ttft_s, measured.total_s), measured.cold
        self._counts.update(reused=int(reused), cut=int(measured.cut), busy=int(measured.busy), answered=1)
        self._counts.update(prompt_tokens=measured.prompt_tokens, cached_tokens=measured.cached_tokens)
        self.longest_tokens = max(self.longest_tokens, measured.prompt_tokens + measured.completion_tokens)
        self.longest_reply_tokens = max(self.longest_reply_tokens, measured.completion_tokens)
        if len(self._warnings) < MAX_WARNINGS:
            self._warnings |= dict.fromkeys(measured.warnings)

    def row(self, labels: list[str]) -> EvalRow:
        passed, total = int((self.outcomes == 1).sum()), int((self.outcomes != UNCHECKED).sum())
        timed = ~np.isnan(self._times).any(axis=1)
        firsts, lasts = self._times[warm if (warm := timed & ~self._cold).any() else timed].T
        counts, answered = self._counts, self._counts["answered"]
        return EvalRow(
            target=str(self.target),
            variant=self.variant,
            variant_name=self.variant_name,
            done=self.done,
            passed=passed,
            total=total,
            accuracy=passed / total if total else None,
            ci95=wilson(passed, total) if total else None,
            p50_s=percentile(lasts, 50),
            p95_s=percentile(lasts, 95),
            ttft_p50_s=percentile(firsts, 50),
            ttft_p95_s=percentile(firsts, 95),
            process_memory_bytes=self.memory_bytes,
            prompt_tokens=counts["prompt_tokens"] / answered if answered else None,
            cached_tokens=counts["cached_tokens"] / answered if answered else None,
            reused=counts["reused"],
            errors=counts["errors"],
            confusion={a: {b: self.confusion[a, b] for b in (*labels, OTHER)} for a in labels} or None,
            capacity=self.capacity,
            error=self.error or (self._first_error if counts["errors"] == len(self.outcomes) else None),
            warnings=self._described(),
        )

    def _described(self) -> list[str]:
        counts, warnings = self._counts, [*self.notes, *self._warnings]
        if counts["errors"]:
            warnings.append(f"{count(counts['errors'], 'case')} got no reply, which is no pass. {self._first_error}")
        if counts["cut"]:
            warnings.append(f"In {count(counts['cut'], 'case')}, the reply was cut at the length limit.")
        if counts["busy"] * 20 > counts["answered"]:  # enough to move the 95th percentile
            warnings.append(f"The machine was busy during {count(counts['busy'], 'case')}, so these times are high.")
        return warnings
