"""What an evaluation asks for, and what it found. `tokenpace eval --json` prints an EvalReport."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from tokenpace.engine.analysis.baseline import BaselineChange
from tokenpace.engine.analysis.significance import UNCHECKED, Outcomes, PairedTest, paired_tests, wilson
from tokenpace.engine.analysis.verdict import INCOMPLETE, NO_VERDICT, REQUIREMENT_MISSED, SUCCESS, Verdict
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL
from tokenpace.engine.core.validation import Text, one_as_tuple, size_in_bytes
from tokenpace.engine.datasets.cases import CaseSpec
from tokenpace.engine.history.study_items import StudyItem, StudyItems
from tokenpace.engine.measures.checks.case_set import Commonest
from tokenpace.engine.measures.checks.summary import FieldScore
from tokenpace.engine.measures.latency import Capacity
from tokenpace.engine.tasks.method import MAX_SHOTS, Method

log = logging.getLogger(__name__)

PASSED, FAILED = "passed", "failed"
"""The marks of a study's items. A cell that was timed but not scored has no mark."""
CONTROL_REPLY = "Thank you for your message."
"""A reply that answers nothing. The judge scores it for every case, and a recommended row must clearly beat it."""


class EvalRequest(CaseSpec):
    """Sends every case to every target under every prompt. With no cases and no file, it uses the built-in tasks."""

    targets: tuple[TargetText, ...] = Field(default=(f"{DEFAULT_MODEL}@{AUTO}",), min_length=1, max_length=64)
    """A model with no @ stands for the devices and precisions that the advisor would try."""
    judge: TargetText | None = None
    """The model that scores the replies under the check `judge:RUBRIC`. It can be local or remote."""
    min_accuracy: float | None = Field(default=None, ge=0, le=1)
    max_p95_s: float | None = Field(default=None, gt=0)
    max_memory: int | None = Field(default=None, gt=0)
    """In bytes, or as text such as 4GB."""
    users: tuple[Annotated[int, Field(ge=1, le=256)], ...] = Field(default=(), max_length=16)
    baseline: Path | None = None
    """An earlier result, as JSON."""
    fresh: bool = False
    """Whether to ignore cached replies and measurements."""
    prefix_cache: bool = True
    """Whether the prompts' shared prefix is served from the prefix cache."""
    examples: Path | None = None
    """A file of few-shot examples. Each target gets two more rows: one with fixed examples, one with the nearest."""
    shots: int | None = Field(default=None, ge=1, le=MAX_SHOTS)
    """How many examples a prompt shows."""
    save: Text | None = None
    """The name under which the chosen row is saved as a task."""
    overwrite: bool = False
    """Whether `save` may replace an existing task of that name."""

    _several = field_validator("targets", "users", mode="before")(one_as_tuple)
    _size = field_validator("max_memory", mode="before")(size_in_bytes)

    def with_prompts_of(self, methods: Iterable[Method]) -> Self:
        """Uses the saved tasks' prompt templates that need several columns, unless a template or a column is set."""
        needed = tuple(dict.fromkeys(method.prompt for method in methods if len(method.columns) > 1))
        return self if self.prompts or self.column or self.built_in else self.model_copy(update={"prompts": needed})


@dataclass(frozen=True, slots=True)
class EvalCase:
    """One case in one row, with its reply and its score."""

    id: Any
    reply: str
    expected: Any
    passed: bool | None
    answer: str | None = None
    """What the check took from the reply."""
    text: str = ""
    """The values that a prompt template was filled with."""
    prompt: str = ""
    ttft_s: float | None = None
    total_s: float | None = None
    error: str | None = None
    reused: bool = False
    run: str | None = None
    """The id of its run in the history."""
    log_likelihoods: dict[str, float] | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    key: str = ""
    """A fingerprint of the case's content, by which a later evaluation finds it in its baseline."""
    confidence: float | None = None
    failure: str | None = None
    """A code for the way in which the reply is wrong. `reason` says it in words."""
    reason: str = ""
    voted: bool = False
    """Whether `passed` comes from a person's blind vote, and not from the check."""

    @classmethod
    def of(cls, item: StudyItem) -> "EvalCase":
        return cls(**{each.name: item.content[each.name] for each in fields(cls) if each.name in item.content})


@dataclass(frozen=True)
class RowComparison:
    row: int
    other: int
    test: PairedTest


@dataclass(frozen=True)
class Flips:
    """Counts the cases whose outcome differs from the same model and prompt at its highest precision."""

    reference: str
    right_to_wrong: int
    wrong_to_right: int


@dataclass(frozen=True)
class EvalRow:
    """One target with one method and one prompt."""

    target: str
    variant: str
    """The prompt's template, or nothing if the cases were sent as they are."""
    variant_name: str = ""
    """A, B, C…, if there are several prompts."""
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
    """For each expected answer, how many cases were given each answer."""
    capacity: list[Capacity] = field(default_factory=list)
    users_held: int | None = None
    missed: list[str] = field(default_factory=list)
    error: str | None = None
    """Why the row did not finish. Its figures then cover only the cases before the failure."""
    warnings: list[Notice] = field(default_factory=list)
    cases: list[EvalCase] = field(default_factory=list)
    """This is empty in a stored result, whose cells are the study's items. `EvalReport.with_cases` fills it."""
    method: str = "prompt"
    method_label: str = ""
    """The method in plain words, for a task that is not saved. `target` is then the model that it runs on."""
    task: str | None = None
    """The `task:` target that gives this row's replies, unless its method is the bare prompt."""
    dropped: str | None = None
    """Why a search, such as a tuning, stopped running this row early."""
    beats_constant: bool = False
    """Whether the row is clearly better than the majority-class baseline: always giving the commonest answer."""
    diagnosis: Notice | None = None
    """Why most of its replies fail, and what to try."""
    fields: dict[str, FieldScore] = field(default_factory=dict)
    field_f1: float | None = None

    def scored(self, outcomes: Outcomes) -> "EvalRow":
        """Returns the row with the accuracy that these outcomes add up to."""
        passed, total = int((outcomes == 1).sum()), int((outcomes != UNCHECKED).sum())
        accuracy, ci95 = (passed / total, wilson(passed, total)) if total else (None, None)
        return replace(self, passed=passed, total=total, accuracy=accuracy, ci95=ci95)


