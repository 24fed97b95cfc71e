"""What an evaluation asks for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator

from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL
from tokenpace.engine.core.validation import Text, one_as_tuple, size_in_bytes
from tokenpace.engine.datasets.cases import CaseSpec
from tokenpace.engine.tasks.method import MAX_SHOTS, Method


class EvalRequest(CaseSpec):
    """Every case goes to every target under every prompt. With no cases and no file, the built-in tasks do."""

    targets: tuple[TargetText, ...] = Field(default=(f"{DEFAULT_MODEL}@{AUTO}",), min_length=1, max_length=64)
    """A model with no @ stands for the devices and precisions that the advisor would try."""
    judge: TargetText | None = None
    """The model that scores the replies under the check `judge:RUBRIC`. It can be local or remote."""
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
    examples: Path | None = None
    """A file like the cases'. Each target also gets a row with fixed examples from it, and one with the nearest."""
    shots: int | None = Field(default=None, ge=1, le=MAX_SHOTS)
    """How many examples a prompt shows."""
    save: Text | None = None
    """The name under which the chosen row is saved as a task."""
    overwrite: bool = False
    """Whether a task that has the name already may be replaced."""

    _several = field_validator("targets", "users", mode="before")(one_as_tuple)
    _size = field_validator("max_memory", mode="before")(size_in_bytes)

    def with_prompts_of(self, methods: Iterable[Method]) -> Self:
        """Takes over each task's prompt that is filled from several columns, unless the request says how to ask."""
        needed = tuple(dict.fromkeys(method.prompt for method in methods if len(method.columns) > 1))
        return self if self.prompts or self.column or self.built_in else self.model_copy(update={"prompts": needed})
