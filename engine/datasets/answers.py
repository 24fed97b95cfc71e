"""Works out from the expected answers what kind of task a set of cases is."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text, folded
from tokenpace.engine.datasets.items import MAX_CHOICES
from tokenpace.engine.datasets.layouts import ASSERTION_COLUMN, LABEL_COLUMNS
from tokenpace.engine.datasets.numbers import expected_number

TaskKind = Literal[
    "labels", "options", "numbers", "short_answers", "objects", "tool_calls", "assertions", "free_text", "none"
]
LABEL_CHARACTERS = 200
SHORT_ANSWER_WORDS = 12


@dataclass(frozen=True)
class Answers:
    """What the expected answers of a set of cases have in common."""

    kind: TaskKind
    labels: tuple[str, ...] = ()
    """The labels in alphabetical order, each as it was first spelled. It is empty unless the kind is `labels`."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """How many cases expect each answer. Answers with the same `label_key` count as one."""
    fields: tuple[str, ...] = ()
    """The keys of the expected objects, in the order in which they first appear."""
    decimal_marks: frozenset[str] = frozenset()
    """The decimal separators seen in the expected numbers: a point, a comma, or both."""

    def label_of(self, answer: Any) -> str | None:
        """Returns the label that an answer matches, as `labels` spells it: "bug." gives "Bug"."""
        return self._by_key.get(label_key(answer))

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {label_key(label): label for label in self.labels}


def label_key(label: Any) -> str:
    """Returns the form in which labels are compared, so that "Bug", "bug" and "bug." are one label."""
    return folded(label).rstrip(".。") or folded(label)


def survey_answers(cases: Iterable[Case], listed: Iterable[str] = (), has_tools: bool = False) -> Answers:
    """Works out the kind of task in one pass over the cases. `listed` holds any labels that the user named."""
    spellings = {label_key(label): label for label in listed}
    named_as_labels = bool(spellings)
    counts, shapes, fields, marks = Counter[str](), Counter[str](), dict[str, None](), set[str]()
    for case in cases:
        if case.expected is None:
            continue
        shapes[shape := _shape(case, has_tools)] += 1
        first = case.accepted[0]
        text = as_text(first).strip()[:LABEL_CHARACTERS]
        counts[spellings.setdefault(label_key(text), text)] += 1
        named_as_labels |= case.expected_column in LABEL_COLUMNS
        if shape == "objects" and isinstance(first, Mapping):
            fields |= dict.fromkeys(map(str, first))
        elif isinstance(first, str) and (number := expected_number(first, with_words=True)):
            marks.add(number.decimal_mark)
    kind = _kind(shapes, len(spellings), named_as_labels)
    labels = tuple(sorted(spellings.values(), key=folded)) if kind == "labels" else ()
    return Answers(kind, labels, dict(counts), tuple(fields), frozenset(marks - {""}))


def _shape(case: Case, has_tools: bool) -> str:
    """Returns the kind of task that one case's expected answer suggests."""
    first = case.accepted[0]
    if case.expected_column.startswith(ASSERTION_COLUMN):
        return "assertions"
    if case.choices:
        return "options"
    if tools := case.item.tool_use.get("tools") or has_tools:
        one = first[0] if isinstance(first, list | tuple) and first else first
        names = {tool["name"] for tool in tools} if isinstance(tools, list) else None
        is_name = isinstance(one, str) and (one in names if names else re.fullmatch(r"[\w.:-]+", one))
        if is_name or one == [] or (isinstance(one, Mapping) and one.keys() & {"name", "function"}):
            return "tool_calls"
    if isinstance(first, Mapping | list | tuple):
        return "objects"
    if number := expected_number(first):
        return "whole_numbers" if number.value.denominator == 1 and len(as_text(first)) < 4 else "numbers"
    text = as_text(first)
    return "free_text" if len(text) >= LABEL_CHARACTERS or len(text.split()) > SHORT_ANSWER_WORDS else "short_answers"


def _kind(shapes: Counter[str], distinct: int, named_as_labels: bool) -> TaskKind:
    """Returns the kind of the whole set, from how many cases have each shape and how many answers differ."""
    total, numbers = shapes.total(), shapes["numbers"] + shapes["whole_numbers"]
    if not total:
        return "none"
    decisive: tuple[TaskKind, ...] = ("assertions", "tool_calls", "options")
    if kind := next((kind for kind in decisive if shapes[kind]), None):
        return kind
    if 2 * shapes["objects"] >= total:
        return "objects"
    if 2 <= distinct <= MAX_CHOICES and not shapes["free_text"] + shapes["objects"] + shapes["numbers"]:
        # Results of simple arithmetic repeat too, so numbers must repeat more often than words to count as labels.
        repeats = 8 if numbers == total else 2
        if named_as_labels or total >= repeats * distinct:
            return "labels"
    if numbers == total:
        return "numbers"
    return "free_text" if 2 * shapes["free_text"] > total else "short_answers"
