"""Finds the header and the rows of a table, as a spreadsheet, a script or a person saves it."""

import csv
import itertools
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS
from tokenpace.engine.datasets.cells import column_key
from tokenpace.engine.datasets.layouts import PROMPT_COLUMNS

HEADER_SEARCH_LINES = 50
LONGEST_LINE = 8 * MAX_PROMPT_CHARACTERS  # this leaves room for a picture as a data URL
_ONE_COLUMN = "\0"  # the delimiter of a file in which commas and semicolons are part of the prompt
_EMPTY = re.compile(r'[\s,;"\x1a]*|```\w*\s*|\W?sep=.?\W?\s*')  # a fence comes with text pasted from a chat

Cells = tuple[int, Sequence[Any]]
"""The line on which a row begins, and its cells."""


class NoHeader(InputError):
    """No line of the table names the column that was looked for."""

    first_line = ""


class Unnamed(str):
    """The name made up for a column whose heading is blank or repeats another. `heading` is what the file has."""

    heading = ""


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str | None
    """This is `None` for a workbook."""
    titles: int
    """How many lines above the header hold text."""


def csv_header(lines: Iterable[str], column: str | None, file_name: str) -> Header:
    sniffer, found = csv.Sniffer(), list[Header]()
    sniffer.preferred = ["\t", ";", ",", "|"]  # a heading is likelier to hold a comma than a tab or a semicolon
    for number, line in enumerate(itertools.islice(lines, HEADER_SEARCH_LINES), 1):
        if not _EMPTY.fullmatch(line := line[:10_000].rstrip("\n")):
            try:
                delimiter = sniffer.sniff(re.sub(r'"[^"]*"|\'', "", line), "".join(sniffer.preferred)).delimiter
            except csv.Error:
                delimiter = _ONE_COLUMN
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            found.append(Header(number, list(map(_tidy, names)), delimiter, len(found)))
    return _choose_header(found, column, file_name)


def sheet_header(rows: Iterable[Cells], column: str | None, file_name: str) -> Header:
    head = ((line, list(map(_tidy, cells))) for line, cells in itertools.islice(rows, HEADER_SEARCH_LINES))
    filled = ((line, names) for line, names in head if any(names))
    return _choose_header([Header(*each, None, titles) for titles, each in enumerate(filled)], column, file_name)


def _choose_header(lines: Sequence[Header], column: str | None, file_name: str) -> Header:
    """Returns the first line that names a column of prompts. The lines above it are titles."""
    wanted = [column_key(column)] if column else PROMPT_COLUMNS
    keys = [[column_key(name) for name in line.names if name] for line in lines]
    matches = [next((name for name in wanted if name in each), None) for each in keys]
    for at, (header, name) in enumerate(zip(lines, matches, strict=True)):
        has_header_below = any(matches[at + 1 : at + 2])
        if not name or (len(keys[at]) == 1 and has_header_below and (len(keys[at + 1]) > 1 or name == "prompts")):
            continue  # this can be a title, such as "Prompts"
        may_be_data = len(keys[at]) > 1 and not column and (name != "prompt" or any(map(str.isdecimal, keys[at])))
        as_wide = [above for above in lines[:at] if sum(map(bool, above.names)) >= len(keys[at])]
        if may_be_data and (above := [line for line in as_wide if line.delimiter == header.delimiter]):
            raise _no_header(above[0], column, file_name)
        if keys[at].count(name) > 1:
            raise InputError(f"{file_name}, line {header.line}: two columns are named {name!r}. Rename one.")
        return header
    raise _no_header(lines[0] if lines else Header(1, [""], ",", 0), column, file_name)


def _no_header(first: Header, column: str | None, file_name: str) -> NoHeader:
    cells, name, delimiter = first.names, column or "prompt", first.delimiter or ","
    if 4 <= len(cells) <= 12 and cells[-1] in list(string.ascii_uppercase[: len(cells) - 2]):  # as in MMLU's files
        example = [column or "question", *string.ascii_uppercase[: len(cells) - 2], "answer"]
    else:
        example = ["expected" if len(cells) == 2 else f"column{number}" for number in range(1, len(cells) + 1)]
        example[cells.index(max(cells, key=len))] = name
    shown = f"line {first.line} has {', '.join(cells)[:80]!r}"
    error = NoHeader(
        f"{file_name}, line {first.line}: no column is named {name!r}; the line has {', '.join(cells)[:80]!r}. "
        "If that is the header, name the column that holds the prompts. If the file has no header, add a first line "
        f"that names its columns, such as: {delimiter.join(example)[:200]}",
        "no_header",
        field="column",
    )
    error.first_line = shown
    return error


