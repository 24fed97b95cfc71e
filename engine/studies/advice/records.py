"""What the advisor keeps of an option. A class's name is part of its files' names."""

from pydantic import BaseModel, Field, PositiveFloat

from tokenpace.engine.core.statistics import Interval


class Speed(BaseModel, allow_inf_nan=False):
    """Version 0.1.0 also wrote `memory_bytes`: what the model added to a shared process. That is never read."""

    decode_tps: list[PositiveFloat] = Field(min_length=1)
    """Repeat by repeat."""
    ttft_s: float
    disk_bytes: int
    warnings: list[str]
    longest_tokens: int | None = None
    """The longest prompt with its reply, which the memory is measured for."""


class Loss(BaseModel, allow_inf_nan=False):
    kl_mean: float
    kl_ci95: Interval | None = None
    top1_agreement: float
    warnings: list[str] = []
