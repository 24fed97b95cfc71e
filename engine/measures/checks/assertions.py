"""The check for promptfoo's CSV files, in which each row has its own assertions, such as `icontains: hello`."""

import json
import re
from collections.abc import Callable

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text, column_key, normalise
from tokenpace.engine.measures.checks.base import Check, ModelOutput, Score
from tokenpace.engine.measures.checks.objects import json_values
from tokenpace.engine.measures.checks.text import compile_pattern, search


def _is_json(reply: str, _: str) -> bool:
    try:
        json.loads(reply)
    except (ValueError, RecursionError):
        return False
    return True


def _listed(value: str) -> list[str]:
    return [each.strip() for each in value.split(",") if each.strip()]


# Each assertion means the same as in promptfoo, where `contains` is case-sensitive and matches inside a word.
_ASSERTIONS: dict[str, Callable[[str, str], object]] = {
    "equals": lambda reply, value: reply == value,
    "starts-with": lambda reply, value: reply.startswith(value),
    "contains": lambda reply, value: value in reply,
    "icontains": lambda reply, value: value.casefold() in reply.casefold(),
    "contains-any": lambda reply, value: any(each in reply for each in _listed(value)),
    "contains-all": lambda reply, value: all(each in reply for each in _listed(value)),
    "icontains-any": lambda reply, value: any(each in reply.casefold() for each in _listed(value.casefold())),
    "icontains-all": lambda reply, value: all(each in reply.casefold() for each in _listed(value.casefold())),
    "regex": lambda reply, value: search(compile_pattern(value), reply),
    "is-json": _is_json,
    "contains-json": lambda reply, _: any(isinstance(each, dict | list) for each in json_values(reply)),
}
# Any other lower-case word before a colon is taken for an assertion too, so that none is mistaken for plain text.
_TYPED = re.compile(
    r"(not-)?((?:is|contains)-[a-z-]+(?=$)|[a-z][a-z-]*(?=(?:\([\d.]+\))?:)|[a-z-]+(?=\([\d.]+\)$))(?:\([\d.]+\))?:?(.*)",
    re.DOTALL,
)
_UNOBEYED_COLUMNS = ("__prefix", "__suffix", "__threshold", "__config")


class AssertionCheck(Check):
    description = "A reply passes if it meets all of its row's assertions."
    has_labels = takes_any_of = False

    def expected_text(self, case: Case) -> str:
        """Returns the text that the assertions ask for, which is the constant reply likeliest to pass them."""
        for name, cell in case.item.columns.items():
            if cell and column_key(name).startswith(_UNOBEYED_COLUMNS):
                raise InputError(f"promptfoo's column {name!r} cannot be obeyed here. Remove it.")
        self.compare(case, ModelOutput(""))
        return " ".join(value for negated, _, value in _assertions_of(case) if not negated).strip()

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        text = normalise(reply.text).strip()
        unmet = [
            f"{'not-' * negated}{kind}: {value}".rstrip(": ")
            for negated, kind, value in _assertions_of(case)
            if bool(_ASSERTIONS[kind](text, value if kind == "regex" else normalise(value))) == negated
        ]
        return Score.of(not unmet, text, f"The reply does not meet {'; '.join(unmet)[:200]}.")


def _assertions_of(case: Case) -> list[tuple[bool, str, str]]:
    """Returns for each of a case's assertions whether it is negated, its type, and its value."""
    assertions = []
    for cell in map(as_text, case.expected if isinstance(case.expected, list) else [case.expected]):
        negated, kind, value = False, "equals", cell.strip()
        if found := _TYPED.fullmatch(value):
            negated, kind, value = bool(found[1]), found[2], found[3].strip()
        if kind not in _ASSERTIONS or (kind.endswith("json") and value):
            raise InputError(
                f"The assertion {cell[:60]!r} is not one that Tokenpace has. Use one of {', '.join(_ASSERTIONS)}, "
                "or put equals: before plain text."
            )
        assertions.append((negated, kind, value))
    return assertions
