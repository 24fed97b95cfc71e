"""What a benchmark asks for."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from tokenpace.engine.analysis.baseline import DEFAULT_TOLERANCE
from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.statistics import MIN_REPEATS
from tokenpace.engine.core.validation import Text, Validated, one_as_tuple
from tokenpace.engine.datasets.items import Prompts

DEFAULT_WORKLOAD = "chat"
DEFAULT_REPEATS = 10


class Benchmark(Validated):
    """Every target runs every workload, at every thread count and concurrency, `repeats` times."""

    targets: tuple[TargetText, ...] = Field(max_length=64)
    workloads: tuple[Text, ...] = Field(default=(), max_length=64)
    """Presets' names, or exact lengths: 512x128, and 128,512,2048x64 for a sweep. By default, `chat`."""
    prompts: Prompts | None = None
    file: Path | None = None
    """Prompts of your own, given here or in a file, are one more workload."""
    column: Text | None = None
    raw: bool = False
    """Whether your own prompts go without a chat template."""
    repeats: int = Field(default=DEFAULT_REPEATS, ge=1, le=1000)
    threads: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field(default=(), max_length=64)
    concurrency: tuple[Annotated[int, Field(ge=1, le=256)], ...] = Field(default=(1,), max_length=64)
    settings: Settings = Field(default_factory=Settings)
    """These settings override those of a workload, but never an exact length."""
    system: Text | None = None
    template: Text | None = None
    tokenizer: Text | None = None
    owner: Text | None = None
    pause_s: float = Field(default=0.0, ge=0, le=3600)
    """A rest before each timed step, in which a screen can be redrawn or a laptop can cool."""
    baseline: Path | None = None
    """An earlier benchmark's JSON. The result then says which figures have regressed."""
    tolerance: float = Field(default=DEFAULT_TOLERANCE, ge=0, lt=1000)
    """The slowdown from the baseline that still passes, in percent."""

    _several = field_validator("targets", "workloads", "threads", "concurrency", mode="before")(one_as_tuple)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.targets:
            raise ValueError("Name at least one target")
        if not self.concurrency:
            raise ValueError("Name at least one concurrency, such as 1")
        if self.baseline and self.repeats < MIN_REPEATS:
            raise ValueError(f"Comparing with a baseline takes {MIN_REPEATS} repeats or more")
        if self.baseline is None and self.tolerance != DEFAULT_TOLERANCE:
            raise ValueError("A tolerance applies to a baseline. Name one, or leave it out")
        check_own_prompts(self.prompts, self.file, self.raw)
        return self


def check_own_prompts(prompts: Prompts | None, file: Path | None, raw: bool) -> None:
    if prompts is not None and file is not None:
        raise ValueError("Give either prompts or a file")
    if raw and prompts is None and file is None:
        raise ValueError("Raw mode is for prompts of your own. Give some, or leave it out")
