"""A prompt set from a file or a list, read in the same way for every study."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.datasets.cells import normal, shortened
from tokenpace.engine.datasets.formats import InputFormat, Row, Rows, open_rows
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.layouts import CHAT_COLUMNS, to_item
from tokenpace.engine.datasets.pictures import PICTURE_COLUMNS


@dataclass
class PromptSurvey:
    """What one pass over a prompt set found."""

    total: int = 0
    chats: int = 0
    texts: int = 0
    replies: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    """In the order that they first appear in."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PromptSet:
    """Can be iterated more than once."""

    name: str
    rows: Rows
    column: str | None
    notes: list[str]

    def __iter__(self) -> Iterator[Item]:
        return map(self.item, self.rows())

    def item(self, row: Row) -> Item:
        if row.problem:
            return Item(row.line, prompt=shortened(row.value), problem=row.problem)
        return to_item(row.value, row.line, self.column)

    def survey(self) -> PromptSurvey:
        """Reads it all, so that a set that is ambiguous, or of no use, is refused before any work."""
        found, first_bad = PromptSurvey(), None
        sources, settings = dict[tuple[str, ...], None](), dict[str, None]()
        for item in self:
            found.total += 1
            found.replies += item.replies
            found.columns |= dict.fromkeys(item.columns)
            if item.problem:
                first_bad = first_bad or item
                continue
            found.chats += bool(item.messages)
            found.texts += not item.messages
            sources[item.sources] = None
            settings |= dict.fromkeys(item.settings)
        if not found.chats + found.texts:
            why = "Add some."
            if first_bad:
                why = f"Line {first_bad.line}: {first_bad.problem}" if first_bad.line else str(first_bad.problem)
            raise InputError(f"{self.name} has no usable prompts. {why}")
        found.notes = list(self.notes)
        guessed = [names for names in sources if not set(names) <= {"prompt", "body", *CHAT_COLUMNS}]
        if guessed and not self.column:
            named = ", or ".join(" and ".join(map(repr, names)) for names in guessed)
            found.notes.append(f"Prompts were read from the column {named}. --column chooses another.")
        if pictured := [name for name in found.columns if normal(name) in PICTURE_COLUMNS]:
            found.notes.append(f"The column {pictured[0]!r} is not shown to the model. Put pictures in `messages`.")
        if settings:
            found.notes.append(f"Rows that set their own {', '.join(settings)} use that, not the common setting.")
        return found


def read_items(
    prompts: Iterable[Any] | None,
    file: Path | None,
    column: str | None = None,
    max_bytes: int | None = None,
    file_format: InputFormat | None = None,
) -> PromptSet:
    """`max_bytes` bounds what a packed file may unpack to."""
    if file is not None:
        rows, notes = open_rows(file, file_format, column, max_bytes)
        return PromptSet(file.name, rows, column, notes)
    listed = [Row(None, prompt) for prompt in prompts or ()]
    if column and any(isinstance(row.value, str) for row in listed):
        raise InputError("Prompts that are plain text have no columns. Give a file, or leave the column out.")
    return PromptSet("The list", lambda: iter(listed), column, [])
