"""Reads the rows of a CSV file or a workbook, as a spreadsheet, a script or a person saves it."""

import csv
import itertools
import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.files import TextFile
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.cells import column_key
from tokenpace.engine.datasets.layouts import ANSWER_COLUMNS, PROMPT_COLUMNS
from tokenpace.engine.datasets.numbers import expected_number

HEADER_SEARCH_LINES = 50
TOTALS_SKIPPED = "totals_skipped"
LONGEST_LINE = 8 * MAX_PROMPT_CHARACTERS  # this leaves room for a picture as a data URL
_ONE_COLUMN = "\0"  # the delimiter of a file in which commas and semicolons are part of the prompt
_EMPTY = re.compile(r'[\s,;"\x1a]*|```\w*\s*|\W?sep=.?\W?\s*')  # ``` comes with text pasted from a chat
_TOTAL = re.compile(r"(?i)(?:(?:grand )?total[es]?|sum|summe|gesamt(?:summe)?|totaal|итого|合计|合計|总计) ?[:：]?")

Cells = tuple[int, Sequence[Any]]
"""The line on which a row begins, and its cells."""


class Row(NamedTuple):
    """One entry of a file or a list, before its layout is worked out."""

    line: int | None
    value: Any
    original: Mapping[str, Any] | None = None
    """The cells with their original types and white space, if `value` holds them as trimmed text."""


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str | None = None
    """This is `None` for a workbook."""


class NoHeader(InputError):
    """No line of the table names the column that was looked for. The message suggests a header."""

    def __init__(self, first: Header, column: str | None, file_name: str) -> None:
        cells, name = first.names, column or "prompt"
        letters = list(string.ascii_uppercase[: len(cells) - 2])
        if 4 <= len(cells) <= 12 and cells[-1] in letters:  # as in MMLU's files
            example = [column or "question", *letters, "answer"]
        else:
            example = ["expected" if len(cells) == 2 else f"column{number}" for number in range(1, len(cells) + 1)]
            example[cells.index(max(cells, key=len))] = name
        self.line, self.found = first.line, ", ".join(cells)[:80]
        super().__init__(
            f"{file_name}, line {first.line}: no column is named {name!r}; the line has {self.found!r}. If that is the "
            "header, name the column that holds the prompts. If the file has no header, add a first line that names "
            f"its columns, such as: {(first.delimiter or ',').join(example)[:200]}",
            "no_header",
            field="column",
        )


class Unnamed(str):
    """The name made up for a column whose heading is blank or repeats another. `heading` is what the file has."""

    heading = ""


