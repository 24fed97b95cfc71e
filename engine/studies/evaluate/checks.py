"""Whether a reply is right, by rules that need no second model."""

import json
import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import regex  # type: ignore[import-untyped]

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.datasets.cells import structured
from tokenpace.engine.datasets.messages import plain_calls, to_calls
from tokenpace.engine.studies.evaluate.spec import CHECKS, EvalRequest

log = logging.getLogger(__name__)

PATTERN_LIMIT_S = 1.0
_MAX_REPEATS = 1_000_000
_NUMBER = re.compile(r"(?:(?<![\w)])[-−][$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
_NOTHING = object()


@dataclass(frozen=True)
class Check:
    answer: Callable[[str], Any]
    """What a reply gives as its answer; None if it gives none."""
    wanted: Callable[[Any], Any]
    """The expected answer, made ready. It refuses one that no reply could match."""
    matches: Callable[[Any, Any], object]
    has_labels: bool = True
    """Whether the answer can be set beside the expected ones, in a confusion table."""
    of_calls: bool = False
    """It is given the reply's tool calls, as JSON, in place of its text."""

    def judge(self, reply: str, expected: Any) -> tuple[bool, str | None]:
        if (answer := self.answer(reply)) is None:
            return False, None
        return bool(self.matches(answer, self.wanted(expected))), as_text(answer)


def as_text(value: Any) -> str:
    return str(value) if isinstance(value, str | Decimal) else json.dumps(value, ensure_ascii=False, default=str)


def folded(value: Any) -> str:
    return as_text(value).strip().casefold()


def make_check(request: EvalRequest) -> Check:
    if callable(function := request.check):
        return Check(str, lambda expected: expected, _guarded(function), has_labels=False)
    name, colon, argument = request.check_name.partition(":")
    match name.strip().lower(), bool(colon):
        case "exact" | "choice", False:
            return Check(str.strip, _plain, _same)
        case "contains", False:
            return Check(str.strip, _plain, lambda answer, wanted: wanted in folded(answer))
        case "regex", False:
            return Check(str.strip, _pattern, lambda answer, wanted: _search(wanted, answer), has_labels=False)
        case "regex", True:
            pattern = _pattern(argument)
            return Check(lambda reply: _captured(pattern, reply), _plain, _same)
        case "number", False:
            return Check(_last_number, _one_number, Decimal.__eq__)
        case "tool", False:
            return Check(json.loads, _expected_calls, _same_calls, has_labels=False, of_calls=True)
        case "json", _:
            path = re.findall(r"[^.\[\]]+", argument.strip().removeprefix("$"))
            return Check(
                lambda reply: _in_reply(reply, path), lambda expected: _in_expected(expected, path), _same_json
            )
    raise InputError(f"There is no check {request.check_name[:80]!r}. Choose from {', '.join(CHECKS)}.")


def _guarded(function: Callable[[str, Any], object]) -> Callable[[str, Any], object]:
    def call(reply: str, expected: Any) -> object:
        try:
            return function(reply, expected)
        except Exception as error:
            raise InputError(f"The check's function failed ({brief(error)}).") from error

    return call


def _plain(expected: Any) -> str:
    if isinstance(expected, list | tuple | dict):
        raise InputError(
            "The expected answer is a list or an object. Give one text, or use the check json:PATH or tool."
        )
    return folded(expected)


def _same(answer: str, wanted: str) -> bool:
    return folded(answer) == wanted


def _pattern(expected: Any) -> regex.Pattern[str]:
    source = as_text(expected)
    if math.prod(max(int(least[:12]), 1) for least in re.findall(r"\{(\d+)", source)) > _MAX_REPEATS:
        raise InputError(f"The pattern {source[:80]!r} repeats too much. Use smaller counts.")
    try:
        return regex.compile(source)
    except (regex.error, RecursionError, ValueError) as error:
        raise InputError(f"{source[:80]!r} is not a regular expression ({error}).") from error


def _search(pattern: regex.Pattern[str], text: str) -> regex.Match[str] | None:
    try:
        return pattern.search(text, timeout=PATTERN_LIMIT_S)
    except TimeoutError as error:
        raise InputError(
            f"The pattern {pattern.pattern[:80]!r} took over {PATTERN_LIMIT_S:g} s. Simplify it."
        ) from error


def _captured(pattern: regex.Pattern[str], reply: str) -> str | None:
    found = _search(pattern, reply)
    return found[1 if pattern.groups else 0] if found else None


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(re.sub("[,$€£]", "", found).replace("−", "-")) for found in _NUMBER.findall(text)]


def _last_number(reply: str) -> Decimal | None:
    return next(reversed(_numbers(reply)), None)


def _one_number(expected: Any) -> Decimal:
    if isinstance(expected, int | float) and not isinstance(expected, bool):
        return Decimal(str(expected))
    found = _numbers(as_text(expected).rpartition("####")[2])  # GSM8K's answers end in "#### 18"
    if len(found) != 1:
        raise InputError(
            f"The expected answer {as_text(expected)[:80]!r} is not one number. Write it as 1234.5 or 1,234.5."
        )
    return found[0]


def _dig(value: Any, path: Sequence[str]) -> Any:
    for step in path:
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step in map(str, range(len(value))):
            value = value[int(step)]
        else:
            return _NOTHING
    return value


def _in_reply(reply: str, path: Sequence[str]) -> Any:
    """A fence or a sentence around the JSON does no harm."""
    start = re.search(r"[{\[]", reply)
    try:
        value = _dig(json.JSONDecoder().raw_decode(reply.strip() if start is None else reply[start.start() :])[0], path)
    except (ValueError, RecursionError):
        log.debug("A reply is not JSON", exc_info=True)
        return None
    return None if value is _NOTHING else "null" if value is None else value


def _in_expected(expected: Any, path: Sequence[str]) -> Any:
    """It is the value itself or, as in a fine-tuning file, a whole reply."""
    inner = _dig(whole := structured(expected), path)
    return whole if inner is _NOTHING else inner


def _same_json(answer: Any, wanted: Any) -> bool:
    if isinstance(answer, dict) and isinstance(wanted, dict):
        return answer.keys() == wanted.keys() and all(_same_json(answer[key], wanted[key]) for key in answer)
    if isinstance(answer, list) and isinstance(wanted, list):
        return len(answer) == len(wanted) and all(map(_same_json, answer, wanted))
    if type(answer) in (int, float) and _NUMBER.fullmatch(folded(wanted)):  # 3.0 is the 3 of a table's cell
        return Decimal(str(answer)) == _one_number(wanted)
    return folded(answer) == folded(wanted)


def _expected_calls(expected: Any) -> list[dict[str, Any]]:
    """A tool's name, which allows any arguments; one call or several; or `none`."""
    given = structured(expected)
    if isinstance(given, str):
        return [] if folded(given) == "none" else [{"name": to_calls({"name": given.strip()})[0].name}]
    calls = plain_calls(to_calls(given))
    if not all(isinstance(call["arguments"], dict) for call in calls):
        raise InputError("The arguments of an expected call must be a JSON object.")
    return calls


def _same_calls(made: list[dict[str, Any]], wanted: list[dict[str, Any]]) -> bool:
    """In any order."""
    left = list(made)
    for call in wanted:
        alike = (each for each in left if each["name"] == call["name"])
        if not (found := next((each for each in alike if _same_json(each, each | call)), None)):
            return False
        left.remove(found)
    return not left
