"""A server's reply in the making. A chunk is not a token, so chunks are timed and never counted as tokens."""

import codecs
import json
import math
from collections.abc import Callable
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Delta
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.run import FinishReason, decode_rate
from tokenpace.engine.core.tools import ToolCall, new_call_id
from tokenpace.engine.serving.remote.call import RemoteCall
from tokenpace.engine.serving.remote.chunks import CallPiece, Chunk, TokenCounts
from tokenpace.engine.serving.remote.redaction import Redactor, StreamRedactor
from tokenpace.engine.text.markers import THINK
from tokenpace.engine.text.reply_parser import ReplyParser
from tokenpace.engine.text.stops import StopFilter

BYTES_PER_TOKEN = 4
MAX_REPLY_CHARACTERS = 16_000_000
_ENDINGS: dict[str, FinishReason] = {"eos": "eos", "eos_token": "eos", "stop_sequence": "stop", "length": "length"}
_ENDINGS |= {"tool_calls": "eos"}


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)


class _ShownText:
    """A thought or an answer, without the keys that a server may repeat."""

    def __init__(self, redactor: Redactor) -> None:
        self._secrets = StreamRedactor(redactor)
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str, last: bool) -> str:
        self._pieces.append(self._secrets.push(text) + (self._secrets.flush() if last else ""))
        return self._pieces[-1]


