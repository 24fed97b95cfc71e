"""Parts a reply into reasoning, answer and tool calls as it streams, wherever its pieces are cut."""

import logging
import re
from dataclasses import dataclass, field
from typing import Literal

from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.text.calls import call_of, read_json
from tokenpace.engine.text.markers import CALLS, HARMONY, HARMONY_BODY, HARMONY_ENDS, THOUGHTS

log = logging.getLogger(__name__)

State = Literal["undecided", "thought", "answer", "call", "header"]
"""A header is what harmony writes before each message, to say whom it is for."""

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")


@dataclass
class Parts:
    reasoning: str = ""
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Text is held back only while it may still become a marker, and a call until it is whole."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._thoughts = THOUGHTS.get(reply_format.thoughts or "")
        self._calls = CALLS.get(reply_format.calls or "")
        self._harmony = reply_format.thoughts == HARMONY
        self._held = ""
        self._recipient: str | None = None
        self._skips_space = self._has_answered = False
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

    def heeds(self, special_token: str) -> bool:
        """Whether it is a marker here, or a part of a call. Any other has no text."""
        if self.state in ("call", "header"):
            return not self._format.must_call or self.state == "header"
        return any(special_token in marker for marker in self._markers)

    def push(self, text: str) -> Parts:
        parts = Parts()
        self._held += text
        while self._advance(parts):
            pass
        return parts

    def flush(self) -> Parts:
        parts = Parts()
        if self.state == "undecided":
            self._enter("answer")
        text, self._held = self._held, ""
        self._close(text, parts)
        return parts

    def _advance(self, parts: Parts) -> bool:
        """Whether the state changed."""
        if self.state == "undecided":
            return self._decide()
        if self.state == "answer" and self._may_be_a_bare_call():
            if self._held.lstrip().startswith("{"):
                self._enter("call")
                return True
            if not self._held.strip():
                return False
        found = [(place, marker) for marker in self._markers if (place := self._held.find(marker)) >= 0]
        if found:
            place, marker = min(found)
            text, self._held = self._held[:place], self._held[place + len(marker) :]
            self._close(text, parts)
            self._enter(self._body_after(text) if self.state == "header" else self._markers[marker])
            self._skips_space = True
        elif self.state in ("thought", "answer"):
            safe = self._before_a_possible_marker()
            text, self._held = self._held[:safe], self._held[safe:]
            self._release(text, parts)
        return bool(found)

    def _decide(self) -> bool:
        """A thought or a call can open the reply after white space. An answer keeps its white space."""
        start = self._held.lstrip()
        for marker, state in self._markers.items():
            if start.startswith(marker):
                self._held, self._skips_space = start[len(marker) :], True
                self._enter(state)
                return True
        if any(marker.startswith(start) for marker in self._markers):
            return False
        self._enter("answer")
        return True

    def _enter(self, state: State) -> None:
        self.state: State = "call" if state == "answer" and self._format.must_call else state
        self._markers = self._markers_of(self.state)

    def _markers_of(self, state: State) -> dict[str, State]:
        """Each marker that can end the state, and what follows it."""
        if state == "call" and self._format.must_call:  # the schema ends it, and its strings may hold anything
            return {}
        if self._harmony:
            return {HARMONY_BODY: "answer"} if state == "header" else dict.fromkeys(HARMONY_ENDS, "header")
        thoughts, calls, markers = self._thoughts, self._calls, dict[str, State]()
        if thoughts and state in ("undecided", "thought"):
            markers[thoughts.opener] = "thought"  # some models open a thought that their template has opened
            markers |= {thoughts.closer: "answer"} if state == "thought" else {}
        if calls and state in ("undecided", "answer"):
            markers[calls.opener] = "call"
        if calls and calls.closer and state in ("call", "answer"):
            markers[calls.closer] = "answer"
        return markers

    def _body_after(self, header: str) -> State:
        recipient = _RECIPIENT.search(header)
        self._recipient = recipient[1] if recipient and self._calls and not self._format.must_call else None
        return "call" if self._recipient else "thought" if "analysis" in header else "answer"

    def _may_be_a_bare_call(self) -> bool:
        return bool(self._calls and self._calls.bare_json and not self._has_answered)

    def _before_a_possible_marker(self) -> int:
        held, longest = self._held, max(map(len, self._markers), default=0)
        starts = range(max(0, len(held) - longest + 1), len(held))
        return next((n for n in starts if any(marker.startswith(held[n:]) for marker in self._markers)), len(held))

    def _close(self, text: str, parts: Parts) -> None:
        if self.state == "call":
            self._read_call(text, parts)
        elif self.state != "header":
            self._release(text, parts)

    def _release(self, text: str, parts: Parts) -> None:
        if text := text.lstrip() if self._skips_space else text:
            self._skips_space = False
            if self.state == "thought":
                parts.reasoning += text
            else:
                parts.answer += text
                self._has_answered = True

    def _read_call(self, text: str, parts: Parts) -> None:
        """What cannot be read as a call of a known tool is an answer."""
        read = self._calls.read if self._calls and not self._format.must_call else read_json
        try:
            calls = [call_of(self._recipient, text)] if self._recipient else read(text, self._format.tools)
            if not {call.name for call in calls} <= {tool.name for tool in self._format.tools}:
                raise ValueError("there is no such tool")
        except (ValueError, RecursionError) as error:
            log.debug("A tool call could not be read: %s", type(error).__name__)  # its message can quote the reply
            self.unreadable_calls += not self._may_be_a_bare_call() or self._format.must_call
            self._release(text, parts)
        else:
            parts.calls += calls
