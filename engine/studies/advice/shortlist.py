"""Which options are worth measuring further. It follows from what is known, so asking again gives the same."""

import math
from collections.abc import Sequence

from tokenpace.engine.core.units import format_size
from tokenpace.engine.studies.advice.options import Prospect, own_threads, thread_counts
from tokenpace.engine.studies.advice.spec import AdviceRequest
from tokenpace.engine.studies.quality.drift import SCALE

HOPELESS = 2.0
"""How many times as slow as a good option. Neither noise nor another thread count makes that up."""
WORTH_TUNING = 1.3
YARDSTICK = "int8"


def by_model(prospects: Sequence[Prospect]) -> dict[str, list[Prospect]]:
    groups: dict[str, list[Prospect]] = {}
    for prospect in prospects:
        groups.setdefault(prospect.target.model, []).append(prospect)
    return groups


def seconds(prospect: Prospect) -> float:
    return prospect.speed.mean_s if prospect.speed else math.inf


def limits_missed(prospect: Prospect, request: AdviceRequest) -> dict[str, str]:
    speed, loss, footprint, missed = prospect.best_speed, prospect.loss, prospect.footprint, {}
    if footprint and request.max_memory and not footprint.bytes:
        missed["memory"] = "its memory could not be measured, so it may be over the memory limit"
    elif footprint and request.max_memory and (footprint.bytes or 0) > request.max_memory:
        missed["memory"] = f"{footprint} is over the memory limit of {format_size(request.max_memory)}"
    if speed and request.max_ttft_s and speed.ttft_s > request.max_ttft_s and not prospect.glanced:
        missed["ttft"] = f"{speed.ttft_s:.3g} s is over the first-token limit of {request.max_ttft_s:g} s"
    if loss and request.max_kl is not None and loss.kl_mean > request.max_kl:
        missed["kl"] = f"a KL of {loss.kl_mean:.3g} is over the quality-loss limit of {request.max_kl:g}"
    return missed


def faithful(kin: Sequence[Prospect]) -> list[Prospect]:
    """Those options of one model that lose no more than int8 may; or, if there is no int8, a negligible amount."""
    losses = {prospect: prospect.loss for prospect in kin if prospect.loss and not prospect.ruled_out}
    bounds = [(loss.kl_ci95 or (0, loss.kl_mean))[1] for p, loss in losses.items() if p.target.precision == YARDSTICK]
    bound = min(bounds, default=SCALE[0].below)
    return [prospect for prospect, loss in losses.items() if loss.kl_mean <= bound]


def update_shortlist(prospects: Sequence[Prospect], request: AdviceRequest) -> None:
    """Sets each one's `dropped` and `threads_to_try`."""
    groups = by_model(prospects).values()
    for kin in groups:
        _drop_hopeless(kin, request)
    if not any(prospect.todo for prospect in prospects):
        for kin in groups:
            _choose_for_tuning(kin, request)


def next_to_judge(prospects: Sequence[Prospect]) -> list[Prospect]:
    """The fastest of each model whose memory or loss is not known, since one of them may rule out the rest."""
    wave = []
    for kin in by_model(prospects).values():
        waiting = [prospect for prospect in kin if {"memory", "quality"} & set(prospect.todo)]
        fastest = min(map(seconds, waiting), default=0)
        wave += [p for p in waiting if not p.glanced or p.named or seconds(p) <= HOPELESS * fastest]
    return wave


def _drop_hopeless(kin: Sequence[Prospect], request: AdviceRequest) -> None:
    def is_good(prospect: Prospect) -> bool:
        in_time = prospect.speed is not None and prospect.speed.ttft_s <= (request.max_ttft_s or math.inf)
        return in_time and prospect.footprint is not None and not limits_missed(prospect, request)

    good = min(filter(is_good, faithful(kin)), key=seconds, default=None)
    for prospect in kin:
        prospect.dropped, prospect.threads_to_try = None, ()
        if good and prospect.speed and prospect.todo and not (prospect.named or request.every_option):
            times = seconds(prospect) / seconds(good)
            if times > HOPELESS:
                prospect.dropped = f"it takes {times:.1f} times as long as {good.target}, so it was measured no further"


def _choose_for_tuning(kin: Sequence[Prospect], request: AdviceRequest) -> None:
    live = [prospect for prospect in kin if not (prospect.ruled_out or prospect.dropped)]
    # The first token's limit is left out, since another count may meet it.
    within = [prospect for prospect in live if not limits_missed(prospect, request).keys() - {"ttft"}]
    for rivals in (within, [prospect for prospect in faithful(kin) if prospect in live]):
        for prospect in rivals:
            close = seconds(prospect) <= WORTH_TUNING * min(map(seconds, rivals))
            if (
                close
                and prospect.speed
                and prospect.stored
                and not prospect.disturbed
                and prospect.target.traits.is_cpu
            ):
                counts = {*thread_counts(request), own_threads(prospect.speed)}
                prospect.threads_to_try = tuple(sorted(counts)) if len(counts) > 1 else ()