class RemoteReply:
    def __init__(self, call: RemoteCall, redactor: Redactor, emit: Callable[[Delta], None]) -> None:
        self._call = call
        self._settings = call.settings
        self._emit = emit
        self._redactor = redactor
        self._answer, self._reasoning = _ShownText(redactor), _ShownText(redactor)
        # A server that does not part thoughts from the answer sends their markers.
        self._parser = ReplyParser(
            ReplyFormat() if call.request.raw else ReplyFormat(thoughts=THINK, begins="undecided")
        )
        self._call_pieces: dict[int, list[CallPiece]] = {}
        self._answer_s: float | None = None
        self._stops: StopFilter[str] = StopFilter(call.request.settings.stop, "")
        # JSON can carry half of a surrogate pair in one chunk, and the other half in the next.
        self._pairs = codecs.getincrementaldecoder("utf-16-le")("replace")
        self._written: list[str] = []
        self._size = 0
        self._times_s: list[float] = []
        self._usage: TokenCounts | None = None
        self._ending: Chunk | None = None
        self._ended_s = 0.0
        self._warnings: list[str] = []
        self.model = ""
        self.over = False
        """Nothing more needs to be read."""
        self.was_closed = False
        """By the server, with [DONE]."""

    @property
    def complete(self) -> bool:
        return self.over or self._ending is not None

    def accept(self, chunk: Chunk, time_s: float) -> None:
        self.model = chunk.model or self.model
        if written := chunk.written:
            self._usage = None  # a count from before this text is too low
            if self._stops.stopped:
                self._warnings.append("The server wrote on past a stop text, so the reply was ended here.")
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
        """The run's fields that follow from what arrived."""
        rest, calls = self._parser.flush(), self._whole_calls()
        self._show(rest.reasoning, self._stops.push(rest.answer) + self._stops.flush(), calls, last=True)
        usage, times = self._usage or TokenCounts(None, None, None, None), self._times_s
        # Servers that do not count send zeros.
        counted = usage.completion if usage.prompt != 0 and (usage.completion or not times) else None
        guess = min(estimate_tokens("".join(self._written)), self._settings.max_tokens or MAX_REPLY_CHARACTERS)
        tokens = guess if counted is None else counted
        prompt_tokens = usage.prompt or estimate_tokens(self._call.plain_prompt)
        cached = min(usage.cached or 0, prompt_tokens)
        estimated = counted is None or not usage.prompt
        reason, text = interruption or self._reason(counted), self._answer.text
        unseen = 0 if self._reasoning.text else usage.reasoning or 0
        # Without the count of cached tokens, the rate could be that of a cache.
        read = prompt_tokens - cached if usage.cached is not None and not estimated and not unseen else None
        # The server also counts an end token or a stop, which has no text and came with the ending.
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
        reasoning = self._whole(chunk.reasoning)
        parts = self._parser.push(self._whole(chunk.text))
        for piece in chunk.calls:
            self._call_pieces.setdefault(piece.index, []).append(piece)
        if self._answer_s is None and (parts.answer or chunk.calls):
            self._answer_s = time_s
        self._show(reasoning + parts.reasoning, self._stops.push(parts.answer))

    def _whole(self, text: str) -> str:
        return self._pairs.decode(text.encode("utf-16-le", "surrogatepass"))

    def _whole_calls(self) -> tuple[ToolCall, ...]:
        calls = []
        for pieces in self._call_pieces.values():
            name, given_id = (next(filter(None, (getattr(p, part) for p in pieces)), "") for part in ("name", "id"))
            arguments = "".join(self._whole(piece.arguments) for piece in pieces)
            name, given_id, arguments = map(self._redactor.hide, (name, given_id, arguments))
            try:
                calls.append(ToolCall(name=name, arguments=arguments, id=given_id or new_call_id()))
            except InputError:
                self._warnings.append("The server sent a tool call without a usable name, which was left out.")
        return tuple(calls)

    def _show(self, reasoning: str, text: str, calls: tuple[ToolCall, ...] = (), last: bool = False) -> None:
        reasoning, text = self._reasoning.add(reasoning, last), self._answer.add(text, last)
        if reasoning or text or calls:
            self._emit(Delta(text, (), (), reasoning=reasoning, tool_calls=calls))

    def _reason(self, tokens: int | None) -> FinishReason:
        said = self._ending.finish_reason if self._ending else None
        if self._stops.stopped:
            return "stop"
        if said is None:
            return "length" if tokens and tokens == self._settings.max_tokens else "eos"
        if said == "stop":
            return "stop" if self._settings.stop and not (self._ending and self._ending.matched_no_stop) else "eos"
        if said not in _ENDINGS:
            self._warnings.append(f"The server ended the reply for a reason of its own: {said}")
        return _ENDINGS.get(said, "stop")

    def _decode_rate(self, tokens: int, exact: bool) -> float | None:
        times = self._times_s
        if len(times) < 2 or times[-1] <= times[0]:
            return None
        if tokens <= _most_tokens(len(times)):
            return decode_rate(tokens, times[0], times[-1])
        if exact:
            self._warnings.append("The server sent several tokens in each chunk, so the decode rate is approximate.")
        return (tokens - tokens / len(times)) / (times[-1] - times[0])  # the first chunk starts the clock

    def _check(self, reason: FinishReason, text: str, called: bool, tokens: int | None, estimated: bool) -> None:
        """A server can accept a setting and then ignore it. These are the cases that show."""
        settings = self._settings
        faults = {
            "The server gave no token counts, so they are estimated from the length of the text.": estimated,
            "The server ignored ignore_eos: the reply ended early.": settings.ignore_eos and reason == "eos",
            "The server wrote more than max_tokens.": settings.max_tokens and (tokens or 0) > settings.max_tokens,
            "The server ignored the JSON schema: the reply is not JSON.": settings.json_schema is not None
            and reason == "eos"
            and not (called or _is_json(text)),
            "The length limit cut the JSON short.": settings.json_schema is not None and reason == "length",
            "Nothing was generated: the server sent no text.": not (text or called or self._reasoning.text),
            "The server ignored tool_choice: it called no tool.": self._call.request.must_call and not called,
            "Some servers cannot sample from no prompt: give one.": not (text or self._call.plain_prompt),
        }
        self._warnings += [warning for warning, applies in faults.items() if applies]


def _most_tokens(chunks: int) -> float:
    """That so many chunks hold if each token is sent as it comes: a character can take several."""
    return 1.5 * chunks + 1


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
