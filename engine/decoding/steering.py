"""Constrained decoding: enforces a reply's thinking budget and, with llguidance, the schema of its answer or call."""

import copy
import json
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.schemas import grammar_of, nest_schema, read_schema, without_unique_items
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.text.markers import THOUGHTS
from tokenpace.engine.text.reply_parser import ReplyParser

_USUAL_SPELLING = 0.85  # the chance that the model writes forced text in the tokenizer's own tokenisation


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
        """Says whether the JSON value is complete, so that the schema allows no further token."""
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

    def dictated_token(self) -> tuple[int, float] | None:
        """Returns the next token and its chance of being sampled if the schema forces the next text, or else None."""
        if forced := self._matcher.compute_ff_tokens():
            return forced[0], 1.0
        # The text may be forced while its tokens are not, as when one token could also span the start of a value.
        spelt = self._vocabulary.tokenize_bytes(self._matcher.compute_ff_bytes())
        return (spelt[0], _USUAL_SPELLING) if spelt else None

    def fork(self) -> Self:
        """Returns a copy, in which tokens can be tried without changing this constraint's state."""
        forked = copy.copy(self)
        forked._matcher = self._matcher.deep_copy()
        return forked

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ModelError(f"The reply could not be held to the schema ({self._cause()}).")

    def _cause(self) -> str:
        return self._matcher.get_error().partition("\n")[0][:300]


class Steering:
    """Limits which tokens one reply may write. It follows the parser, so that a schema begins where a thought ends."""

    def __init__(self, model: LoadedModel, settings: Settings, reply_format: ReplyFormat, parser: ReplyParser) -> None:
        self._format, self._parser, self._tokenizer = reply_format, parser, model.tokenizer
        self.end_tokens = model.end_tokens(settings)
        self._budget = 0 if settings.think is False else settings.thinking_tokens  # it may think unprompted
        self.cut_the_thought = False
        self._has_begun = False
        schema = call_schema(reply_format.tools) if reply_format.must_call else settings.json_schema
        self._constraint = None if schema is None else Constraint(schema, model.grammar_vocabulary)

    @property
    def has_schema(self) -> bool:
        return self._constraint is not None

    @property
    def complete(self) -> bool:
        return self._constraint is not None and self._has_begun and self._constraint.complete

    def schema_ahead(self) -> Constraint | None:
        """Returns a copy of the schema's state to try tokens in, if the schema alone governs the next token."""
        if self._constraint is None or self._parser.thinking or self._opener_tokens():
            return None
        return self._constraint.fork()

    def ending_of_thought(self, reasoning_tokens: int) -> list[int]:
        """Returns the tokens that make the model answer once its thinking budget is spent, and otherwise none."""
        spent = self._budget is not None and reasoning_tokens >= self._budget
        if not spent or self._parser.state != "thought" or self.cut_the_thought:
            return []
        self.cut_the_thought = True
        ending = THOUGHTS[self._format.thoughts or ""].ending
        return self._tokenizer.encode(ending.rstrip() if self.has_schema else ending, False)  # JSON comes at once

    def restrict(self, logits: Logits) -> Logits:
        if self._constraint is None:
            return logits
        if self._parser.thinking:  # only end tokens are banned, since the answer must still follow
            return _with(logits.copy(), self.end_tokens, np.float32(-np.inf))
        allowed = self._constraint.restrict(logits)
        openers = self._opener_tokens()
        return _with(allowed, openers, logits[[token for token in openers if token < len(logits)]])

    def advance(self, token: int) -> None:
        """Moves the schema on by a token that was drawn. This must come before the parser sees that token."""
        if self._constraint is None or self._parser.thinking:
            return
        if token not in self._opener_tokens():
            self._has_begun = True
            self._constraint.advance(token)

    def follow_parser(self) -> None:
        """Drops the answer's schema if the model has begun to call a tool instead of answering."""
        if self._parser.state == "call" and not (self._format.must_call or self._has_begun):
            self._constraint = None

    def _opener_tokens(self) -> list[int]:
        """Returns the single-token markers, such as `<think>`, that may open a thought or a call before the JSON."""
        openers = () if self._has_begun else self._parser.openers
        return [token for opener in openers if (token := self._tokenizer.token_id(opener)) is not None]


def _with(logits: Logits, tokens: Iterable[int], values: Any) -> Logits:
    logits[[token for token in tokens if token < len(logits)]] = values
    return logits


def call_schema(tools: Iterable[Tool]) -> dict[str, Any]:
    """Returns the schema of a call of any one of the tools. An argument that a tool does not name is ruled out."""
    parameters, calls = {}, []
    for number, tool in enumerate(tools):
        place = f"#/$defs/{number}"
        closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
        parameters[str(number)] = nest_schema(
            {"type": "object", **closed, **without_unique_items(tool.parameters)}, place
        )
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": place}}
        calls.append({"properties": properties, "required": [*properties], "additionalProperties": False})
    try:
        return read_schema({"type": "object", "anyOf": calls, "$defs": parameters})
    except ValueError as error:
        raise InputError(f"A tool's parameters cannot be held to their schema. {error}.") from None
