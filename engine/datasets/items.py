"""An `Item` is one entry of a prompt set, as every study takes it. `Options` holds a multiple-choice item's options."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.validation import one_as_tuple
from tokenpace.engine.datasets.cells import as_text, folded, is_blank, parse_cell, shortened

Prompts = Annotated[tuple[Any, ...], BeforeValidator(one_as_tuple)]

MAX_CHOICES = 200
_OPTION_COLUMNS = ("choices", "endings", "options")
READINGS = ("its label", "its text", "its letter", "its position from 0", "its position from 1")
"""The ways in which an expected answer can name an option. The first way that fits every row is used for the file."""


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    columns: tuple[str, ...]
    """The keys of the columns that hold the options."""
    labels: tuple[str, ...] = ()
    """The names that the file itself gives the options, as ARC does."""
    all_text: bool = True
    """Whether every option is a string. If so, an expected answer that is an integer means a position."""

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
        """Maps each of READINGS that fits an expected answer to the option that the answer then means."""
        size, wanted = len(self.texts), folded(expected)
        texts = () if type(expected) is int and self.all_text else self.texts
        names = (self.labels, texts, string.ascii_lowercase[:size], range(size), range(1, size + 1))
        places = ([folded(name) for name in each] for each in names)
        found = zip(READINGS, places, strict=True)
        return {reading: self.texts[each.index(wanted)] for reading, each in found if wanted in each}


def read_options(row: Mapping[str, Any]) -> Options | None:
    """Finds a row's options, as MMLU, ARC and HellaSwag lay them out. The row's keys must come from `column_key`."""
    columns, labels = tuple(name for name in _OPTION_COLUMNS if not is_blank(row.get(name)))[:1], []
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


@dataclass(frozen=True)
class Item:
    """A row that was read: it has a prompt, or messages, or a problem that says why it has neither."""

    line: int | None
    prompt: str | None = None
    messages: tuple[Message, ...] = ()
    problem: str | None = None
    problem_field: str | None = None
    """The field of the study's request that can solve the problem, such as `column`."""
    follow_ups: tuple[str, ...] = ()
    """The user's later turns. Each is sent after the model's reply to the one before."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    tool_use: Mapping[str, Any] = field(default_factory=dict)
    """The row's tools and tool choice, as fields of a request."""
    id: Any = None
    expected: Any = None
    expected_columns: tuple[str, ...] = ()
    """The keys of the columns that could hold the expected answer. The first of them was read."""
    options: Options | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The user's own row, with its names, values and types unchanged, but without a column of messages."""
    cells: Mapping[str, Any] = field(default_factory=dict)
    """The row as a prompt template sees it, by its columns' keys. It is empty if the row has a problem."""
    sources: tuple[str, ...] = ()
    """The keys of the columns that the prompt was made from."""

    @property
    def has_system(self) -> bool:
        return bool(self.messages) and self.messages[0].role == "system"

    @property
    def replies(self) -> int:
        return 1 + len(self.follow_ups)

    @property
    def characters(self) -> int:
        return len(self.prompt or "") + sum(message.characters for message in self.messages)

    @property
    def context(self) -> str:
        """Returns the last thing that the model is asked."""
        text = self.follow_ups[-1] if self.follow_ups else self.messages[-1].content if self.messages else self.prompt
        return shortened(text or "").encode(errors="replace").decode()  # a refused prompt is still written out

    def conversation(self) -> list[Message]:
        """Returns the messages that the first reply answers."""
        return list(self.messages) or [Message(role="user", content=self.context)]

    def settings_over(self, settings: Settings) -> Settings:
        return settings.replace(**self.settings) if self.settings else settings

    def request(self, settings: Settings, *, raw: bool = False, system: str | None = None, **fields: Any) -> Request:
        """Returns the request for the first reply. The row's own values win over those given for all rows."""
        if self.problem:
            raise InputError(self.problem, field=self.problem_field)
        return Request(
            prompt=self.prompt,
            messages=self.messages,
            system=None if self.has_system else system,
            raw=raw and not self.messages,
            settings=self.settings_over(settings),
            **fields | dict(self.tool_use),
        )

    def identity(self) -> Any:
        """Returns everything in the row that its replies depend on, as JSON, for use in cache keys."""
        asked = self.prompt or [message.model_dump(mode="json") for message in self.messages]
        more = [list(self.follow_ups), {**self.settings, **self.tool_use}]
        return [asked, *more] if any(more) else asked

    def place(self, number: int) -> str:
        return f"line {self.line}" if self.line else f"prompt {number}"
