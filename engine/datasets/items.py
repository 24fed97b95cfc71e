"""One entry of a prompt set, as every study takes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.datasets.cells import shortened

Prompts = Annotated[tuple[Any, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]


@dataclass(frozen=True)
class Item:
    """A prompt, messages, or the reason why the entry is neither."""

    line: int | None
    prompt: str | None = None
    messages: tuple[Message, ...] = ()
    problem: str | None = None
    follow_ups: tuple[str, ...] = ()
    """What the user says next, each after the model's reply to the one before."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    tool_use: Mapping[str, Any] = field(default_factory=dict)
    """Its tools, and how they are to be chosen, as fields of a request."""
    id: Any = None
    expected: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row under its own names, less its messages."""
    sources: tuple[str, ...] = ()
    """The columns that the prompt was read from."""

    @property
    def has_system(self) -> bool:
        return bool(self.messages) and self.messages[0].role == "system"

    @property
    def replies(self) -> int:
        return 1 + len(self.follow_ups)

    @property
    def context(self) -> str:
        """The last thing that the model is asked."""
        text = self.follow_ups[-1] if self.follow_ups else self.messages[-1].content if self.messages else self.prompt
        return shortened(text or "").encode(errors="replace").decode()  # a refused prompt is still written out

    def conversation(self) -> list[Message]:
        """What the first reply answers."""
        return list(self.messages) or [Message(role="user", content=self.context)]

    def settings_over(self, settings: Settings) -> Settings:
        return settings.replace(**self.settings) if self.settings else settings

    def request(self, settings: Settings, *, raw: bool = False, system: str | None = None, **fields: Any) -> Request:
        """For the first reply. What the row says wins over what was said for all rows."""
        if self.problem:
            raise InputError(self.problem)
        return Request(
            prompt=self.prompt,
            messages=self.messages,
            system=None if self.has_system else system,
            raw=raw and not self.messages,
            settings=self.settings_over(settings),
            **fields | dict(self.tool_use),
        )

    def identity(self) -> Any:
        """All that the replies depend on, as JSON. Stored measurements are found by it."""
        asked = self.prompt or [message.model_dump(mode="json") for message in self.messages]
        more = [list(self.follow_ups), {**self.settings, **self.tool_use}]
        return [asked, *more] if any(more) else asked

    def place(self, number: int) -> str:
        return f"line {self.line}" if self.line else f"prompt {number}"
