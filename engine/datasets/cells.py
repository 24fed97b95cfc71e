"""Helpers that read a table's column names and cells as people and programs write them."""

import ast
import json
import logging
import unicodedata
from typing import Any

from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS

log = logging.getLogger(__name__)

_TYPOGRAPHY = str.maketrans("‘’ʼ“”„‐‒–−", "'''\"\"\"----", "\u00ad\u200b\u200e\u200f\u2060\ufe0f\ufeff")


def column_key(name: object) -> str:
    """Returns a column's name in the form that is matched: "Ticket text" and "ticket-text" give `ticket_text`."""
    return "_".join(str(name).replace("\ufeff", "").split()).replace("-", "_").casefold()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any) -> str:
    """Returns text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def normalise(text: str) -> str:
    """Applies Unicode's NFKC, and makes curly quotes and dashes plain, so that text which looks equal is equal."""
    return unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)


def folded(value: Any) -> str:
    """Returns the form in which answers are compared: normalised, trimmed and case-folded."""
    return normalise(as_text(value)).strip().casefold()


def shortened(value: Any) -> Any:
    """Truncates a text that is too long for any prompt, so that it is not copied whole into an output."""
    return f"{value[:200]}…" if isinstance(value, str) and len(value) > MAX_PROMPT_CHARACTERS else value


def parse_cell(value: Any) -> Any:
    """Parses a cell that holds a list or an object, as JSON or a Python literal. Returns any other cell unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                log.debug("A cell is not in %s's syntax", parse.__module__)  # the traceback would quote the cell
    return value
