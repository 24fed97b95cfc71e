"""The rows of each kind of file. They are read as a stream, so a file's size does not matter."""

import itertools
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.files import TextFile
from tokenpace.engine.core.units import count, format_size
from tokenpace.engine.datasets import table
from tokenpace.engine.datasets.messages import is_message

InputFormat = Literal["text", "jsonl", "csv", "xlsx", "parquet"]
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
_INVISIBLE = "\ufeff\u200b\x1a"  # left behind by joining files, pasting from the web, and DOS


@dataclass(frozen=True)
class Row:
    line: int | None
    value: Any
    problem: str | None = None


Rows = Callable[[], Iterator[Row]]


def open_rows(
    path: Path, file_format: InputFormat | None, column: str | None, max_bytes: int | None
) -> tuple[Rows, list[str]]:
    """The rows, and notes on how they are read. A table's header is the line that names `column`."""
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
    file = TextFile(path)
    if packed and max_bytes is not None:
        with file.open() as unpacked:
            _check_size(path, unpacked.seek(max_bytes + 1), max_bytes)
    if file_format == "jsonl":
        return lambda: _json_rows(file), list(file.notes)
    if file_format == "csv":
        header = table.csv_header(file.line_starts(table.LONGEST_LINE), column, path.name)
        rows, notes = _table(
            lambda: table.csv_cells(file.line_starts(table.LONGEST_LINE), header, path.name), header, path.name
        )
        return rows, file.notes + notes
    if column:
        raise InputError(f"{path.name} is read as plain text, which has no columns.")
    return lambda: _text_rows(file), list(file.notes)


def _check_size(path: Path, size: int, max_bytes: int | None) -> None:
    if max_bytes is not None and size > max_bytes:
        raise InputError(f"Unpacked, {path.name} is over the limit of {format_size(max_bytes)}. Keep fewer rows.")


def _text_rows(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.line_starts(table.LONGEST_LINE), 1):
        if text := line.strip().strip(_INVISIBLE).strip():
            yield Row(number, text)


def _json_rows(file: TextFile) -> Iterator[Row]:
    """A list is one chat if it holds messages, and otherwise a list of rows."""
    for chat, values in itertools.groupby(file.json_values(), lambda each: is_message(each.value) and each.list_number):
        if chat:
            messages = list(values)
            yield Row(messages[0].line, [message.value for message in messages])
            continue
        for each in values:
            if each.fatal:
                raise InputError(
                    f"{file.path.name}, line {each.line}: {each.problem}. Repair it, or write one object per line."
                )
            problem = each.problem and f"Not valid JSON: {each.problem}. Write one object per line."
            yield Row(None if each.list_number and each.line == 1 else each.line, each.value, problem)


def _table(cells: Callable[[], Iterator[table.Cells]], header: table.Header, name: str) -> tuple[Rows, list[str]]:
    notes = [f"Skipped {count(header.titles, 'line')} above the header on line {header.line}."] if header.titles else []
    return lambda: itertools.starmap(Row, table.named_rows(cells(), header, name)), notes


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    """The libraries raise errors of many types for a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path.name} cannot be read as {kind} ({brief(error)}). Save it as CSV or JSONL.") from error


@contextmanager
def _sheets(path: Path) -> Iterator[list[Any]]:
    import openpyxl

    with (
        _reading(path, "a workbook"),
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        yield [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _workbook(path: Path, column: str | None, max_bytes: int | None) -> tuple[Rows, list[str]]:
    with _reading(path, "a workbook"), zipfile.ZipFile(path) as archive:
        _check_size(path, sum(part.file_size for part in archive.infolist()), max_bytes)
    headers, refusals = {}, []
    with _sheets(path) as sheets:
        titles = [sheet.title for sheet in sheets]
        for sheet in sheets:
            try:
                headers[sheet.title] = table.sheet_header(_sheet_cells(sheet), column, path.name)
            except table.NoHeader as refusal:
                refusals.append(refusal)
        if not headers:
            raise refusals[0]
    if len(headers) > 1:
        raise InputError(f"{path.name} has prompts on the sheets {', '.join(headers)}. Hide or delete all but one.")
    ((title, header),) = headers.items()

    def cells() -> Iterator[table.Cells]:
        with _sheets(path) as sheets:
            yield from _sheet_cells(sheets[titles.index(title)])

    rows, notes = _table(cells, header, path.name)
    return rows, notes + ([f"Only the sheet {title!r} has prompts."] if refusals else [])


def _sheet_cells(sheet: Any) -> Iterator[table.Cells]:
    """As text, so that a workbook gives what its CSV would."""
    from openpyxl.utils.escape import unescape

    def text(value: Any) -> str:
        value = value.date() if isinstance(value, datetime) and value.time() == time() else value
        return "" if value is None else unescape(str(value)).replace("\r\n", "\n")

    sheet.reset_dimensions()  # some programs write them wrongly
    return enumerate(([text(value) for value in row] for row in sheet.iter_rows(values_only=True)), 1)


def _parquet_rows(path: Path, max_bytes: int | None) -> Iterator[Row]:
    from pyarrow import parquet

    with _reading(path, "Parquet"), parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _check_size(path, sum(group.total_byte_size for group in groups), max_bytes)
        rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Row(number, to_jsonable_python(row, bytes_mode="base64", fallback=str))
