"""Tools that a model may ask to have called. Tokenpace never runs one."""

import json
import secrets
import string
from typing import Annotated, Any

from pydantic import Field, field_validator

from tokenpace.engine.core.schemas import read_json_object
from tokenpace.engine.core.validation import Text, Validated

MAX_TOOLS = 128
CALL_ID_LENGTH = 9  # Mistral's templates take nine letters and digits, and nothing else

ToolName = Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=128)]  # a {1,128} in the regex compiles slowly


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))


class Tool(Validated):
    name: ToolName
    description: Text = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    """A JSON schema for its arguments."""

    @field_validator("parameters", mode="before")
    @classmethod
    def _bounded(cls, value: Any) -> Any:
        return read_json_object(value)

    def as_function(self) -> dict[str, Any]:
        """Returns the tool in the form that chat templates and OpenAI's protocol take."""
        return {"type": "function", "function": self.model_dump()}


class ToolCall(Validated):
    name: ToolName
    arguments: Text = "{}"
    """A JSON object, as text."""
    id: Text = Field(default_factory=new_call_id, max_length=200)

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value or "{}"

    def as_function(self) -> dict[str, Any]:
        """Returns the call in the form of OpenAI's protocol."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}
