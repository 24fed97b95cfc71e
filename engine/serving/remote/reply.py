"""A server's reply in the making. A chunk is not a token, so chunks are timed and never counted as tokens."""

import codecs
import json
import math
from collections.abc import Callable
from typing import Any

from tokenpace.engine.core.run import FinishReason, decode_rate
from tokenpace.engine.serving.remote.call import RemoteCall
from tokenpace.engine.serving.remote.chunks import Chunk, TokenCounts
from tokenpace.engine.serving.remote.redaction import Redactor, StreamRedactor
from tokenpace.engine.text.stops import StopFilter

BYTES_PER_TOKEN = 4
MAX_REPLY_CHARACTERS = 16_000_000
_ENDINGS: dict[str, FinishReason] = {"eos": "eos", "eos_token": "eos", "stop_sequence": "stop", "length": "length"}


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)


class RemoteReply:
    def __init__(self, call: RemoteCall, redactor: Redactor, emit: Callable[[str], None]) -> None:
        self._call = call
        self._settings = call.settings
        self._emit = emit
        self._secrets = StreamRedactor(redactor)
        self._stops: StopFilter[str] = StopFilter(call.request.settings.stop, "")
        # JSON can carry half of a surrogate pair in one chunk, and the other half in the next.
        self._pairs = codecs.getincrementaldecoder("utf-16-le")("replace")
        self._pieces: list[str] = []
        self._written: list[str] = []
        self._size = 0
        self._thinking = self._thought = False
        self._times_s: list[float] = []
        self._usage: TokenCounts | None = None
        self._ending: Chunk | None = None
        self._ended_s = 0.0
        self._warnings: list[str] = []
        self.model = ""
        self.over = False
        """Nothing more needs to be read."""

    @property
    def complete(self) -> bool:
        return self.over or self._ending is not None

    def accept(self, chunk: Chunk, time_s: float) -> None:
        self.model = chunk.model or self.model
        if written := chunk.reasoning + chunk.text:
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
            self._write(chunk)
        self._usage = chunk.usage or self._usage
        if chunk.finish_reason:
            self._ending, self._ended_s = chunk, time_s
        self.over = chunk.done

    def finish(self, interruption: FinishReason | None) -> dict[str, Any]:
        """The run's fields that follow from what arrived."""
        self._show(self._stops.flush())
        self._show("</think>" if self._thinking else "", last=True)
        usage, times = self._usage or TokenCounts(None, None, None, None), self._times_s
        # Servers that do not count send zeros.
        counted = usage.completion if usage.prompt != 0 and (usage.completion or not times) else None
        guess = min(estimate_tokens("".join(self._written)), self._settings.max_tokens or MAX_REPLY_CHARACTERS)
        tokens = guess if counted is None else counted
        prompt_tokens = usage.prompt or estimate_tokens(self._call.plain_prompt)
        cached = min(usage.cached or 0, prompt_tokens)
        estimated = counted is None or not usage.prompt
        reason, text = interruption or self._reason(counted), "".join(self._pieces)
        unseen = 0 if self._thought else usage.reasoning or 0
        # Without the count of cached tokens, the rate could be that of a cache.
        read = prompt_tokens - cached if usage.cached is not None and not estimated and not unseen else None
        # The server also counts an end token or a stop, which has no text and came with the ending.
        if counted and reason in ("eos", "stop") and 1 < len(times) < counted - unseen <= _most_tokens(len(times)):
            times.append(max(self._ended_s, times[-1]))
        rate = self._decode_rate(tokens - unseen, exact=counted is not None)
        if not interruption:
            self._check(reason, text, counted, estimated)
        return {
            "text": text,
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

    def _write(self, chunk: Chunk) -> None:
        self._thought |= bool(chunk.reasoning)
        if chunk.reasoning and self._settings.json_schema is None:  # else the text must be the JSON alone
            self._show(("" if self._thinking else "<think>") + self._whole(chunk.reasoning))
            self._thinking = True
        if chunk.text:
            self._show(("</think>" if self._thinking else "") + self._stops.push(self._whole(chunk.text)))
            self._thinking = False

    def _whole(self, text: str) -> str:
        return self._pairs.decode(text.encode("utf-16-le", "surrogatepass"))

    def _show(self, text: str, last: bool = False) -> None:
        if text := self._secrets.push(text) + (self._secrets.flush() if last else ""):
            self._pieces.append(text)
            self._emit(text)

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

    def _check(self, reason: FinishReason, text: str, tokens: int | None, estimated: bool) -> None:
        """A server can accept a setting and then ignore it. These are the cases that show."""
        settings = self._settings
        faults = {
            "The server gave no token counts, so they are estimated from the length of the text.": estimated,
            "The server ignored ignore_eos: the reply ended early.": settings.ignore_eos and reason == "eos",
            "The server wrote more than max_tokens.": settings.max_tokens and (tokens or 0) > settings.max_tokens,
            "The server ignored the JSON schema: the reply is not JSON.": settings.json_schema is not None
            and reason == "eos"
            and not _is_json(text),
            "The length limit cut the JSON short.": settings.json_schema is not None and reason == "length",
            "Nothing was generated: the server sent no text.": not text,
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
