"""Reads the prompts of a file or a list, in the same way for every study. Memory does not grow with the file."""

import itertools
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import TextFile, open_bytes
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.units import format_size
from tokenpace.engine.datasets.cells import column_key, shortened
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.layouts import CHAT_COLUMNS, PROMPT_COLUMNS, Layout, to_item
from tokenpace.engine.datasets.messages import Pictures, is_message
from tokenpace.engine.datasets.table import LONGEST_LINE, NoHeader, Row, csv_table, reading, workbook_table
from tokenpace.engine.datasets.templates import PromptTemplate

InputFormat = Literal["text", "jsonl", "csv", "xlsx", "parquet"]
MAX_UNPACKED_BYTES = 250_000_000
"""A workbook or a gzip file may unpack to this much. A workbook's texts are all held in memory."""
_FORMATS: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
}
_UNREAD = (".xls", ".ods", ".numbers", ".docx", ".pdf", ".rtf", ".zip", ".tar", ".bz2", ".xz", ".zst", ".arrow")
_INVISIBLE = "\ufeff\u200b\x1a"  # concatenated files, text pasted from the web, and DOS leave these behind


@dataclass
class PromptSurvey:
    """What one pass over a prompt set found."""

    total: int = 0
    chats: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    """The names of the user's columns, in the order in which they first appear."""
    notes: list[Notice] = field(default_factory=list)


@dataclass(frozen=True)
class PromptSet:
    """The items of a file or a list. Each iteration reads them again, so that they are never all in memory."""

    name: str
    rows: Callable[[], Iterable[Row]]
    notes: list[Notice]
    """The notices about the file. The list is complete only once the whole file has been read."""
    layout: Layout
    pictures: Pictures

    def __iter__(self) -> Iterator[Item]:
        return (row.value if isinstance(row.value, Item) else self._item(row) for row in self.rows())

    def _item(self, row: Row) -> Item:
        item = to_item(row.value, row.line, self.layout)
        try:
            item = item if item.problem else self.pictures.added_to(item)
        except InputError as error:
            if self.pictures.folder is None:  # a visitor's file is refused whole, before the study opens it
                raise InputError(f"Line {row.line}: {error}" if row.line else str(error)) from error
            item = replace(item, problem=f"{error} If the column 'image' is not for the model, rename it.")
        if row.original:
            item = replace(item, columns={name: shortened(row.original[name]) for name in item.columns})
        return item

    def survey(self) -> PromptSurvey:
        """Reads every row, so that a set that is ambiguous or of no use is refused before any work."""
        found, first_bad = PromptSurvey(), None
        sources, settings = dict[tuple[str, ...], None](), dict[str, None]()
        for item in self:
            found.total += 1
            found.columns |= dict.fromkeys(item.columns)
            if item.problem:
                first_bad = first_bad or item
                continue
            found.chats += bool(item.messages)
            sources[item.sources] = None
            settings |= dict.fromkeys(item.settings)
        if not sources:
            bad = first_bad or Item(None, problem="Add some.")
            why = f"Line {bad.line}: {bad.problem}" if bad.line else bad.problem
            raise InputError(f"{self.name} has no usable prompts. {why}", field=bad.problem_field)
        found.notes += self.notes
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
    notes: list[Notice] = []
    if file is None:
        listed = [Row(None, prompt) for prompt in prompts or ()]
        if column and any(isinstance(row.value, str) for row in listed):
            raise InputError("Prompts that are plain text have no columns. Give a file, or leave the column out.")
        return PromptSet("The list", lambda: listed, notes, layout, pictures)
    is_text = file_format == "text" or ".txt" in map(str.lower, file.suffixes)
    heading = layout.template.variables[0] if layout.template and not is_text else column
    try:
        return PromptSet(file.name, _open_rows(file, file_format, heading, max_bytes, notes), notes, layout, pictures)
    except NoHeader as error:
        if not layout.template:
            raise
        problem = f"The prompt names {heading!r}, which is no column of {file.name}: line {error.line} has"
        advice = "Use a column's name, or add a header line."
        raise InputError(f"{problem} {error.found!r}. {advice}", field="prompts") from error


