"""Reads the limits and lists that a person types, in the same way for a flag and for a box on the page."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.units import parse_counts, parse_seconds, parse_share, parse_size

PARSERS: dict[str, Callable[[str], Any]] = {
    "min_accuracy": parse_share,
    "abstain_below": parse_share,
    "max_p95_s": parse_seconds,
    "max_ttft_s": parse_seconds,
    "max_memory": parse_size,
    "choices": lambda text: [choice.strip() for choice in text.split("|" if "|" in text else ",")],
    **dict.fromkeys(("users", "threads", "concurrency"), partial(parse_counts, name="It")),
}


def read_typed(**texts: str | None) -> dict[str, Any]:
    """Returns a request's fields from their texts. An empty one is left out, so that its default applies.

    A field with no parser here stays text, which the request converts or refuses.
    """
    fields = {}
    for field, text in texts.items():
        if text and text.strip():
            try:
                fields[field] = PARSERS.get(field, str)(text.strip())
            except InputError as error:
                raise InputError(str(error), field=field) from error
    return fields
