"""Adds up the scores of one row, and says why most of its replies failed."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tokenpace.engine.core.notices import Notice
from tokenpace.engine.datasets.answers import label_key
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.measures.checks.base import Score
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.measures.checks.objects import JsonCheck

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
    def of(cls, counts: Counter[str]) -> "FieldScore":
        right, extra, missed = counts["right"], counts["extra"], counts["missed"]
        precision, recall = (right / (right + wrong) if right + wrong else None for wrong in (extra, missed))
        return cls(precision, recall, 2 * right / (2 * right + extra + missed), right, extra, missed)


class ScoreTally:
    """Counts scores as they come, so that memory does not grow with the number of cases."""

    def __init__(self, cases: CaseSet) -> None:
        self._cases, self._labels = cases, {label_key(label): label for label in cases.labels}
        self.passed = self.total = 0
        self._failures, self._wrong_answers = Counter[str](), Counter[str]()
        self._confusion = Counter[tuple[str, str]]()
        self._fields = defaultdict[str, Counter[str]](Counter)

    def add(self, case: Case, score: Score) -> None:
        if score.failure:
            self._failures[score.failure] += 1
        if score.passed is None:
            return
        self.passed, self.total = self.passed + score.passed, self.total + 1
        if score.failure == "wrong" and score.answer and self._cases.answers.kind == "labels":
            self._wrong_answers[self._cases.answers.label_of(score.answer) or ""] += 1
        for name, counted in score.fields.items():
            self._fields[name].update(counted)
        if self._labels and (expected := self._labels.get(label_key(self._cases.check.expected_text(case)))):
            given = self._labels.get(label_key(score.answer or ""), OTHER)
            self._confusion[expected, expected if score.passed else OTHER if given == expected else given] += 1

    @property
    def confusion(self) -> dict[str, dict[str, int]] | None:
        """For each expected label, how often each label was given."""
        labels = self._cases.labels
        return {a: {b: self._confusion[a, b] for b in (*labels, OTHER)} for a in labels} or None

    @property
    def fields(self) -> dict[str, FieldScore]:
        groups = defaultdict[str, Counter[str]](Counter)
        for name, counts in self._fields.items():
            is_expected = counts["right"] or counts["missed"] or name in self._cases.answers.fields
            groups[name if is_expected else OTHER_FIELDS] += counts
        names = sorted(groups, key=lambda name: (name == OTHER_FIELDS, name))
        return {name: FieldScore.of(groups[name]) for name in names}

    @property
    def field_f1(self) -> float | None:
        """The F1 score over the values of all fields together."""
        return FieldScore.of(sum(self._fields.values(), Counter())).f1 if self._fields else None

    @property
    def diagnosis(self) -> Notice | None:
        """If most replies failed, this notice says why, and what to try."""
        failures, total, check, kind = self._failures, self.total, self._cases.check, self._cases.answers.kind
        faults = Counter({code: number for code, number in failures.items() if code not in ("wrong", "judge_failed")})
        if 2 * self.passed >= total or not (2 * faults.total() >= total or failures.total() >= _MOSTLY_WRONG * total):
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
    if isinstance(check, JsonCheck):
        return "Name the fields in the prompt, and hold the reply to a JSON schema."
    if check.name == "tool":
        return "Describe the tools more fully, or try a model that was trained to call tools."
    if cases.answers.kind in ("labels", "options"):
        lacks_task = cases.answers.kind == "labels" and not (cases.spec.prompts or cases.spec.system)
        ask = "Write a prompt that lists the labels" if lacks_task else "Ask for the answer alone in the prompt"
        return f"{ask}, or use the check 'choice', which makes a local model pick one."
    return f"Ask for {check.wants} alone in the prompt."
