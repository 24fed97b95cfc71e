"""Builds a server's reply from its chunks. A chunk is not a token, so chunks are timed and never counted as tokens."""

import codecs
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Delta
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.run import FinishReason, decode_rate
from tokenpace.engine.core.tools import ToolCall, new_call_id
from tokenpace.engine.decoding.reply import CUT_IN_THOUGHT, JSON_CUT
from tokenpace.engine.serving.remote.call import RemoteCall
from tokenpace.engine.serving.remote.chunks import CallPiece, Chunk, TokenCounts
from tokenpace.engine.serving.remote.endpoints import HIDDEN, KeyRedactor
from tokenpace.engine.text.markers import THINK
from tokenpace.engine.text.reply_parser import UNREADABLE_CALL, Parts, ReplyParser, StopFilter

BYTES_PER_TOKEN = 4
MAX_REPLY_CHARACTERS = 16_000_000
# A remote target takes no thinking budget, so this version of the advice does not suggest one.
_CUT_IN_THOUGHT = CUT_IN_THOUGHT.reworded("The length limit came while the model was thinking. Allow more tokens.")
_ENDINGS: dict[str, FinishReason] = {"eos": "eos", "eos_token": "eos", "stop_sequence": "stop", "length": "length"}
_ENDINGS |= {"tool_calls": "eos", "model_length": "length"}


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)


class RedactedText:
    """A thought or an answer as it grows, with any key that the server repeats hidden."""

    def __init__(self, redactor: KeyRedactor) -> None:
        self._secrets = redactor.secrets
        self._pieces: list[str] = []
        self._held = ""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, piece: str, last: bool = False) -> str:
        """Returns the text that is safe to show. A suffix that could begin a key is held back, unless `last` is set."""
        text = self._held + piece
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        reach = 0 if last else max(map(len, self._secrets), default=0)
        starts = range(max(0, len(text) - reach), len(text))
        cut = next((i for i in starts if any(secret.startswith(text[i:]) for secret in self._secrets)), len(text))
        self._pieces.append(text[:cut])
        self._held = text[cut:]
        return text[:cut]


