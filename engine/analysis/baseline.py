"""Reads a baseline, which is an earlier result's JSON, and decides whether a new result has regressed from it."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, TypeAdapter, ValidationError

from tokenpace.engine.analysis.significance import ALPHA, UNCHECKED, Outcomes, PairedTest, paired_tests
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_text
from tokenpace.engine.core.statistics import MIN_REPEATS
from tokenpace.engine.core.validation import explain
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import parse_cell
from tokenpace.engine.measures.checks.base import ModelOutput
from tokenpace.engine.measures.checks.case_set import CaseSet

MIN_OVERLAP = 2 / 3
"""At least this share of the baseline's cases, and of today's, must be in both."""
LARGE_DROP = 0.1
"""A drop in accuracy beyond this is a regression even where the cases are too few to rule out chance."""
DEFAULT_TOLERANCE = 5.0
"""A slowdown of up to this many percent passes, since a machine's speed drifts from day to day."""
SHOWN_PROMPT_CHARACTERS = 1000

Shape = TypeVar("Shape")
RowName = tuple[str, str, str]
"""An evaluation's row, by its target, prompt template and method."""
SeriesName = tuple[str, str, int | None, int]
"""A benchmark's result, by its target, workload, threads and concurrency."""


@dataclass(frozen=True)
class BaselineChange:
    """A row's answers against the baseline's, on the cases that both have."""

    target: str
    variant: str
    same_row: bool
    """False if the baseline has no such row, so the comparison is with the baseline's best row."""
    test: PairedTest

    @property
    def regressed(self) -> bool:
        """Whether the answers got worse. The test is one-sided, since a CI gate cares only about a drop."""
        drop = self.test.lost - self.test.gained
        return drop > 0 and (self.test.p_value / 2 <= ALPHA or drop > LARGE_DROP * self.test.cases)


class _EarlierCase(BaseModel):
    expected: Any
    passed: bool | None
    key: str = ""
    text: str = ""
    prompt: str = ""
    reply: str | None = None
    tool_calls: list[dict[str, Any]] = []
    error: str | None = None


class _EarlierRow(BaseModel):
    target: str
    variant: str
    method: str = "prompt"
    cases: list[_EarlierCase]


class _EarlierEvaluation(BaseModel):
    rows: list[_EarlierRow] = Field(min_length=1)
    leader: int | None = None


class _EarlierSeries(BaseModel, allow_inf_nan=False):
    target: str
    workload: str
    threads: int | None
    concurrency: int
    samples: dict[str, list[NonNegativeFloat | None]]


class AccuracyBaseline:
    """An earlier evaluation's answers, paired with today's cases by their content and never by their position."""

    def __init__(self, path: Path, cases: CaseSet) -> None:
        earlier = _read(path, _EarlierEvaluation, "an evaluation")
        self._rows: dict[RowName, Outcomes] = {}
        self.shared = most = 0
        for row in earlier.rows:
            scored = [case for case in row.cases if case.passed is not None and not case.error]
            outcomes = _paired(scored, cases, row.variant)
            shared = int((outcomes != UNCHECKED).sum())
            most = max(most, shared)
            if shared >= MIN_OVERLAP * max(len(scored), cases.checked):
                self._rows[row.target, row.variant, row.method], self.shared = outcomes, max(self.shared, shared)
        if not self._rows:
            raise InputError(
                f"{path.name} has only {most:,} of these {cases.checked:,} cases, among its own "
                f"{max(len(row.cases) for row in earlier.rows):,}, so it could miss a regression. Make a new baseline.",
                "baseline_overlap",
                field="baseline",
            )
        leaders = [(r.target, r.variant, r.method) for number, r in enumerate(earlier.rows) if number == earlier.leader]
        self._best = max(self._rows, key=lambda name: (name in leaders, (self._rows[name] == 1).sum()))

    def change(self, row: RowName, outcomes: Outcomes) -> BaselineChange:
        """Compares a row with the same row of the baseline, or with the baseline's best row if there is none."""
        name = row if row in self._rows else self._best
        return BaselineChange(name[0], name[1], name == row, *paired_tests([(outcomes, self._rows[name])]))


class SpeedBaseline:
    """An earlier benchmark's timings, repeat by repeat, and the slowdown from them that is allowed."""

    def __init__(self, path: Path, tolerance: float, series: Iterable[SeriesName]) -> None:
        if not 0 <= tolerance < 1000:
            raise InputError(f"The tolerance is a percentage such as 5, not {tolerance:g}.", field="tolerance")
        earlier = _read(path, list[_EarlierSeries], "a benchmark")
        self.samples = {(s.target, s.workload, s.threads, s.concurrency): s.samples for s in earlier}
        self.allowed_slowdown = 1 + tolerance / 100
        if not (shared := [self.samples[name] for name in series if name in self.samples]):
            held = "; ".join(f"{target} on {workload}" for target, workload, *_ in list(self.samples)[:4])
            raise InputError(f"{path} has none of these targets and workloads. It has {held}.", field="baseline")
        if any(max(map(len, samples.values()), default=0) < MIN_REPEATS for samples in shared):
            advice = f"Make it again with {MIN_REPEATS} or more."
            raise InputError(f"{path} has too few repeats to compare with. {advice}", field="baseline")


def shown_prompt(case: Case) -> str:
    """Returns the end of a case's prompt, which is usually what tells the cases apart."""
    prompt = case.item.context
    return prompt if len(prompt) <= SHOWN_PROMPT_CHARACTERS else "…" + prompt[-SHOWN_PROMPT_CHARACTERS:]


def _read(path: Path, shape: type[Shape], what: str) -> Shape:
    try:
        return TypeAdapter(shape).validate_json(read_text(path))
    except ValidationError as error:
        message = f"{path.name} is not {what}'s result as JSON: {explain(error)[:200]}"
        raise InputError(message, field="baseline") from None  # its traceback would quote the replies


def _paired(earlier: Sequence[_EarlierCase], cases: CaseSet, variant: str) -> Outcomes:
    """Returns the earlier outcome of each of today's cases. Equal cases pair one to one, in their order."""
    keyed = all(case.key for case in earlier)

    def identity(case: Case | _EarlierCase, prompt: str) -> Hashable:
        """Returns a case's key or, if the baseline was stored with no keys, its text and expected answer."""
        return case.key if keyed else (case.text or prompt, str(parse_cell(case.expected)))

    unpaired = defaultdict[Hashable, deque[_EarlierCase]](deque)
    for then in earlier:
        unpaired[identity(then, then.prompt)].append(then)
    # A check that has become more lenient would hide a loss, so the baseline's replies are scored again with it.
    rescore = not (cases.check.needs_judge or cases.spec.ranks)
    outcomes = np.full(cases.count, UNCHECKED, dtype=np.int8)
    for case in cases.under(variant if variant in cases.variants else next(iter(cases.variants))):
        if equals := unpaired.get(identity(case, shown_prompt(case))):
            then = equals.popleft()
            passed = then.passed
            if rescore and then.reply is not None:
                passed = cases.check.score(case, ModelOutput(then.reply, then.tool_calls)).passed
            outcomes[case.number] = bool(passed)
    return outcomes
