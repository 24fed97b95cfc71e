"""Messages and tools as Chat Completions has them, and the engine's that they mean."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from tokenpace.engine.core.image_files import ImageLimits
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.request import Message
from tokenpace.engine.core.tools import MAX_TOOLS, Tool, ToolCall
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api.fields import Fields

MAX_MESSAGES = 2048
_PARTS = ("text", "input_text", "output_text", "image_url", "input_image")


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: Text


class ImageUrl(BaseModel):
    url: str = Field(description="A data URL. Nothing is fetched.")


class ImagePart(BaseModel):
    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | str


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


def _parts(value: Any) -> Any:
    if isinstance(value, list):
        for kind in (part.get("type", "text") for part in value if isinstance(part, dict)):
            if kind not in _PARTS:
                raise ValueError(f"Tokenpace supports only parts of type 'text' and 'image_url', not {kind!r:.40}")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_parts, json_schema_input_type=str | list[Part])]


def text_of(content: Content) -> str:
    return "\n".join(part.text for part in content if isinstance(part, TextPart))


def said_in(content: Content, limits: ImageLimits) -> dict[str, Any]:
    """As the fields of a message."""
    urls = [part.image_url for part in content if isinstance(part, ImagePart)]
    images = [Image.from_url(url if isinstance(url, str) else url.url, limits) for url in urls]
    return {"content": text_of(content), "images": images}


def check_picture_count(contents: Iterable[Content], limits: ImageLimits) -> None:
    """Before any is decoded."""
    limits.check_count(sum(isinstance(part, ImagePart) for content in contents for part in content))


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

    def message(self, limits: ImageLimits) -> Message:
        return Message(
            role="system" if self.role == "developer" else self.role,
            **said_in(self.content, limits),
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=tuple(ToolCall(id=call.id, **dict(call.function)) for call in self.tool_calls),
            tool_call_id=self.tool_call_id,
        )
