"""Reads messages, their content and tools as Chat Completions has them. The other protocols share the content parts."""

import base64
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from tokenpace.engine.core.attachments import FILE_LIMITS, MAX_FILES, Attachment, FileLimits
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.images import IMAGE_LIMITS, Image, ImageLimits
from tokenpace.engine.core.request import Message
from tokenpace.engine.core.tools import MAX_TOOLS, Tool, ToolCall
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api.fields import EchoedFields, Fields, only_types

MAX_MESSAGES = 2048
_PARTS = ("text", "input_text", "output_text", "image_url", "input_image", "file", "input_file")


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: Text


class ImageUrl(BaseModel):
    url: str = Field(description="A data URL. Nothing is fetched.")


class ImagePart(BaseModel):
    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | str


class FileData(BaseModel):
    filename: Text | None = None
    file_data: str | None = Field(
        default=None, description="Base64, bare or as a data URL. No file is kept or fetched."
    )


class FilePart(FileData):
    """Chat Completions nests a file's fields under `file`, and Responses does not."""

    type: Literal["file", "input_file"]
    file: FileData | None = None

    @classmethod
    def holding(cls, name: str | None, data: str, is_text: bool) -> "FilePart":
        encoded = base64.b64encode(data.encode()).decode() if is_text else data
        return cls(type="file", filename=name, file_data=encoded)


Part = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type"), only_types("parts", *_PARTS)]


def text_as_part(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[
    list[Part], Field(fail_fast=True), BeforeValidator(text_as_part, json_schema_input_type=str | list[Part])
]


@dataclass(frozen=True)
class Uploads:
    """Decodes the pictures and files in a request, within the server's limits."""

    pictures: ImageLimits = IMAGE_LIMITS
    files: FileLimits = FILE_LIMITS
    reading_file: Callable[[], AbstractContextManager[None]] = nullcontext
    """Reading a PDF can take seconds, so a public server counts each file as one of its caller's requests."""

    def check_counts(self, contents: Iterable[Content]) -> None:
        """Refuses a request with too many, before any is decoded."""
        parts = [part for content in contents for part in content]
        self.pictures.check_count(sum(isinstance(part, ImagePart) for part in parts))
        if (files := sum(isinstance(part, FilePart) for part in parts)) > MAX_FILES:
            raise InputError(f"The request has {files:,} files; the limit is {MAX_FILES}. Send fewer.")

    def read(self, content: Content) -> dict[str, Any]:
        """Returns the content as the fields of a Message."""
        urls = [part.image_url for part in content if isinstance(part, ImagePart)]
        return {
            "content": "\n".join(part.text for part in content if isinstance(part, TextPart)),
            "images": [Image.from_url(url if isinstance(url, str) else url.url, self.pictures) for url in urls],
            "files": [self._file(part.file or part) for part in content if isinstance(part, FilePart)],
        }

    def _file(self, given: FileData) -> Attachment:
        if given.file_data is None:
            raise InputError("Tokenpace keeps no files and fetches none. Send the file itself, as `file_data`.")
        with self.reading_file():
            return Attachment.from_base64(given.filename or "file", given.file_data, self.files)


class FunctionDefinition(EchoedFields):
    name: Text
    description: Text = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(default=None, description="A call is held to its schema when the call is forced.")

    def tool(self) -> Tool:
        return Tool(**self.model_dump(include={"name", "description", "parameters"}, exclude_none=True))


class ToolDefinition(EchoedFields):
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
    """An earlier call. Fields that a client has added to it are ignored."""

    id: Text
    function: FunctionCalled


class MessageBody(EchoedFields):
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

    def message(self, uploads: Uploads) -> Message:
        return Message(
            role="system" if self.role == "developer" else self.role,
            **uploads.read(self.content),
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=tuple(ToolCall(id=call.id, **dict(call.function)) for call in self.tool_calls),
            tool_call_id=self.tool_call_id,
        )
