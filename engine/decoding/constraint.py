"""Holding a reply to a JSON schema, with llguidance."""

import json
from typing import Any

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.schemas import grammar_of


class Constraint:
    """Belongs to one reply. `vocabulary` is llguidance's view of the tokenizer."""

    def __init__(self, schema: dict[str, Any], vocabulary: Any) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(vocabulary, grammar_of(json.dumps(schema)), log_level=0)
        if self._matcher.is_error():
            raise InputError(f"The schema cannot be enforced with this tokenizer ({self._cause()}). Simplify it.")

    @property
    def complete(self) -> bool:
        """Whether the value is whole and nothing can follow it."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def restrict(self, logits: Logits) -> Logits:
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
