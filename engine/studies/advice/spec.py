"""What the advisor is asked, and what it answers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import parse_size
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.studies.bench.spec import check_own_prompts
from tokenpace.engine.studies.prompts.items import Prompts
from tokenpace.engine.studies.quality.spec import LocalTarget

DEFAULT_REPEATS = 5


class AdviceRequest(Validated):
    """A model stands for all of its devices and precisions; MODEL@DEVICE[/PRECISION] for fewer."""

    models: tuple[LocalTarget, ...] = Field(max_length=16)
    prompts: Prompts | None = None
    file: Path | None = None
    column: Text | None = None
    raw: bool = False
    max_memory: int | None = Field(default=None, gt=0)
    """In bytes, or as text such as 4GB."""
    max_ttft_s: float | None = Field(default=None, gt=0)
    max_kl: float | None = Field(default=None, ge=0)
    repeats: int = Field(default=DEFAULT_REPEATS, ge=2, le=1000)
    fresh: bool = False
    """Measures again what is already known."""
    pause_s: float = Field(default=0.0, ge=0, le=3600)
    """As in a Benchmark."""

    @field_validator("models", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | Target) else value

    @field_validator("max_memory", mode="before")
    @classmethod
    def _size(cls, value: Any) -> Any:
        return parse_size(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.models:
            raise ValueError("Name at least one model")
        check_own_prompts(self.prompts, self.file, self.raw)
        return self


@dataclass(frozen=True)
class AdviceCandidate:
    """One way to run one model. docs/advisor.md defines every field."""

    target: str
    reference: str | None = None
    todo: list[str] = field(default_factory=list)
    reused: bool = False
    decode_tps: float | None = None
    decode_ci95: Interval | None = None
    ttft_s: float | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    kl_mean: float | None = None
    kl_ci95: Interval | None = None
    top1_agreement: float | None = None
    unbeaten: bool = False
    excluded_by: dict[str, str] = field(default_factory=dict)
    """memory, ttft, kl or error → the reason."""
    warnings: list[str] = field(default_factory=list)

    @property
    def measured(self) -> bool:
        return self.decode_tps is not None and self.kl_mean is not None


@dataclass(frozen=True)
class Advice:
    recommended: str | None
    reason: str
    candidates: list[AdviceCandidate]
    unavailable: list[str]
    """Devices and precisions that this machine lacks, with why."""
    needs_s: float | None
    needs_disk_bytes: int | None
    needs_download_bytes: int | None
    """Estimates, for the work that is still to do."""
    warnings: list[str]
    script: str | None = None
    """Runs the recommended target without Tokenpace."""
    best_of_each: dict[str, str] = field(default_factory=dict)
    """Model → its best option within the limits."""

    @property
    def complete(self) -> bool:
        return not any(candidate.todo for candidate in self.candidates)
