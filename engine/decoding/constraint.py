"""Holds a reply to a JSON schema, with llguidance."""

import copy
import json
from typing import Any, NamedTuple, Self

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.schemas import grammar_of


class Dictated(NamedTuple):
    """The next token of text that the schema leaves no choice about."""

    token: int
    certain: bool
    """If this is false, the text is fixed but another token may spell it, such as one that also begins a value."""


class Constraint:
    """Tracks where one reply is in its schema. `vocabulary` is llguidance's view of the tokenizer."""

    def __init__(self, schema: dict[str, Any], vocabulary: Any) -> None:
        from llguidance import LLMatcher

        self._vocabulary = vocabulary
        self._matcher = LLMatcher(vocabulary, grammar_of(json.dumps(schema)), log_level=0)
        if self._matcher.is_error():
            raise InputError(f"The schema cannot be enforced with this tokenizer ({self._cause()}). Simplify it.")

    @property
    def complete(self) -> bool:
        """Says whether the value is whole and nothing can follow it."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def restrict(self, logits: Logits) -> Logits:
        """Returns a copy of the logits in which the tokens that the schema rules out are minus infinity."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def try_advance(self, token: int) -> bool:
        """Advances by the token if the schema allows it, and says whether it did."""
        return self._matcher.try_consume_tokens([token]) == 1

    def dictated_token(self) -> Dictated | None:
        if forced := self._matcher.compute_ff_tokens():
            return Dictated(forced[0], certain=True)
        spelt = self._vocabulary.tokenize_bytes(self._matcher.compute_ff_bytes())
        return Dictated(spelt[0], certain=False) if spelt else None

    def fork(self) -> Self:
        """Returns a copy, in which tokens can be tried without moving this reply on."""
        forked = copy.copy(self)
        forked._matcher = self._matcher.deep_copy()
        return forked

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ModelError(f"The reply could not be held to the schema ({self._cause()}).")

    def _cause(self) -> str:
        return self._matcher.get_error().partition("\n")[0][:300]
