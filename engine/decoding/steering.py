"""Holds a reply to a budget for its thoughts, and to a schema for its answer or its call."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.run import ReplyFormat
from tokenpace.engine.core.schemas import nest_schema, read_schema, without_unique_items
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.decoding.constraint import Constraint
from tokenpace.engine.text.markers import THOUGHTS
from tokenpace.engine.text.reply_parser import ReplyParser
from tokenpace.engine.text.tokenizer import Tokenizer


class Steering:
    """Limits which tokens one reply may write. It follows the parser, so that a schema begins where a thought ends."""

    def __init__(
        self,
        settings: Settings,
        reply_format: ReplyFormat,
        parser: ReplyParser,
        tokenizer: Tokenizer,
        end_tokens: frozenset[int],
        grammar_vocabulary: Callable[[], Any],
    ) -> None:
        self._format, self._parser, self._tokenizer, self._end_tokens = reply_format, parser, tokenizer, end_tokens
        self._budget = 0 if settings.think is False else settings.thinking_tokens  # it may think unprompted
        self.cut_the_thought = False
        self._has_begun = False
        schema = call_schema(reply_format.tools) if reply_format.must_call else settings.json_schema
        self._constraint = None if schema is None else Constraint(schema, grammar_vocabulary())

    @property
    def has_schema(self) -> bool:
        return self._constraint is not None

    @property
    def complete(self) -> bool:
        return self._constraint is not None and self._has_begun and self._constraint.complete

    def schema_ahead(self) -> Constraint | None:
        """Returns a copy of the schema's state to try tokens in, if the schema alone governs the next token."""
        governs = self._constraint and not (self._parser.thinking or self._opener_tokens())
        return self._constraint.fork() if self._constraint and governs else None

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
        if self._parser.thinking:  # anything but the end, since the answer is still owed
            return _with(logits.copy(), self._end_tokens, np.float32(-np.inf))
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
        """Returns the tokens that may open a thought or a call before the JSON. A marker of several tokens cannot."""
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
