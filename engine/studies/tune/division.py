"""Splits a tuning's cases into a training set and a test set."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text, column_key, folded
from tokenpace.engine.datasets.layouts import LABEL_COLUMNS
from tokenpace.engine.datasets.splits import assign_folds, duplicate_key
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.studies.evaluate.records import EvalRequest
from tokenpace.engine.studies.tune.classifiers import FOLDS, MAX_CROSS_VALIDATED
from tokenpace.engine.studies.tune.records import Suspect, TuneRequest
from tokenpace.engine.tasks.training_set import TrainingSet, input_text, plain_cases

MIN_CASES = 10
MIN_HELD_OUT = 15
_SCORED_IN_A_MINUTE = {True: 100, False: 10}  # by a classifier, and by a language model


@dataclass(frozen=True)
class Division:
    """Which cases a tuning learns from, and which it scores on."""

    evaluation: EvalRequest
    """The evaluation of the scored cases."""
    training: dict[str, TrainingSet]
    """The cases to learn from, under each prompt."""
    cross_validated: bool
    """Whether the scored cases are also training cases. A LoRA cannot leave a case out, so it cannot run then."""
    description: str


class TuningCases:
    """A tuning's cases and its test file. Creating one refuses cases that could not be learnt or scored."""

    def __init__(self, request: TuneRequest) -> None:
        self.all = CaseSet(request)
        if self.all.answers.kind == "none":  # tuning needs answers, so a column such as `category` supplies them
            columns = list(map(column_key, next(self.all.under(next(iter(self.all.variants)))).item.columns))
            if len(found := [name for name in columns if name in LABEL_COLUMNS]) != 1:
                raise InputError("No column holds the expected answers. Name the right one.", field="expected")
            request = request.model_copy(update={"expected": found[0]})
            self.all = CaseSet(request)
        self._request = request
        self.answers, self.variants = self.all.answers, list(self.all.variants)
        if self.answers.kind == "free_text" and request.check_name == "auto":
            raise InputError(
                "The expected answers are free text, which no reply will match word for word. Choose a judge and its "
                "rubric as the check.",
                field="check",
            )
        self._cases = {variant: plain_cases(self.all, variant) for variant in self.variants}
        self._test = None
        cases = [case for case in self._cases[self.variants[0]] if case.expected is not None]
        if request.test:
            reader = CaseSet(self._evaluation(file=request.test, cases=None))
            self._test = _first_of_each([c for c in plain_cases(reader, self.variants[0]) if c.expected is not None])
            if not self._test:
                raise InputError(f"No case of {reader.name} has an expected answer. Add them.", field="test")
        tested = {_key(case) for case in self._test or ()}
        self._usable = [case for case in cases if _key(case) not in tested]
        self._also_tested = len(cases) - len(self._usable)
        self.distinct = _first_of_each(self._usable)
        self._refuse_if_too_few()

    def divide(self, hold_out: bool) -> Division:
        """Scores on the test file if there is one; else on held-out cases if asked to, and else on all of them."""
        request, size, taught = self._request, len(self.distinct), self._usable
        most = max(int(request.minutes * _SCORED_IN_A_MINUTE[bool(self.answers.labels)]), 2 * MIN_HELD_OUT)
        source, cross_validated = {}, False
        if self._test and request.test:
            source = {"file": request.test, "cases": None}
            # A classifier is fast enough to score every case. A language model that is too slow is dropped later.
            scored = self._fold(self._test, 1 if self.answers.labels else math.ceil(len(self._test) / most))
            sample = f"a sample of {len(scored):,} of " if len(scored) < len(self._test) else ""
            said = f"Scored on {sample}the {count(len(self._test), 'different case')} of {request.test.name}."
            if self._also_tested:
                said += f" Its duplicates of {count(self._also_tested, 'case')} were not learnt."
        elif size > MAX_CROSS_VALIDATED or (hold_out and size >= 2 * MIN_CASES):
            scored = self._fold(self.distinct, max(2, min(FOLDS, round(size / MIN_HELD_OUT)), math.ceil(size / most)))
            held_out = set(map(_key, scored))
            taught = [case for case in taught if _key(case) not in held_out]
            learnt = f"the methods learnt from the other {len(taught):,}"
            said = f"Scored on {count(len(scored), 'held-out case')}; {learnt}."
        else:
            scored, cross_validated = self.distinct, True
            each = f"each of the {size:,} cases was answered by a method that had not seen it"
            said = f"Scored by cross-validation: {each}."
        training = {
            variant: TrainingSet(request, variant, [cases[case.number] for case in taught], self.answers)
            for variant, cases in self._cases.items()
        }
        evaluation = self._evaluation(**source, only=tuple(case.number for case in scored))
        return Division(evaluation, training, cross_validated, said)

    def contradictions(self) -> list[Suspect]:
        """Returns the cases that expect another answer than an earlier duplicate of theirs."""
        firsts = {_key(case): case for case in self.distinct}
        pairs = ((case, firsts[_key(case)]) for case in self._usable)
        return [
            Suspect(case.id, input_text(case), as_text(case.expected), as_text(first.expected), None)
            for case, first in pairs
            if case.expected != first.expected and folded(case.expected) != folded(first.expected)
        ]

    def _fold(self, cases: list[Case], folds: int) -> list[Case]:
        strata = [folded(case.accepted[0]) if self.answers.labels else "" for case in cases]
        places = assign_folds([input_text(case) for case in cases], strata, folds)
        return [case for case, fold in zip(cases, places, strict=True) if fold == 0]

    def _evaluation(self, **changes: Any) -> EvalRequest:
        fields = {name: getattr(self._request, name) for name in EvalRequest.model_fields if name != "targets"}
        if self._request.check_name == "auto" or self._request.ranks:  # `auto` could choose another check for a subset
            fields |= {"check": "label" if self._request.ranks else self.all.check.name, "choices": ()}
        return EvalRequest(**fields | changes)

    def _refuse_if_too_few(self) -> None:
        size, besides = len(self.distinct), " that are not in the test file" if self._also_tested else ""
        if size < MIN_CASES:
            raise InputError(
                f"Tuning needs at least {MIN_CASES} different cases with an expected answer{besides}, and "
                f"{self.all.name} has {size}. Add more: about 10 for each label, or 100 to extract fields.",
                "too_few_cases",
            )
        counts = Counter(self.answers.label_of(case.accepted[0]) for case in self.distinct)
        if rare := [label for label in self.answers.labels if counts[label] < 2]:
            raise InputError(
                f"A label needs at least two different examples{besides}: one to learn from and one to score on. "
                f"{', '.join(repr(label[:40]) for label in rare[:5])} {'has' if len(rare) == 1 else 'have'} only "
                "one, or none. Add examples, correct the spelling, or remove those cases.",
                "rare_label",
            )
        if len(self.answers.counts) < 2:
            raise InputError("Every case expects the same answer. Add cases with other answers.", "too_few_cases")


def _first_of_each(cases: Sequence[Case]) -> list[Case]:
    """Leaves out later duplicates, which would count as independent evidence if they were scored."""
    firsts: dict[str, Case] = {}
    for case in cases:
        firsts.setdefault(_key(case), case)
    return list(firsts.values())


def _key(case: Case) -> str:
    return duplicate_key(input_text(case))
