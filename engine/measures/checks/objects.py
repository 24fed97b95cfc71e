"""Checks for replies that are data: JSON, and tool calls."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.datasets.answers import Answers
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text, folded, is_blank, parse_cell
from tokenpace.engine.datasets.messages import plain_calls, to_calls
from tokenpace.engine.datasets.numbers import expected_number
from tokenpace.engine.measures.checks.base import Check, ModelOutput, Score

_ABSENT = object()
_MAX_DEPTH = 50


class JsonCheck(Check):
    """Compares every field of a reply's JSON, or the value at a path. A null is the same as a field left out."""

    wants = "JSON"
    takes_argument = True

    def __init__(self, name: str, argument: str, answers: Answers) -> None:
        super().__init__(name, argument, answers)
        self.argument = argument = argument.strip()
        self._path = re.findall(r"[^.\[\]]+", argument.removeprefix("$"))
        self.has_labels = self.takes_any_of = bool(self._path)
        self.description = (
            f"A reply passes if its JSON has the expected value at {argument}."
            if self._path
            else "A reply passes if its JSON has every expected field right, and invents none."
        )

    def expected_text(self, case: Case) -> str:
        wanted = self._wanted(case)
        if not self._path and isinstance(wanted, str) and wanted.lstrip().startswith("{"):
            raise InputError(f"The expected answer {wanted[:80]!r} is not valid JSON. Repair it.")
        return as_text(wanted).strip()

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        wanted, documents = self._wanted(case), list(json_values(reply.text))
        if self._path:
            found = [value for each in documents if (value := _at(each, self._path)) is not _ABSENT]
            found = found or [None for each in documents if isinstance(each, dict) and wanted is None]
        else:
            found = [each for each in documents if isinstance(each, dict) == isinstance(wanted, dict)] or documents
        given = found[0] if found else None
        fields = _compared_fields(given, wanted)
        if not found:
            reason = f"The reply's JSON has no {self.argument}." if documents else "The reply has no valid JSON."
            return Score(False, None, "no_answer", reason, fields)
        if faulty := [name for name in fields if fields[name] != ["right"]]:
            return Score(False, as_text(given), "wrong", f"These fields differ: {', '.join(faulty)[:200]}.", fields)
        if isinstance(wanted, dict):
            is_object = isinstance(given, dict)
            return Score(is_object, as_text(given), None if is_object else "wrong", fields=fields)
        any_of = self._path and isinstance(wanted, list) and not isinstance(given, list)
        accepted = [*(wanted if any_of else [wanted]), *(case.accepted if case.choices else ())]
        return Score.of(any(_same_value(given, each) for each in accepted), as_text(given))

    def _wanted(self, case: Case) -> Any:
        """Returns the expected value. A case gives either the value at the path, or the whole JSON that holds it."""
        whole = parse_cell(case.expected)
        if isinstance(whole, str) and whole.lstrip().startswith("```"):
            whole = next(json_values(whole), whole)
        if (inner := _at(whole, self._path)) is not _ABSENT:
            return None if inner == "null" else inner
        leaves_it_out = isinstance(whole, dict) and self._path[0] in self.answers.fields
        return None if leaves_it_out or whole == "null" else whole


def json_values(text: str) -> Iterator[Any]:
    """Yields the JSON values in a text, those in code fences first. Brackets that are not JSON are passed over."""
    decoder = json.JSONDecoder(strict=False)
    for part in (*re.findall(r"```\w*\s*(.*?)```", text, re.DOTALL), text):
        part, at = part.strip(), 0
        while at < len(part):
            try:
                value, end = decoder.raw_decode(part, at)
                if (isinstance(value, dict | list) or (at, end) == (0, len(part))) and _is_shallow(value):
                    yield value
            except json.JSONDecodeError as error:
                end = max(error.pos, at + 1)  # an object inside damaged JSON is not the reply's answer
            except (ValueError, RecursionError):
                break
            at = found.start() if (found := re.compile(r"[{\[]").search(part, end)) else len(part)


def _is_shallow(value: Any, depth: int = 0) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < _MAX_DEPTH and all(_is_shallow(each, depth + 1) for each in inner)


