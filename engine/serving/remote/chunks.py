"""What servers send, read with few assumptions about its shape."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TokenCounts:
    prompt: int | None
    completion: int | None
    cached: int | None
    reasoning: int | None


@dataclass(frozen=True)
class CallPiece:
    """Pieces with one index add up to one tool call."""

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
    """The protocol has one word for an end token and a stop text. vLLM tells them apart."""
    usage: TokenCounts | None = None
    model: str = ""
    error: str | None = None
    done: bool = False
    calls: tuple[CallPiece, ...] = ()

    @property
    def written(self) -> str:
        return self.reasoning + self.text + "".join(call.name + call.arguments for call in self.calls)


def read_chunk(data: str) -> Chunk:
    """One event of a stream, or a whole reply that was not streamed."""
    if data.strip() in ("", "[DONE]"):
        return Chunk(done=bool(data.strip()))
    value = _json(data)
    if not isinstance(value, dict):
        return Chunk(error="it sent something other than the OpenAI protocol's JSON")
    if value.get("error") or value.get("object") == "error":
        return Chunk(error=error_message(data))
    choices = value.get("choices")
    choice = _table(choices[0]) if isinstance(choices, list) and choices else {}
    delta = _table(choice.get("delta") or choice.get("message"))
    return Chunk(
        text=_text(delta.get("content") or choice.get("text") or delta.get("refusal")),
        reasoning=_text(delta.get("reasoning_content") or delta.get("reasoning")),
        finish_reason=_text(choice.get("finish_reason")) or None,
        matched_no_stop=choice.get("stop_reason", "") is None,
        usage=_usage(value),
        model=_text(value.get("model")),
        calls=tuple(_call_pieces(delta.get("tool_calls"))),
    )


def _call_pieces(calls: object) -> Iterator[CallPiece]:
    for place, call in enumerate(map(_table, calls if isinstance(calls, list) else ())):
        function, index = _table(call.get("function")), call.get("index")
        given = function.get("arguments")
        arguments = json.dumps(given) if isinstance(given, dict) else _text(given)
        yield CallPiece(
            index if type(index) is int else place, _text(call.get("id")), _text(function.get("name")), arguments
        )


def error_message(body: str) -> str:
    """The server's own words, without the copy of the request that some add to them."""
    found = _json(body)
    if not isinstance(found, dict):
        return "" if body.lstrip().startswith("<") else body
    error = found.get("error") or found.get("detail") or found
    if isinstance(error, list):
        return "; ".join(f"{problem.get('loc', '')} {problem.get('msg', '')}" for problem in map(_table, error))
    if isinstance(error, dict):
        message, field = _text(error.get("message")), _text(error.get("param"))
        return message if field in message else f"{field}: {message}"
    return str(error)


def read_models(body: str) -> dict[str, str]:
    """Each model's id → its owner, which is where some servers name themselves."""
    listed = _table(_json(body)).get("data")
    if not isinstance(listed, list):
        raise ValueError("something other than a list of models")
    owners = {_text(model.get("id")): _text(model.get("owned_by")) for model in map(_table, listed)}
    return {name: owner for name, owner in owners.items() if name.strip() and name.isprintable()}


def _usage(chunk: dict[str, Any]) -> TokenCounts | None:
    usage = _table(chunk.get("usage"))
    if not usage:
        return None
    cached = _table(usage.get("prompt_tokens_details")).get(
        "cached_tokens", _table(chunk.get("timings")).get("cache_n")
    )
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


def _text(value: object) -> str:
    if isinstance(value, list):
        return "".join(part for item in value if isinstance(part := _table(item).get("text"), str))
    return value if isinstance(value, str) else ""
