"""One entry of a prompt set, in the form that every study takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.datasets.cells import shortened
from tokenpace.engine.datasets.options import Options

Prompts = Annotated[tuple[Any, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]


@dataclass(frozen=True)
class Item:
    """A row that was read: it has a prompt, or messages, or a problem that says why it has neither."""

    line: int | None
    prompt: str | None = None
    messages: tuple[Message, ...] = ()
    problem: str | None = None
    problem_field: str | None = None
    """The field of the study's request that can solve the problem, such as `column`."""
    follow_ups: tuple[str, ...] = ()
    """The user's later turns. Each is sent after the model's reply to the one before."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    tool_use: Mapping[str, Any] = field(default_factory=dict)
    """The row's tools and tool choice, as fields of a request."""
    id: Any = None
    expected: Any = None
    expected_columns: tuple[str, ...] = ()
    """The keys of the columns that could hold the expected answer. The first of them was read."""
    options: Options | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The user's own row, with its names, values and types unchanged, but without a column of messages."""
    sources: tuple[str, ...] = ()
    """The keys of the columns that the prompt was made from."""

    @property
    def has_system(self) -> bool:
        return bool(self.messages) and self.messages[0].role == "system"

    @property
    def replies(self) -> int:
        return 1 + len(self.follow_ups)

    @property
    def characters(self) -> int:
        return len(self.prompt or "") + sum(message.characters for message in self.messages)

    @property
    def context(self) -> str:
        """Returns the last thing that the model is asked."""
        text = self.follow_ups[-1] if self.follow_ups else self.messages[-1].content if self.messages else self.prompt
        return shortened(text or "").encode(errors="replace").decode()  # a refused prompt is still written out

    def conversation(self) -> list[Message]:
        """Returns the messages that the first reply answers."""
        return list(self.messages) or [Message(role="user", content=self.context)]

    def settings_over(self, settings: Settings) -> Settings:
        return settings.replace(**self.settings) if self.settings else settings

    def request(self, settings: Settings, *, raw: bool = False, system: str | None = None, **fields: Any) -> Request:
        """Returns the request for the first reply. The row's own values win over those given for all rows."""
        if self.problem:
            raise InputError(self.problem, field=self.problem_field)
        return Request(
            prompt=self.prompt,
            messages=self.messages,
            system=None if self.has_system else system,
            raw=raw and not self.messages,
            settings=self.settings_over(settings),
            **fields | dict(self.tool_use),
        )

    def identity(self) -> Any:
        """Returns everything in the row that its replies depend on, as JSON. Stored measurements are found by it."""
        asked = self.prompt or [message.model_dump(mode="json") for message in self.messages]
        more = [list(self.follow_ups), {**self.settings, **self.tool_use}]
        return [asked, *more] if any(more) else asked

    def place(self, number: int) -> str:
        return f"line {self.line}" if self.line else f"prompt {number}"
