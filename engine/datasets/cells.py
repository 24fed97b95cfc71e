"""Names and values as people and programs put them in a table."""

import ast
import json
import logging
from typing import Any

from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS

log = logging.getLogger(__name__)


def normal(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(str(name).replace("\ufeff", "").split()).casefold()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def shortened(value: Any) -> Any:
    """A text that no prompt could hold is known by its start, and is not copied whole into an output."""
    return f"{value[:200]}…" if isinstance(value, str) and len(value) > MAX_PROMPT_CHARACTERS else value


def structured(value: Any) -> Any:
    """A table holds a list or an object as JSON, or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                log.debug("A cell is not in %s's syntax", parse.__module__)  # the traceback would quote the cell
    return value
