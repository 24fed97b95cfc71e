"""Checking that a JSON schema can be enforced."""

import itertools
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

MAX_SCHEMA_CHARACTERS = 100_000
MAX_SCHEMA_DEPTH = 64
# With white space left free, a small model can write nothing else. A schema cannot ask for leniency.
_OPTIONS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


def read_json_object(value: Any) -> dict[str, Any]:
    """A schema from itself or from its JSON text, within the limits. Raises ValueError."""
    try:
        if isinstance(value, str):
            value = json.loads(value)
        text = json.dumps(value, allow_nan=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"This is not JSON: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (TypeError, ValueError, RecursionError):
        raise ValueError("This is nested too deeply, or holds a value that JSON lacks") from None
    if not isinstance(value, dict):
        raise ValueError('A schema is a JSON object, such as {"type": "object"}')
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"The schema has {len(text):,} characters; the limit is {MAX_SCHEMA_CHARACTERS:,}")
    if (depth := depth_of(value)) > MAX_SCHEMA_DEPTH:
        raise ValueError(f"The schema is nested {depth} deep; the limit is {MAX_SCHEMA_DEPTH}")
    return value


def read_schema(value: Any) -> Any:
    """As `read_json_object`, but also raises ValueError if it cannot be enforced."""
    value = read_json_object(value)
    if "x-guidance" in value:
        raise ValueError("x-guidance options are not taken. Remove them")
    if any(map(_needs_distinct_keys, itertools.chain.from_iterable(_levels(value)))):
        raise ValueError("minProperties cannot be enforced, as a model may repeat a key. List the keys in required")
    grammar_of(json.dumps(value))
    return value


def nest_schema(schema: Any, place: str) -> Any:
    """With its references leading to the same parts, once it stands at that place in a larger schema."""
    if isinstance(schema, list):
        return [nest_schema(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    nested = {key: nest_schema(item, place) for key, item in schema.items() if key not in ("$id", "$schema")}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        nested["$ref"] = place + reference[1:]
    return nested


def depth_of(value: Any) -> int:
    return sum(1 for _ in _levels(value))


def _levels(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays at each depth."""
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        yield level
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]


def _needs_distinct_keys(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(least := part.get("minProperties"), int | float):
        return False
    return least > max(1, len(part["required"]) if isinstance(part.get("required"), list) else 0)


@lru_cache(maxsize=64)
def grammar_of(schema: str) -> str:
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        cause = messages[0].partition("\n")[0][:300].rstrip(".")
        raise ValueError(f"The schema cannot be enforced ({cause}). Simplify it; a $ref must point inside it")
    return grammar
