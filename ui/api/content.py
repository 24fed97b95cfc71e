"""Reads the text, pictures and files of a conversation's turns, which all three protocols have in common."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokenpace.engine.core.attachments import FILE_LIMITS, MAX_FILES, Attachment, FileLimits
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.images import IMAGE_LIMITS, Image, ImageLimits
from tokenpace.engine.core.request import Message
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.core.validation import Text

MAX_MESSAGES = 2048
_PARTS = ("text", "input_text", "output_text", "image_url", "input_image", "file", "input_file")


def only_types(what: str, *supported: str) -> BeforeValidator:
    """Returns a validator that refuses an unsupported `type` by name, before pydantic reports missing fields."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type")) not in (None, *supported):
            raise ValueError(f"This server has no {what} of the type {kind!r:.60}, only {', '.join(supported)}")
        return given

    return BeforeValidator(check)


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
    """An attached file. Chat Completions nests its fields under `file`, and Responses does not."""

    type: Literal["file", "input_file"]
    file: FileData | None = None


def text_as_part(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Part = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type"), only_types("parts", *_PARTS)]
Content = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(text_as_part, str | list[Part])]


@dataclass
class UnreadMessage:
    """A message of any protocol, whose pictures and files have not been decoded yet."""

    role: str
    parts: Content
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    is_error: bool = False


@dataclass(frozen=True)
class Uploads:
    """Decodes the pictures and files in a request, within the server's limits."""

    pictures: ImageLimits = IMAGE_LIMITS
    files: FileLimits = FILE_LIMITS
    reading_file: Callable[[], AbstractContextManager[None]] = nullcontext
    """Reading a PDF can take seconds, so a public server counts each file as one of its caller's requests."""

    def read(self, messages: Sequence[UnreadMessage]) -> list[Message]:
        """Decodes the messages. A request with too many pictures or files is refused before any is decoded."""
        parts = [part for message in messages for part in message.parts]
        self.pictures.check_count(sum(isinstance(part, ImagePart) for part in parts))
        if (files := sum(isinstance(part, FilePart) for part in parts)) > MAX_FILES:
            raise InputError(f"The request has {files:,} files; the limit is {MAX_FILES}. Send fewer.")
        return [self._message(message) for message in messages]

    def _message(self, unread: UnreadMessage) -> Message:
        text = "\n".join(part.text for part in unread.parts if isinstance(part, TextPart))
        urls = [part.image_url for part in unread.parts if isinstance(part, ImagePart)]
        return Message(
            role="system" if unread.role == "developer" else unread.role,
            content=f"Error: {text}" if unread.is_error else text,
            images=[Image.from_url(url if isinstance(url, str) else url.url, self.pictures) for url in urls],
            files=[self._file(part.file or part) for part in unread.parts if isinstance(part, FilePart)],
            reasoning=unread.reasoning,
            tool_calls=unread.tool_calls,
            tool_call_id=unread.tool_call_id,
        )

    def _file(self, given: FileData) -> Attachment:
        if given.file_data is None:
            raise InputError("Tokenpace keeps no files and fetches none. Send the file itself, as `file_data`.")
        with self.reading_file():
            return Attachment.from_base64(given.filename or "file", given.file_data, self.files)
