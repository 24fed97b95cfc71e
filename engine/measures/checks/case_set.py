"""Pairs an evaluation's cases with their check, and validates them all before any work."""

import os
import re
from collections import Counter
from dataclasses import dataclass, replace

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import SAMPLING_FIELDS
from tokenpace.engine.datasets.answers import LABEL_CHARACTERS, label_key, survey_answers
from tokenpace.engine.datasets.cases import Case, CaseReader, CaseSpec
from tokenpace.engine.datasets.cells import as_text, folded
from tokenpace.engine.datasets.items import MAX_CHOICES
from tokenpace.engine.measures.checks.registry import make_check

MAX_CONFUSION_LABELS = 20
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!)|Err:5\d\d")


@dataclass(frozen=True)
class Commonest:
    """The score of giving the commonest expected answer to every case."""

    answer: str
    passed: int
    total: int


class CaseSet(CaseReader):
    """The cases with their check. The constructor reads them under every template, and refuses a bad case."""

    def __init__(self, spec: CaseSpec) -> None:
        super().__init__(spec)
        first, *others = self.variants
        self.answers = survey_answers(self.under(first), spec.choices, bool(spec.tools))
        self.check = make_check(spec.check, self.answers)
        self.shared_start: dict[str, str] = {}
        """For each template, the text that all of its prompts begin with."""
        self.longest: dict[str, Case] = {}
        """For each template, the case with the longest prompt."""
        self._spellings: dict[str, str] = {}
        self._needs_common_choices = False
        constants = self._validate(first)
        self.count, self.checked = len(constants), sum(each is not None for each in constants)
        for variant in others:
            self._validate(variant)
        self._refuse_if_unusable()
        counts = Counter(answer for each in constants for answer in each or ())
        self.commonest = next((Commonest(*top, self.checked) for top in counts.most_common(1)), None)
        self.has_commonest = [bool(self.commonest and self.commonest.answer in (each or ())) for each in constants]
        expected = sorted(self._spellings.values(), key=folded)
        self.choices = spec.choices or tuple(expected)
        """The answers that `choice` ranks for a case that has no options of its own."""
        few = 2 <= len(expected) <= min(MAX_CONFUSION_LABELS, self.checked - 1) and self.answers.kind != "options"
        are_short = all(len(each) < LABEL_CHARACTERS for each in expected)
        self.labels = expected if few and are_short and self.check.has_labels else []
        """The labels of the confusion matrix. If this is empty, the report has no matrix."""
        if self._needs_common_choices and not 2 <= len(set(map(folded, self.choices))) <= MAX_CHOICES:
            raise InputError(
                f"The check 'choice' needs 2 to {MAX_CHOICES} answers to rank, not {len(self.choices):,}. "
                "List the answers, or give each row a column named choices.",
                field="choices",
            )

    def _refuse_if_unusable(self) -> None:
        spec = self.spec
        if not self.count:
            raise InputError(f"There are no cases in {self.name}. Add some.")
        is_gate = getattr(spec, "baseline", None) or getattr(spec, "min_accuracy", None) is not None
        if not self.checked and (spec.expected or spec.check_name != "auto" or is_gate):
            why = f"The column {spec.expected!r} is absent or empty" if spec.expected else "No column holds one"
            raise InputError(f"No case has an expected answer to check. {why}: name the right one.", field="expected")

    def _validate(self, variant: str) -> list[tuple[str, ...] | None]:
        """Validates every case under one template, and returns each one's passing answers, or `None` if unchecked."""
        constants, start, longest = list[tuple[str, ...] | None](), None, 0
        for case in self.under(variant):
            try:
                request = self.request(case.item)
                self._validate_request(case, request)
                constants.append(self._constants(case) if self.check.applies_to(case) else None)
            except InputError as error:
                raise self.at(case.item.line, case.number, error) from error
            text = request.conversation()[-1].content
            start = os.path.commonprefix([text if start is None else start, text])  # noqa: RUF071
            longest = max(longest, len(text))
            self.longest[variant] = max(self.longest.get(variant, case), case, key=lambda each: each.item.characters)
        # If all the prompts are the same, caching their shared prefix in advance would leave no prefill to time.
        self.shared_start[variant] = start if start and len(start) < longest else ""
        return constants

    def _constants(self, case: Case) -> tuple[str, ...]:
        """Returns the replies that would pass this case, for the count of the commonest answer."""
        is_literal = self.check.name in ("exact", "contains") or self.check.needs_judge
        if not is_literal and isinstance(case.expected, str) and _SPREADSHEET_ERROR.fullmatch(case.expected):
            raise InputError(f"The expected answer is a spreadsheet's error, {case.expected}. Repair its formula.")
        text = self.check.expected_text(case)
        if case.choices:  # guessing one answer throughout a multiple-choice test means one letter
            return (next((marker for marker, option in case.markers.items() if option == case.expected), text),)
        texts = [text]
        if self.check.takes_any_of and len(case.accepted) > 1:
            texts = [self.check.expected_text(replace(case, expected=each)) for each in case.accepted]
        return tuple(dict.fromkeys(self._spelling(case, text) for text in texts if text))

    def _spelling(self, case: Case, text: str) -> str:
        """Returns an answer as it was first spelled. Only the start of a long one is kept, so memory stays small."""
        if len(text) > LABEL_CHARACTERS and not self.spec.ranks:
            return self._spellings.setdefault(str(hash(folded(text))), f"{text[:LABEL_CHARACTERS]}… ({case.id})")
        return self._spellings.setdefault(label_key(text), text)

    def _validate_request(self, case: Case, request: Request) -> None:
        if self.check.name == "tool" and not request.tools:
            raise InputError("The check 'tool' needs tools. Give them for all cases, or in the row.", field="tools")
        if not self.spec.ranks:
            return
        self._needs_common_choices |= not case.choices
        if case.item.follow_ups or case.item.settings.keys() - {"seed", *SAMPLING_FIELDS, "max_tokens"}:
            raise InputError("The check 'choice' writes no reply, so it cannot obey the row's later turns or settings.")
        listed = set(map(folded, self.spec.choices))
        if listed and case.expected is not None and listed.isdisjoint(map(folded, case.accepted)):
            problem = f"The expected answer {as_text(case.expected)[:80]!r} is not among the listed ones. Add it."
            raise InputError(problem, field="choices")
