"""A batch's output: a file that grows by one record at a time, and is read back to resume.

A workbook or a brief CSV cannot grow like that, since its columns depend on the replies. Its records go to a JSONL
file beside it, such as `routed.xlsx.jsonl`, and the table is written from those when the batch ends or is stopped.
"""

import csv
import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import check_writable, replacing
from tokenpace.engine.datasets.reader import PromptSurvey
from tokenpace.engine.datasets.table import allow_long_cells
from tokenpace.engine.studies.batch.records import FIELDS, Batch, BatchRecord
from tokenpace.engine.studies.batch.spreadsheet import BYTE_ORDER_MARK, EXCEL_ROWS, ResultTable, column_types, csv_cell

_FOR_RESUMING = {"index", "context", "seed", "job", "length", "finish_reason"}
# Some readers split lines at these, though JSON allows them in a string.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}
_CLOCK_SLACK_S = 2  # some file systems keep times no more exactly


def check_output(batch: Batch) -> None:
    """Refuses an output that cannot be written, or whose writing would destroy something unasked."""
    path = batch.output
    if path is None:
        return
    check_writable(path)
    if path.suffix.lower() in (".xls", ".xlsm", ".ods", ".tsv", ".gz", ".parquet"):
        raise InputError(f"Results cannot be written as {path.suffix}. Use .xlsx, .csv or .jsonl.", field="output")
    records = _records_beside(path) if _is_table(batch) else path
    for existing in filter(Path.exists, (path, records)):
        if batch.file and existing.samefile(batch.file):
            raise InputError(f"{existing} is the input. Choose another file for the output.", field="output")
        if not (batch.resume or batch.overwrite):
            raise InputError(f"{existing} exists. Resume it, overwrite it, or name another file.", "output_exists")
    if batch.resume and records != path and path.exists() and not _holds_records(path):
        if not records.exists():
            raise InputError(f"{path} cannot be resumed without {records.name}. Put that back, or name another file.")
        if path.stat().st_mtime > records.stat().st_mtime + _CLOCK_SLACK_S:
            raise InputError(f"{path} was edited, and resuming would write it anew. Rename it first, to keep it.")


@dataclass(frozen=True)
class Written:
    """What resuming needs from a record that is already in the file."""

    index: int
    context: str
    seed: int
    job: str
    length: int
    failed: bool


class OutputFile:
    """The output of one run of a batch. Close it to put replaced records in place and to write the table."""

    def __init__(self, batch: Batch, contents: PromptSurvey) -> None:
        assert batch.output
        self.path, self._batch, self._contents = batch.output, batch, contents
        self._is_table = _is_table(batch) and not (batch.resume and _holds_records(self.path))
        self._records = _RecordFile(_records_beside(self.path) if self._is_table else self.path, contents.columns)
        if self.path.suffix.lower() == ".xlsx" and contents.total * batch.samples_per_prompt >= EXCEL_ROWS:
            raise InputError(f"A sheet holds {EXCEL_ROWS - 1:,} results at most. Use .csv or .jsonl.", field="output")

    def as_written(self, text: str) -> str:
        """Returns a prompt as `read_back` gives it: in a CSV, without the apostrophes that `csv_cell` may add."""
        return text.lstrip("'") if self._records.is_csv else text

    def read_back(self) -> Iterator[Written]:
        """Yields the records that are there already, if any. Read them all before writing."""
        for number, row in enumerate(self._records.rows() if self._records.path.exists() else (), 1):
            try:
                index, seed, length = (int(row[name]) for name in ("index", "seed", "length"))
                context, failed = self.as_written(row["context"]), row["finish_reason"] == "error"
                written = Written(index, context, seed, row["job"], length, failed)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise self._records.foreign(number) from error
            yield written

    def write(self, record: BatchRecord) -> None:
        """Adds a record, or replaces the one with its index. Records must come in the order of their indexes."""
        with _storing(self._records.path):
            if self._is_table:
                self.path.unlink(missing_ok=True)  # if the batch is killed, no stale table is taken for its result
            self._records.write(record)

    def close(self) -> None:
        with _storing(self.path):
            self._records.close()
            if self._is_table and self._records.count and not self.path.exists():
                self._write_table()

    def _write_table(self) -> None:
        file, contents = self._batch.file, self._contents
        suffixes = {suffix.lower() for suffix in file.suffixes[-2:]} if file else set()
        untyped = self._batch.format == "csv" or bool(suffixes & {".csv", ".tsv"})
        table = ResultTable(self._records.rows, list(contents.columns), bool(contents.chats), untyped)
        with replacing(self.path) as partial:
            table.write_xlsx(partial) if self.path.suffix.lower() == ".xlsx" else table.write_csv(partial)
        self._records.path.touch()  # so a table that is newer than its records has been edited


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the complete records of an output, which a batch may still be writing. A CSV's values are all text."""
    has_own = path.exists() and (_holds_records(path) or not _records_beside(path).exists())
    source = path if has_own else _records_beside(path)
    return _RecordFile(source).rows() if source.exists() else iter(())


