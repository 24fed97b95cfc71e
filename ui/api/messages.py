"""Messages and tools as Chat Completions has them, and the engine's that they mean."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from tokenpace.engine.core.request import Message
from tokenpace.engine.core.tools import MAX_TOOLS, Tool, ToolCall
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api.fields import Fields

MAX_MESSAGES = 2048
_TEXT_PARTS = ("text", "input_text", "output_text")


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: Text


def _parts(value: Any) -> Any:
    if isinstance(value, list):
        for kind in (part.get("type", "text") for part in value if isinstance(part, dict)):
            if kind not in _TEXT_PARTS:
                raise ValueError(f"Tokenpace supports only parts of type 'text', not {kind!r:.40}")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[
    list[TextPart], Field(fail_fast=True), BeforeValidator(_parts, json_schema_input_type=str | list[TextPart])
]


def text_of(content: Content) -> str:
    return "\n".join(part.text for part in content)


class FunctionDefinition(Fields):
    name: Text
    description: Text = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(default=None, description="A call is held to its schema when the call is forced.")

    def tool(self) -> Tool:
        return Tool(**self.model_dump(include={"name", "description", "parameters"}, exclude_none=True))


class ToolDefinition(Fields):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionName(BaseModel):
    name: Text


class NamedToolChoice(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class FunctionCalled(FunctionName):
    arguments: Text


class ToolCallBody(BaseModel):
    """Clients send back whatever they have added to it."""

    id: Text
    function: FunctionCalled


class MessageBody(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field(default=[])
    name: str | None = Field(default=None, description="Not shown to the model.")
    reasoning_content: Text = ""
    reasoning: Text = Field(default="", description="The same as `reasoning_content`.")
    tool_calls: list[ToolCallBody] = Field(default=[], max_length=MAX_TOOLS)
    tool_call_id: Text | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "MessageBody":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("Only the assistant's message can be without `content`")
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("A tool's message needs the `tool_call_id` of the call that it answers")
        return self

    def message(self) -> Message:
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=text_of(self.content),
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=tuple(ToolCall(id=call.id, **dict(call.function)) for call in self.tool_calls),
            tool_call_id=self.tool_call_id,
        )