@dataclass(frozen=True)
class Sheet:
    """The rows of a CSV file or a sheet, under the header that was found."""

    file_name: str
    header: Header
    cells: Callable[[], Iterator[Cells]]
    """Yields each row's line number and cells. Each call reads the file again."""
    column: str | None
    notes: list[Notice]

    def rows(self) -> Iterator[Row]:
        """Yields the rows under the header. A closing row of totals is left out, and `notes` then says so."""
        held = None
        for row in self._named_rows():
            if held:
                yield held
            held = row if _TOTAL.fullmatch(next(filter(None, row.value.values()))) else None
            if not held:
                yield row
        if not held:
            return
        notice = Notice(f"Left out the row of totals on line {held.line}.", TOTALS_SKIPPED)
        if notice in self.notes:
            return
        if self._sums_up(held):
            self.notes.append(notice)
        else:
            yield held

    def _named_rows(self) -> Iterator[Row]:
        header = self.header
        width = max(position for position, name in enumerate(header.names, 1) if name)
        keys, names = [column_key(name) for name in header.names], list[str]()
        for line, cells in self.cells():
            texts = list(map(_text, cells))
            is_header = width > 1 and list(map(column_key, texts)) == keys  # concatenated files repeat the header
            if line <= header.line or is_header or all(map(_EMPTY.fullmatch, texts)):
                continue
            used = max(width, *(position for position, text in enumerate(texts, 1) if text))
            if used > width and header.delimiter and len(cells) != len(header.names):
                raise InputError(
                    f"{self.file_name}, line {line}: the row has {len(cells)} cells under {width} named columns. "
                    f"Put quotes around a cell that holds {header.delimiter!r}, or name every column."
                )
            names += [_column_name(header.names, keys, position) for position in range(len(names), used)]
            tidy = dict(itertools.zip_longest(names[:used], texts[:used], fillvalue=""))
            yield Row(line, tidy, dict(itertools.zip_longest(names[:used], cells[:used])))

    def _sums_up(self, last: Row) -> bool:
        """Returns whether a last row that begins with a word such as "Total" is a row of totals, and not a case.

        That word can be a prompt. So the rest of the row must be figures, and either one of them is its column's total,
        or the row lacks the prompt or the answer that every other row has.
        """
        first, *others = (name for name, text in last.value.items() if text)
        figures = {name: number.value for name in others if (number := expected_number(last.value[name]))}
        if len(figures) < len(others):
            return False
        above, filled, numbers = 0, Counter[str](), defaultdict(list)
        for row in itertools.takewhile(lambda row: row.line != last.line, self._named_rows()):
            if _TOTAL.fullmatch(row.value.get(first, "")):  # the word is one of the column's values, as an operation is
                return False
            above += 1
            filled.update(name for name, text in row.value.items() if text)
            for name in figures:
                if number := expected_number(row.value.get(name)):
                    numbers[name].append(number.value)
        needed = {*_prompt_columns(self.column), *ANSWER_COLUMNS}
        lacking = [name for name in filled if not last.value.get(name) and column_key(name) in needed]
        has_total = any(_is_total(figure, numbers[name], filled[name]) for name, figure in figures.items())
        return above > 1 and (has_total or any(filled[name] == above for name in lacking))


def _is_total(figure: Fraction, numbers: Sequence[Fraction], filled: int) -> bool:
    """Returns whether a figure is the sum of a column's numbers, or the count of a column of text."""
    if not numbers:
        return 0 < figure == filled
    is_next_id = figure == numbers[-1] + 1  # 3 follows 1 and 2, and is their sum too
    return math.isclose(sum(numbers), figure) and figure not in numbers and not is_next_id


def _prompt_columns(column: str | None) -> Sequence[str]:
    return [column_key(column)] if column else PROMPT_COLUMNS


def _choose_header(lines: Sequence[Header], column: str | None, file_name: str, notes: list[Notice]) -> Header:
    """Returns the first line that names a column of prompts. The lines above it are titles."""
    keys = [[column_key(name) for name in line.names if name] for line in lines]
    matches = [next((name for name in _prompt_columns(column) if name in each), None) for each in keys]
    for at, (header, name) in enumerate(zip(lines, matches, strict=True)):
        has_header_below = any(matches[at + 1 : at + 2])
        if not name or (len(keys[at]) == 1 and has_header_below and (len(keys[at + 1]) > 1 or name == "prompts")):
            continue  # this can be a title, such as "Prompts"
        may_be_data = len(keys[at]) > 1 and not column and (name != "prompt" or any(map(str.isdecimal, keys[at])))
        as_wide = [above for above in lines[:at] if sum(map(bool, above.names)) >= len(keys[at])]
        if may_be_data and (above := [line for line in as_wide if line.delimiter == header.delimiter]):
            raise NoHeader(above[0], column, file_name)
        if keys[at].count(name) > 1:
            raise InputError(f"{file_name}, line {header.line}: two columns are named {name!r}. Rename one.")
        if at:
            text = f"Skipped {count(at, 'line')} above the header on line {header.line}."
            notes.append(Notice(text, "titles_skipped", severity="info"))
        return header
    raise NoHeader(lines[0] if lines else Header(1, [""]), column, file_name)


