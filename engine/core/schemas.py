"""Reads JSON schemas, checks that they can be enforced, and turns them into grammars."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

MAX_SCHEMA_CHARACTERS = 100_000
MAX_SCHEMA_DEPTH = 64
_NAMING_KEYS = {"properties", "patternProperties"}
_TABLES_OF_SCHEMAS = {*_NAMING_KEYS, "$defs", "definitions", "dependentSchemas"}
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
_VALUES = {"const", "enum", "default", "examples"}
# With flexible whitespace, a small model can write whitespace for ever. A schema cannot override these options.
_OPTIONS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


def read_json_object(value: Any) -> dict[str, Any]:
    """Reads a schema from a dict or from JSON text. Raises ValueError if it is too large or too deep."""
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
    """Reads a schema as `read_json_object` does, and raises ValueError if it cannot be enforced."""
    value = read_json_object(value)
    if "x-guidance" in value:
        raise ValueError("x-guidance options are not taken. Remove them")
    if any(map(_needs_distinct_keys, itertools.chain.from_iterable(_levels(value)))):
        raise ValueError("minProperties cannot be enforced, as a model may repeat a key. List the keys in required")
    grammar_of(json.dumps(value))
    return value


def nest_schema(schema: dict[str, Any], place: str) -> dict[str, Any]:
    """Rewrites a schema's `$ref`s so that it can be embedded in a larger schema, at the JSON pointer `place`."""

    def moved(part: dict[str, Any]) -> dict[str, Any]:
        part = {key: value for key, value in part.items() if key not in ("$id", "$schema")}
        is_inner = isinstance(reference := part.get("$ref"), str) and reference.startswith("#")
        return part | {"$ref": place + part["$ref"][1:]} if is_inner else part

    return _rewritten(schema, moved)


def without_unique_items(schema: Any) -> Any:
    """Removes `uniqueItems`, which no grammar can enforce. A caller that reads the list as a set loses nothing."""
    return _rewritten(schema, lambda part: {key: value for key, value in part.items() if key != "uniqueItems"})


def _with_named_keys(schema: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a fixed `propertyNames` as `properties`, which llguidance can enforce."""

    def spelt_out(part: dict[str, Any]) -> dict[str, Any]:
        names = part.get("propertyNames")
        if isinstance(names, dict) and isinstance(names.get("$ref"), str) and isinstance(schema.get("$defs"), dict):
            names = schema["$defs"].get(names["$ref"].removeprefix("#/$defs/"))
        keys = names.get("enum", [names.get("const")]) if isinstance(names, dict) else None
        if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)) or part.keys() & _NAMING_KEYS:
            return part
        rest = {key: value for key, value in part.items() if key != "propertyNames"}
        properties = dict.fromkeys(keys, part.get("additionalProperties", True))
        return rest | {"properties": properties, "additionalProperties": False}

    return _rewritten(schema, spelt_out)


def _without_lookaround(schema: dict[str, Any]) -> dict[str, Any]:
    """Rewrites or drops regex patterns with lookahead or lookbehind, which a grammar cannot enforce."""

    def looks_around(part: Any) -> bool:
        return isinstance(part, dict) and bool(_LOOKAROUND.search(str(part.get("pattern", ""))))

    def narrowed(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("pattern") == _PYDANTIC_DECIMAL:
            return part | {"pattern": r"^-?[0-9]+(\.[0-9]+)?$"}
        if not isinstance(part.get("anyOf"), list):
            return part
        others = [each for each in part["anyOf"] if not looks_around(each)]
        # If only null would be left, keep the pattern, so that the schema is refused instead of always giving null.
        return part | {"anyOf": others} if any(each != {"type": "null"} for each in others) else part

    return _rewritten(schema, narrowed)


def _rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]], depth: int = 0) -> Any:
    """Applies `change` to every subschema. Property names and constants are not taken for keywords."""
    if isinstance(schema, list) and depth <= MAX_SCHEMA_DEPTH:
        return [_rewritten(item, change, depth + 1) for item in schema]
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
        return schema

    def inner(key: str, value: Any) -> Any:
        if key in _TABLES_OF_SCHEMAS and isinstance(value, dict):
            return {name: _rewritten(each, change, depth + 1) for name, each in value.items()}
        return value if key in _VALUES else _rewritten(value, change, depth + 1)

    return change({key: inner(key, value) for key, value in schema.items()})


def depth_of(value: Any) -> int:
    return sum(1 for _ in _levels(value))


def _levels(value: Any) -> Iterator[list[Any]]:
    """Yields the objects and arrays at each depth of a JSON value."""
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

    enforceable = _without_lookaround(_with_named_keys(json.loads(schema)))
    grammar = LLMatcher.grammar_from_json_schema(enforceable, overrides=_OPTIONS)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        first, *later = messages[0].splitlines()  # for a bad pattern, a later line says what is wrong with it
        cause = " ".join([first[:300], *(line.removeprefix("error: ") for line in later if line.startswith("error: "))])
        cause = cause.rstrip(".")
        raise ValueError(f"The schema cannot be enforced ({cause}). Simplify it; a $ref must point inside it")
    return grammar
