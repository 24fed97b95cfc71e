"""The check for a reply whose answer is a number."""

import re
from collections.abc import Sequence

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.datasets.numbers import Number, expected_number, find_numbers, plain_maths
from tokenpace.engine.measures.checks.base import Check, ModelOutput, Score
from tokenpace.engine.measures.checks.mentions import Mention, conclusion

_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*+)\}")
_LIST_MARKER = re.compile(r"^ *(?:\d{1,2}[.)]|-|step \d+[.:]) +(?=\D)|\[\d+\]", re.IGNORECASE | re.MULTILINE)
_SENTENCE_END = re.compile(r"[.!?]\s|[\n。]")
_ASIDE = re.compile(r"(?<=\S) \([^()]*\)|(?<=\d) out of \d+")


class NumberCheck(Check):
    description = "A reply passes if the number that it gives as its answer is the expected one."
    wants = "a number"

    def expected_text(self, case: Case) -> str:
        super().expected_text(case)
        value = self._expected_numbers(case)[0].value
        return str(value) if value.denominator == 1 else f"{float(value):.12g}"

    def _expected_numbers(self, case: Case) -> list[Number]:
        numbers, marks = [], self.answers.decimal_marks
        for expected in [case.expected] if case.choices else case.accepted:
            shown = repr(as_text(expected)[:80])
            if not (number := expected_number(expected, marks == {","}, with_words=True)):
                raise InputError(f"The expected answer {shown} is not one number. Write it as 1234.5.")
            if len(marks) > 1 and number.value != (expected_number(expected, True, True) or number).value:
                raise InputError(
                    f"The expected answer {shown} can be read in two ways, since the file has both decimal points "
                    "and decimal commas. Use only one of them."
                )
            numbers.append(number)
        return numbers

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        wanted, question = self._expected_numbers(case), case.item.context[-2000:]
        # A model may write its numbers in English even where the file has decimal commas.
        for decimal_comma in (False, True) if "," in self.answers.decimal_marks else (False,):
            text, given = _final_numbers(reply.text, question, decimal_comma)
            if not given:
                return Score(False, None, "no_answer", "The reply has no number.")
            answer = text[given[0].start : given[-1].end]
            if all(any(each.equals(right) for right in wanted) for each in given):
                return Score(True, answer)
        if len(given) > 1:
            return Score(False, answer, "several", "The reply gives more than one number as its answer.")
        return Score.of(False, answer)


def _final_numbers(reply: str, question: str, decimal_comma: bool = False) -> tuple[str, list[Number]]:
    """Returns the part of a reply that holds its answer, and the number there; or both numbers of "4 or 5"."""
    whole = _LIST_MARKER.sub("", plain_maths(reply)).strip()
    first_line = whole.partition("\n")[0]
    boxed = [plain_maths(each) for each in _BOXED.findall(reply)[-1:]]
    stated = [_SENTENCE_END.split(line)[0] for line in [conclusion(whole)] if line]
    alone = [first_line] if expected_number(first_line) else []
    sentences = _SENTENCE_END.split(whole)[::-1]
    for text in (*boxed, *stated, *alone, *(_ASIDE.sub("", each) for each in sentences), *sentences):
        if numbers := _meant_numbers(text, decimal_comma):
            return text, _with_rivals(text, numbers, _pick(text, numbers, question, text in stated))
    text = _in_digits(conclusion(whole) or whole)
    numbers = _meant_numbers(text, decimal_comma)
    return text, _with_rivals(text, numbers, _pick(text, numbers, question, False)) if numbers else []


def _meant_numbers(text: str, decimal_comma: bool) -> list[Number]:
    def is_denied(number: Number) -> bool:
        before, after = text[max(0, number.start - 80) : number.start], text[number.end : number.end + 80]
        return Mention("", before, after, number.start, number.end).negated

    return [number for number in find_numbers(text, decimal_comma) if not is_denied(number)]


def _pick(text: str, numbers: Sequence[Number], question: str, is_stated: bool) -> Number:
    """Chooses among a sentence's numbers. In "There are 180 minutes in 3 hours", the 3 only repeats the question."""
    if len(numbers) == 1:
        return numbers[0]
    is_sum = re.match(r"\s*[-+*/×x÷=]\s*[\d($]", text[numbers[0].end :])
    if is_stated and not is_sum:
        return numbers[0]
    if bold := [each for each in numbers if text[: each.start].count("**") % 2]:
        numbers = bold
    if "=" in text and (results := [each for each in numbers if each.start > text.rfind("=")]):
        return results[0]
    asked = {each.value for each in find_numbers(_in_digits(plain_maths(question)))}
    return ([each for each in numbers if each.value not in asked] or numbers)[-1]


def _with_rivals(text: str, numbers: Sequence[Number], picked: Number) -> list[Number]:
    def is_rival(other: Number) -> bool:
        between = text[min(other.end, picked.end) : max(other.start, picked.start)]
        return other is picked or bool(re.fullmatch(r",? (?:or|or maybe|to) \W?|-", between))

    return list(filter(is_rival, numbers))


def _in_digits(text: str) -> str:
    """Rewrites English number words as digits, except the "one" of "no one" or "this one"."""
    from text_to_num import alpha2digit

    pronoun = r"(?i)\b(?:no|this|that|which|the|each|any|every) one\b(?! hundred| thousand)|\bone of\b"
    return alpha2digit(re.sub(pronoun, "it", text[-2000:]), "en", 0)
