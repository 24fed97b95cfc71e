"""The results file: appended a record at a time, and read back to resume."""

import csv
import io
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.datasets.reader import PromptSurvey
from tokenpace.engine.datasets.table import allow_long_cells
from tokenpace.engine.studies.batch.records import FIELDS, BatchRecord
from tokenpace.engine.studies.batch.spec import Batch

log = logging.getLogger(__name__)

_BRIEF = ("text", "turns", "expected", "finish_reason", "message", "length", "duration_seconds")
_FOR_RESUMING = ("index", "context", "seed", "job", "length", "finish_reason")
_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[-=+@＝＋－＠]")
# Some readers split lines at these, though JSON allows them in a string.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


def spreadsheet_safe(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def csv_cell(value: Any) -> str:
    if isinstance(value, str):
        return spreadsheet_safe(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _csv_line(values: Any) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerow(map(csv_cell, values))
    return buffer.getvalue().encode(errors="replace")


def _csv_header(columns: Sequence[str]) -> bytes:
    return "\ufeff".encode() + _csv_line(columns)  # the mark makes Excel read UTF-8


def _columns_of(header: bytes) -> tuple[str, ...] | None:
    """Runs gain fields, so a file that an earlier release began has fewer columns, and keeps them."""
    columns = tuple(
        name.replace('""', '"') for name in re.findall(r'"((?:[^"]|"")*)"', header.decode(errors="replace"))
    )
    return columns if set(_FOR_RESUMING) <= set(columns) and header == _csv_header(columns) else None


def _headings(names: Iterable[str], brief: bool) -> dict[str, str]:
    """For each of the input's columns, a heading on one line that no other column has."""
    headings: dict[str, str] = {}
    ours = (*_BRIEF, *_FOR_RESUMING) if brief else FIELDS
    for name in names:
        heading = spreadsheet_safe(" ".join(name.encode(errors="replace").decode().split()))
        while heading in ours or heading in headings.values():
            heading = f"input_{heading}"
        headings[name] = heading
    return headings


def csv_columns(contents: PromptSurvey, brief: bool) -> tuple[str, ...]:
    own = tuple(_headings(contents.columns, brief).values())
    if not brief:
        return (*FIELDS, *own)
    # A plain row's prompt and expected answer are among its own columns.
    unused = {"turns": contents.replies <= contents.total, "expected": not contents.chats}
    asked = ["context"] if contents.chats or not own else []
    return tuple(dict.fromkeys([*own, *asked, *(name for name in _BRIEF if not unused.get(name)), *_FOR_RESUMING]))


def check_output(batch: Batch) -> None:
    path = batch.output
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists and can be written.")
    if path.suffix.lower() in (".xlsx", ".xls", ".tsv", ".gz", ".parquet"):
        raise InputError(f"Results are written as JSONL or CSV. End {path.name} in .jsonl or .csv.")
    if path.exists() and batch.file and path.samefile(batch.file):
        raise InputError(f"{path} is the input. Choose another file for the output.")
    if path.exists() and not (batch.resume or batch.overwrite):
        raise InputError(f"{path} exists. Go on with --resume, replace it with --overwrite, or name another.")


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
    def __init__(self, path: Path, contents: PromptSurvey | None = None, brief: bool = False) -> None:
        self.path = path
        self._is_csv = path.suffix.lower() == ".csv"
        self._file: IO[bytes] | None = None
        self._whole_bytes = 0
        contents = contents or PromptSurvey()
        self._columns, self._headings = csv_columns(contents, brief), _headings(contents.columns, brief)

    def as_written(self, text: str) -> str:
        return spreadsheet_safe(text) if self._is_csv else text

    def read_back(self) -> Iterator[Written]:
        for number, row in enumerate(self.rows(), 1):
            try:
                index, seed, length = (int(row[name]) for name in ("index", "seed", "length"))
                written = Written(index, row["context"], seed, row["job"], length, row["finish_reason"] == "error")
            except (ValueError, KeyError, TypeError) as error:
                raise self._foreign(number) from error
            yield written

    def rows(self) -> Iterator[dict[str, Any]]:
        """The whole records. One that a kill cut short is dropped when writing goes on."""
        allow_long_cells()
        with self.path.open("rb") as file:
            if self._is_csv:
                header = file.readline()
                if columns := _columns_of(header):
                    self._columns, self._whole_bytes = columns, len(header)
                elif not _csv_header(self._columns).startswith(header.removesuffix(b"\r")):
                    raise self._foreign(1)
            pending, quotes, records = b"", 0, 0
            for line in file:
                pending, quotes = pending + line, quotes + line.count(b'"')
                if line.endswith(b"\n") and not (self._is_csv and quotes % 2):
                    records += 1
                    yield self._parse(pending, records)
                    self._whole_bytes += len(pending)
                    pending = b""
            in_csv = f'"{records}",' if self._columns[0] == "index" else '"'
            beginning = (in_csv if self._is_csv else f'{{"index": {records},').encode()
            if not beginning.startswith(pending[: len(beginning)]):
                raise self._foreign(records + 1)

    def write(self, record: BatchRecord) -> None:
        fields = record.to_dict()
        if self._is_csv:
            fields |= {heading: record.columns.get(name) for name, heading in self._headings.items()}
            line = _csv_line(map(fields.get, self._columns))
        else:
            line = (json.dumps(fields, ensure_ascii=False).translate(_LINE_BREAKS) + "\n").encode(errors="replace")
        try:
            # Opened only now, so that a model that fails to load costs no existing file.
            if self._file is None:
                self._file = self.path.open("ab")
                self._file.truncate(self._whole_bytes)
                line = _csv_header(self._columns) + line if self._is_csv and not self._whole_bytes else line
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            raise StorageError(f"Cannot write {self.path}: {error.strerror}. Put that right, then resume.") from error

    def close(self) -> None:
        if self._file:
            try:
                self._file.close()
            except OSError:  # each record was flushed, or its failure reported
                log.info("Closing %s failed", self.path, exc_info=True)

    def _parse(self, data: bytes, number: int) -> dict[str, Any]:
        try:
            if not self._is_csv:
                return dict(json.loads(data))
            return dict(zip(self._columns, next(csv.reader(io.StringIO(data.decode(), newline=""))), strict=True))
        except (ValueError, TypeError, csv.Error) as error:
            raise self._foreign(number) from error

    def _foreign(self, number: int) -> InputError:
        return InputError(
            f"{self.path}, record {number}: this is not as Tokenpace wrote it, so it cannot be resumed. "
            "Choose another output file."
        )


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole records of a results file, which a batch may still be writing. A CSV's values are all text."""
    return OutputFile(path).rows()
