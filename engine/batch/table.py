"""Prompts from a CSV file as a spreadsheet, a script or a person saves it."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenpace.engine.batch.items import Item, to_item
from tokenpace.engine.errors import InputError
from tokenpace.engine.request import MAX_PROMPT_CHARACTERS

HEADER_SEARCH_LINES = 50
COLUMN_NAMES = ("prompt", "context", "text", "question", "input", "prompts")  # the first that is there wins
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # a file with one column: commas and semicolons are part of the prompt
_EMPTY_ROW = re.compile(r'[\s,;"\x1a]*')


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]
    column: int
    titles: int
    """Lines above it that hold text."""


def find_header(lines: Iterable[str], column: str | None, file_name: str) -> Header:
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    splits = [
        (number, delimiter, [_normal(cell) for cell in _split(line, delimiter)])
        for number, line in enumerate(head, 1)
        for delimiter in _DELIMITERS
    ]
    # A header is above its rows, so the search ends at the first wide line that names a column.
    names = [_normal(column)] if column else list(COLUMN_NAMES)
    named = [split for split in splits if any(name in split[2] for name in names)]
    wide = [split for split in named if sum(map(bool, split[2])) > 1]
    if wide and not any(names[0] in cells and wide[0][0] > number + 3 for number, _, cells in named):
        named = [split for split in named if split[0] == wide[0][0]]
    for name in names:
        if matches := [split for split in named if name in split[2]]:
            number, delimiter, cells = min(matches, key=lambda split: (split[0], -len(split[2])))
            if cells.count(name) > 1:
                raise InputError(f"{file_name}, line {number}: two columns are named {name!r}. Rename one.")
            titles = sum(not _EMPTY_ROW.fullmatch(line) and not _is_hint(line) for line in head[: number - 1])
            return Header(number, delimiter if len(cells) > 1 else _NO_DELIMITER, cells, cells.index(name), titles)
    number, first = next(((n, line) for n, line in enumerate(head, 1) if line.strip()), (1, ""))
    raise InputError(
        f"{file_name}, line {number}: no column is named {names[0]!r}; the file begins {first.strip()[:80]!r}. "
        "Add that header, name the column with --column, or use --format text if each line is a prompt."
    )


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
