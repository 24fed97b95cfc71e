"""Prompts from a CSV file as a spreadsheet, a script or a person saves it."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS
from tokenpace.engine.studies.prompts.items import Item, to_item

HEADER_SEARCH_LINES = 50
COLUMN_NAMES = ("prompt", "context", "text", "question", "input", "prompts")  # the first that is there wins
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # a file with one column: commas and semicolons are part of the prompt
_EMPTY_ROW = re.compile(r'[\s,;"\x1a]*|```\w*\s*')  # the fence comes with text pasted from a chat


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]
    column: int
    titles: int
    """Lines above it that hold text."""

    @property
    def is_wide(self) -> bool:
        return sum(map(bool, self.cells)) > 1


def find_header(lines: Iterable[str], column: str | None, file_name: str) -> Header:
    """The first line that names a prompt column. Lines above it are titles."""
    head = enumerate(itertools.islice(lines, HEADER_SEARCH_LINES), 1)
    filled = [(number, line) for number, line in head if not _EMPTY_ROW.fullmatch(line) and not _is_hint(line)]
    names = [_normal(column)] if column else list(COLUMN_NAMES)
    readings = [_as_header(number, line, names, titles) for titles, (number, line) in enumerate(filled)]
    for header, below in itertools.pairwise([*readings, None]):
        if header is None:
            continue
        name = header.cells[header.column]
        if below and not header.is_wide and (below.is_wide or name == "prompts"):
            continue  # a title such as "Prompts"
        looks_like_data = name != "prompt" or any(cell.isdecimal() for cell in header.cells)
        if header.is_wide and looks_like_data and not column:
            for number, line in filled[: header.titles]:
                if sum(map(bool, _split(line, header.delimiter))) >= sum(map(bool, header.cells)):
                    raise InputError(
                        f"{file_name}, line {number}: this looks like the header, but no column is named 'prompt'. "
                        "Name the column with --column."
                    )
        if header.cells.count(name) > 1:
            raise InputError(f"{file_name}, line {header.line}: two columns are named {name!r}. Rename one.")
        return header
    number, first = filled[0] if filled else (1, "")
    raise InputError(
        f"{file_name}, line {number}: no column is named {names[0]!r}; the file begins {first.strip()[:80]!r}. "
        "Add that header, name the column with --column, or use --format text if each line is a prompt."
    )


def _as_header(number: int, line: str, names: list[str], titles: int) -> Header | None:
    splits = {delimiter: [_normal(cell) for cell in _split(line, delimiter)] for delimiter in _DELIMITERS}
    for name in names:
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if name in cells:
                return Header(number, delimiter if len(cells) > 1 else _NO_DELIMITER, cells, cells.index(name), titles)
    return None


def read_rows(lines: Iterable[str], header: Header, file_name: str) -> Iterator[Item]:
    allow_long_cells()
    body = (_tidy_end(line) for line in itertools.islice(lines, header.line, None))
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = max(position for position, name in enumerate(header.cells, 1) if name)
    while True:
        line = header.line + reader.line_num + 1
        try:
            row = next(reader, None)
        except csv.Error:
            raise InputError(
                f"{file_name}, line {line}: a quoted cell is not closed properly. "
                'Put the whole cell in quotes, and write each " inside it as "".'
            ) from None
        if row is None:
            return
        if all(_EMPTY_ROW.fullmatch(cell) for cell in row) or (width > 1 and list(map(_normal, row)) == header.cells):
            continue
        if any(cell.strip() for cell in row[width:]):
            raise InputError(
                f"{file_name}, line {line}: the row has {len(row)} cells under {width} named columns. "
                f"Put quotes around a cell that holds {header.delimiter!r}, or name every column."
            )
        yield to_item(row[header.column].strip() if header.column < len(row) else "", line)


def allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_PROMPT_CHARACTERS))


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])


def _normal(cell: str) -> str:
    return " ".join(cell.replace("\ufeff", "").split()).casefold()


def _is_hint(line: str) -> bool:
    return line.strip().strip('"').lower().startswith("sep=")


def _tidy_end(line: str) -> str:
    """Spaces after a closing quote are invisible in an editor, and strict CSV forbids them."""
    return re.sub(r'" +$', '"', line) if line.endswith((" \n", " ")) else line
