"""The options of a multiple-choice row, and the ways in which files point to the right one."""

import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.datasets.cells import as_text, folded, is_blank, parse_cell

MAX_CHOICES = 200
OPTION_COLUMNS = ("choices", "endings", "options")
READINGS = ("its label", "its text", "its letter", "its position from 0", "its position from 1")
"""The ways in which an expected answer can name an option. A file is read in the first that fits all of its rows."""


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    columns: tuple[str, ...]
    """The keys of the columns that hold the options."""
    labels: tuple[str, ...] = ()
    """The names that the file itself gives the options, as ARC does."""
    all_text: bool = True
    """No option is a JSON number, so an expected answer that is one must be a position."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns what stands before each option in a prompt: its own label, or else a letter or a number."""
        size = len(self.texts)
        return self.labels or tuple(string.ascii_uppercase[:size] if size <= 26 else map(str, range(1, size + 1)))

    def after(self, question: str) -> str:
        """Returns the question followed by the options, in the form that MMLU made usual."""
        lines = (f"{marker}. {text}" for marker, text in zip(self.markers, self.texts, strict=True))
        return "\n".join([question.rstrip(), *lines, "Answer:"])

    def named_by(self, expected: Any) -> dict[str, str]:
        """Returns the option that an expected answer stands for, under each of the readings that fits it."""
        size, wanted = len(self.texts), folded(expected)
        texts = () if type(expected) is int and self.all_text else self.texts
        names = (self.labels, texts, string.ascii_lowercase[:size], range(size), range(1, size + 1))
        places = ([folded(name) for name in each] for each in names)
        found = zip(READINGS, places, strict=True)
        return {reading: self.texts[each.index(wanted)] for reading, each in found if wanted in each}


def read_options(row: Mapping[str, Any]) -> Options | None:
    """Finds the options in a row whose keys are column keys, as MMLU, ARC and HellaSwag lay them out."""
    columns, labels = tuple(name for name in OPTION_COLUMNS if not is_blank(row.get(name)))[:1], []
    if columns:
        listed = parse_cell(row[columns[0]])
    elif row.keys() >= {"question", "a", "b", "c"}:
        columns = tuple(letter for letter in "abcdefghij" if not is_blank(row.get(letter)))
        listed, labels = [row[letter] for letter in columns], [letter.upper() for letter in columns]
    else:
        return None
    match listed:
        case str() if columns == ("choices",) and "|" in listed:
            listed = listed.split("|")
        case {"text": [*texts], "label": [*names]}:
            listed, labels = texts, names
        case {"text": [*texts]}:
            listed = texts
        case {}:
            listed, labels = list(listed.values()), list(listed)
        case [*entries] if all(isinstance(entry, Mapping) and "text" in entry for entry in entries):
            listed, labels = [entry["text"] for entry in entries], [entry.get("label") for entry in entries]
    if not isinstance(listed, list | tuple) or not listed or any(isinstance(each, Mapping) for each in listed):
        return None  # the column means something else
    if not 2 <= len(listed) <= MAX_CHOICES or any(map(is_blank, listed)):
        if columns == ("options",) and "question" not in row:
            return None
        raise InputError(
            f"The column {columns[0]!r} must list 2 to {MAX_CHOICES} options, none of them empty. "
            "If it holds something else, rename it."
        )
    has_labels = isinstance(labels, list) and len(labels) == len(listed) and not any(map(is_blank, labels))
    return Options(
        tuple(as_text(each).strip() for each in listed),
        columns,
        tuple(map(as_text, labels)) if has_labels else (),
        all(isinstance(each, str) for each in listed),
    )