def csv_cells(lines: Callable[[], Iterable[str]], header: Header, file_name: str) -> Callable[[], Iterator[Cells]]:
    """Returns a function that reads the rows under the header. `lines` gives the file's lines from its start."""

    def body() -> Iterator[tuple[int, str]]:
        for number, line in itertools.islice(enumerate(lines(), 1), header.line, None):
            if len(line) >= LONGEST_LINE:
                raise InputError(
                    f"{file_name}, line {number}: a row can have {LONGEST_LINE:,} characters at most. Shorten it."
                )
            yield number, line

    def quoted() -> Iterator[Cells]:
        return _quoted_cells(body(), header.delimiter or ",", file_name)

    def plain() -> Iterator[Cells]:
        return ((number, line.rstrip("\n").split("\t")) for number, line in body())

    if header.delimiter != "\t":
        return quoted
    # Spreadsheets quote the cells of a TSV file. Most programs do not, and then a quote is just a character.
    try:
        spans_lines = sum(1 for _ in quoted()) < sum(1 for _ in body())
    except InputError:
        return plain
    has_full_lines = all(len(cells) == len(header.names) for _, cells in plain() if any(cells))
    return plain if spans_lines and has_full_lines else quoted


def _quoted_cells(lines: Iterator[tuple[int, str]], delimiter: str, file_name: str) -> Iterator[Cells]:
    allow_long_cells()

    def parse(source: Iterable[str], skips_spaces: bool = True, strict: bool = True) -> list[str]:
        return next(csv.reader(source, delimiter=delimiter, skipinitialspace=skips_spaces, strict=strict), [])

    def rest(taken: list[str]) -> Iterator[str]:
        for _, line in lines:
            taken.append(line)
            yield line

    for number, first in lines:
        taken = [first]
        try:
            try:
                cells = parse(itertools.chain([first], rest(taken)))
            except csv.Error:  # spaces after a closing quote are invisible in an editor, and strict CSV forbids them
                cells = parse([*taken[:-1], taken[-1].rstrip("\n").rstrip(" ")])
        except csv.Error as error:
            raise InputError(
                f"{file_name}, line {number}: a quoted cell is not closed properly. "
                'Put the whole cell in quotes, and write each " inside it as "".'
            ) from error
        # Spaces are skipped only to find a quote behind them. Any others are part of the user's cell.
        spaced = parse(taken, skips_spaces=False, strict=False)
        yield number, spaced if list(map(str.strip, spaced)) == list(map(str.strip, cells)) else cells


def named_rows(
    rows: Iterable[Cells], header: Header, file_name: str
) -> Iterator[tuple[int, dict[str, str], dict[str, Any]]]:
    """Yields each row's line, its cells as tidy text, and its cells as the file has them."""
    width = max(position for position, name in enumerate(header.names, 1) if name)
    keys, names = [column_key(name) for name in header.names], list[str]()
    for line, cells in rows:
        texts = list(map(_text, cells))
        is_header = width > 1 and list(map(column_key, texts)) == keys  # it comes again where files were joined
        if line <= header.line or is_header or all(map(_EMPTY.fullmatch, texts)):
            continue
        used = max(width, *(position for position, text in enumerate(texts, 1) if text))
        if used > width and header.delimiter and len(cells) != len(header.names):
            raise InputError(
                f"{file_name}, line {line}: the row has {len(cells)} cells under {width} named columns. "
                f"Put quotes around a cell that holds {header.delimiter!r}, or name every column."
            )
        names += [_column_name(header.names, keys, position) for position in range(len(names), used)]
        yield (
            line,
            dict(itertools.zip_longest(names[:used], texts[:used], fillvalue="")),
            dict(itertools.zip_longest(names[:used], cells[:used])),
        )


def _column_name(headings: Sequence[str], keys: Sequence[str], position: int) -> str:
    heading = headings[position] if position < len(headings) else ""
    if heading and keys[position] not in keys[:position]:
        return heading
    name = Unnamed(f"{heading or 'column'} {position + 1}")
    name.heading = heading
    return name


def allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))


def _text(cell: Any) -> str:
    """Returns a cell as a CSV file would have it. One line is trimmed; several are code or verse, and stay as is."""
    cell = cell.date() if isinstance(cell, datetime) and cell.time() == time() else cell
    text = "" if cell is None else str(cell).replace("\r\n", "\n")
    return text if "\n" in text.strip() else text.strip()


def _tidy(heading: Any) -> str:
    return " ".join(_text(heading).replace("\ufeff", "").split())
