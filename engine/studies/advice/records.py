"""What the advisor keeps of an option. A class's name is part of its files' names."""

from statistics import fmean

from pydantic import BaseModel, Field, PositiveFloat

from tokenpace.engine.core.statistics import Interval, ratio
from tokenpace.engine.studies.advice.spec import REPLY_TOKENS


class Speed(BaseModel, allow_inf_nan=False):
    """Version 0.1.0 also wrote `memory_bytes`: what the model added to a shared process. That is never read."""

    decode_tps: list[PositiveFloat] = Field(min_length=1)
    """Repeat by repeat."""
    ttft_s: float
    disk_bytes: int
    warnings: list[str]
    longest_tokens: int | None = None
    """The longest prompt with its reply, which the memory is measured for."""
    reply_s: list[PositiveFloat] = []
    """The wait for a whole reply, repeat by repeat."""
    threads: int | None = None
    """As the backend reported them."""

    @property
    def times_s(self) -> list[float]:
        """A record without them is of one user and the default length, so they follow from the rest."""
        return self.reply_s or [self.ttft_s + (REPLY_TOKENS - 1) / speed for speed in self.decode_tps]

    @property
    def mean_s(self) -> float:
        return fmean(self.times_s)

    def clearly_faster(self, other: "Speed") -> bool:
        found = ratio(other.times_s, self.times_s)
        return found.supported and found.value > 1


class ThreadSweep(BaseModel):
    speeds: dict[int, Speed]
    """By thread count, the backend's own among them, timed one after the other."""


class Loss(BaseModel, allow_inf_nan=False):
    kl_mean: float
    kl_ci95: Interval | None = None
    top1_agreement: float
    warnings: list[str] = []
