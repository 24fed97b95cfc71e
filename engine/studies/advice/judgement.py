"""From measurements and limits to a recommendation."""

from collections.abc import Sequence
from dataclasses import replace

from tokenpace.engine.core.statistics import MIN_REPEATS, ratio, summarize
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_rate, format_seconds, format_size
from tokenpace.engine.studies.advice.options import Prospect
from tokenpace.engine.studies.advice.spec import AdviceCandidate, AdviceRequest
from tokenpace.engine.studies.quality.drift import NEGLIGIBLE_KL, drift_words, format_kl

CLOSE_SPEED = 0.85
NOT_COMPARED = "What these models can do has not been compared, so this does not say which to run for your task."
NO_ANSWERS_CHECKED = "No answers were checked, so whether it can do your task is not known."


def judge(prospects: Sequence[Prospect], request: AdviceRequest) -> tuple[list[AdviceCandidate], str | None, str]:
    """The candidates, the recommended target, and the reason."""
    candidates = [_describe(prospect, request) for prospect in prospects]
    measured = [candidate for candidate in candidates if candidate.measured]
    candidates = [replace(c, unbeaten=c.measured and not any(_beats(o, c) for o in measured)) for c in candidates]
    if waiting := sum(bool(candidate.todo) for candidate in candidates):
        return candidates, None, f"Still to be measured: {waiting} of {len(candidates)} options."
    eligible = [candidate for candidate in measured if not candidate.excluded_by]
    if not eligible:
        reasons = (f"{c.target}: {', and '.join(c.excluded_by.values()).rstrip('.')}." for c in candidates)
        return candidates, None, " ".join(["No option fits.", *reasons])
    limited = any(limit is not None for limit in (request.max_memory, request.max_ttft_s, request.max_kl))
    best, why = _choose(eligible, prospects, " within your limits" if limited else "")
    if len({prospect.target.model for prospect in prospects}) == 1:
        return candidates, best.target, f"Run {best.target}: {why}, {_figures(best)}. {NO_ANSWERS_CHECKED}"
    each = " and ".join(best_of_each(candidates, prospects).values())
    by_speed = f"By speed alone, run {best.target}: {why}, {_figures(best)}."
    return candidates, best.target, f"{NOT_COMPARED} The best option of each: {each}. {by_speed}"


def best_of_each(candidates: Sequence[AdviceCandidate], prospects: Sequence[Prospect]) -> dict[str, str]:
    if any(candidate.todo for candidate in candidates):
        return {}
    by_model: dict[str, list[AdviceCandidate]] = {}
    for candidate, prospect in zip(candidates, prospects, strict=True):
        if candidate.measured and not candidate.excluded_by:
            by_model.setdefault(prospect.target.model, []).append(candidate)
    return {model: _choose(eligible, prospects)[0].target for model, eligible in by_model.items()}


def _choose(
    eligible: Sequence[AdviceCandidate], prospects: Sequence[Prospect], within: str = ""
) -> tuple[AdviceCandidate, str]:
    """The fastest, or among those that are as fast the one that loses least; and why."""
    speeds = {str(prospect.target): prospect.speed.decode_tps for prospect in prospects if prospect.speed}
    fastest = max(eligible, key=lambda candidate: candidate.decode_tps or 0)
    as_fast = [
        candidate
        for candidate in eligible
        if (candidate.decode_tps or 0) >= CLOSE_SPEED * (fastest.decode_tps or 0)
        and not any(_clearly_faster(speeds[other.target], speeds[candidate.target]) for other in eligible)
    ] or [fastest]
    best = min(as_fast, key=lambda c: (max(c.kl_mean or 0, NEGLIGIBLE_KL), -(c.decode_tps or 0)))
    others = (c for c in eligible if c is not best)
    if len(eligible) == 1:
        return best, f"it is the only option{within}"
    if best is fastest and all(_clearly_faster(speeds[best.target], speeds[c.target]) for c in others):
        return best, f"it is the fastest option{within}"
    too_few = min(len(speeds[candidate.target]) for candidate in eligible) < MIN_REPEATS
    why = (
        f"the repeats are too few to tell which option{within} is faster"
        if too_few
        else f"no option{within} is clearly faster"
    )
    return best, why + (", and none as fast loses less" if len(as_fast) > 1 else "")


def _clearly_faster(a: Sequence[float], b: Sequence[float]) -> bool:
    found = ratio(a, b)
    return found.supported and found.value > 1


def _figures(best: AdviceCandidate) -> str:
    memory = f", {format_size(best.memory_bytes)} of memory" if best.memory_bytes else ""
    kl, precision = best.kl_mean or 0, Target.parse(best.reference or best.target).precision
    loss = f"{drift_words(kl, best.kl_ci95)} drift (a mean KL of {format_kl(kl)}) from the same model in {precision}"
    if best.target == best.reference:
        loss = "no drift, being its own reference"
    first = format_seconds(best.ttft_s)
    return f"at {format_rate(best.decode_tps)}, with the first token in {first}{memory} and {loss}"


def _describe(prospect: Prospect, request: AdviceRequest) -> AdviceCandidate:
    speed, loss, excluded = prospect.speed, prospect.loss, dict(prospect.ruled_out)
    footprint = prospect.footprint
    memory = footprint.bytes if footprint else None
    if footprint and request.max_memory and not memory:
        excluded["memory"] = "its memory could not be measured, so it may be over the memory limit"
    elif memory and request.max_memory and memory > request.max_memory:
        used, limit = format_size(memory), format_size(request.max_memory)
        excluded["memory"] = f"{used} is over the memory limit of {limit}"
    if speed and request.max_ttft_s and speed.ttft_s > request.max_ttft_s:
        excluded["ttft"] = f"{speed.ttft_s:.3g} s is over the first-token limit of {request.max_ttft_s:g} s"
    if loss and request.max_kl is not None and loss.kl_mean > request.max_kl:
        excluded["kl"] = f"a KL of {loss.kl_mean:.3g} is over the quality-loss limit of {request.max_kl:g}"
    decode = summarize(speed.decode_tps if speed else ())
    warnings = [warning for record in (speed, loss) if record for warning in record.warnings]
    if footprint and footprint.problem:
        warnings.append(f"Its memory could not be measured: {footprint.problem}")
    return AdviceCandidate(
        target=str(prospect.target),
        reference=str(prospect.reference) if prospect.reference else None,
        todo=prospect.todo,
        reused=prospect.reused,
        decode_tps=decode.mean,
        decode_ci95=decode.ci95,
        memory_bytes=memory,
        **(speed.model_dump(include={"ttft_s", "disk_bytes"}) if speed else {}),
        **(loss.model_dump(exclude={"warnings"}) if loss else {}),
        excluded_by=excluded,
        warnings=list(dict.fromkeys(warnings)),
    )


def _beats(a: AdviceCandidate, b: AdviceCandidate) -> bool:
    """In speed, loss and memory together. Only within one model, since each has a reference of its own."""

    def costs(c: AdviceCandidate) -> tuple[float, ...]:
        return -(c.decode_tps or 0), max(c.kl_mean or 0, NEGLIGIBLE_KL), c.memory_bytes or float("inf")

    no_worse = all(x <= y for x, y in zip(costs(a), costs(b), strict=True))
    return a.reference == b.reference and no_worse and costs(a) != costs(b)