def _open_rows(
    path: Path, file_format: InputFormat | None, column: str | None, max_bytes: int | None, notes: list[Notice]
) -> Callable[[], Iterator[Row]]:
    """Returns a function that reads the file's rows. A table's header must name `column`."""
    packed = path.suffix.lower() == ".gz"
    suffix = Path(path.stem if packed else path.name).suffix.lower()
    file_format = file_format or _FORMATS.get(suffix, "csv" if column else "text")
    if suffix in _UNREAD or (packed and file_format in ("xlsx", "parquet")):
        raise InputError(f"{path.name} is not a text file. Save it as CSV, JSONL, plain text, .xlsx or Parquet.")
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if file_format == "xlsx":
        with reading(path, "a workbook"), zipfile.ZipFile(path) as archive:
            _check_size(path, sum(part.file_size for part in archive.infolist()), max_bytes, "Save it as CSV.")
        return workbook_table(path, column, notes).rows
    if file_format == "parquet":
        return lambda: _parquet_rows(path, max_bytes)
    if packed:
        with open_bytes(path) as unpacked:
            _check_size(path, unpacked.seek((max_bytes or MAX_UNPACKED_BYTES) + 1), max_bytes, "Unpack it first.")
    file = TextFile(path)
    notes += file.notes
    if file_format == "jsonl":
        return lambda: _json_rows(file, column)
    if file_format == "csv":
        return csv_table(file, column, notes).rows
    if column:
        raise InputError(f"{path.name} is read as plain text, which has no columns. Leave the column out.")
    return lambda: _text_rows(file)


def _check_size(path: Path, size: int, max_bytes: int | None, way_out: str) -> None:
    if size > (limit := max_bytes or MAX_UNPACKED_BYTES):
        advice = "Keep fewer rows." if max_bytes else way_out
        raise InputError(f"Unpacked, {path.name} is over the limit of {format_size(limit)}. {advice}", "too_large")


def _text_rows(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.line_starts(LONGEST_LINE), 1):
        if text := line.strip().strip(_INVISIBLE).strip():
            yield Row(number, text)


def _json_rows(file: TextFile, column: str | None) -> Iterator[Row]:
    values = file.json_values()
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and (wrapped := _wrapped_rows(head[0].value, column, file.path.name)) is not None:
        yield from (Row(None, row) for row in wrapped)
        return
    # A list is one chat if it holds messages, and otherwise it is a list of rows.
    for chat, group in itertools.groupby(itertools.chain(head, values), lambda v: is_message(v.value) and v.list_line):
        if chat:
            yield Row(chat, [message.value for message in group])
            continue
        for each in group:
            if each.fatal:
                raise InputError(f"{file.path.name}, line {each.line}: {each.problem}. Repair it.")
            line = None if each.list_line == each.line == 1 else each.line
            problem = f"Not valid JSON: {each.problem}. Write one object per line."
            yield Row(line, Item(line, prompt=shortened(each.value), problem=problem) if each.problem else each.value)


def _wrapped_rows(document: Any, column: str | None, file_name: str) -> list[Any] | None:
    """Returns the rows nested in a file that is one JSON object, as in BIG-Bench Hard and SQuAD, or else None."""
    if not isinstance(document, dict) or {column_key(column), *PROMPT_COLUMNS} & set(map(column_key, document)):
        return None
    lists = {name: rows for name, rows in document.items() if isinstance(rows, list) and _are_rows(rows)}
    if len(lists) > 1:
        raise InputError(f"{file_name} has rows under {' and '.join(map(repr, lists))}. Keep one of those lists.")
    rows = next(iter(lists.values()), None)
    if rows and all(_are_rows(row.get("paragraphs")) for row in rows):
        paragraphs = (each for row in rows for each in row["paragraphs"] if _are_rows(each.get("qas")))
        return [{"context": each.get("context"), **asked} for each in paragraphs for asked in each["qas"]]
    return rows


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and {isinstance(row, dict) and not is_message(row) for row in value} == {True}


def _parquet_rows(path: Path, max_bytes: int | None) -> Iterator[Row]:
    from pyarrow import parquet

    with reading(path, "Parquet"), parquet.ParquetFile(path) as file:
        if max_bytes:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _check_size(path, sum(group.total_byte_size for group in groups), max_bytes, "")
        rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            value = to_jsonable_python(row, bytes_mode="base64", inf_nan_mode="null", fallback=str)
            typed = {name: cell for name, cell in row.items() if isinstance(cell, date | time | Decimal)}
            yield Row(number, value, value | typed)