def _at(value: Any, path: Sequence[str]) -> Any:
    for step in path:
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step in map(str, range(len(value))):
            value = value[int(step)]
        else:
            return _ABSENT
    return value


def _filled_fields(value: Any, prefix: str = "") -> dict[str, Any]:
    """Returns an object's non-empty fields. Nested fields get dotted names, such as `address.city`."""
    fields: dict[str, Any] = {}
    for name, inner in value.items() if isinstance(value, Mapping) else ():
        if isinstance(inner, Mapping):
            fields |= _filled_fields(inner, f"{prefix}{name}.")
        elif not is_blank(inner) and inner != []:
            fields[f"{prefix}{name}"] = inner
    return fields


def _compared_fields(given: Any, wanted: Any) -> dict[str, list[str]]:
    has, needs, fields = _filled_fields(given), _filled_fields(wanted), {}
    for name in needs | has:
        is_right = name in has and name in needs and _same_value(has[name], needs[name])
        fields[name] = ["right"] if is_right else ["extra"] * (name in has) + ["missed"] * (name in needs)
    return fields


def _same_value(given: Any, wanted: Any) -> bool:
    """Compares two values loosely: letter case is ignored, and the number 3.0 equals the text "3"."""
    if isinstance(given, Mapping) and isinstance(wanted, Mapping):
        return all(counted == ["right"] for counted in _compared_fields(given, wanted).values())
    if isinstance(given, list | tuple) and isinstance(wanted, list | tuple):
        return len(given) == len(wanted) and all(map(_same_value, given, wanted))
    if is_blank(given) or is_blank(wanted):
        return is_blank(given) and is_blank(wanted)
    if {type(given), type(wanted)} & {int, float} and (a := expected_number(given)) and (b := expected_number(wanted)):
        return a.value == b.value
    return folded(given) == folded(wanted)


class ToolCheck(Check):
    description = "A reply passes if it makes the expected tool calls, with the same arguments, and no others."
    wants = "a tool call"
    has_labels = takes_any_of = False

    def expected_text(self, case: Case) -> str:
        return as_text(_expected_calls(case.expected))

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        wanted, left = _expected_calls(case.expected), list(reply.tool_calls)
        answer = as_text(left)
        if wanted and not left:
            return Score(False, answer, "no_answer", "The reply calls no tool.")
        for call in sorted(wanted, key=lambda call: "arguments" not in call):
            named = [each for each in left if each["name"] == call["name"]]
            alike = [each for each in named if _identical(each["arguments"], call.get("arguments", each["arguments"]))]
            if not alike:
                problem = "is called with other arguments" if named else "is not called"
                return Score.of(False, answer, f"The tool {call['name']} {problem}.")
            left.remove(alike[0])
        return Score.of(not left, answer, "The reply makes a call that is not expected.")

    def score(self, case: Case, reply: ModelOutput) -> Score:
        score = super().score(case, reply)
        if score.passed and reply.cut and not reply.tool_calls:  # the model may have been about to call a tool
            return Score(False, score.answer, "cut", "The reply was cut at the length limit.")
        return score


def _expected_calls(expected: Any) -> list[dict[str, Any]]:
    """Reads `none`, or one or more calls. A call that is only a tool's name allows any arguments."""
    given, calls = parse_cell(expected), []
    for each in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(each, str):
            calls += plain_calls(to_calls(each))
        elif folded(each) != "none":
            calls.append({"name": to_calls({"name": each.strip()})[0].name})
    if not all(isinstance(call.get("arguments", {}), dict) for call in calls):
        raise InputError("The arguments of an expected call must be a JSON object.")
    return calls


def _identical(given: Any, wanted: Any) -> bool:
    """Compares two values as the tool would see them: types and case count, though 3.0 is 3."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_identical(given[name], wanted[name]) for name in given)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_identical, given, wanted))
    if isinstance(given, str) and isinstance(wanted, str):
        return unicodedata.normalize("NFC", given) == unicodedata.normalize("NFC", wanted)
    return isinstance(given, bool) == isinstance(wanted, bool) and given == wanted