class _RecordFile:
    """A JSONL or CSV file with every field of each record."""

    def __init__(self, path: Path, own_columns: Iterable[str] = ()) -> None:
        self.path, self.is_csv = path, path.suffix.lower() == ".csv"
        self.count = 0
        self._headings = _csv_headings(own_columns)
        self._columns = (*FIELDS, *self._headings.values())
        self._whole_bytes = 0
        self._file: IO[bytes] | None = None
        self._replaced: dict[int, int] = {}
        """The size of each record in `_replacements`, by its index."""
        self._replacements: IO[bytes] | None = None

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields the complete records. A last record that a kill cut short is dropped at the next write."""
        allow_long_cells()
        for number, data in enumerate(self._raw_records(), 1):
            try:
                if self.is_csv:
                    cells = next(csv.reader(io.StringIO(data.decode(), newline="")))
                    yield dict(zip(self._columns, cells, strict=True))
                else:
                    yield dict(json.loads(data))
            except (ValueError, TypeError, csv.Error) as error:
                raise self.foreign(number) from error

    def write(self, record: BatchRecord) -> None:
        line = self._line(record)
        if record.index < self.count:
            self._replacements = self._replacements or tempfile.TemporaryFile(dir=self.path.parent)  # noqa: SIM115
            self._replacements.write(line)
            self._replaced[record.index] = len(line)
            return
        if self._file is None:  # opened late, so that an existing file survives if the model fails to load
            self._file = self.path.open("ab")
            self._file.truncate(self._whole_bytes)
            line = self._header() + line if not self._whole_bytes else line
        self._file.write(line)
        self._file.flush()
        self.count += 1

    def close(self) -> None:
        if self._file:
            self._file.close()
        if replacements := self._replacements:
            self._replacements = None
            with replacements, replacing(self.path) as merged:
                self._merge(replacements, merged)

    def foreign(self, number: int) -> InputError:
        return InputError(
            f"{self.path}, record {number}: this is not as Tokenpace wrote it, so it cannot be resumed. "
            "Choose another output file."
        )

    def _merge(self, replacements: IO[bytes], merged: Path) -> None:
        replacements.seek(0)
        with merged.open("wb") as file:
            file.write(self._header())
            for index, data in enumerate(self._raw_records()):
                file.write(replacements.read(self._replaced[index]) if index in self._replaced else data)

    def _raw_records(self) -> Iterator[bytes]:
        self.count = self._whole_bytes = 0
        with self.path.open("rb") as file:
            if self.is_csv:
                header = file.readline()
                if columns := _columns_of(header):
                    self._columns, self._whole_bytes = columns, len(header)
                elif not self._header().startswith(header.removesuffix(b"\r")):
                    raise self.foreign(1)
            pending, quotes = b"", 0
            for line in file:
                pending, quotes = pending + line, quotes + line.count(b'"')
                if line.endswith(b"\n") and not (self.is_csv and quotes % 2):
                    yield pending
                    self.count, self._whole_bytes, pending = self.count + 1, self._whole_bytes + len(pending), b""
            in_csv = f'"{self.count}",' if self._columns[0] == "index" else '"'
            beginning = (in_csv if self.is_csv else f'{{"index": {self.count},').encode()
            if not beginning.startswith(pending[: len(beginning)]):
                raise self.foreign(self.count + 1)

    def _header(self) -> bytes:
        return _csv_header(self._columns) if self.is_csv else b""

    def _line(self, record: BatchRecord) -> bytes:
        fields = record.to_dict()
        if self.is_csv:
            own = {heading: record.columns.get(name) for name, heading in self._headings.items()}
            # A resumed file may lack one of our fields. An input column of that name then has no `input_` prefix.
            own |= {name: cell for name, cell in record.columns.items() if f"input_{name}" not in self._columns}
            return _csv_line(map((fields | own).get, self._columns))
        if types := column_types(fields["columns"]):
            fields["column_types"] = types
        line = json.dumps(fields, ensure_ascii=False, default=str).translate(_LINE_BREAKS)
        return (line + "\n").encode(errors="replace")


def _is_table(batch: Batch) -> bool:
    return batch.brief or bool(batch.output and batch.output.suffix.lower() == ".xlsx")


def _records_beside(table: Path) -> Path:
    return table.with_name(f"{table.name}.jsonl")


def _holds_records(path: Path) -> bool:
    """Says whether a file is a CSV that can be resumed by itself. A `--brief` CSV from version 0.2 can."""
    if path.suffix.lower() != ".csv" or not path.exists():
        return False
    with path.open("rb") as file:
        return _columns_of(file.readline()) is not None


def _csv_line(values: Iterable[Any]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerow(map(csv_cell, values))
    return buffer.getvalue().encode(errors="replace")


def _csv_header(columns: Sequence[str]) -> bytes:
    return BYTE_ORDER_MARK.encode() + _csv_line(columns)


def _columns_of(header: bytes) -> tuple[str, ...] | None:
    """Returns the columns of a header that Tokenpace wrote, or None. Another version may have written other fields."""
    quoted = re.findall(r'"((?:[^"]|"")*)"', header.decode(errors="replace"))
    columns = tuple(name.replace('""', '"') for name in quoted)
    return columns if set(columns) >= _FOR_RESUMING and header == _csv_header(columns) else None


def _csv_headings(names: Iterable[str]) -> dict[str, str]:
    """Gives each input column a one-line heading, with `input_` in front if the name is taken."""
    headings: dict[str, str] = {}
    for name in names:
        heading = csv_cell(" ".join(name.encode(errors="replace").decode().split()))
        while heading in FIELDS or heading in headings.values():
            heading = f"input_{heading}"
        headings[name] = heading
    return headings


@contextmanager
def _storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Put that right, then resume.") from error