class RemoteReply:
    """Collects the chunks of one reply, and works out its text, counts and times."""

    def __init__(
        self, call: RemoteCall, redactor: KeyRedactor, emit: Callable[[Delta], None], in_thought: bool = False
    ) -> None:
        """With `in_thought`, the first text is streamed as a thought, for a model that leaves out `<think>`."""
        self._call = call
        self._settings = call.settings
        self._emit = emit
        self._redactor = redactor
        self._answer, self._reasoning = RedactedText(redactor), RedactedText(redactor)
        self._presumes_thought = in_thought and not call.request.raw and self._settings.think is not False
        # A server that does not separate thoughts sends `<think>` tags, but no opening tag if its prompt had that.
        chat = ReplyFormat(
            thoughts=THINK,
            begins="thought" if self._presumes_thought else "undecided",
            may_close_unopened=self._settings.json_schema is None,
        )
        self._parser = ReplyParser(ReplyFormat() if call.request.raw else chat)
        self.closed_unopened = False
        """The reply closed a thought that it had not opened."""
        self._calls: list[list[CallPiece]] = []
        self._answer_s: float | None = None
        self._stops: StopFilter[str] = StopFilter(call.request.settings.stop, "")
        self._pairs = codecs.getincrementaldecoder("utf-16-le")("replace")
        self._written: list[str] = []
        self._size = 0
        self._times_s: list[float] = []
        self._usage: TokenCounts | None = None
        self._ending: Chunk | None = None
        self._ended_s = 0.0
        self._warnings: list[Notice] = []
        self.model = ""
        self.has_shown_text = False
        self.over = False
        """The reply has ended, so no more of the stream needs to be read."""
        self.was_closed = False
        """The server ended the stream with [DONE]."""

    @property
    def complete(self) -> bool:
        return self.over or self._ending is not None

    @property
    def was_filtered(self) -> bool:
        return self._ending is not None and self._ending.finish_reason == "content_filter"

    @property
    def is_missing(self) -> bool:
        """Whether the server sent no text, and nothing shows that a model ended its reply at once."""
        if self._written or self._ending is None or self.was_filtered:
            return not self._written
        counted = self._usage is not None and bool(self._usage.completion)
        return not (counted or self._call.request.raw or self._settings.stop or self._reason(None) == "length")

    def accept(self, chunk: Chunk, time_s: float) -> None:
        self.model = chunk.model or self.model
        if written := chunk.written:
            self._usage = None  # a count from before this text is too low
            if self._stops.stopped:
                message = "The server wrote on past a stop text, so the reply was ended here."
                self._warnings.append(Notice(message, "setting_ignored", field="settings.stop", severity="info"))
                self.over = True
                return
            self._size += len(written)
            if self._size > MAX_REPLY_CHARACTERS:
                raise ValueError(f"a reply of over {MAX_REPLY_CHARACTERS:,} characters")
            self._times_s.append(time_s)
            self._written.append(written)
            self._write(chunk, time_s)
        self._usage = chunk.usage or self._usage
        if chunk.finish_reason:
            self._ending, self._ended_s = chunk, time_s
        self.over = self.was_closed = chunk.done

    def finish(self, interruption: FinishReason | None) -> dict[str, Any]:
        """Ends the reply, and returns the fields of its run that follow from what arrived."""
        rest, was_cut = self._parser.flush(), bool(interruption) or self._reason(None) == "length"
        calls = self._whole_calls(was_cut)
        if self._presumes_thought and self._parser.thinking and not was_cut:  # this time the model did not think
            self._reasoning.add(rest.reasoning, last=True)
            rest, self._reasoning = Parts(answer=self._reasoning.text), RedactedText(self._redactor)
        self._show(rest.reasoning, self._stops.push(rest.answer) + self._stops.flush(), calls, last=True)
        usage, times = self._usage or TokenCounts(), self._times_s
        # Servers that do not count send zeros.
        counted = usage.completion if usage.prompt != 0 and (usage.completion or not times) else None
        guess = min(estimate_tokens("".join(self._written)), self._settings.max_tokens or MAX_REPLY_CHARACTERS)
        tokens = guess if counted is None else counted
        prompt_tokens = usage.prompt or estimate_tokens(self._call.plain_prompt)
        cached = min(usage.cached or 0, prompt_tokens)
        estimated = counted is None or not usage.prompt
        reason, text = interruption or self._reason(counted), self._answer.text
        unseen = 0 if self._reasoning.text else usage.reasoning or 0
        # Unless the server reports cached tokens, the prefill rate could be inflated by its prefix cache.
        read = prompt_tokens - cached if usage.cached is not None and not estimated and not unseen else None
        # The server's count includes the end token or stop, which has no text and arrived with the finish reason.
        if counted and reason in ("eos", "stop") and 1 < len(times) < counted - unseen <= _most_tokens(len(times)):
            times.append(max(self._ended_s, times[-1]))
        rate = self._decode_rate(tokens - unseen, exact=counted is not None)
        if not interruption:
            self._check(reason, text, bool(calls), counted, estimated)
        return {
            "text": text,
            "reasoning": self._reasoning.text,
            "reasoning_tokens": usage.reasoning or min(tokens, estimate_tokens(self._reasoning.text)),
            "answer_ttft_s": self._answer_s,
            "tool_calls": calls,
            "reply_format": self._call.reply_format,
            "settings": self._settings,
            "finish_reason": reason,
            "prompt_tokens": prompt_tokens,
            "cached_tokens": cached,
            "completion_tokens": tokens,
            "counts_estimated": estimated,
            "ttft_s": times[0] if times else None,
            "total_s": times[-1] if times else None,
            "decode_tps": rate,
            "prefill_tps": read / times[0] if read and times and times[0] else None,
            "warnings": self._warnings,
        }

    def _write(self, chunk: Chunk, time_s: float) -> None:
        if (reasoning := self._whole(chunk.reasoning)) and len(self._written) == 1:
            self._parser = ReplyParser(ReplyFormat())  # this server separates thoughts itself
        parts = self._parser.push(self._whole(chunk.text))
        if parts.answer_was_thought:
            self.closed_unopened = True
            self._reasoning.add(self._answer.text + self._answer.add(self._stops.flush(), last=True))
            self._answer, self._answer_s = RedactedText(self._redactor), None
        for piece in chunk.calls:
            self._pieces_of_call(piece).append(piece)
        if self._answer_s is None and (parts.answer or chunk.calls):
            self._answer_s = time_s
        self._show(reasoning + parts.reasoning, self._stops.push(parts.answer))

    def _whole(self, text: str) -> str:
        """Returns the text's whole characters. JSON can carry the halves of a surrogate pair in two chunks."""
        return self._pairs.decode(text.encode("utf-16-le", "surrogatepass"))

    def _pieces_of_call(self, piece: CallPiece) -> list[CallPiece]:
        """Returns the call that a piece belongs to. Some servers number every call 0, so a new id also starts one."""
        pieces = next((each for each in reversed(self._calls) if each[0].index == piece.index), None)
        if pieces is None or (piece.name and piece.id and pieces[0].id not in ("", piece.id)):
            self._calls.append(pieces := [])
        return pieces

    def _whole_calls(self, was_cut: bool) -> tuple[ToolCall, ...]:
        """Returns the calls that have a name and all their arguments. One that was cut short is never delivered."""
        calls = []
        for pieces in self._calls:
            name = next((piece.name for piece in pieces if piece.name), "")
            given_id = next((piece.id for piece in pieces if piece.id), "")
            arguments = "".join(self._whole(piece.arguments) for piece in pieces)
            name, given_id, arguments = map(self._redactor.hide, (name, given_id, arguments))
            with contextlib.suppress(InputError):
                if _is_json(arguments) or not (arguments or was_cut):
                    calls.append(ToolCall(name=name, arguments=arguments, id=given_id or new_call_id()))
        if len(calls) < len(self._calls):
            message = "The server sent a tool call that is unfinished or malformed, which was left out."
            self._warnings.append(UNREADABLE_CALL.reworded(message))
        return tuple(calls)

    def _show(self, reasoning: str, text: str, calls: tuple[ToolCall, ...] = (), last: bool = False) -> None:
        reasoning, text = self._reasoning.add(reasoning, last), self._answer.add(text, last)
        if reasoning or text or calls:
            self.has_shown_text = True
            self._emit(Delta(text, (), (), reasoning=reasoning, tool_calls=calls))

    def _reason(self, tokens: int | None) -> FinishReason:
        said = self._ending.finish_reason if self._ending else None
        if self._stops.stopped:
            return "stop"
        if said is None:
            return "length" if tokens and tokens == self._settings.max_tokens else "eos"
        if said == "stop":
            return "stop" if self._settings.stop and not (self._ending and self._ending.matched_no_stop) else "eos"
        return _ENDINGS.get(said, "stop")

    def _decode_rate(self, tokens: int, exact: bool) -> float | None:
        times = self._times_s
        if len(times) < 2 or times[-1] <= times[0]:
            return None
        if tokens <= _most_tokens(len(times)):
            return decode_rate(tokens, times[0], times[-1])
        if exact:
            message = "The server sent several tokens in each chunk, so the decode rate is approximate."
            self._warnings.append(Notice(message, "rate_approximate", severity="info"))
        return (tokens - tokens / len(times)) / (times[-1] - times[0])  # the first chunk starts the clock

    def _check(self, reason: FinishReason, text: str, called: bool, tokens: int | None, estimated: bool) -> None:
        """Adds a notice for each sign that the server ignored a setting, or that the reply is not whole."""
        settings, thought = self._settings, self._reasoning.text
        has_schema, said = settings.json_schema is not None, self._ending and self._ending.finish_reason
        if estimated:
            message = "The server gave no token counts, so they are estimated from the length of the text."
            self._warnings.append(Notice(message, "counts_estimated"))
        ignored = {
            "settings.ignore_eos": settings.ignore_eos and reason == "eos" and "ignore_eos: the reply ended early",
            "settings.max_tokens": (tokens or 0) > (settings.max_tokens or math.inf) and "max_tokens: it wrote more",
            "settings.think": settings.think is False and thought and "the request not to think",
            "tool_choice": self._call.request.must_call and not called and "tool_choice: it called no tool",
        }
        if has_schema and reason == "eos" and not (called or _is_json(text)):
            ignored["settings.json_schema"] = "the JSON schema: the reply is not JSON"
        self._warnings += [
            Notice(f"The server ignored {what}.", "setting_ignored", field=field, severity="serious")
            for field, what in ignored.items()
            if what
        ]
        if said not in (None, "stop", *_ENDINGS):
            message = f"The server ended the reply itself: {said}"
            self._warnings.append(Notice(message, "ended_by_server", severity="serious"))
        if reason == "length" and thought and not (text or called):
            self._warnings.append(_CUT_IN_THOUGHT)
        elif reason == "length" and has_schema:
            self._warnings.append(JSON_CUT)
        if not (text or called or thought):
            message = "Nothing was generated: the server sent no text."
            self._warnings.append(Notice(message, "empty_reply", severity="serious"))


def _most_tokens(chunks: int) -> float:
    """Returns the most tokens that this many chunks can hold if nothing is buffered. A character can take several."""
    return 1.5 * chunks + 1


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
