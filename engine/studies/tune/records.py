"""A tuning's request and its report, which extend an evaluation's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.validation import Text
from tokenpace.engine.studies.evaluate.records import EvalReport, EvalRequest
from tokenpace.engine.tasks.confidence import Coverage
from tokenpace.engine.tasks.method import MethodName

DEFAULT_MINUTES = 10.0
DEFAULT_THRESHOLD = 0.8
StepState = Literal["waiting", "running", "done", "dropped", "skipped"]


class TuneRequest(EvalRequest):
    """Learns from the cases, scores each method on cases that it has not seen, and saves the best as `task:NAME`."""

    name: Text
    targets: tuple[TargetText, ...] = Field(default=(), max_length=8)
    """The language models and sentence encoders to try. By default the tuning chooses them."""
    test: Path | None = None
    """A file of cases to score on. By default, some of the cases are held out, or all are cross-validated."""
    minutes: float = Field(default=DEFAULT_MINUTES, gt=0, le=24 * 60)
    """The tuning's time budget, not counting downloads."""
    methods: tuple[MethodName, ...] = ()
    """The methods to try. By default, all that have a chance of winning are tried."""
    abstain_below: float | None = Field(default=None, gt=0, lt=1)
    """Below this confidence the task gives no answer, or asks `pass_to`."""
    pass_to: TargetText | None = None
    """A larger or remote model, which answers when the task is unsure."""

    @model_validator(mode="after")
    def _can_be_tuned(self) -> Self:
        if self.built_in:
            raise ValueError("Give cases with their expected answers, in a file or as a list")
        if self.examples or self.save or self.only is not None:
            raise ValueError("Tuning learns from all its cases, and saves under `name`. Leave out the other choice")
        return self

    def wants(self, method: MethodName) -> bool:
        return not self.methods or method in self.methods

    @property
    def threshold(self) -> float | None:
        return self.abstain_below or (DEFAULT_THRESHOLD if self.pass_to else None)


@dataclass(frozen=True)
class PlanStep:
    """One method that the search means to try, and what became of it."""

    name: str
    state: StepState = "waiting"
    note: str = ""


@dataclass(frozen=True)
class Suspect:
    """A case whose expected answer looks wrong."""

    id: Any
    text: str
    expected: str
    suggested: str
    confidence: float | None
    """This is `None` if the suggestion is the expected answer of a duplicate of the case."""


@dataclass(frozen=True)
class TuneReport(EvalReport):
    accuracy: float | None = None
    """The leader's expected accuracy on new cases: its score, corrected for selection bias."""
    scoring: str = ""
    """A sentence on how the cases were split for scoring: a test file, a held-out set or cross-validation."""
    plan: list[PlanStep] = field(default_factory=list)
    loss: list[tuple[float, float]] = field(default_factory=list)
    """For each step of training an adapter: the epochs so far, and the loss."""
    coverage: list[Coverage] = field(default_factory=list)
    """The best method's accuracy against the share of cases that it answers, from the surest down."""
    more_examples: str = ""
    """A sentence on whether more examples would help."""
    suspects: list[Suspect] = field(default_factory=list)
    seconds: float = 0.0
    """The time that the tuning took, not counting downloads."""
