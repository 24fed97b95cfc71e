"""Prompt files. They are read as a stream, so their size does not matter."""

import json
from collections.abc import Iterator
from pathlib import Path

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import detect_encoding
from tokenpace.engine.core.units import count
from tokenpace.engine.studies.batch.spec import InputFormat
from tokenpace.engine.studies.prompts.items import Item, to_item
from tokenpace.engine.studies.prompts.table import find_header, read_rows

_FORMATS: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".rtf", ".parquet", ".zip", ".gz")
_INVISIBLE = "\ufeff\u200b\x1a"  # left behind by joining files, pasting from the web, and DOS


class PromptFile:
    """Can be iterated more than once."""

    def __init__(self, path: Path, file_format: InputFormat | None = None, column: str | None = None) -> None:
        if path.suffix.lower() in _NOT_TEXT:
            raise InputError(f"{path.name} is not a text file. Save it as CSV, JSONL or plain text.")
        if not path.is_file():
            raise InputError(f"There is no file {path}. Check the path, or give a single prompt with --prompt.")
        self._path = path
        self._format = file_format or _FORMATS.get(path.suffix.lower(), "csv" if column else "text")
        if column and self._format != "csv":
            raise InputError(f"Only a CSV file has columns, and {path.name} is read as {self._format}.")
        try:
            self._encoding = detect_encoding(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        self.notes = [f"{path.name} is not UTF-8, and was read as Windows-1252."] if self._encoding == "cp1252" else []
        if self._format == "csv":
            self._header = header = find_header(self._lines(), column, path.name)
            if header.titles:
                self.notes.append(f"Skipped {count(header.titles, 'line')} above the header on line {header.line}.")
            if not column and (name := header.cells[header.column]) != "prompt":
                self.notes.append(f"Prompts were read from the column {name!r}. --column chooses another.")

    def __iter__(self) -> Iterator[Item]:
        if self._format == "csv":
            return read_rows(self._lines(), self._header, self._path.name)
        if self._format == "text":
            return (Item(number, prompt=line) for number, line in self._filled_lines())
        return self._json_items()

    def _lines(self) -> Iterator[str]:
        with self._path.open(encoding=self._encoding) as file:
            yield from file

    def _filled_lines(self) -> Iterator[tuple[int, str]]:
        lines = ((number, line.strip().strip(_INVISIBLE).strip()) for number, line in enumerate(self._lines(), 1))
        return ((number, line) for number, line in lines if line)

    def _json_items(self) -> Iterator[Item]:
        if (entries := self._whole_document()) is not None:
            yield from (to_item(entry, None) for entry in entries)
            return
        for number, line in self._filled_lines():
            if line.startswith(("```", "//", "#")):  # a pasted fence, or a comment
                continue
            try:
                yield to_item(json.loads(line.removesuffix(","), strict=False), number)
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
                )
                yield Item(number, prompt=line, problem=f"Not valid JSON ({cause}). Write one object per line.")

    def _whole_document(self) -> list[object] | None:
        """The entries of a file that is one JSON array, or indented objects, instead of one per line."""
        first = next((line for _, line in self._filled_lines()), "")
        try:
            if not first.startswith(("[", "{")) or _is_one_entry(json.loads(first.removesuffix(","), strict=False)):
                return None
        except (ValueError, RecursionError):
            if first not in ("[", "{") and not first.startswith("["):
                return None
        text = "".join(self._lines())
        decoder, position = json.JSONDecoder(strict=False), 0
        values: list[object] = []
        try:
            while (position := _skip_space(text, position)) < len(text):
                value, position = decoder.raw_decode(text, position)
                values += [value] if _is_one_entry(value) else value
        except (ValueError, RecursionError) as error:
            where = f", line {error.lineno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else ": too large"
            raise InputError(f"{self._path.name}{where}. Repair the JSON, or write one object per line.") from None
        return values


def _is_one_entry(value: object) -> bool:
    """A list is a conversation if it holds messages, and otherwise a list of entries."""
    if not isinstance(value, list):
        return True
    return bool(value) and isinstance(value[0], dict) and "role" in map(str.lower, value[0])


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and (text[position].isspace() or text[position] in _INVISIBLE):
        position += 1
    return position
