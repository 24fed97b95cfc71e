"""Splits a streaming reply into reasoning, answer and tool calls, and ends it at a stop, however it is chunked."""

import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.text.markers import CALLS, HARMONY, HARMONY_BODY, HARMONY_ENDS, THOUGHTS, call_of, read_json

log = logging.getLogger(__name__)

Stretch = TypeVar("Stretch", str, tuple[int, ...])
"""Some of a reply, as text or as token ids."""
State = Literal["undecided", "thought", "answer", "call", "header"]
"""A header is what gpt-oss's harmony format writes before each message, to say whom it is for."""

UNREADABLE_CALL = Notice(
    "The model wrote a tool call that is unfinished or malformed. It is left as text.",
    "unreadable_call",
    severity="serious",
)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")
_BARE_CALL_STARTS = ('{"name"', '{"type"', '{"arguments"', '{"parameters"')
_QUOTES = ("`", '"', "'")
_MOST_CALLS_IN_A_THOUGHT = 32


@dataclass
class Parts:
    """What one piece of text adds to a reply."""

    reasoning: str = ""
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    answer_was_thought: bool = False
    """Whether a closer such as `</think>` came with no opener, which makes the answer so far reasoning."""

    def __add__(self, later: "Parts") -> "Parts":
        moved, kept = (self.answer, "") if later.answer_was_thought else ("", self.answer)
        retracted = self.answer_was_thought or later.answer_was_thought
        return Parts(self.reasoning + moved + later.reasoning, kept + later.answer, self.calls + later.calls, retracted)


