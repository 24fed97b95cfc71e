"""JSON schemas: checking one, and holding a reply to it with llguidance."""

import itertools
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenpace.engine.errors import InputError, ModelError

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


def read_schema(value: Any) -> Any:
    """A schema from itself or from its JSON text. Raises ValueError if it cannot be enforced."""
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
    if "x-guidance" in value:
        raise ValueError("x-guidance options are not taken. Remove them")
    if any(map(_needs_distinct_keys, itertools.chain.from_iterable(_levels(value)))):
        raise ValueError("minProperties cannot be enforced, as a model may repeat a key. List the keys in required")
    _grammar(text)
    return value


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
def _grammar(schema: str) -> str:
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        cause = messages[0].partition("\n")[0][:300].rstrip(".")
        raise ValueError(f"The schema cannot be enforced ({cause}). Simplify it; a $ref must point inside it")
    return grammar


class Constraint:
    """Belongs to one reply. `vocabulary` is llguidance's view of the tokenizer."""

    def __init__(self, schema: dict[str, Any], vocabulary: Any) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(vocabulary, _grammar(json.dumps(schema)), log_level=0)
        if self._matcher.is_error():
            raise InputError(f"The schema cannot be enforced with this tokenizer ({self._cause()}). Simplify it.")

    @property
    def complete(self) -> bool:
        """Whether the value is whole and nothing can follow it."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def restrict(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ModelError(f"The reply could not be held to the schema ({self._cause()}).")

    def _cause(self) -> str:
        return self._matcher.get_error().partition("\n")[0][:300]
