"""The ways to run a model here, what is known of each, and which are worth measuring further."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import fmean
from typing import Any

import psutil
from pydantic import BaseModel, Field, PositiveFloat

from tokenpace.engine.analysis.verdict import Miss, at_most, within_memory
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.statistics import Interval, ratio
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_seconds
from tokenpace.engine.grid.gateway import ResolvedTarget
from tokenpace.engine.measures.bandwidth import usable_cores
from tokenpace.engine.measures.kl import SCALE
from tokenpace.engine.measures.memory import Footprint
from tokenpace.engine.studies.advice.records import REPLY_TOKENS, AdviceRequest

HOPELESS = 2.0
"""A candidate that takes this many times as long as a good one is dropped: noise or threads cannot close that gap."""
WORTH_TUNING, WORTH_SETTING = 1.3, 1.05
_seconds = attrgetter("seconds")


# Speed, ThreadSweep and Loss are stored in files that are named after them, so they must keep their names.
class Speed(BaseModel, allow_inf_nan=False):
    """A candidate's measured speed."""

    decode_tps: list[PositiveFloat] = Field(min_length=1)
    ttft_s: float
    disk_bytes: int
    warnings: list[Notice]
    longest_tokens: int | None = None
    """The longest prompt with its reply, which the memory is measured for."""
    reply_s: list[PositiveFloat] = []
    """The wait for a whole reply, in each repeat."""
    threads: int | None = None

    @property
    def times_s(self) -> list[float]:
        """The wait for a whole reply in each repeat, which is worked out if the stored record has no `reply_s`."""
        return self.reply_s or [self.ttft_s + (REPLY_TOKENS - 1) / speed for speed in self.decode_tps]

    @property
    def mean_s(self) -> float:
        return fmean(self.times_s)

    def clearly_faster(self, other: "Speed") -> bool:
        found = ratio(other.times_s, self.times_s)
        return found.supported and found.value > 1


class ThreadSweep(BaseModel):
    speeds: dict[int, Speed]


class Loss(BaseModel, allow_inf_nan=False):
    """A candidate's measured KL divergence from the same model at its highest precision."""

    kl_mean: float
    kl_ci95: Interval | None = None
    top1_agreement: float
    warnings: list[Notice] = []


@dataclass(eq=False)
class CandidateState:
    """One device and precision of one model, while the advisor measures it."""

    resolved: ResolvedTarget
    stored: bool = True
    named: bool = False
    """Whether the user named its device and precision. If so, it is measured however slow it is."""
    reference: ResolvedTarget | None = None
    keys: dict[type, dict[str, Any]] = field(default_factory=dict)
    """The cache key of each kind of record."""
    speed: Speed | None = None
    loss: Loss | None = None
    footprint: Footprint | None = None
    sweep: ThreadSweep | None = None
    threads_to_try: tuple[int, ...] = ()
    reused: bool = False
    rough: bool = False
    """Whether its speed is only a first estimate, with fewer repeats than were asked for."""
    busy: bool = False
    """Whether it was timed on a busy machine."""
    ruled_out: list[Miss] = field(default_factory=list)
    too_slow: Miss | None = None

    @property
    def target(self) -> Target:
        return self.resolved.target

    @property
    def source(self) -> Source:
        assert self.resolved.source
        return self.resolved.source

    @property
    def seconds(self) -> float:
        return self.speed.mean_s if self.speed else math.inf

    @property
    def todo(self) -> list[str]:
        needs = {
            "speed": self.speed is None or self.rough,
            "quality": self.loss is None,
            "memory": self.speed is not None and self.footprint is None,  # before that, "speed" covers the memory too
            "threads": bool(self.threads_to_try) and self.sweep is None,
        }
        missing = [step for step, needed in needs.items() if needed]
        if self.ruled_out or self.too_slow or not missing:
            return []
        return missing if self.stored else ["convert" if self.resolved.converts else "download", *missing]

    @property
    def own_threads(self) -> int:
        return (self.speed and self.speed.threads) or usable_cores()

    @property
    def threads(self) -> int | None:
        """The thread count that is clearly faster than the backend's own, if there is one."""
        if not (self.sweep and (own := self.sweep.speeds.get(self.own_threads))):
            return None
        threads, best = min(self.sweep.speeds.items(), key=lambda entry: entry[1].mean_s)
        return threads if best.clearly_faster(own) and own.mean_s > WORTH_SETTING * best.mean_s else None

    @property
    def best_speed(self) -> Speed:
        """The speed with the best thread count. The candidate must have been timed."""
        assert self.speed
        return self.sweep.speeds[threads] if self.sweep and (threads := self.threads) else self.speed

    def misses(self, request: AdviceRequest) -> list[Miss]:
        """Returns every known reason to rule this candidate out."""
        misses = [*self.ruled_out, *filter(None, [self.too_slow])]
        if self.footprint:
            misses += within_memory(self.footprint.bytes, request.max_memory)
        if self.speed and not self.rough:
            advice = "Allow {} for the first token, or try shorter prompts or a smaller model."
            ttft_s = self.best_speed.ttft_s
            misses += at_most("ttft", "first-token time", ttft_s, request.max_ttft_s, format_seconds, advice)
        if self.loss:
            misses += at_most("kl", "mean KL", self.loss.kl_mean, request.max_kl, "{:.3g}".format, "Allow a KL of {}.")
        return misses