@dataclass(frozen=True)
class Judgement:
    """One of a judge's scores, with its reason."""

    row: int
    case_id: str
    passed: bool
    reason: str


@dataclass(frozen=True)
class JudgeRecord:
    """The model that scored an evaluation's replies, and how far it can be trusted."""

    target: str
    rubric: str
    control_passes: list[int] = field(default_factory=list)
    """The cases, counted from 0, in which the judge also passed CONTROL_REPLY."""
    samples: list[Judgement] = field(default_factory=list)
    """The first few passes and failures of each row. Every case has its own `reason` too."""
    agreed: int = 0
    compared: int = 0
    """How many replies have a vote. The judge gave `agreed` of those the same score."""
    trusted: bool = True
    """False if the judge disagrees with too many votes. Then only the votes count."""


@dataclass(frozen=True)
class EvalReport:
    recommended: str | None
    reason: str
    """The conclusion as one text."""
    rows: list[EvalRow]
    leader: int | None = None
    """The recommended row, or else the best so far among those that meet the requirements."""
    runner_up: int | None = None
    more_cases: int | None = None
    """About how many more cases would settle the choice."""
    missed: list[str] = field(default_factory=list)
    """Why the evaluation fails as a CI gate, with exit status 3. It is empty if the gate passes."""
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
    warnings: list[Notice] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    created_at: datetime | None = None
    id: str | None = None
    """The id of its study."""
    conclusion: Verdict = NO_VERDICT
    closest: int | None = None
    """The row that comes nearest, if none does the task within the requirements."""
    check_description: str = ""
    judge: JudgeRecord | None = None
    takes_votes: bool = False
    """Whether a person can vote on the replies, because the cases have no exact answers."""
    votes: dict[int, list[bool]] = field(default_factory=dict)
    """For each case that has a vote, counted from 0, whether each row's reply was found good."""
    task: str | None = None
    """The task that the leader was saved as, such as `task:router`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "conclusion", self.conclusion.or_stored(self.reason))

    @property
    def exit_status(self) -> int:
        return INCOMPLETE if not self.complete else REQUIREMENT_MISSED if self.missed else SUCCESS

    @property
    def featured(self) -> int | None:
        """The row that the verdict is about."""
        return self.closest if self.leader is None else self.leader

    def row_names(self, palette: Palette | None = None) -> list[str]:
        palette = palette or Palette(row.target for row in self.rows)

        def name(row: EvalRow) -> str:
            model = "" if row.target == row.method_label else palette.name(row.target)
            return ", ".join(filter(None, [model, row.method_label, row.variant_name and f"prompt {row.variant_name}"]))

        return list(map(name, self.rows))

    def concluded(self, verdict: Verdict, **changes: Any) -> Self:
        return replace(self, conclusion=verdict, reason=str(verdict), **changes)

    def with_tests(self, outcomes: Mapping[int, Outcomes], constant: Outcomes, leader: int | None = None) -> Self:
        """Tests the rows that have `outcomes` against each other and against a constant answer."""
        pairs, rows = list(itertools.combinations(outcomes, 2)), list(self.rows)
        tests = paired_tests([(outcomes[row], outcomes[other]) for row, other in pairs])
        # A leader that was chosen on other cases needs no correction for multiple comparisons, so it is tested alone.
        for family in ([row for row in outcomes if row == leader], [row for row in outcomes if row != leader]):
            for row, test in zip(family, paired_tests([(outcomes[row], constant) for row in family]), strict=True):
                rows[row] = replace(rows[row], beats_constant=test.clearly_better)
        comparisons = [RowComparison(*pair, test) for pair, test in zip(pairs, tests, strict=True)]
        return replace(self, rows=rows, comparisons=comparisons)

    def case_of(self, item: StudyItem) -> EvalCase:
        """Returns a stored cell with the score that counts: its vote, or else the check's."""
        case = EvalCase.of(item)
        if item.row in self.votes:
            good = self.votes[item.row][item.column]
            return replace(case, passed=good, voted=True, failure=None if good else case.failure or "wrong")
        only_votes_count = self.votes and not (self.judge and self.judge.trusted)
        return replace(case, passed=None, failure=None) if only_votes_count else case

    def with_cases(self, items: StudyItems) -> Self:
        """Returns the report with each row's cases. If the database fails, only the cases in memory are included."""
        warnings = list(self.warnings)
        try:
            cells = {(item.row, item.column): self.case_of(item) for item in items.each()}
        except StorageError as error:
            log.info("An evaluation's cases cannot be read", exc_info=True)
            cells = {(item.row, item.column): self.case_of(item) for item in items.unsaved()}
            if len(cells) < sum(row.done for row in self.rows):
                warnings.append(error.notice.reworded(f"The rows lack some of their cases. {error}"))
        rows = [
            replace(row, cases=[cells[number, column] for number in range(row.done) if (number, column) in cells])
            for column, row in enumerate(self.rows)
        ]
        return replace(self, rows=rows, warnings=warnings)
