"""Finds where a reply names an answer as whole words, and whether the mention is negated."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import regex  # type: ignore[import-untyped]

from tokenpace.engine.datasets.cells import normalise

# Scripts that put no space between words, or that attach particles to them, have no word boundaries to look for.
_LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]]"
_MARKUP = r"""[\s*`"'(\[「“]*"""
_NEGATION_BEFORE = re.compile(
    r"(?:(?:\b(?:not|never|neither|nor|cannot|pas|nicht|keine?|no es|não é|(?:rather|other) than|instead of)|n't|\bno)"
    r"(?:[ *]+(?:an?|the|any|about|be|really|actually|very|exactly|quite|in|considered|related to|think|believe|say"
    r"|it's|it|this|that|is|un|une|ein|eine)\b)*[ *`\"'(]+|\bnon[- ]?|(?:不是|不属于|不|非)[“「\"]?)\Z",
    re.IGNORECASE,
)
_NEGATION_AFTER = re.compile(
    r"[*`\"')」]*(?: (?:is|would be) (?:wrong|incorrect|not (?:the |it\b|right|correct))"
    r"| isn't (?:the |it\b|right|correct)|\? No\b|(?:では|じゃ)(?:ない|ありません))",
    re.IGNORECASE,
)
_CONCLUSION = re.compile(
    rf"(?:\b(?:the|my|final|correct|right) answer(?: to [^.\n]{{1,40}}?)? (?:is|would be):?|\banswer\**:"
    rf"|^####(?= *\W?\d)|答案[是为:]|答え[は:])(?={_MARKUP}\S)",
    re.IGNORECASE | re.MULTILINE,
)
# "No" and "A" are answers, but the same letters in "no idea" and "A dog" are not.
_AFTER_NO = r"(?! (?!(?:it|i|he|she|they|we|you|that|this|there|the|because|or|and|is)\b)\p{L})"
_AFTER_ARTICLE = r"(?! (?!(?:is|because|or|and|would)\b)\p{Ll})"
_LONGEST_PATTERN = 500


@dataclass(frozen=True)
class Mention:
    """A place where a reply names one of the answers."""

    answer: str
    before: str
    """Up to 80 characters before the mention, in which to look for a negation or a lead-in."""
    after: str
    start: int
    end: int

    @property
    def negated(self) -> bool:
        return bool(_NEGATION_BEFORE.search(self.before) or _NEGATION_AFTER.match(self.after))


def readable(reply: str) -> str:
    """Normalises a reply, and takes out the Markdown that would join or split its words."""
    text = normalise(reply).replace("\\_", "_").strip()
    return re.sub(r"(?<!\w)(_{1,2})(?=[^\W_])([^\n]{1,200}?)(?<=[^\W_])\1(?!\w)", r"**\2**", text)


def conclusion(text: str) -> str | None:
    """Returns the line that follows the last "the answer is" or the like, if the text has one."""
    last = max((found.end() for found in _CONCLUSION.finditer(text)), default=None)
    return None if last is None else text[last:].lstrip("*: \n").partition("\n")[0]


def find_mentions(text: str, spellings: Mapping[str, str]) -> list[Mention]:
    """Returns the mentions in order. `spellings` maps each spelling to its answer, and the longest match wins."""
    spans = [(*span, answer) for spelling, answer in spellings.items() for span in _spans(text, spelling)]
    mentions, reached = [], 0
    for start, end, answer in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= reached:
            mentions.append(Mention(answer, text[max(0, start - 80) : start], text[end : end + 80], start, end))
            reached = end
    return mentions


def _spans(text: str, spelling: str) -> Iterable[tuple[int, int]]:
    if len(spelling) <= _LONGEST_PATTERN:
        return [found.span() for found in _pattern(spelling).finditer(text)]
    start = text.casefold().find(normalise(spelling).strip().casefold())
    return [(start, start + len(spelling))] if start >= 0 else []


@lru_cache(maxsize=1024)
def _pattern(spelling: str) -> regex.Pattern[str]:
    text = normalise(spelling).strip()
    if letter := re.fullmatch(r"\(?([A-Za-z])\)?", text):
        upper, lower = letter[1].upper(), letter[1].lower()
        capital = upper + _AFTER_ARTICLE * (upper in "AI")
        body = rf"(?-i:{capital}|(?<=^|[(:] ?|is ){lower}(?=[).]|$))(?!['-]|\.\p{{L}})"
        text = upper
    else:
        words = re.split(r"(?<=\w)[\s_-]+(?=\w)|\s+|(?<=\d)(?=[^\W\d])", text)
        body = r"[\s_-]*".join(map(regex.escape, words)) + _AFTER_NO * (text.casefold() == "no")
    left = rf"(?<!{_LETTER}|{_LETTER}(?<!non)['-]|\d[.,](?=\d))" if regex.match(_LETTER, text[:1], regex.V1) else ""
    right = rf"(?!{_LETTER}|'t\b|\+\+|#|(?<=\d)[.,]\d)" if regex.match(_LETTER, text[-1:], regex.V1) else ""
    return regex.compile(left + (body or "(?!)") + right, regex.V1 | regex.IGNORECASE)
