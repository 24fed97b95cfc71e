"""Checks that compare a reply's text with the expected answer."""

import math
import re
from dataclasses import replace

import regex  # type: ignore[import-untyped]

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.datasets.answers import Answers, label_key
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text, folded, normalise
from tokenpace.engine.datasets.numbers import expected_number, find_numbers, plain_maths
from tokenpace.engine.measures.checks.base import Check, ModelOutput, Score
from tokenpace.engine.measures.checks.label import SHORT_REPLY_WORDS, LabelCheck
from tokenpace.engine.measures.checks.mentions import Mention, conclusion, find_mentions, readable
from tokenpace.engine.measures.checks.number import NumberCheck

PATTERN_LIMIT_S = 1.0
_MAX_REPEATS = 1_000_000
_COPIED_CHARACTERS = 250
_HEDGE_BEFORE = re.compile(r"\w\W{0,3} or (?:maybe |perhaps )?[*\"']*\Z|(?:或者?|还是)\Z")
_HEDGE_AFTER = re.compile(r"[*\"']*(?:(?:, [\w ]{1,20})+,?)? or \S|或|还是")


class AnswerCheck(Check):
    """Looks for a short answer in a reply as a reader would, heeding "not", "or" and a stated conclusion."""

    description = "A reply passes if it gives the expected answer, alone or in a sentence."

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        text, accepted = readable(reply.text), list(map(as_text, case.accepted))
        if folded(text) in map(folded, accepted):
            return Score(True, text)
        # In extractive QA the passage contains the answer, so a model that copies the passage would pass every case.
        is_long = len(text.split()) > SHORT_REPLY_WORDS and not conclusion(text)
        if is_long and _words(text)[-_COPIED_CHARACTERS:] in _words(case.item.context):
            return Score(False, None, "no_answer", "The reply only repeats the prompt.")
        numeric = [each for each in case.accepted if expected_number(each)]
        as_number = numeric and NumberCheck("", "", self.answers).compare(replace(case, expected=numeric), reply)
        if as_number and (as_number.passed or len(numeric) == len(accepted)):
            return as_number
        spellings = {_essence(each): each for each in accepted if not expected_number(each)}
        mentions = find_mentions(text, spellings)
        if (stated := conclusion(text)) and mentions:
            mentions = find_mentions(stated, spellings)
        if not (meant := [each for each in mentions if not each.negated]):
            return Score.of(False, text, "The reply denies the expected answer." if mentions else "")
        if len({each.answer for each in meant}) == 1 and all(map(_is_hedged, meant)):
            return Score(False, text, "several", "The reply offers the expected answer only as one of several.")
        return Score(True, meant[0].answer)


def _words(text: str) -> str:
    return " ".join(folded(text).split())


def _essence(answer: str) -> str:
    """Drops a leading article and a final full stop, which do not make an answer different."""
    return re.sub(r"(?i)^(?:the|an?) (?=\w\w)|(?<=\w\w)[.。]$", "", answer.strip())


def _is_hedged(mention: Mention) -> bool:
    return bool(_HEDGE_BEFORE.search(mention.before) or _HEDGE_AFTER.match(mention.after))


class ExactCheck(Check):
    description = "A reply passes if it is the expected answer and nothing else, in any case."

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        if folded(reply.text) in map(folded, case.accepted):
            return Score(True, reply.text.strip())
        return _near_miss(self.answers, case, reply, Score.of(False, reply.text.strip()))


class ChoiceCheck(Check):
    """Scores the answer that `decoding/choice.py` ranked first, which stands in for a reply."""

    description = "The model writes nothing. A case passes if, of the listed answers, it finds the right one likeliest."

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        return Score.of(label_key(reply.text) in map(label_key, case.accepted), reply.text.strip())


def _near_miss(answers: Answers, case: Case, reply: ModelOutput, strict: Score) -> Score:
    """Explains why a reply failed a strict check, by scoring it again with the lenient default check."""
    kind = LabelCheck if answers.kind in ("labels", "options") else AnswerCheck
    lenient = kind("", "", answers).compare(case, reply)
    if lenient.passed:
        return replace(strict, failure="format", reason="The right answer is there, but not in the form required.")
    return replace(strict, failure=lenient.failure, reason=lenient.reason)


class ContainsCheck(Check):
    description = "A reply passes if it has the expected answer in it, as whole words or a whole number."

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        text, labels = readable(reply.text), case.choices or self.answers.labels
        mentions = find_mentions(text, {label: label for label in labels})
        named = {each.answer for each in mentions if not each.negated}
        if labels and named == set(labels):  # such a reply would pass every case
            return Score(False, text, "several", "The reply lists every label.")
        for expected in case.accepted:
            if label := self.answers.label_of(expected):  # the longest label wins, so "not spam" is not `spam`
                is_there = any(each.answer == label for each in mentions)
            elif number := expected_number(expected, self.answers.decimal_marks == {","}):
                is_there = any(map(number.equals, find_numbers(plain_maths(reply.text))))
            else:
                is_there = bool(find_mentions(text, {as_text(expected): ""}))
            if is_there:
                return Score(True, text)
        return Score.of(False, text)


class RegexCheck(Check):
    """Picks the answer out of a reply with the user's pattern, or else takes each expected answer as a pattern."""

    takes_argument = True

    def __init__(self, name: str, argument: str, answers: Answers) -> None:
        super().__init__(name, argument, answers)
        self._pattern, self.has_labels = compile_pattern(argument) if argument else None, bool(argument)
        self.description = (
            f"A reply passes if the pattern {argument} picks the expected answer out of it."
            if argument
            else "A reply passes if the expected answer, as a regular expression, is found in it."
        )

    def expected_text(self, case: Case) -> str:
        if not self._pattern:
            self._expected_patterns(case)
        return super().expected_text(case)

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        text = reply.text.strip()
        if not self._pattern:
            return Score.of(any(search(pattern, text) for pattern in self._expected_patterns(case)), text)
        found = search(self._pattern, reply.text)
        if (answer := found and found[1 if self._pattern.groups else 0]) is None:
            missing = Score(False, None, "no_answer", "The pattern is not found in the reply.")
            near = _near_miss(self.answers, case, reply, missing)
            return near if near.failure == "format" else missing
        return Score.of(folded(answer) in map(folded, case.accepted), answer)

    def _expected_patterns(self, case: Case) -> list[regex.Pattern[str]]:
        # In a table, a cell such as [1] is a set of characters and not a list.
        is_one = case.choices or (isinstance(case.expected, str) and not case.expected.startswith(('["', "['")))
        return [compile_pattern(as_text(each)) for each in ([case.expected] if is_one else case.accepted)]


def compile_pattern(source: str) -> regex.Pattern[str]:
    if math.prod(max(int(least[:12]), 1) for least in re.findall(r"\{(\d+)", source)) > _MAX_REPEATS:
        raise InputError(f"The pattern {source[:80]!r} repeats too much. Use smaller counts.")
    try:
        return regex.compile(source)
    except (regex.error, RecursionError, ValueError) as error:
        raise InputError(f"{source[:80]!r} is not a regular expression ({error}).") from error


def search(pattern: regex.Pattern[str], text: str) -> regex.Match[str] | None:
    """Searches the text as it was written and then normalised, within a time limit."""
    try:
        return pattern.search(text, timeout=PATTERN_LIMIT_S) or pattern.search(normalise(text), timeout=PATTERN_LIMIT_S)
    except TimeoutError as error:
        raise InputError(
            f"The pattern {pattern.pattern[:80]!r} took over {PATTERN_LIMIT_S:g} s. Simplify it."
        ) from error
