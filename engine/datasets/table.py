"""The rows of a table, as a spreadsheet, a script or a person saves it."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS
from tokenpace.engine.datasets.cells import normal
from tokenpace.engine.datasets.layouts import CHAT_COLUMNS, TEXT_COLUMNS

HEADER_SEARCH_LINES = 50
LONGEST_LINE = 8 * MAX_PROMPT_CHARACTERS  # also room for a picture, as a data URL
_HEADER_NAMES = ("prompt", *TEXT_COLUMNS, *CHAT_COLUMNS, "custom_id")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # a file with one column: commas and semicolons are part of the prompt
_EMPTY_ROW = re.compile(r'[\s,;"\x1a]*|```\w*\s*')  # the fence comes with text pasted from a chat

Cells = tuple[int, list[str]]
"""A row's line, and its cells."""


class NoHeader(InputError):
    """Nothing in the table names the column that was looked for."""


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    found: str
    """The name that it was recognised by."""
    titles: int
    """Lines above it that hold text."""

    @property
    def cells(self) -> list[str]:
        return [normal(name) for name in self.names]

    @property
    def is_wide(self) -> bool:
        return sum(map(bool, self.names)) > 1


def csv_header(lines: Iterable[str], column: str | None, file_name: str) -> Header:
    head = enumerate(itertools.islice(lines, HEADER_SEARCH_LINES), 1)
    filled = [
        (number, {delimiter: _split(line, delimiter) for delimiter in _DELIMITERS})
        for number, line in head
        if not _EMPTY_ROW.fullmatch(line) and not line.strip().strip('"').lower().startswith("sep=")
    ]
    return _find_header(filled, column, file_name, ", or use --format text if each line is a prompt")


def sheet_header(rows: Iterable[Cells], column: str | None, file_name: str) -> Header:
    head = itertools.islice(rows, HEADER_SEARCH_LINES)
    return _find_header([(number, {",": cells}) for number, cells in head if not _is_empty(cells)], column, file_name)


def _find_header(
    filled: Sequence[tuple[int, dict[str, list[str]]]], column: str | None, file_name: str, way_out: str = ""
) -> Header:
    """The first line that names a prompt column, under any of its delimiters. Lines above it are titles."""
    names = [normal(column)] if column else _HEADER_NAMES
    readings = [_as_header(number, splits, names, titles) for titles, (number, splits) in enumerate(filled)]
    for header, below in itertools.pairwise([*readings, None]):
        if header is None:
            continue
        if below and not header.is_wide and (below.is_wide or header.found == "prompts"):
            continue  # a title such as "Prompts"
        looks_like_data = header.found != "prompt" or any(cell.isdecimal() for cell in header.cells)
        if header.is_wide and looks_like_data and not column:
            for number, splits in filled[: header.titles]:
                if sum(map(bool, splits[header.delimiter])) >= sum(map(bool, header.names)):
                    raise InputError(
                        f"{file_name}, line {number}: this looks like the header, but no column is named 'prompt'. "
                        "Name the column with --column."
                    )
        if header.cells.count(header.found) > 1:
            raise InputError(f"{file_name}, line {header.line}: two columns are named {header.found!r}. Rename one.")
        return header
    number, splits = filled[0] if filled else (1, {",": []})
    raise NoHeader(
        f"{file_name}, line {number}: no column is named {names[0]!r}; the file begins {','.join(splits[','])[:80]!r}. "
        + (
            "Check the name against the header."
            if column
            else f"Add that header, or name the column with --column{way_out}."
        )
    )


def _as_header(number: int, splits: dict[str, list[str]], names: Sequence[str], titles: int) -> Header | None:
    for name in names:
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if name in map(normal, cells):
                tidy = [" ".join(cell.replace("\ufeff", "").split()) for cell in cells]
                return Header(number, delimiter if len(cells) > 1 else _NO_DELIMITER, tidy, name, titles)
    return None


def csv_cells(lines: Iterable[str], header: Header, file_name: str) -> Iterator[Cells]:
    allow_long_cells()
    body, line = itertools.islice(lines, header.line, None), header.line + 1

    def parse(source: Iterable[str]) -> list[str] | None:
        return next(csv.reader(source, delimiter=header.delimiter, skipinitialspace=True, strict=True), None)

    while True:
        taken: list[str] = []
        try:
            try:
                cells = parse(_noting(body, taken.append))
            except csv.Error:  # spaces after a closing quote are invisible in an editor, and strict CSV forbids them
                cells = parse([*taken[:-1], taken[-1].rstrip("\n").rstrip(" ")])
        except csv.Error as error:
            if sum(map(len, taken)) >= LONGEST_LINE:
                raise _too_long(file_name, line) from error
            raise InputError(
                f"{file_name}, line {line}: a quoted cell is not closed properly. "
                'Put the whole cell in quotes, and write each " inside it as "".'
            ) from error
        if cells is None:
            return
        if any(len(text) >= LONGEST_LINE for text in taken):
            raise _too_long(file_name, line)
        yield line, cells
        line += len(taken)


def _too_long(file_name: str, line: int) -> InputError:
    return InputError(
        f"{file_name}, line {line}: a row can have {LONGEST_LINE:,} characters at most. Shorten it, or check quotes."
    )


def named_rows(rows: Iterable[Cells], header: Header, file_name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """A cell of one line is trimmed. One of several is code or verse, and is kept exactly."""
    names = header.names[: max(position for position, name in enumerate(header.names, 1) if name)]
    width, heading = len(names), header.cells
    names = [f"{name} {i + 1}" if name and heading[i] in heading[:i] else name for i, name in enumerate(names)]
    for line, cells in rows:
        if line <= header.line or _is_empty(cells) or (width > 1 and list(map(normal, cells)) == heading):
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{file_name}, line {line}: the row has {len(cells)} cells under {width} named columns. "
                f"Put quotes around a cell that holds {header.delimiter!r}, or name every column."
            )
        tidy = (cell if "\n" in cell.strip() else cell.strip() for cell in cells[:width])
        yield line, {name: cell for name, cell in itertools.zip_longest(names, tidy, fillvalue="") if name}


def allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))


def _noting(lines: Iterable[str], note: Callable[[str], None]) -> Iterator[str]:
    for line in lines:
        note(line)
        yield line


def _is_empty(cells: Sequence[str]) -> bool:
    return all(_EMPTY_ROW.fullmatch(cell) for cell in cells)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
