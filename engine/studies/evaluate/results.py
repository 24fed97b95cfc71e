"""What an evaluation found. docs/evaluate.md defines every field."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from typing import Any

from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.measures.checks.case_set import Commonest
from tokenpace.engine.studies.bench.capacity import Capacity

PASSED, FAILED = "passed", "failed"
"""The marks of a study's items. A cell that was only timed has none."""
OTHER = "(other)"


@dataclass(frozen=True, slots=True)
class EvalCase:
    """One case in one row: a cell of the grid."""

    id: Any
    reply: str
    expected: Any
    passed: bool | None
    answer: str | None = None
    """What the check took from the reply."""
    text: str = ""
    """The cells that a template was filled with, which is what tells the cases apart."""
    prompt: str = ""
    ttft_s: float | None = None
    total_s: float | None = None
    error: str | None = None
    reused: bool = False
    run: str | None = None
    """Its id in the history."""
    log_likelihoods: dict[str, float] | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, item: StudyItem) -> "EvalCase":
        return cls(**{each.name: item.content[each.name] for each in fields(cls) if each.name in item.content})


@dataclass(frozen=True)
class PairedTest:
    """Two sets of answers to the same cases."""

    cases: int
    gained: int
    """Cases that only the first got right."""
    lost: int
    p_value: float
    """Exact McNemar, adjusted by Holm's method for all the tests that were made with it."""
    ci95: Interval
    """Of the first's accuracy less the second's."""
    significant: bool


@dataclass(frozen=True)
class RowComparison:
    row: int
    other: int
    test: PairedTest


@dataclass(frozen=True)
class Flips:
    reference: str
    right_to_wrong: int
    wrong_to_right: int


@dataclass(frozen=True)
class BaselineChange:
    target: str
    variant: str
    same_row: bool
    """False if the baseline has no such row, so that its best stands in."""
    test: PairedTest

    @property
    def regressed(self) -> bool:
        return self.test.significant and self.test.lost > self.test.gained


@dataclass(frozen=True)
class EvalRow:
    """One target under one prompt."""

    target: str
    variant: str
    """The prompt's template; empty if the cases were sent as they are."""
    variant_name: str = ""
    """A, B, C…, if there are several."""
    done: int = 0
    passed: int = 0
    total: int = 0
    accuracy: float | None = None
    ci95: Interval | None = None
    p50_s: float | None = None
    p95_s: float | None = None
    ttft_p50_s: float | None = None
    ttft_p95_s: float | None = None
    process_memory_bytes: int | None = None
    prompt_tokens: float | None = None
    cached_tokens: float | None = None
    reused: int = 0
    errors: int = 0
    flips: Flips | None = None
    baseline: BaselineChange | None = None
    confusion: dict[str, dict[str, int]] | None = None
    """Expected answer → given answer → cases."""
    capacity: list[Capacity] = field(default_factory=list)
    users_held: int | None = None
    missed: list[str] = field(default_factory=list)
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    cases: list[EvalCase] = field(default_factory=list)
    """Empty in a stored result, whose cells are the study's items. `EvalReport.with_cases` fills it."""


@dataclass(frozen=True)
class EvalReport:
    recommended: str | None
    reason: str
    rows: list[EvalRow]
    leader: int | None = None
    """The recommended row, or the safest choice while none is."""
    runner_up: int | None = None
    more_cases: int | None = None
    """About how many would settle it."""
    missed: list[str] = field(default_factory=list)
    """Why the gate fails; empty if it passes."""
    complete: bool = False
    source: str = ""
    case_count: int = 0
    check: str = "exact"
    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] = field(default_factory=list)
    requirements: dict[str, float] = field(default_factory=dict)
    commonest: Commonest | None = None
    comparisons: list[RowComparison] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    created_at: datetime | None = None
    id: str | None = None
    """The study's."""

    def with_cases(self, items: Iterable[StudyItem]) -> "EvalReport":
        cases: list[list[EvalCase]] = [[] for _ in self.rows]
        for item in items:
            cases[item.column].append(EvalCase.of(item))
        return replace(self, rows=[replace(row, cases=own) for row, own in zip(self.rows, cases, strict=True)])