class ReplyParser:
    """The parser holds text back only while it may still become a marker, and a call until it is whole.

    Several families share `<tool_call>`, and a fine-tune may write another's syntax inside it. All of those are read,
    unless `own_syntax_only` is set.
    """

    def __init__(self, reply_format: ReplyFormat, own_syntax_only: bool = False) -> None:
        self._format = reply_format
        self._thoughts = THOUGHTS.get(reply_format.thoughts or "")
        self._calls = own = CALLS.get(reply_format.calls or "")
        related = [each for each in CALLS.values() if own and each is not own and each.opener == own.opener]
        self._syntaxes = [own, *([] if own_syntax_only else related)] if own else []
        self._harmony = reply_format.thoughts == HARMONY
        self._held = self._last_character = ""
        self._recipient: str | None = None
        self._thought_tail: str | None = None  # the thought from its first call opener on
        self._calls_in_thought: list[ToolCall] = []
        self._may_close_unopened = reply_format.may_close_unopened and reply_format.begins == "undecided"
        self._skips_space = self._has_answered = self._is_bare_call = False
        self.unreadable_calls = 0
        self._enter("header" if self._harmony and reply_format.begins == "undecided" else reply_format.begins)

    @property
    def thinking(self) -> bool:
        return self.state in ("thought", "header")

    @property
    def openers(self) -> list[str]:
        """The markers with which the reply could still begin something other than an answer."""
        if self._held or self._has_answered or self.thinking:
            return []
        thought = [self._thoughts.opener] if self._thoughts and self.state == "undecided" else []
        return thought + ([self._calls.opener] if self._calls and not self._format.must_call else [])

    def needs_text_of(self, special_token: str) -> bool:
        """Whether a special token is a marker here, or part of a call. Any other adds no text to the reply."""
        if self.state in ("call", "header"):
            return not self._format.must_call or self.state == "header"
        return self._thought_tail is not None or any(special_token in marker for marker in self._markers)

    def push(self, text: str) -> Parts:
        parts = Parts()
        self._held += text
        while self._advance(parts):
            pass
        return parts

    def flush(self) -> Parts:
        """Ends the reply, and returns whatever was held back."""
        parts = Parts()
        if self.state == "undecided":
            self._enter("answer")
        text, self._held = self._held, ""
        self._close(text, parts, None)
        parts.calls += self._calls_in_thought
        self._calls_in_thought = []
        return parts

    def _advance(self, parts: Parts) -> bool:
        """Reads the held text up to its next marker, and returns whether there may be more to read."""
        if self.state == "undecided":
            return self._decide()
        if self.state == "answer" and self._calls and self._calls.bare_json and not self._has_answered:
            start = "".join(self._held.split())
            if start.startswith(_BARE_CALL_STARTS):
                self._enter("call")
                self._is_bare_call = True
                return True
            if any(each.startswith(start) for each in _BARE_CALL_STARTS):
                return False
        found = [(place, marker) for marker in self._markers if (place := self._held.find(marker)) >= 0]
        if found:
            place, marker = min(found)
            text, self._held = self._held[:place], self._held[place + len(marker) :]
            self._pass_marker(text, marker, parts)
        elif self.state in ("thought", "answer"):
            safe = _settled_length(self._held, self._markers)
            text, self._held = self._held[:safe], self._held[safe:]
            self._release(text, parts)
        return bool(found)

    def _pass_marker(self, text: str, marker: str, parts: Parts) -> None:
        following, thoughts = self._markers[marker], self._thoughts
        is_thought_marker = thoughts is not None and marker in (thoughts.opener, thoughts.closer)
        if self.state == following == "thought" and not is_thought_marker:
            self._release(text, parts)
            self._thought_tail = (self._thought_tail or "") + marker
            return
        if self.state == "answer" and thoughts and is_thought_marker and not self._harmony:
            self._release(text, parts)
            if marker == thoughts.opener or self._last_character in _QUOTES:  # the answer only mentions a marker
                self._release(marker, parts)
            else:
                parts.reasoning, parts.answer, parts.answer_was_thought = parts.reasoning + parts.answer, "", True
                self._has_answered, self._skips_space = False, True
            self._may_close_unopened = False
            return self._enter("answer")
        self._close(text, parts, marker)
        self._enter(self._body_after(text) if self.state == "header" else following, marker)

    def _decide(self) -> bool:
        """Finds out whether the reply opens with a thought, a call or an answer. Only an answer keeps white space."""
        start = self._held.lstrip()
        for marker, state in self._markers.items():
            if start.startswith(marker):
                self._held = start[len(marker) :]
                self._enter(state, marker)
                return True
        if any(marker.startswith(start) for marker in self._markers):
            return False
        self._enter("answer")
        return True

    def _enter(self, state: State, marker: str | None = None) -> None:
        self.state: State = "call" if state == "answer" and self._format.must_call else state
        self._may_close_unopened &= self.state in ("undecided", "answer")
        self._markers = self._markers_of(self.state)
        if marker:
            self._skips_space, self._is_bare_call = True, False
            if self._calls and marker == self._calls.bare_opener:
                self._held = marker + self._held

    def _markers_of(self, state: State) -> dict[str, State]:
        """Maps each marker that means something in a state to the state that follows it."""
        if state == "call" and self._format.must_call:  # the schema ends the call, whose strings may hold anything
            return {}
        if self._harmony:
            return {HARMONY_BODY: "answer"} if state == "header" else dict.fromkeys(HARMONY_ENDS, "header")
        thoughts, calls, markers = self._thoughts, self._calls, dict[str, State]()
        if thoughts and state in ("undecided", "thought"):
            markers[thoughts.opener] = "thought"  # some models repeat the opener that is already in the prompt
            markers |= {thoughts.closer: "answer"} if state == "thought" else {}
        if thoughts and state == "answer" and self._may_close_unopened:
            markers |= {thoughts.opener: "answer", thoughts.closer: "answer"}
        if calls and state != "call" and not (state == "thought" and self._format.must_call):
            openers = filter(None, (calls.opener, calls.bare_opener))
            markers |= dict.fromkeys(openers, "thought" if state == "thought" else "call")
        if calls and calls.closer and state in ("call", "answer"):
            markers[calls.closer] = "answer"
        return markers

    def _body_after(self, header: str) -> State:
        recipient = _RECIPIENT.search(header)
        self._recipient = recipient[1] if recipient and self._calls and not self._format.must_call else None
        return "call" if self._recipient else "thought" if "analysis" in header else "answer"

    def _close(self, text: str, parts: Parts, marker: str | None) -> None:
        if self.state == "call":
            return self._read_call(text, parts, closed=marker is not None)
        if self.state != "header":
            self._release(text, parts)
        if self._thought_tail is not None:
            tail, self._thought_tail = self._thought_tail, None
            thought, self._calls_in_thought = self._split_final_calls(tail)
            self._release(thought, parts)

    def _split_final_calls(self, tail: str) -> tuple[str, list[ToolCall]]:
        """Returns the thought and the calls that it ends with. A call that more thinking follows was only a draft."""
        assert self._calls
        openers = "|".join(map(re.escape, filter(None, (self._calls.opener, self._calls.bare_opener))))
        for opener in list(re.finditer(openers, tail))[-_MOST_CALLS_IN_A_THOUGHT:]:
            parser = ReplyParser(self._format.model_copy(update={"begins": "answer"}))
            read = parser.push(tail[opener.start() :]) + parser.flush()
            if read.calls and not read.answer:
                return tail[: opener.start()], read.calls
        return tail, []

    def _release(self, text: str, parts: Parts) -> None:
        if self._thought_tail is not None:
            self._thought_tail += text
        elif text := text.lstrip() if self._skips_space else text:
            self._skips_space, self._last_character = False, text[-1]
            if self.state == "thought":
                parts.reasoning += text
            else:
                parts.answer += text
                self._has_answered = True

    def _read_call(self, text: str, parts: Parts, closed: bool) -> None:
        """Adds the text's calls to `parts`. Text that is no whole call of a known tool joins the answer."""
        readers = [syntax.read for syntax in self._syntaxes if closed or not syntax.needs_closer]
        for read in [read_json] if self._format.must_call else readers:
            try:
                calls = [call_of(self._recipient, text)] if self._recipient else read(text, self._format.tools)
            except (ValueError, TypeError, RecursionError) as error:
                log.debug("A tool call could not be read: %s", type(error).__name__)  # its message can quote the reply
                continue
            if {call.name for call in calls} <= {tool.name for tool in self._format.tools}:
                parts.calls += calls
                self._calls_in_thought = []  # calls after the thought replace those that it planned
                return
        self.unreadable_calls += not self._is_bare_call
        self._release(text, parts)


