"""Writes a batch's results as a table for people: the input's own columns, then the reply and its JSON fields."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from tokenpace.engine.datasets.table import Unnamed
from tokenpace.engine.measures.checks.objects import json_values

EXCEL_ROWS, EXCEL_CELL_CHARACTERS, EXCEL_DIGITS = 1_048_576, 32_767, 15
MAX_JSON_FIELDS = 200
BYTE_ORDER_MARK = "\ufeff"
"""Excel reads a CSV as UTF-8 only if it begins with this."""

_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[-=+@＝＋－＠]")
_SIGNED_NUMBER = re.compile(r" *[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%? *", re.ASCII)
_EXACT_NUMBER = re.compile(r"(?!-0$)-?(0|[1-9]\d*)(\.\d+)?", re.ASCII)
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "Decimal": Decimal,
}
Record = dict[str, Any]


def csv_cell(value: Any) -> str:
    """Returns a value as text, with an apostrophe in front if a spreadsheet would run it as a formula."""
    text = _as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def column_types(columns: Record) -> dict[str, str]:
    """Names the type of each cell that JSON can only hold as text, so that a date comes back as a date."""
    return {name: kind for name, value in columns.items() if (kind := type(value).__name__) in _FROM_TEXT}


class ResultTable:
    """The table for some records of a batch, which it reads twice: once to find its columns, and once to write."""

    def __init__(self, records: Callable[[], Iterable[Record]], own: Sequence[str], chats: bool, untyped: bool) -> None:
        """`own` are the input's columns. `untyped` says that they came from a CSV, where a number is text."""
        self._records, self._own = records, own
        self._numeric = set(own if untyped else ())
        fields, used = dict[str, None](), {"reply", *(["prompt"] if chats or not own else [])}
        json_lead, has_bare_json = 0, False
        for record in records():
            found = _json_fields(record["text"])
            fields |= dict.fromkeys(list(found)[: MAX_JSON_FIELDS - len(fields)])
            json_lead += 1 if found else -bool(record["text"])
            has_bare_json |= bool(found) and record["text"].lstrip().startswith(("{", "```json"))
            used |= {name for name, value in _results(record).items() if value is not None}
            self._numeric -= {name for name, cell in record["columns"].items() if cell and not _is_exact_number(cell)}
        used -= set() if chats else {"expected"}  # a plain row has it among its own columns
        used -= set() if chats or not own else {"prompt"}
        self._before = [name for name in ("prompt", "reply") if name in used]
        # JSON fields get no columns if they come only from a few prose replies that quote an object.
        self._fields = list(fields) if has_bare_json or json_lead > 0 else []
        self._after = [name for name in ("confidence", "expected", "turns", "message") if name in used]

    def write_csv(self, path: Path) -> None:
        with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            writer.writerow(map(csv_cell, self._headings()))
            writer.writerows(map(csv_cell, row) for row in self._rows())

    def write_xlsx(self, path: Path) -> None:
        from openpyxl import Workbook
        from openpyxl.styles import Font
        from openpyxl.utils import get_column_letter

        workbook = Workbook(write_only=True)
        sheet, headings = workbook.create_sheet("Results"), self._headings()
        sheet.freeze_panes = "A2"
        for number, width in enumerate(self._widths(headings), 1):
            sheet.column_dimensions[get_column_letter(number)].width = width
        header = [_excel_cell(sheet, heading) for heading in headings]
        for cell in header:
            cell.font = Font(bold=True)
        sheet.append(header)
        numeric = [place for place, name in enumerate(self._own) if name in self._numeric]
        for row in self._rows():
            for place in numeric:
                row[place] = Decimal(row[place]) if row[place] else None
            sheet.append([_excel_cell(sheet, value) for value in row])
        workbook.save(path)

    def _headings(self) -> list[str]:
        """Returns the input's headings as they are, and then ours, with `reply_` in front if a name is taken."""
        headings = [name.heading if isinstance(name, Unnamed) else name for name in self._own]
        ours = [*self._before, *self._fields, *self._after]
        for place, name in enumerate(ours):
            is_field = 0 <= place - len(self._before) < len(self._fields)
            while name.casefold() in map(str.casefold, [*headings, *(self._after if is_field else ())]):
                name = f"reply_{name}" if name != "reply" else "model_reply"
            headings.append(name)
        return headings

    def _rows(self) -> Iterator[list[Any]]:
        for record in self._records():
            columns, results, fields = record["columns"], _results(record), _json_fields(record["text"])
            columns |= {name: _FROM_TEXT[kind](columns[name]) for name, kind in record.get("column_types", {}).items()}
            yield [
                *map(columns.get, self._own),
                *map(results.get, self._before),
                *map(fields.get, self._fields),
                *map(results.get, self._after),
            ]

    def _widths(self, headings: list[str]) -> list[int]:
        """Returns widths that fit the first cells, since Excel shows a date that does not fit as ####."""
        first = [headings, *(row for row, _ in zip(self._rows(), range(100), strict=False))]
        return [min(max(len(_as_text(cell)) for cell in column) + 2, 60) for column in zip(*first, strict=True)]


def _results(record: Record) -> Record:
    cut = "The reply was cut at the length limit." if record["finish_reason"] == "length" else None
    return {
        "prompt": record["context"],
        "reply": record["text"],
        **{name: record.get(name) for name in ("confidence", "expected", "turns")},
        "message": " ".join(filter(None, [record["message"], cut])) or None,
    }


def _json_fields(reply: str) -> Record:
    """Returns the fields of the JSON object in a reply, with nested ones under dotted names."""

    def flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict):
            yield name, value
            return
        for key, inner in value.items():
            yield from flattened(inner, f"{name}.{key}" if name else key)

    return dict(flattened(next((value for value in json_values(reply) if isinstance(value, dict)), {}), ""))


def _is_exact_number(cell: object) -> bool:
    """Says whether Excel can store this text as a number without changing it. `007` and a card number would change."""
    return isinstance(cell, str) and bool(_EXACT_NUMBER.fullmatch(cell)) and sum(map(str.isdigit, cell)) <= EXCEL_DIGITS


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str | date | time | Decimal):
        return "" if value is None else str(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _excel_cell(sheet: Any, value: Any) -> Any:
    """Returns a cell of the value's own type if Excel can hold that, and else a text cell. It is never a formula."""
    from openpyxl.cell import WriteOnlyCell

    is_number = isinstance(value, int | float | Decimal) and abs(value) < 10**EXCEL_DIGITS and math.isfinite(value)
    if value is None or is_number or (isinstance(value, date | time) and not getattr(value, "tzinfo", None)):
        cell = WriteOnlyCell(sheet, value)
        if isinstance(value, Decimal) and (decimals := len(f"{value:f}".partition(".")[2])):
            cell.number_format = "0." + "0" * decimals
        return cell
    text = _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", _as_text(value).encode(errors="replace").decode())
    if len(text) > EXCEL_CELL_CHARACTERS:
        mark = "… [cut to fit a cell]"
        text = text[: EXCEL_CELL_CHARACTERS - len(mark)] + mark
    cell = WriteOnlyCell(sheet, text or None)
    cell.data_type = "s"
    return cell
