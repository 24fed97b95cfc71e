"""Finds the numbers in a text, however a person, a model or a spreadsheet wrote them."""

import logging
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import regex  # type: ignore[import-untyped]

from tokenpace.engine.datasets.cells import as_text, normalise

log = logging.getLogger(__name__)
logging.getLogger("pylatexenc").setLevel(logging.ERROR)  # it warns of every formula that was cut short

_SCALES: dict[str, Fraction | int] = {
    "%": Fraction(1, 100),
    "percent": Fraction(1, 100),
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
}
_SCALES |= {"万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_DIGITS = r"""(?:
      [1-9]\d{0,2}(?P<separator>[,.'\ ])\d{3}(?:(?P=separator)\d{3}){0,9}(?!\d)(?:(?!(?P=separator))[.,]\d{1,40})?
    | [1-9]\d?(?:,\d\d){1,9},\d{3}(?!\d)(?:\.\d{1,40})?     # Indian grouping
    | (?<!\d,)\d{1,40},\d{1,40}(?![\d,]*,\d)                # a decimal comma, but not the list 1,2,3
    | \d{1,100}(?:\.\d{1,40})?
    | (?<![\w.])\.\d{1,40}
)"""
_NUMBER = regex.compile(
    rf"""
    (?:(?<![\p{{Latin}}\d)%])(?P<minus>-\p{{Sc}}?|(?:minus|negative)\ )|[负負])?
    (?<![\p{{Latin}}\d^_]|\^[-(]|\d\.)                      # not the 2 of CO2, m^2 or version 1.0.2
    (?:(?:(?P<whole>\d{{1,9}})\ )?(?P<top>\d{{1,20}})\ ?/\ ?(?P<bottom>[1-9]\d{{0,20}})(?![.,/]?\d)
      | (?P<digits>{_DIGITS})
        (?:e(?P<exponent>[-+]?\d{{1,3}})|\ ?[x×*·]\ ?10\^\(?(?P<exponent>[-+]?\d{{1,3}})\)?|\^(?P<power>-?\d{{1,2}}))?
    )(?!\d)
    (?:\ ?(?P<scale>{"|".join(_SCALES)})(?!\p{{Latin}}))?
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_AROUND_A_NUMBER = regex.compile(r"[\s\p{Sc}+()*=.-]*")
_LATEX_CHARACTERS = 20_000


@dataclass(frozen=True)
class Number:
    value: Fraction
    unscaled: Fraction
    """The value without its percent sign or its word such as "million"."""
    start: int
    end: int
    decimal_mark: str = ""
    """The decimal separator, "," or ".". It is empty if the number does not show which, as in 12 or 1,234."""

    def equals(self, other: "Number") -> bool:
        """Returns whether a person would call the two equal: 25% is 0.25 or 25, and 0.33 will do for 1/3."""
        if self.value != self.unscaled and other.value != other.unscaled:
            return self.value == other.value
        return any(_close(a, b) for a in {self.value, self.unscaled} for b in {other.value, other.unscaled})


def plain_maths(text: str) -> str:
    """Rewrites LaTeX, superscripts and signs such as ½ as plain text, which is what `find_numbers` reads."""
    if re.search(r"\\[a-zA-Z,$%]|\{[,.]\}|\^\{", text):
        from pylatexenc.latex2text import LatexNodes2Text

        start, end = text[:-_LATEX_CHARACTERS], text[-_LATEX_CHARACTERS:]
        end = re.sub(r"(?<!\\)%", r"\\%", re.sub(r"(?<=\d)(?=\\frac)", " ", re.sub(r"\\[dt]frac", r"\\frac", end)))
        try:
            text = start + LatexNodes2Text().latex_to_text(end)
        except Exception:  # a model can write any nonsense, and the library has no error type of its own for it
            log.debug("A text is not LaTeX")
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^\g<0>", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    return normalise(text).replace("⁄", "/").replace("٫", ".").replace("٬", ",")


def find_numbers(text: str, decimal_comma: bool = False) -> list[Number]:
    """Returns the numbers of a plain text in order. `decimal_comma` settles what 1,234 and 1.234 mean."""
    return [_read(found, decimal_comma) for found in _NUMBER.finditer(text)]


def expected_number(expected: Any, decimal_comma: bool = False, with_words: bool = False) -> Number | None:
    """Reads an expected answer that is one number. `with_words` allows a unit or other words around it."""
    if isinstance(expected, bool | list | tuple | dict):
        return None
    _, worked, text = as_text(expected).rpartition("####")  # GSM8K's answers end in "#### 18"
    text = plain_maths(text).strip() if len(text) < 1000 else ""
    found = find_numbers(text, decimal_comma and isinstance(expected, str))
    if len(found) != 1:
        return None
    (number,) = found
    before, after = text[: number.start], text[number.end :]
    is_bare = bool(_AROUND_A_NUMBER.fullmatch(before + after))
    is_code = re.match(r"0\d", text)  # such as 007 or a postcode
    if not (with_words or worked or (is_bare and not is_code)):
        return None
    # Accountants write a negative amount as (12.25), 12.25- or -$ 12.25, and a whole (2) can be an option's label.
    if number.value > 0 and is_bare and ("-" in before + after or ("(" in before and ")" in after)):
        is_label = re.fullmatch(r"\(\d\)", text) and not with_words
        return None if is_label else Number(-number.value, -number.unscaled, 0, len(text), number.decimal_mark)
    return number


def _read(found: regex.Match[str], decimal_comma: bool) -> Number:
    mark = ""
    if digits := found["digits"]:
        marks = re.findall("[.,]", digits)
        if len(marks) > 1 and len(set(marks)) == 1:
            mark = "," if marks[0] == "." else "."
        elif marks and not re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
            mark = marks[-1]
        whole, _, decimals = digits.partition(mark or ("," if decimal_comma else "."))
        numerals = "".join(str(unicodedata.digit(each)) for each in whole + decimals if each.isdecimal())
        value = Fraction(int(numerals), 10 ** len(decimals)) * Fraction(10) ** int(found["exponent"] or 0)
        value = value ** int(found["power"] or 1) if value else value
    else:
        value = int(found["whole"] or 0) + Fraction(int(found["top"]), int(found["bottom"]))
    value = -value if found["minus"] is not None or found[0][0] in "负負" else value
    return Number(value * _SCALES.get((found["scale"] or "").lower(), 1), value, found.start(), found.end(), mark)


def _close(a: Fraction, b: Fraction) -> bool:
    if a.denominator == b.denominator == 1:
        return a == b
    for exact, written in ((a, b), (b, a)):
        never_ends = 10**60 % exact.denominator
        if never_ends and written and any(round(exact, places) == written for places in range(2, 17)):
            return True
    return abs(a - b) <= abs(a) / 10**15  # a spreadsheet saves 0.1 + 0.2 as 0.30000000000000004