def csv_table(file: TextFile, column: str | None, notes: list[Notice]) -> Sheet:
    """Opens a CSV or TSV file whose header names `column`, or else a usual column of prompts."""
    name, head = file.path.name, itertools.islice(file.line_starts(LONGEST_LINE), HEADER_SEARCH_LINES)
    header = _choose_header(list(_possible_headers(head)), column, name, notes)

    def body() -> Iterator[tuple[int, str]]:
        for number, line in itertools.islice(enumerate(file.line_starts(LONGEST_LINE), 1), header.line, None):
            if len(line) >= LONGEST_LINE:
                raise InputError(
                    f"{name}, line {number}: a row can have {LONGEST_LINE:,} characters at most. Shorten it."
                )
            yield number, line

    def quoted() -> Iterator[Cells]:
        return _quoted_cells(body(), header.delimiter or ",", name)

    def plain() -> Iterator[Cells]:
        return ((number, line.rstrip("\n").split("\t")) for number, line in body())

    def has_bare_quotes() -> bool:
        """Whether quotes in this TSV file are plain characters. Spreadsheets quote cells, but most programs do not."""
        try:
            spans_lines = sum(1 for _ in quoted()) < sum(1 for _ in body())
        except InputError:
            return True
        return spans_lines and all(len(cells) == len(header.names) for _, cells in plain() if any(cells))

    return Sheet(name, header, plain if header.delimiter == "\t" and has_bare_quotes() else quoted, column, notes)


def _possible_headers(lines: Iterable[str]) -> Iterator[Header]:
    """Yields each line that holds text, split at the delimiter that it seems to have."""
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", ",", "|"]  # a heading is likelier to hold a comma than a tab or a semicolon
    for number, line in enumerate(lines, 1):
        if not _EMPTY.fullmatch(line := line[:10_000].rstrip("\n")):
            try:
                delimiter = sniffer.sniff(re.sub(r'"[^"]*"|\'', "", line), "".join(sniffer.preferred)).delimiter
            except csv.Error:
                delimiter = _ONE_COLUMN
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            yield Header(number, list(map(_tidy, names)), delimiter)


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


def workbook_table(path: Path, column: str | None, notes: list[Notice]) -> Sheet:
    """Opens the one visible sheet that has a header for prompts."""
    headers, refusals = {}, []
    with _sheets(path) as sheets:
        for title, sheet in sheets.items():
            head = itertools.islice(_sheet_cells(sheet), HEADER_SEARCH_LINES)
            lines = [Header(line, names) for line, cells in head if any(names := list(map(_tidy, cells)))]
            try:
                headers[title] = _choose_header(lines, column, path.name, notes)
            except NoHeader as refusal:
                refusals.append(refusal)
        if not headers:
            raise refusals[0]
    if len(headers) > 1:
        raise InputError(f"{path.name} has prompts on the sheets {', '.join(headers)}. Hide or delete all but one.")
    ((title, header),) = headers.items()
    if refusals:
        notes.append(Notice(f"Only the sheet {title!r} has prompts.", "sheet_chosen", severity="info"))

    def cells() -> Iterator[Cells]:
        with _sheets(path) as sheets:
            yield from _sheet_cells(sheets[title])

    return Sheet(path.name, header, cells, column, notes)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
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
        reading(path, "a workbook"),
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        yield {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _sheet_cells(sheet: Any) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs store the wrong size for a sheet
    rows = sheet.iter_rows(values_only=True)
    return enumerate(([unescape(cell) if isinstance(cell, str) else cell for cell in row] for row in rows), 1)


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
    """Returns a cell as text. A single line is trimmed, and several lines keep their spaces, as code needs."""
    cell = cell.date() if isinstance(cell, datetime) and cell.time() == time() else cell
    text = "" if cell is None else str(cell).replace("\r\n", "\n")
    return text if "\n" in text.strip() else text.strip()


def _tidy(heading: Any) -> str:
    return " ".join(_text(heading).replace("\ufeff", "").split())
