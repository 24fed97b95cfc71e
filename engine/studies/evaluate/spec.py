"""What an evaluation asks for."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, Target
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.core.units import parse_size
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.datasets.items import Prompts
from tokenpace.engine.datasets.messages import to_tools

CHECKS = ("exact", "contains", "regex", "number", "choice", "json:PATH", "tool")
MAX_VARIANTS = 26
MAX_CHOICES = 200


class EvalRequest(Validated):
    """Every case goes to every target under every prompt. With no cases and no file, the built-in tasks do."""

    targets: tuple[TargetText, ...] = Field(default=(f"{DEFAULT_MODEL}@{AUTO}",), min_length=1, max_length=64)
    """A model with no @ stands for the devices and precisions that the advisor would try."""
    cases: Prompts | None = None
    """Each is what a row of the file may be."""
    file: Path | None = None
    column: Text | None = None
    prompts: tuple[Annotated[Text, Field(max_length=1_000_000)], ...] = Field(default=(), max_length=MAX_VARIANTS)
    """Templates over a row's columns, each a variant. With none, a row is read as in any prompt set."""
    expected: Text | None = None
    """The column with the right answers."""
    check: Text | Callable[[str, Any], object] | None = None
    """One of CHECKS, `exact` by default; or a function of the reply and the expected answer."""
    choices: tuple[Annotated[Text, Field(min_length=1)], ...] = Field(default=(), max_length=MAX_CHOICES)
    """For `choice`. By default a row's own `choices`, or else all the expected answers."""
    raw: bool = False
    system: Text | None = None
    template: Text | None = None
    tokenizer: Text | None = None
    settings: Settings = Field(default_factory=Settings)
    """Greedy, unless they say how to sample."""
    tools: tuple[Tool, ...] = ()
    """Offered with every case that has none of its own. Also as OpenAI's JSON, or its text."""
    min_accuracy: float | None = Field(default=None, ge=0, le=1)
    max_p95_s: float | None = Field(default=None, gt=0)
    max_memory: int | None = Field(default=None, gt=0)
    """In bytes, or as text such as 4GB."""
    users: tuple[Annotated[int, Field(ge=1, le=256)], ...] = Field(default=(), max_length=16)
    baseline: Path | None = None
    """An earlier result, as JSON."""
    fresh: bool = False
    """Measures again what was measured before."""
    prefix_cache: bool = True
    """Whether the start that the prompts share is read only once."""

    @field_validator("targets", "prompts", "users", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | int | Target) else value

    @field_validator("tools", mode="before")
    @classmethod
    def _as_published(cls, value: Any) -> Any:
        return to_tools(value)

    @field_validator("max_memory", mode="before")
    @classmethod
    def _size(cls, value: Any) -> Any:
        return parse_size(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.cases is not None and self.file is not None:
            raise ValueError("Give either cases or a file")
        if self.built_in and (self.prompts or self.column or self.expected or self.check):
            raise ValueError("The built-in tasks have their own prompts, answers and check. Give cases of your own")
        if self.prompts and self.column:
            raise ValueError("A prompt template names its own columns. Leave the column out")
        if len(set(self.prompts)) < len(self.prompts):
            raise ValueError("Two of the prompts are the same. Give each once")
        if self.raw and (self.system or self.template):
            raise ValueError("Raw mode sends the text as it is: leave out the system prompt and the template")
        if self.choices and not self.ranks:
            raise ValueError("Listed answers are for the check `choice`. Choose that, or leave them out")
        if self.ranks and (given := self.settings.model_dump(exclude_defaults=True)).keys() - {"temperature"}:
            raise ValueError(f"The check `choice` writes no reply, so it cannot obey {', '.join(given)}")
        if self.ranks and self.tools:
            raise ValueError("The check `choice` writes no reply, so it can call no tool. Use the check `tool`")
        if self.ranks and self.settings.temperature:
            raise ValueError("The check `choice` takes the likeliest answer, so it cannot obey a temperature")
        return self

    @property
    def built_in(self) -> bool:
        return self.cases is None and self.file is None

    @property
    def ranks(self) -> bool:
        return isinstance(self.check, str) and self.check.strip().lower() == "choice"

    @property
    def check_name(self) -> str:
        if callable(self.check):
            return getattr(self.check, "__name__", "function")
        return self.check or ("contains" if self.built_in else "exact")
