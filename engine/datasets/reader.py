"""Reads a prompt set from a file or a list, in the same way for every study."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.datasets.cells import column_key, shortened
from tokenpace.engine.datasets.formats import InputFormat, Row, Rows, open_rows
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.layouts import CHAT_COLUMNS, Layout, to_item
from tokenpace.engine.datasets.pictures import Pictures
from tokenpace.engine.datasets.table import NoHeader
from tokenpace.engine.datasets.templates import PromptTemplate


@dataclass
class PromptSurvey:
    """What one pass over a prompt set found."""

    total: int = 0
    chats: int = 0
    texts: int = 0
    replies: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    """The names of the user's columns, in the order in which they first appear."""
    notes: list[Notice] = field(default_factory=list)


@dataclass(frozen=True)
class PromptSet:
    """The items of a file or a list. Each iteration reads them again, so that they are never all in memory."""

    name: str
    rows: Rows
    notes: list[Notice]
    layout: Layout
    pictures: Pictures

    def __iter__(self) -> Iterator[Item]:
        return map(self.item, self.rows())

    def item(self, row: Row) -> Item:
        if row.problem:
            return Item(row.line, prompt=shortened(row.value), problem=row.problem)
        item = to_item(row.value, row.line, self.layout)
        if not item.problem:
            cells = {column_key(name): cell for name, cell in item.columns.items()}
            try:
                item = self.pictures.added_to(item, cells | dict.fromkeys(item.expected_columns))
            except InputError as error:
                if self.pictures.folder is None:  # a visitor's file is refused whole, before the study opens it
                    raise InputError(f"Line {row.line}: {error}" if row.line else str(error)) from error
                item = replace(item, problem=f"{error} If the column 'image' is not for the model, rename it.")
        if row.original is None:
            return item
        return replace(item, columns={name: shortened(row.original[name]) for name in item.columns})

    def survey(self) -> PromptSurvey:
        """Reads every row, so that a set that is ambiguous or of no use is refused before any work."""
        found, first_bad = PromptSurvey(notes=list(self.notes)), None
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
            bad = first_bad or Item(None, problem="Add some.")
            why = f"Line {bad.line}: {bad.problem}" if bad.line else bad.problem
            raise InputError(f"{self.name} has no usable prompts. {why}", field=bad.problem_field)
        guessed = [names for names in sources if not set(names) <= {"prompt", "body", *CHAT_COLUMNS}]
        if guessed and not (self.layout.column or self.layout.template):
            named = ", or ".join(" and ".join(map(repr, names)) for names in guessed)
            text = f"Prompts were read from the column {named}."
            found.notes.append(Notice(text, "column_chosen", field="column", severity="info"))
        if settings:
            text = f"Rows that set their own {', '.join(settings)} use that, not the common setting."
            found.notes.append(Notice(text, "row_settings"))
        return found


def read_items(
    prompts: Iterable[Any] | None,
    file: Path | None,
    column: str | None = None,
    max_bytes: int | None = None,
    file_format: InputFormat | None = None,
    *,
    template: str | PromptTemplate | None = None,
    pictures: Pictures | None = None,
) -> PromptSet:
    """Opens a file or a list. `max_bytes` lowers the limit on what a compressed file may unpack to."""
    layout = Layout(column, PromptTemplate(template) if isinstance(template, str) else template)
    pictures = pictures or Pictures(file.parent if file else Path())
    if file is not None:
        is_text = file_format == "text" or ".txt" in map(str.lower, file.suffixes)
        heading = layout.template.variables[0] if layout.template and not is_text else column
        try:
            return PromptSet(file.name, *open_rows(file, file_format, heading, max_bytes), layout, pictures)
        except NoHeader as error:
            if not layout.template:
                raise
            problem = f"The prompt names {heading!r}, which is no column of {file.name}: {error.first_line}."
            raise InputError(f"{problem} Use a column's name, or add a header line.", field="prompts") from error
    listed = [Row(None, prompt) for prompt in prompts or ()]
    if column and any(isinstance(row.value, str) for row in listed):
        raise InputError("Prompts that are plain text have no columns. Give a file, or leave the column out.")
    return PromptSet("The list", lambda: iter(listed), [], layout, pictures)
