"""Streams the rows of each kind of file, so that memory does not grow with the file."""

import itertools
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.files import TextFile, open_bytes
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.units import count, format_size
from tokenpace.engine.datasets import table
from tokenpace.engine.datasets.cells import column_key
from tokenpace.engine.datasets.layouts import PROMPT_COLUMNS
from tokenpace.engine.datasets.messages import is_message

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
_INVISIBLE = "\ufeff\u200b\x1a"  # these are left behind by joining files, pasting from the web, and DOS


@dataclass(frozen=True)
class Row:
    line: int | None
    value: Any
    original: Mapping[str, Any] | None = None
    """The cells with their own types and spaces, if `value` has them as tidy text."""
    problem: str | None = None


Rows = Callable[[], Iterator[Row]]


def open_rows(
    path: Path, file_format: InputFormat | None, column: str | None, max_bytes: int | None
) -> tuple[Rows, list[Notice]]:
    """Returns a function that reads the rows, and notices about the file. A table's header must name `column`."""
    packed = path.suffix.lower() == ".gz"
    suffix = Path(path.stem if packed else path.name).suffix.lower()
    file_format = file_format or _FORMATS.get(suffix, "csv" if column else "text")
    if suffix in _UNREAD or (packed and file_format in ("xlsx", "parquet")):
        raise InputError(f"{path.name} is not a text file. Save it as CSV, JSONL, plain text, .xlsx or Parquet.")
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if file_format == "xlsx":
        return _workbook(path, column, max_bytes)
    if file_format == "parquet":
        return lambda: _parquet_rows(path, max_bytes), []
    if packed:
        with open_bytes(path) as unpacked:
            _check_size(path, unpacked.seek((max_bytes or MAX_UNPACKED_BYTES) + 1), max_bytes, "Unpack it first.")
    file = TextFile(path)
    if file_format == "jsonl":
        return lambda: _json_rows(file, column), file.notes
    if file_format == "csv":
        header = table.csv_header(file.line_starts(table.LONGEST_LINE), column, path.name)
        cells = table.csv_cells(lambda: file.line_starts(table.LONGEST_LINE), header, path.name)
        return _table(cells, header, path.name, file.notes)
    if column:
        raise InputError(f"{path.name} is read as plain text, which has no columns. Leave the column out.")
    return lambda: _text_rows(file), file.notes


def _check_size(path: Path, size: int, max_bytes: int | None, way_out: str) -> None:
    if size > (limit := max_bytes or MAX_UNPACKED_BYTES):
        advice = "Keep fewer rows." if max_bytes else way_out
        raise InputError(f"Unpacked, {path.name} is over the limit of {format_size(limit)}. {advice}", "too_large")


def _text_rows(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.line_starts(table.LONGEST_LINE), 1):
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
            problem = each.problem and f"Not valid JSON: {each.problem}. Write one object per line."
            yield Row(None if each.list_line == each.line == 1 else each.line, each.value, problem=problem)


def _wrapped_rows(document: Any, column: str | None, file_name: str) -> list[Any] | None:
    """Returns the rows inside a file that is one object, as those of BIG-Bench Hard and SQuAD are."""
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


def _table(
    cells: Callable[[], Iterator[table.Cells]], header: table.Header, name: str, notes: list[Notice]
) -> tuple[Rows, list[Notice]]:
    if header.titles:
        text = f"Skipped {count(header.titles, 'line')} above the header on line {header.line}."
        notes = [*notes, Notice(text, "titles_skipped", severity="info")]
    return lambda: itertools.starmap(Row, table.named_rows(cells(), header, name)), notes


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    """Turns the many kinds of error that a library raises for a damaged file into one refusal."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path.name} cannot be read as {kind} ({brief(error)}). Save it as CSV or JSONL.") from error


@contextmanager
def _sheets(path: Path) -> Iterator[dict[str, Any]]:
    import openpyxl

    with (
        _reading(path, "a workbook"),
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        yield {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _workbook(path: Path, column: str | None, max_bytes: int | None) -> tuple[Rows, list[Notice]]:
    with _reading(path, "a workbook"), zipfile.ZipFile(path) as archive:
        _check_size(path, sum(part.file_size for part in archive.infolist()), max_bytes, "Save it as CSV.")
    headers, refusals = {}, []
    with _sheets(path) as sheets:
        for title, sheet in sheets.items():
            try:
                headers[title] = table.sheet_header(_sheet_cells(sheet), column, path.name)
            except table.NoHeader as refusal:
                refusals.append(refusal)
        if not headers:
            raise refusals[0]
    if len(headers) > 1:
        raise InputError(f"{path.name} has prompts on the sheets {', '.join(headers)}. Hide or delete all but one.")
    ((title, header),) = headers.items()

    def cells() -> Iterator[table.Cells]:
        with _sheets(path) as sheets:
            yield from _sheet_cells(sheets[title])

    notes = [Notice(f"Only the sheet {title!r} has prompts.", "sheet_chosen", severity="info")] if refusals else []
    return _table(cells, header, path.name, notes)


def _sheet_cells(sheet: Any) -> Iterator[table.Cells]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs write them wrongly
    rows = sheet.iter_rows(values_only=True)
    return enumerate(([unescape(cell) if isinstance(cell, str) else cell for cell in row] for row in rows), 1)


def _parquet_rows(path: Path, max_bytes: int | None) -> Iterator[Row]:
    from pyarrow import parquet

    with _reading(path, "Parquet"), parquet.ParquetFile(path) as file:
        if max_bytes:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _check_size(path, sum(group.total_byte_size for group in groups), max_bytes, "")
        rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            value = to_jsonable_python(row, bytes_mode="base64", inf_nan_mode="null", fallback=str)
            typed = {name: cell for name, cell in row.items() if isinstance(cell, date | time | Decimal)}
            yield Row(number, value, value | typed)