class StopFilter(Generic[Stretch]):
    """Passes on everything before the first stop, and holds back only what may still become one."""

    def __init__(self, stops: Iterable[Stretch], empty: Stretch) -> None:
        self._stops: list[Stretch] = list(stops)
        self._empty: Stretch = empty
        self._held: Stretch = empty
        self.stopped = False

    def push(self, piece: Stretch) -> Stretch:
        if self.stopped:
            return self._empty
        if not self._stops:
            return piece
        # One character or token at a time, so that the first stop to complete wins, however the reply is chunked.
        seen = self._held + piece
        for end in range(len(self._held) + 1, len(seen) + 1):
            lengths = [len(stop) for stop in self._stops if seen[max(0, end - len(stop)) : end] == stop]
            if lengths:
                self.stopped, self._held = True, self._empty
                return seen[: end - max(lengths)]
        start = _settled_length(seen, self._stops)
        self._held = seen[start:]
        return seen[:start]

    def flush(self) -> Stretch:
        held, self._held = self._held, self._empty
        return held


def _settled_length(seen: Stretch, markers: Collection[Stretch]) -> int:
    """Returns how much of `seen` is safe to release: all but a suffix that could still grow into a marker."""
    starts = range(max(0, len(seen) - max(map(len, markers), default=0) + 1), len(seen))
    return next((n for n in starts if any(marker[: len(seen) - n] == seen[n:] for marker in markers)), len(seen))
