"""What a tuning found: an ordinary evaluation's report, with what the search adds to it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tokenpace.engine.studies.evaluate.results import EvalReport
from tokenpace.engine.tasks.confidence import Coverage

StepState = Literal["waiting", "running", "done", "dropped", "skipped"]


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
    """What to expect of the leader on new cases: its score, less the luck in its being the best of several."""
    scoring: str = ""
    """A sentence on how the scored cases were kept from the methods."""
    plan: list[PlanStep] = field(default_factory=list)
    loss: list[tuple[float, float]] = field(default_factory=list)
    """For each step of training an adapter: the passes over the cases so far, and the loss."""
    coverage: list[Coverage] = field(default_factory=list)
    """The best method's accuracy against the share of cases that it answers, from the surest down."""
    more_examples: str = ""
    """A sentence on whether more examples would help."""
    suspects: list[Suspect] = field(default_factory=list)
    seconds: float = 0.0
    """The time that it took, apart from downloads."""
