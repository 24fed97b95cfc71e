"""The checks by name, and the one that `auto` chooses for each kind of task."""

from collections.abc import Callable
from typing import Any

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.datasets.answers import Answers, TaskKind
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.measures.checks.assertions import AssertionCheck
from tokenpace.engine.measures.checks.base import Check, ModelOutput, Score
from tokenpace.engine.measures.checks.judge import JudgeCheck
from tokenpace.engine.measures.checks.label import LabelCheck
from tokenpace.engine.measures.checks.number import NumberCheck
from tokenpace.engine.measures.checks.objects import JsonCheck, ToolCheck
from tokenpace.engine.measures.checks.text import AnswerCheck, ChoiceCheck, ContainsCheck, ExactCheck, RegexCheck

CHECKS: dict[str, type[Check]] = {
    "label": LabelCheck,
    "answer": AnswerCheck,
    "number": NumberCheck,
    "json": JsonCheck,
    "tool": ToolCheck,
    "choice": ChoiceCheck,
    "exact": ExactCheck,
    "contains": ContainsCheck,
    "regex": RegexCheck,
    "assertions": AssertionCheck,
    "judge": JudgeCheck,
}
_AUTO: dict[TaskKind, tuple[str, str]] = {
    "labels": ("label", "The expected answers are labels."),
    "options": ("label", "The cases are multiple-choice questions."),
    "numbers": ("number", "The expected answers are numbers."),
    "short_answers": ("answer", "The expected answers are short texts."),
    "free_text": ("answer", "The expected answers are long texts, which a reply can only match word for word."),
    "objects": ("json", "The expected answers are objects."),
    "tool_calls": ("tool", "The expected answers are tool calls."),
    "assertions": ("assertions", "The cases have promptfoo's assertions."),
    "none": ("answer", "No case has an expected answer."),
}


def make_check(asked: str | Callable[[str, Any], object] | None, answers: Answers) -> Check:
    """Returns the check that a request names, as in `json:label`, or the one that suits the expected answers."""
    if callable(asked):
        return FunctionCheck(asked, answers)
    name, _, argument = (asked or "auto").partition(":")
    name = name.strip().lower()
    if name == "auto" and not argument:
        name, why = _AUTO[answers.kind]
        check = CHECKS[name](name, "", answers)
        check.description = why if answers.kind == "none" else f"{why} {check.description}"
        return check
    if name not in CHECKS or (argument and not CHECKS[name].takes_argument):
        raise InputError(
            f"There is no check {str(asked)[:80]!r}. Choose from auto, {', '.join(CHECKS)}.", field="check"
        )
    if answers.kind == "assertions" and name != "assertions":
        raise InputError("These cases have assertions of their own. Leave the check out.", field="check")
    return CHECKS[name](f"{name}:{argument}" if argument else name, argument, answers)


class FunctionCheck(Check):
    """Calls a program's own function with the reply's text and the expected answer."""

    has_labels = takes_any_of = False

    def __init__(self, function: Callable[[str, Any], object], answers: Answers) -> None:
        super().__init__(getattr(function, "__name__", "function"), "", answers)
        self._function, self.description = function, f"A reply passes if the function {self.name} accepts it."

    def expected_text(self, case: Case) -> str:
        return as_text(case.expected).strip()

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        try:
            return Score.of(
                self._function(reply.text, case.expected if case.choices else case.item.expected), reply.text
            )
        except Exception as error:
            raise InputError(f"The check's function failed ({brief(error)}).", field="check") from error
