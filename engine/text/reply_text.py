"""Turns a reply's tokens into its reasoning, answer and tool calls, and ends the answer at a stop text."""

from collections.abc import Iterable
from typing import NamedTuple

from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.text.detokenizer import Detokenizer
from tokenpace.engine.text.prompt import Prompt
from tokenpace.engine.text.reply_parser import UNREADABLE_CALL, Parts, ReplyParser, StopFilter
from tokenpace.engine.text.tokenizer import Tokenizer


class Piece(NamedTuple):
    """What one token adds to a reply."""

    text: str
    reasoning: str
    calls: tuple[ToolCall, ...]
    written: str | None
    """The token's part of the answer before stop texts are looked for, or None within a thought or a call."""


class ReplyText:
    """The text of one reply, which grows a token at a time."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Iterable[str]) -> None:
        self.parser = ReplyParser(prompt.reply_format)
        self.calls: list[ToolCall] = []
        self.reasoning_tokens = 0
        """The number of tokens in the thought, with the markers around it."""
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
        """Whether replaying this reply needs its ReplyFormat, to tell thoughts and tool calls from the answer."""
        return bool(self.reasoning_tokens or self._format.tools)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def has_its_one_call(self) -> bool:
        return self._format.one_call and bool(self.calls)

    def warnings(self) -> list[Notice]:
        warnings = []
        if self._unknown_ids:
            listed = ", ".join(str(token) for token in sorted(self._unknown_ids)[:10])
            message = f"The model wrote token ids that its tokenizer lacks, so they have no text: {listed}."
            warnings.append(Notice(message, "unknown_tokens", field="tokenizer", severity="serious"))
        if self.parser.unreadable_calls:
            warnings.append(UNREADABLE_CALL)
        return warnings

    def push(self, token: int) -> Piece:
        spelling, parser = self._tokenizer.token(token), self.parser
        if spelling is None:
            self._unknown_ids.add(token)
        is_marker = spelling is not None and token in self._tokenizer.special_ids and parser.needs_text_of(spelling)
        was_thinking, was_calling = parser.thinking, parser.state == "call"
        text = self._detokenizer.flush() + (spelling or "") if is_marker else self._detokenizer.push(token)
        parts = parser.push(text)
        self._tokens += 1
        if parts.answer_was_thought:
            self.reasoning_tokens, self.is_answering = self._tokens, False
        elif (was_thinking or parser.thinking) and not parts.answer:
            # A marker can span several tokens, and is recognised only at its last one.
            self.reasoning_tokens = self.reasoning_tokens + 1 if self.is_answering else self._tokens
        aside = was_thinking or parser.thinking or was_calling or parser.state == "call"
        self.is_answering |= bool(parts.answer) or was_calling
        return self._piece(parts, None if aside and not parts.answer else parts.answer)

    def flush(self) -> Piece:
        parts = self.parser.push(self._detokenizer.flush()) + self.parser.flush()
        return self._piece(parts, parts.answer, last=True)

    def _piece(self, parts: Parts, written: str | None, last: bool = False) -> Piece:
        if parts.answer_was_thought:
            self._reasoning += [*self._answer, self._stops.flush()]
            self._answer = []
        text = self._stops.push(parts.answer) + (self._stops.flush() if last else "")
        calls = parts.calls[: 1 - len(self.calls)] if self._format.one_call else parts.calls
        self._answer.append(text)
        self._reasoning.append(parts.reasoning)
        self.calls += calls
        return Piece(text, parts.reasoning, tuple(calls), written)
