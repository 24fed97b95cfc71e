"""Adds up the scores of one row, and says why most of its replies failed."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tokenpace.engine.core.notices import Notice
from tokenpace.engine.datasets.answers import label_key
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.measures.checks.base import FieldCounts, Score
from tokenpace.engine.measures.checks.case_set import CaseSet

OTHER = "(other)"
"""The confusion table's column for replies that give none of the labels."""
OTHER_FIELDS = "(other fields)"
"""The name under which fields that no case expects are counted together."""
_MOSTLY_WRONG = 0.75


@dataclass(frozen=True)
class FieldScore:
    precision: float | None
    """Of the values that the replies gave, the share that is right. It is `None` if they gave none."""
    recall: float | None
    """Of the values that were expected, the share that the replies gave. It is `None` if none was expected."""
    f1: float
    right: int
    extra: int
    missed: int

    @classmethod
    def of(cls, right: int, extra: int, missed: int) -> "FieldScore":
        precision, recall = (right / (right + wrong) if right + wrong else None for wrong in (extra, missed))
        return cls(precision, recall, 2 * right / (2 * right + extra + missed), right, extra, missed)


@dataclass(frozen=True)
class ScoreSummary:
    passed: int
    total: int
    failures: dict[str, int]
    """How many replies have each kind of failure."""
    confusion: dict[str, dict[str, int]] | None
    """For each expected label, how often each label was given."""
    fields: dict[str, FieldScore]
    field_f1: float | None
    """The F1 score over the values of all fields together."""
    diagnosis: Notice | None
    """Why most replies failed and what to try, if they did."""


class ScoreTally:
    """Counts scores as they come, so that memory does not grow with the number of cases."""

    def __init__(self, cases: CaseSet) -> None:
        self._cases, self._labels = cases, {label_key(label): label for label in cases.labels}
        self._passed = self._total = 0
        self._failures, self._wrong_answers = Counter[str](), Counter[str]()
        self._confusion = Counter[tuple[str, str]]()
        self._fields: dict[str, FieldCounts] = defaultdict(FieldCounts)

    def add(self, case: Case, score: Score) -> None:
        if score.failure:
            self._failures[score.failure] += 1
        if score.passed is None:
            return
        self._passed, self._total = self._passed + score.passed, self._total + 1
        if score.failure == "wrong" and score.answer and self._cases.answers.kind == "labels":
            self._wrong_answers[self._cases.answers.label_of(score.answer) or ""] += 1
        for name, counts in score.fields.items():
            self._fields[name] = FieldCounts(*map(sum, zip(self._fields[name], counts, strict=True)))
        if self._labels and (expected := self._labels.get(label_key(self._cases.check.expected_text(case)))):
            given = self._labels.get(label_key(score.answer or ""), OTHER)
            self._confusion[expected, expected if score.passed else OTHER if given == expected else given] += 1

    def summary(self) -> ScoreSummary:
        labels, known = self._cases.labels, self._cases.answers.fields
        confusion = {a: {b: self._confusion[a, b] for b in (*labels, OTHER)} for a in labels}
        groups = defaultdict(list)
        for name, counts in self._fields.items():
            groups[name if counts.right or counts.missed or name in known else OTHER_FIELDS].append(counts)
        fields = {name: _total(groups[name]) for name in sorted(groups, key=lambda name: (name == OTHER_FIELDS, name))}
        f1 = _total(list(self._fields.values())).f1 if fields else None
        failures = dict(self._failures)
        return ScoreSummary(self._passed, self._total, failures, confusion or None, fields, f1, self._diagnosis())

    def _diagnosis(self) -> Notice | None:
        failures, total, check, kind = self._failures, self._total, self._cases.check, self._cases.answers.kind
        faults = Counter({code: number for code, number in failures.items() if code not in ("wrong", "judge_failed")})
        if 2 * self._passed >= total or not (2 * faults.total() >= total or failures.total() >= _MOSTLY_WRONG * total):
            return None
        code, number = faults.most_common(1)[0] if faults.total() >= failures["wrong"] else ("wrong", failures["wrong"])
        share, field = f"{number:,} of {total:,} replies", "prompts"
        if kind == "free_text" and not check.needs_judge and check.name != "choice":
            code, field = "free_text", "check"
            text = "The expected answers are free text, which few replies match word for word. Use the check 'judge'."
        elif code == "cut":
            field, text = "settings.max_tokens", f"{share} were cut at the length limit before they gave {check.wants}."
            text += f" {_how_to_ask(self._cases)} If the model needs room to think, allow more tokens."
        elif code == "format":
            field = "check"
            text = f"{share} have the right answer, but the check '{check.name}' is too strict for them. Use 'auto'."
        elif code == "empty":
            text = f"{share} are empty. Check the prompt, the chat template and any stop texts."
        elif code in ("no_answer", "several"):
            what = f"talk without giving {check.wants}" if code == "no_answer" else "name several answers and pick none"
            text = f"{share} {what}. {_how_to_ask(self._cases)}"
        else:
            label, times = next(iter(self._wrong_answers.most_common(1)), ("", 0))
            habit = f", and {times:,} of them say {label!r}" if label and 2 * times > number else ""
            field, text = "targets", f"{share} give a wrong answer{habit}. Try examples, tuning, or a larger model."
        return Notice(text, f"replies_{code}", field=field, severity="serious")


def _how_to_ask(cases: CaseSet) -> str:
    check = cases.check
    if check.wants == "JSON":
        return "Name the fields in the prompt, and hold the reply to a JSON schema."
    if check.name == "tool":
        return "Describe the tools more fully, or try a model that was trained to call tools."
    if cases.answers.kind in ("labels", "options"):
        lacks_task = cases.answers.kind == "labels" and not (cases.spec.prompts or cases.spec.system)
        ask = "Write a prompt that lists the labels" if lacks_task else "Ask for the answer alone in the prompt"
        return f"{ask}, or use the check 'choice', which makes a local model pick one."
    return f"Ask for {check.wants} alone in the prompt."


def _total(counts: list[FieldCounts]) -> FieldScore:
    return FieldScore.of(*map(sum, zip(*counts, strict=True)))