def by_model(candidates: Iterable[CandidateState]) -> dict[str, list[CandidateState]]:
    groups: dict[str, list[CandidateState]] = {}
    for candidate in candidates:
        groups.setdefault(candidate.target.model, []).append(candidate)
    return groups


def faithful(kin: Sequence[CandidateState]) -> list[CandidateState]:
    """Returns a model's candidates whose KL is at most the top of int8's interval, or negligible if it has no int8."""
    losses = {candidate: candidate.loss for candidate in kin if candidate.loss and not candidate.ruled_out}
    bounds = [(loss.kl_ci95 or (0, loss.kl_mean))[1] for c, loss in losses.items() if c.target.precision == "int8"]
    return [candidate for candidate, loss in losses.items() if loss.kl_mean <= min(bounds, default=SCALE[0].below)]


def thread_counts(request: AdviceRequest) -> tuple[int, ...]:
    if request.threads is not None:
        return tuple(sorted(set(request.threads)))
    physical = min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())
    return tuple(sorted({max(physical // 2, 1), physical, usable_cores()}))


def update_shortlist(candidates: Sequence[CandidateState], request: AdviceRequest) -> None:
    """Marks the candidates that are far too slow. Once all else is measured, it picks those to sweep threads on.

    This follows from the measurements alone, so asking again gives the same list.
    """
    for candidate in candidates:
        candidate.too_slow, candidate.threads_to_try = None, ()
    for kin in by_model(candidates).values():
        in_time = (c for c in faithful(kin) if c.speed and c.speed.ttft_s <= (request.max_ttft_s or math.inf))
        good = min((c for c in in_time if c.footprint and not c.misses(request)), key=_seconds, default=None)
        for each in (c for c in kin if c.speed and c.todo and not (c.named or request.every_option)):
            if good and (times := each.seconds / good.seconds) > HOPELESS:
                rival = short_name(str(good.target))
                why = f"it takes {times:.1f} times as long as {rival}, so it was measured no further"
                each.too_slow = Miss("speed", why, times)
    if any(candidate.todo for candidate in candidates):
        return
    for kin in by_model(c for c in candidates if not (c.ruled_out or c.too_slow)).values():
        # The first token's limit is left out, since another thread count may meet it.
        for rivals in ([c for c in kin if all(miss.name == "ttft" for miss in c.misses(request))], faithful(kin)):
            for each in (c for c in rivals if c.seconds <= WORTH_TUNING * min(map(_seconds, rivals))):
                counts = {*thread_counts(request), each.own_threads}
                if each.stored and not each.busy and each.target.traits.is_cpu and len(counts) > 1:
                    each.threads_to_try = tuple(sorted(counts))


def next_to_judge(candidates: Sequence[CandidateState]) -> list[CandidateState]:
    """Returns the candidates whose memory and KL to measure next: the fastest, since they may rule out the rest."""
    groups = by_model(candidate for candidate in candidates if {"memory", "quality"} & set(candidate.todo)).values()
    return [
        c for kin in groups for c in kin if not c.rough or c.named or c.seconds <= HOPELESS * min(map(_seconds, kin))
    ]
