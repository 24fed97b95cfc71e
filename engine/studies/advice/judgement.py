"""From measurements and limits to a recommendation."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from tokenpace.engine.core.statistics import MIN_REPEATS, summarize
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size
from tokenpace.engine.studies.advice.options import Prospect
from tokenpace.engine.studies.advice.shortlist import by_model, limits_missed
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
    if not (within := eligible(prospects, request)):
        reasons = (f"{c.target}: {', and '.join(c.excluded_by.values()).rstrip('.')}." for c in candidates)
        return candidates, None, " ".join(["No option fits.", *reasons])
    limited = any(limit is not None for limit in (request.max_memory, request.max_ttft_s, request.max_kl))
    winner, why = fastest(within, " within your limits" if limited else "")
    best = candidates[prospects.index(winner)]
    threads = f" with {count(best.threads, 'thread')}" if best.threads else ""
    case = f"{best.target}{threads}: {why}, {_figures(best)}."
    if len(by_model(prospects)) == 1:
        return candidates, best.target, f"Run {case} {NO_ANSWERS_CHECKED}"
    each = " and ".join(best_of_each(prospects, request).values())
    return candidates, best.target, f"{NOT_COMPARED} The best option of each: {each}. By speed alone, run {case}"


def eligible(prospects: Sequence[Prospect], request: AdviceRequest) -> list[Prospect]:
    """Empty while anything is still to be measured."""
    if any(prospect.todo for prospect in prospects):
        return []
    return [prospect for prospect in prospects if not _excluded_by(prospect, request)]


def best_of_each(prospects: Sequence[Prospect], request: AdviceRequest) -> dict[str, str]:
    return {model: str(fastest(kin)[0].target) for model, kin in by_model(eligible(prospects, request)).items()}


def fastest(prospects: Sequence[Prospect], within: str = "") -> tuple[Prospect, str]:
    """Among those that are as fast as any, the one that loses least; and why."""
    speeds = {prospect: speed for prospect in prospects if (speed := prospect.best_speed)}
    first = min(speeds, key=lambda prospect: speeds[prospect].mean_s)
    as_fast = [
        prospect
        for prospect, speed in speeds.items()
        if CLOSE_SPEED * speed.mean_s <= speeds[first].mean_s
        and not any(other.clearly_faster(speed) for other in speeds.values())
    ] or [first]
    best = min(as_fast, key=lambda p: (max(p.loss.kl_mean if p.loss else 0, NEGLIGIBLE_KL), speeds[p].mean_s))
    if len(speeds) == 1:
        return best, f"it is the only option{within}"
    if best is first and all(speeds[best].clearly_faster(speed) for p, speed in speeds.items() if p is not best):
        return best, f"it is the fastest option{within}"
    why = f"no option{within} is clearly faster"
    if min(len(speed.times_s) for speed in speeds.values()) < MIN_REPEATS:
        why = f"the repeats are too few to tell which option{within} is faster"
    return best, why + (", and none as fast loses less" if len(as_fast) > 1 else "")


def _figures(best: AdviceCandidate) -> str:
    memory = f", {format_size(best.memory_bytes)} of memory" if best.memory_bytes else ""
    kl, precision = best.kl_mean or 0, Target.parse(best.reference or best.target).precision
    loss = f"{drift_words(kl, best.kl_ci95)} drift (a mean KL of {format_kl(kl)}) from the same model in {precision}"
    if best.target == best.reference:
        loss = "no drift, being its own reference"
    times = f"the first token in {format_seconds(best.ttft_s)}, a whole reply in {format_seconds(best.reply_s)}"
    return f"at {format_rate(best.decode_tps)}, with {times}{memory} and {loss}"


def _excluded_by(prospect: Prospect, request: AdviceRequest) -> dict[str, str]:
    return (
        prospect.ruled_out
        | limits_missed(prospect, request)
        | ({"speed": prospect.dropped} if prospect.dropped else {})
    )


def _describe(prospect: Prospect, request: AdviceRequest) -> AdviceCandidate:
    speed, loss, footprint = prospect.best_speed, prospect.loss, prospect.footprint
    warnings = [warning for record in (speed, loss) if record for warning in record.warnings]
    if footprint and footprint.problem:
        warnings.append(f"Its memory could not be measured: {footprint.problem}")
    candidate = AdviceCandidate(
        target=str(prospect.target),
        reference=str(prospect.reference) if prospect.reference else None,
        todo=prospect.todo,
        reused=prospect.reused,
        memory_bytes=footprint.bytes if footprint else None,
        **(loss.model_dump(exclude={"warnings"}) if loss else {}),
        excluded_by=_excluded_by(prospect, request),
        warnings=list(dict.fromkeys(warnings)),
        threads=prospect.threads,
    )
    if speed is None:
        return candidate
    return replace(
        candidate,
        decode_tps=fmean(speed.decode_tps),
        decode_ci95=summarize(speed.decode_tps).ci95,
        ttft_s=speed.ttft_s,
        disk_bytes=speed.disk_bytes,
        reply_s=speed.mean_s,
        reply_ci95=summarize(speed.times_s).ci95,
    )


def _beats(a: AdviceCandidate, b: AdviceCandidate) -> bool:
    """In speed, loss and memory together. Only within one model, since each has a reference of its own."""

    def costs(c: AdviceCandidate) -> tuple[float, ...]:
        return c.reply_s or 0, max(c.kl_mean or 0, NEGLIGIBLE_KL), c.memory_bytes or float("inf")

    no_worse = all(x <= y for x, y in zip(costs(a), costs(b), strict=True))
    return a.reference == b.reference and no_worse and costs(a) != costs(b)
