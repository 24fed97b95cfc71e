"""Reads the body of /v1/responses, and turns it into the engine's request."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.tools import MAX_TOOLS, ToolCall
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api.bodies import ANY_OBJECT, Body, Effort, JsonSchema, Length, refused_as, thinking_at
from tokenpace.ui.api.errors import ApiError
from tokenpace.ui.api.fields import Fields, only_types
from tokenpace.ui.api.messages import (
    MAX_MESSAGES,
    Content,
    FunctionDefinition,
    FunctionName,
    Uploads,
)

LOGPROBS = "message.output_text.logprobs"
_ITEMS = ("message", "function_call", "function_call_output", "reasoning")
_STATEFUL = ("previous_response_id", "conversation")


# Items are sent back as they were received, with ids, statuses and whatever a client has added.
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
            raise ApiError(400, message, stateful, "unsupported_parameter")
        with refused_as("input"):
            uploads.check_counts(map(_content_of, self.input))
            messages = _conversation(self.instructions, self.input, uploads)
        with refused_as("tools"):
            tools = tuple(tool.tool() for tool in self.tools)
        forced = None if isinstance(self.tool_choice, str) else self.tool_choice.name
        request = self._request(
            {"max_tokens": self.max_output_tokens, **thinking_at(self.reasoning.effort)},
            target=target,
            messages=messages,
            logprobs=self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None,
            tools=tools,
            tool_choice="required" if forced else self.tool_choice,
            forced_tool=forced,
            parallel_tool_calls=self.parallel_tool_calls,
        )
        return [request]

    def schema_asked(self) -> tuple[str, dict[str, Any] | None]:
        asked = self.text.format
        return "text.format", {"text": None, "json_object": ANY_OBJECT, "json_schema": asked.definition}[asked.type]


def _content_of(item: InputItem) -> Content:
    return item.content if isinstance(item, MessageItem) else item.output if isinstance(item, CallOutputItem) else []


def _conversation(instructions: str, items: Iterable[InputItem], uploads: Uploads) -> tuple[Message, ...]:
    """Builds messages from input items. An assistant's thought, text and calls are separate items, and one message."""
    turns: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []

    def assistant() -> dict[str, Any]:
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
        return turns[-1]

    for item in items:
        said = uploads.read(_content_of(item))
        if (said["images"] or said["files"]) and isinstance(item, MessageItem) and item.role != "user":
            raise InputError("only the user's messages and a tool's results have pictures or files.")
        match item:
            case ReasoningItem():
                assistant()["reasoning"] += "\n".join(part.text for part in item.content or item.summary)
            case CallItem():
                assistant()["tool_calls"].append(ToolCall(id=item.call_id, name=item.name, arguments=item.arguments))
            case CallOutputItem():
                turns.append({"role": "tool", **said, "tool_call_id": item.call_id})
            case MessageItem(role="assistant"):
                turn = assistant()
                turn["content"] = "\n".join(filter(None, [turn["content"], said["content"]]))
            case MessageItem():
                turns.append({"role": "user" if item.role == "user" else "system", **said})
    if all(turn["role"] == "assistant" and not turn["content"] for turn in turns):
        raise InputError("it holds no message.")
    return tuple(Message(**turn) for turn in turns)
