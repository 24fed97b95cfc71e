"""The interface of a check, and the score that it gives one reply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.datasets.answers import Answers
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text

Failure = Literal["wrong", "no_answer", "several", "format", "cut", "empty", "judge_failed"]
"""Why a reply did not pass. `format` means that the right answer is there, in a form that the check does not take."""


@dataclass(frozen=True)
class ModelOutput:
    """The parts of a run that a check reads."""

    text: str
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """Each call has a `name` and its `arguments`."""
    cut: bool = False
    """Whether the reply was stopped by the length limit."""


@dataclass(frozen=True)
class Score:
    passed: bool | None
    """This is `None` if the reply has no score: the case expects nothing, or the judge failed."""
    answer: str | None = None
    """What the check took from the reply as its answer."""
    failure: Failure | None = None
    reason: str = ""
    """A sentence on why the reply failed, or a judge's reasons."""
    fields: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What each field of an object counts as: `right`, `extra` or `missed`. A wrong value is both extra and missed."""

    @classmethod
    def of(cls, passed: object, answer: str | None, reason: str = "") -> "Score":
        """Returns the score of a reply that gave one answer, which is either right or wrong."""
        return cls(True, answer) if passed else cls(False, answer, "wrong", reason)


class Check(ABC):
    """Scores replies. `argument` is whatever follows a colon in the check's name, as in `json:label`."""

    description: str
    """A sentence that tells the reader of a report when a reply passes."""
    wants = "an answer"
    """What a reply should give, in words that can follow "without"."""
    takes_argument = False
    has_labels = True
    """Whether the check's answers can be counted against the expected ones in a confusion matrix."""
    takes_any_of = True
    """Whether an expected list means that any one entry is right. If False, the list itself is the answer."""
    needs_judge = False

    def __init__(self, name: str, argument: str, answers: Answers) -> None:
        self.name, self.argument, self.answers = name, argument, answers

    def applies_to(self, case: Case) -> bool:
        return case.expected is not None

    def expected_text(self, case: Case) -> str:
        """Returns the part of the expected answer that counts. It refuses one that no reply could match."""
        if not all(isinstance(each, str | int | float) for each in case.accepted):
            raise InputError("The expected answer is an object. Use the check 'json' or 'tool'.", field="check")
        return as_text(case.accepted[0]).strip()

    def score(self, case: Case, reply: ModelOutput) -> Score:
        if not self.applies_to(case):
            return Score(None)
        score = self.compare(case, reply)
        if score.passed is False and reply.cut and score.failure != "format":
            return replace(score, failure="cut", reason=f"{score.reason} It was cut at the length limit.".strip())
        if score.passed is False and not (reply.text.strip() or reply.tool_calls):
            return replace(score, failure="empty", reason="The reply is empty.")
        return score

    @abstractmethod
    def compare(self, case: Case, reply: ModelOutput) -> Score:
        """Scores a reply to a case that the check applies to."""
