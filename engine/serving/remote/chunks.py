"""Reads what a server sends: events, chunks of a reply, errors and model lists. It assumes little about their shape."""

import codecs
import io
import json
from dataclasses import dataclass
from typing import Any

MAX_EVENT_CHARACTERS = 16_000_000


class EventReader:
    """Reads server-sent events from bytes that may be cut anywhere."""

    def __init__(self) -> None:
        utf8 = codecs.getincrementaldecoder("utf-8-sig")("replace")
        # Only CR and LF end a line. httpx's line reader would also split at U+2028 and the like, which models write.
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._line = ""
        self._data: list[str] = []
        self._size = 0

    def push(self, data: bytes, final: bool = False) -> list[str]:
        """Returns the data of each event that these bytes complete."""
        first, *later = self._decoder.decode(data, final).split("\n")
        *lines, self._line = self._line + first, *later
        events = [event for line in lines if (event := self._read(line))]
        if self._size + len(self._line) > MAX_EVENT_CHARACTERS:
            raise ValueError(f"an event of over {MAX_EVENT_CHARACTERS:,} characters")
        return events

    def flush(self) -> list[str]:
        """Returns a last event whose line is whole, but which lacks the blank line after it."""
        return list(filter(None, [*self.push(b"", final=True), self._read("")]))

    def _read(self, line: str) -> str | None:
        if not line:
            event, self._data, self._size = "\n".join(self._data), [], 0
            return event
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if name in ("data", "error"):  # some versions of llama.cpp send `error:` lines
            self._data.append(value if name == "data" else f'{{"error": {value}}}')
            self._size += len(line)
        return None


@dataclass(frozen=True)
class TokenCounts:
    prompt: int | None = None
    completion: int | None = None
    cached: int | None = None
    reasoning: int | None = None


@dataclass(frozen=True)
class CallPiece:
    """A part of a streamed tool call. The pieces with one index add up to one call."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Chunk:
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    matched_no_stop: bool = False
    """The reply ended at an end token and not at a stop text. Only vLLM says so."""
    usage: TokenCounts | None = None
    model: str = ""
    error: str | None = None
    done: bool = False
    calls: tuple[CallPiece, ...] = ()

    @property
    def written(self) -> str:
        return self.reasoning + self.text + "".join(call.name + call.arguments for call in self.calls)


def read_chunk(data: str) -> Chunk:
    """Reads one event of a stream, or a whole reply that was not streamed."""
    if data.strip() in ("", "[DONE]"):
        return Chunk(done=bool(data.strip()))
    value = _json(data)
    if not isinstance(value, dict):
        return Chunk(error="it sent something other than the OpenAI protocol's JSON")
    if value.get("error") or value.get("object") == "error":
        return Chunk(error=error_message(data))
    choice = next(iter(_tables(value.get("choices"))), {})
    delta = _table(choice.get("delta") or choice.get("message"))
    return Chunk(
        text=_text(delta.get("content") or choice.get("text") or delta.get("refusal")),
        reasoning=_text(delta.get("reasoning_content") or delta.get("reasoning")) or _thoughts(delta.get("content")),
        finish_reason=_text(choice.get("finish_reason")) or None,
        matched_no_stop=choice.get("stop_reason", "") is None,
        usage=_usage(value),
        model=_text(value.get("model")),
        calls=tuple(_call_piece(call, place) for place, call in enumerate(_tables(delta.get("tool_calls")))),
    )


def _thoughts(content: object) -> str:
    """Returns the thought that Mistral sends as a part of the content."""
    return "".join(_text(part.get("thinking")) for part in _tables(content))


def _call_piece(call: dict[str, Any], place: int) -> CallPiece:
    function, index = _table(call.get("function")), call.get("index")
    given = function.get("arguments")
    arguments = json.dumps(given) if isinstance(given, dict) else _text(given)
    return CallPiece(
        index if type(index) is int else place, _text(call.get("id")), _text(function.get("name")), arguments
    )


def error_message(body: str) -> str:
    """Returns the message in an error's body, without the echo of the request that some servers add."""
    if not isinstance(found := _json(body), dict | list):
        return "" if body.lstrip().startswith("<") else body
    return _complaint(found)


def _complaint(found: object, depth: int = 0) -> str:
    """Finds the message in any server's error. Mistral's lies under `message.detail`, and Gemini's in a list."""
    if isinstance(found, str):
        inner = _json(found)
        return _complaint(inner, depth + 1) if isinstance(inner, dict) else found
    if depth > 8:
        return ""
    if isinstance(found, list):
        return "; ".join(dict.fromkeys(_complaint(each, depth + 1) for each in found[:20]))
    error = _table(found)
    message = _complaint(next(filter(None, map(error.get, ("error", "detail", "message", "msg"))), ""), depth + 1)
    place = ".".join(map(str, error["loc"])) if isinstance(error.get("loc"), list) else _text(error.get("param"))
    return message if place in message else f"{place}: {message}"


def read_models(body: str) -> dict[str, str]:
    """Maps each listed model's id to its owner, which is where some servers name themselves."""
    listed = _table(_json(body)).get("data")
    if not isinstance(listed, list):
        raise ValueError("something other than a list of models")
    owners = {_text(model.get("id")): _text(model.get("owned_by")) for model in _tables(listed)}
    return {name: owner for name, owner in owners.items() if name.strip() and name.isprintable()}


def _usage(chunk: dict[str, Any]) -> TokenCounts | None:
    usage = _table(chunk.get("usage") or _table(chunk.get("x_groq")).get("usage"))
    if not usage:
        return None
    from_llama_cpp = _table(chunk.get("timings")).get("cache_n")
    cached = _table(usage.get("prompt_tokens_details")).get("cached_tokens", from_llama_cpp)
    reasoning = _table(usage.get("completion_tokens_details")).get("reasoning_tokens")
    counts = (usage.get("prompt_tokens"), usage.get("completion_tokens"), cached, reasoning)
    return TokenCounts(*(count if type(count) is int and 0 <= count < 2**31 else None for count in counts))


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _tables(value: object) -> list[dict[str, Any]]:
    return list(map(_table, value)) if isinstance(value, list) else []


def _text(value: object) -> str:
    """Returns a text, or the text of a list of parts. Anything else counts as empty."""
    if isinstance(value, str):
        return value
    return "".join(part["text"] for part in _tables(value) if isinstance(part.get("text"), str))
