"""One entry of a batch's input."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message

Prompts = Annotated[tuple[Any, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]


@dataclass(frozen=True)
class Item:
    """A prompt, messages, or the reason why the entry is neither."""

    line: int | None
    prompt: str | None = None
    messages: tuple[Message, ...] = ()
    problem: str | None = None

    @property
    def has_system(self) -> bool:
        return bool(self.messages) and self.messages[0].role == "system"

    @property
    def context(self) -> str:
        text = self.messages[-1].content if self.messages else self.prompt or ""
        return text.encode(errors="replace").decode()  # a refused prompt is still written out


def to_item(value: Any, line: int | None) -> Item:
    """From a string, a list of messages, or an object with `prompt` or `messages`."""
    if isinstance(value, dict):
        given = [(_key(key), field) for key, field in value.items() if _key(key) in ("prompt", "messages")]
        given = [(key, field) for key, field in given if field is not None]
        if len(given) != 1:
            return Item(line, problem='An entry needs exactly one of "prompt" and "messages".')
        key, value = given[0]
        if not isinstance(value, str if key == "prompt" else list | tuple):
            return Item(line, problem='"prompt" must be a string, and "messages" a list.')
    if isinstance(value, str):
        return Item(line, prompt=value, problem=None if value.strip() else "The prompt is empty.")
    if not isinstance(value, list | tuple) or not value:
        return Item(line, problem='Expected a string, or an object with "prompt" or at least one of "messages".')
    try:
        return Item(line, messages=tuple(_to_message(message) for message in value))
    except InputError as error:
        return Item(line, problem=f"Bad message: {error}")


def _to_message(value: Any) -> Message:
    if isinstance(value, Message):
        return value
    if not isinstance(value, dict):
        raise InputError('expected an object with "role" and "content".')
    fields = {_key(key): field for key, field in value.items()}
    return Message(role=_key(fields.get("role")), content=fields.get("content"))


def _key(name: object) -> str:
    return str(name).strip().casefold()
