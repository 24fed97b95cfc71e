"""Serves /v1/responses. It keeps no state, so each request holds its whole conversation."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.tools import MAX_TOOLS, ToolCall
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api import bodies, logprobs
from tokenpace.ui.api.answer import Output, ReplyPiece, TextAnswer, blocks_of
from tokenpace.ui.api.bodies import Body, Effort, Fields, FunctionDefinition, FunctionName, Json, JsonSchema, Length
from tokenpace.ui.api.content import MAX_MESSAGES, Content, TextPart, UnreadMessage, Uploads, only_types
from tokenpace.ui.api.errors import ApiError, refused_as, unsupported

LOGPROBS = "message.output_text.logprobs"
_ITEMS = ("message", "function_call", "function_call_output", "reasoning")
_STATEFUL = ("previous_response_id", "conversation")
_ECHOED = {"temperature", "top_p", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "reasoning"}


# These item models ignore unknown fields, since clients send items back with ids, statuses and their own additions.
class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: Text
    name: Text
    arguments: Text


class CallOutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: Text
    output: Content


class ThoughtPart(BaseModel):
    text: Text


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: list[ThoughtPart] | None = None
    summary: list[ThoughtPart] = []


InputItem = MessageItem | CallItem | CallOutputItem | ReasoningItem


def _items(value: Any) -> Any:
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


class FunctionTool(FunctionDefinition):
    type: Literal["function"]


class ForcedFunction(FunctionName):
    type: Literal["function"]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Fields):
    format: TextFormat = TextFormat()


class ReasoningOptions(BaseModel):
    effort: Effort | None = None
    summary: str | None = Field(default=None, description="The thoughts are always given whole.")


class ResponsesBody(Body):
    input: Annotated[
        list[Annotated[InputItem, Field(discriminator="type"), only_types("input items", *_ITEMS)]],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_items, json_schema_input_type=str | list[InputItem]),
    ]
    instructions: Text = ""
    max_output_tokens: Length | None = None
    tools: list[Annotated[FunctionTool, only_types("tools", "function")]] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ForcedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default=[], max_length=32, description=f"Only `{LOGPROBS}` adds anything.")
    top_logprobs: int = Field(default=0, ge=0, le=20)
    previous_response_id: str | None = Field(default=None, description="Refused, since no response is kept.")
    conversation: Any = Field(default=None, description="Refused likewise.")

    def requests(self, target: str, uploads: Uploads) -> list[Request]:
        if stateful := next((name for name in _STATEFUL if getattr(self, name) is not None), None):
            message = f"Tokenpace keeps no responses, so `{stateful}` cannot be used. Send all the turns in `input`."
            raise unsupported(stateful, message)
        with refused_as("input"):
            messages = uploads.read(_conversation(self.instructions, self.input))
            if all(message.role == "assistant" and not message.content for message in messages):
                raise InputError("it holds no message.")
        request = self._request(
            {"max_tokens": self.max_output_tokens, **bodies.thinking_at(self.reasoning.effort)},
            target=target,
            messages=messages,
            logprobs=self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None,
            **bodies.tool_fields(self.tools, self.tool_choice, self.parallel_tool_calls),
        )
        return [request]

    def schema_asked(self) -> tuple[str, Json | None]:
        return "text.format", bodies.SCHEMAS.get(self.text.format.type, self.text.format.definition)


def _conversation(instructions: str, items: Iterable[InputItem]) -> list[UnreadMessage]:
    """Builds messages from input items, merging an assistant's reasoning, text and tool calls into one message."""
    messages = [UnreadMessage("system", [TextPart(type="text", text=instructions)])] if instructions else []

    def assistant() -> UnreadMessage:
        if not messages or messages[-1].role != "assistant":
            messages.append(UnreadMessage("assistant", []))
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                assistant().reasoning += "\n".join(part.text for part in item.content or item.summary)
            case CallItem():
                assistant().tool_calls.append(ToolCall(id=item.call_id, name=item.name, arguments=item.arguments))
            case CallOutputItem():
                messages.append(UnreadMessage("tool", item.output, tool_call_id=item.call_id))
            case MessageItem(role="assistant"):
                assistant().parts += [part for part in item.content if not isinstance(part, TextPart) or part.text]
            case MessageItem():
                messages.append(UnreadMessage(item.role, item.content))
    return messages


@dataclass
class ResponseAnswer(TextAnswer):
    """Writes the answer of /v1/responses: a list of output items, which a stream builds up event by event."""

    asked: ResponsesBody
    _items: list[Json] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def write(self, output: Iterator[Output]) -> Json:
        self._event("created", response=self._response("in_progress"))
        self._event("in_progress", response=self._response("in_progress"))
        for kind, pieces in blocks_of(output):
            if kind != "call":
                self._write_text(kind, pieces)
                continue
            for call in filter(None, (piece.call for piece in pieces)):
                place = self._add_item("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
                self._event("function_call_arguments.delta", **place, delta=call.arguments)
                self._event("function_call_arguments.done", **place, name=call.name, arguments=call.arguments)
                self._end_item(status="completed", arguments=call.arguments)
        response = self._response(self._status()) | {"usage": self._usage()} | self.warnings([self.runs[0]])
        self._event(self._status(), response=response)
        return response

    def fail(self, failure: ApiError) -> None:
        error = {"code": "server_error", "message": str(failure)}
        self._event("failed", response=self._response("failed") | {"error": error})

    def _write_text(self, kind: str, pieces: Iterator[ReplyPiece]) -> None:
        """Writes a message or a thought, as an item with one part. Only a message has logprobs."""
        if kind == "text":
            place = self._add_item("msg", type="message", role="assistant", content=[])
            part: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            place = self._add_item("rs", type="reasoning", summary=[], content=[])
            part = {"type": "reasoning_text", "text": ""}
        place["content_index"] = 0
        self._event("content_part.added", **place, part=part)
        self._items[-1]["content"].append(part)
        for piece in pieces:
            scores = {"logprobs": logprobs.for_chat(piece.tokens)} if kind == "text" else {}
            for name, added in {"text": piece.text, **scores}.items():
                part[name] += added
            self._event(f"{part['type']}.delta", **place, delta=piece.text, **scores)
        scores = {"logprobs": part["logprobs"]} if kind == "text" else {}
        self._event(f"{part['type']}.done", **place, text=part["text"], **scores)
        self._event("content_part.done", **place, part=part)
        self._end_item(status=self._status())

    def _add_item(self, prefix: str, **fields: Any) -> Json:
        """Begins an output item, and returns the fields by which events refer to it."""
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._event("output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)
        return {"item_id": item["id"], "output_index": len(self._items) - 1}

    def _end_item(self, **fields: str) -> None:
        self._items[-1] |= fields
        self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _event(self, kind: str, **fields: Any) -> None:
        name = f"response.{kind}"
        self.send({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    def _status(self) -> str:
        """Returns the status of an item that ends at this point. Only the reply's last item can be "incomplete"."""
        return "incomplete" if self.runs and self.runs[0].finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "instructions": self.asked.instructions or None,
            "output": self._items,
            "store": False,
            "text": self.asked.text.model_dump(by_alias=True, exclude_unset=True) or {"format": {"type": "text"}},
            "usage": None,
            **self.asked.model_dump(include=_ECHOED),
        }

    def _usage(self) -> Json:
        run = self.runs[0]
        return {
            "input_tokens": run.prompt_tokens,
            "input_tokens_details": {"cached_tokens": run.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": run.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": run.reasoning_tokens},
            "total_tokens": run.prompt_tokens + run.completion_tokens,
        }
