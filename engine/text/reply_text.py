"""A reply's tokens as text: decoded, parted into reasoning, answer and calls, and with the answer ended at a stop."""

from collections.abc import Iterable
from typing import NamedTuple

from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.text.detokenizer import Detokenizer
from tokenpace.engine.text.prompt import Prompt
from tokenpace.engine.text.reply_parser import Parts, ReplyParser
from tokenpace.engine.text.stops import StopFilter
from tokenpace.engine.text.tokenizer import Tokenizer


class Piece(NamedTuple):
    """What a token adds."""

    text: str
    reasoning: str
    calls: tuple[ToolCall, ...]
    written: str | None
    """As in a Delta."""


class ReplyText:
    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Iterable[str]) -> None:
        self.parser = ReplyParser(prompt.reply_format)
        self.calls: list[ToolCall] = []
        self.reasoning_tokens = 0
        """With the markers around the thought."""
        self.is_answering = False
        self._tokenizer = tokenizer
        self._format = prompt.reply_format
        self._detokenizer = Detokenizer(tokenizer, prompt.ids)
        self._stops: StopFilter[str] = StopFilter(stops, "")
        self._answer: list[str] = []
        self._reasoning: list[str] = []
        self._tokens = 0
        self._unknown_ids: set[int] = set()

    @property
    def answer(self) -> str:
        return "".join(self._answer)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def is_empty(self) -> bool:
        return not (self.answer or self.reasoning or self.calls)

    @property
    def is_marked(self) -> bool:
        """Whether it could not be read again as plain text."""
        return bool(self.reasoning_tokens or self._format.tools)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def has_its_one_call(self) -> bool:
        return self._format.one_call and bool(self.calls)

    def warnings(self) -> list[str]:
        warnings = []
        if self._unknown_ids:
            listed = ", ".join(str(token) for token in sorted(self._unknown_ids)[:10])
            warnings.append(f"The model wrote token ids that its tokenizer lacks, so they have no text: {listed}.")
        if self.parser.unreadable_calls:
            warnings.append("The model wrote a tool call that is unfinished or malformed. It is left as text.")
        return warnings

    def push(self, token: int) -> Piece:
        spelling, parser = self._tokenizer.token(token), self.parser
        if spelling is None:
            self._unknown_ids.add(token)
        is_marker = spelling is not None and token in self._tokenizer.special_ids and parser.heeds(spelling)
        was_thinking, was_calling = parser.thinking, parser.state == "call"
        parts = parser.push(
            self._detokenizer.flush() + (spelling or "") if is_marker else self._detokenizer.push(token)
        )
        self._tokens += 1
        if (was_thinking or parser.thinking) and not parts.answer:
            # A marker can be several tokens, which are known to be one only at the last.
            self.reasoning_tokens = self.reasoning_tokens + 1 if self.is_answering else self._tokens
        aside = was_thinking or parser.thinking or was_calling or parser.state == "call"
        self.is_answering |= bool(parts.answer) or was_calling
        return self._piece(parts, self._stops.push(parts.answer), None if aside and not parts.answer else parts.answer)

    def flush(self) -> Piece:
        parts, rest = self.parser.push(self._detokenizer.flush()), self.parser.flush()
        parts = Parts(parts.reasoning + rest.reasoning, parts.answer + rest.answer, parts.calls + rest.calls)
        text = self._stops.push(parts.answer) + self._stops.flush()
        return self._piece(parts, text, parts.answer)

    def _piece(self, parts: Parts, text: str, written: str | None) -> Piece:
        calls = parts.calls[: 1 - len(self.calls)] if self._format.one_call else parts.calls
        self._answer.append(text)
        self._reasoning.append(parts.reasoning)
        self.calls += calls
        return Piece(text, parts.reasoning, tuple(calls), written)
