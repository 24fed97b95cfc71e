"""Turns the advisor's measurements and the user's limits into a recommendation, and into a choice for `auto`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from tokenpace.engine.analysis.verdict import Verdict, pick_winner, shortfall
from tokenpace.engine.core.appearance import placement_name, short_name
from tokenpace.engine.core.notices import by_severity
from tokenpace.engine.core.statistics import MIN_REPEATS, summarize
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count, format_rate, format_seconds
from tokenpace.engine.measures.kl import NEGLIGIBLE_KL, SAFE_KL, drift_words, format_kl
from tokenpace.engine.studies.advice.candidates import CandidateState, by_model, faithful
from tokenpace.engine.studies.advice.records import AdviceCandidate, AdviceRequest

CLOSE_SPEED = 0.85
_GIVE_CASES = "To learn what does your task, evaluate it on some cases with their right answers."


def eligible(candidates: Sequence[CandidateState], request: AdviceRequest) -> list[CandidateState]:
    """Returns the candidates within the limits, or none while anything is still to be measured."""
    return [] if any(c.todo for c in candidates) else [c for c in candidates if not c.misses(request)]


def best_of_each(candidates: Sequence[CandidateState], request: AdviceRequest) -> dict[str, CandidateState]:
    """Returns each model's best candidate. Unless the user set a KL limit, those under SAFE_KL are preferred."""
    groups = by_model(eligible(candidates, request)).items()
    return {model: _fastest([c for c in kin if not _is_lossy(c, request)] or kin) for model, kin in groups}


def judge(candidates: Sequence[CandidateState], request: AdviceRequest) -> tuple[CandidateState | None, Verdict]:
    """Returns the recommended candidate, if there is one, and the verdict."""
    if waiting := sum(bool(candidate.todo) for candidate in candidates):
        return None, Verdict("incomplete", f"Still to be measured: {waiting} of {len(candidates)} options.")
    if not (winners := list(best_of_each(candidates, request).values())):
        return None, _nothing_fits(candidates, request)
    if request.evaluation:
        return None, Verdict("incomplete", "The options within the limits are still to be tried on the cases.")
    if len(by_model(candidates)) > 1:
        evidence = tuple(f"{short_name(str(c.target))} is that model's best option. {_figures(c)}" for c in winners)
        headline = "No model is recommended: speed and drift do not say which of them does your task."
        return None, Verdict("measured", headline, evidence, (_GIVE_CASES,))
    (best,), within = winners, eligible(candidates, request)
    model, how = short_name(best.target.model), _placement(best)
    evidence = (_why(best, [c for c in within if _is_lossy(c, request) <= _is_lossy(best, request)]), _figures(best))
    failures = _failures(candidates)
    if _is_lossy(best, request):
        headline = f"Only {how} runs {model} within your limits, and it has {_drift(best)}: check its answers first."
        return best, Verdict("undecided", headline, evidence[1:] + failures, (_GIVE_CASES,))
    if (faster := _fastest(within)) is not best:
        evidence += (f"{_placement(faster)} is faster, but has {_drift(faster)}.",)
    rank = f"the best of the {len(candidates)} options" if len(candidates) > 1 else "the one option, and it fits"
    if failures:
        rank = f"the best that could be measured, with {len(failures)} of the {len(candidates)} options failing"
    return best, Verdict("use", f"To run {model} here, use {how}: it is {rank}.", evidence + failures, (_GIVE_CASES,))


def choice_for_auto(kin: Sequence[CandidateState], current: Target) -> tuple[CandidateState, str] | None:
    """Returns a model's fastest candidate that drifts no more than int8, and why, if the comparison was fair."""
    timed = [candidate for candidate in kin if candidate.speed and not candidate.ruled_out]
    rivals = [candidate for candidate in faithful(timed) if candidate.stored and not candidate.rough]
    now = next((candidate for candidate in timed if candidate.target == current), None)
    if now is None or not rivals or any(candidate.busy for candidate in timed):
        return None
    best = _fastest(rivals)
    best = now if now in rivals and not _beats(best, now) else best
    if len(timed) > 1:
        found = f"none that loses as little as int8 is clearly faster than {_placement(best)}"
        return best, f"The advisor timed {len(timed)} options here, and {found}."
    return (best, f"The advisor timed {_placement(best)} as faster than with other counts.") if best.threads else None


def describe(candidates: Sequence[CandidateState], request: AdviceRequest) -> list[AdviceCandidate]:
    def costs(c: AdviceCandidate) -> tuple[float, ...]:
        return c.reply_s or 0, max(c.kl_mean or 0, NEGLIGIBLE_KL), c.memory_bytes or math.inf

    def dominates(a: AdviceCandidate, b: AdviceCandidate) -> bool:  # each model has a reference of its own
        no_worse = all(x <= y for x, y in zip(costs(a), costs(b), strict=True))
        return a.measured and a.reference == b.reference and no_worse and costs(a) != costs(b)

    described = [_described(candidate, request) for candidate in candidates]
    return [replace(c, unbeaten=c.measured and not any(dominates(other, c) for other in described)) for c in described]


def _described(candidate: CandidateState, request: AdviceRequest) -> AdviceCandidate:
    speed, loss, footprint = candidate.speed and candidate.best_speed, candidate.loss, candidate.footprint
    warnings = [warning for record in (speed, loss) if record for warning in record.warnings]
    described = AdviceCandidate(
        target=str(candidate.target),
        reference=str(candidate.reference.target) if candidate.reference else None,
        todo=candidate.todo,
        reused=candidate.reused,
        memory_bytes=footprint.bytes if footprint else None,
        **(loss.model_dump(exclude={"warnings"}) if loss else {}),
        excluded_by={miss.name: miss.text for miss in candidate.misses(request)},
        warnings=by_severity(warnings + (footprint.notices if footprint else [])),
        threads=candidate.threads,
    )
    if speed is None:
        return described
    decode, reply = summarize(speed.decode_tps), summarize(speed.times_s)
    described = replace(described, decode_tps=decode.mean, decode_ci95=decode.ci95, disk_bytes=speed.disk_bytes)
    return replace(described, ttft_s=speed.ttft_s, reply_s=reply.mean, reply_ci95=reply.ci95)


def _nothing_fits(candidates: Sequence[CandidateState], request: AdviceRequest) -> Verdict:
    misses = {candidate: candidate.misses(request) for candidate in candidates}
    ran = [candidate for candidate in candidates if all(miss.name != "error" for miss in misses[candidate])]
    if not ran:
        errors = dict.fromkeys(miss.text for candidate in candidates for miss in misses[candidate])
        return Verdict("incomplete", "No option could be measured.", tuple(errors)[:3])
    # A candidate that was ruled out unmeasured is known only by a lower bound, so it would look closer than it is.
    closest = min(ran, key=lambda candidate: (bool(candidate.ruled_out), shortfall(misses[candidate])))
    evidence = f"The closest is {short_name(str(closest.target))}: {'; '.join(m.text for m in misses[closest])}."
    steps = tuple(miss.advice for miss in misses[closest] if miss.advice) or ("Try a smaller model.",)
    return Verdict("reject", "No option fits your limits.", (evidence, *_failures(candidates)), steps)


def _failures(candidates: Sequence[CandidateState]) -> tuple[str, ...]:
    errors = {c: miss.text for c in candidates for miss in c.ruled_out if miss.name == "error"}
    return tuple(f"{short_name(str(c.target))} could not be measured: {error}" for c, error in errors.items())


def _fastest(candidates: Sequence[CandidateState]) -> CandidateState:
    """Returns the candidate that drifts least among those that are as fast as any."""

    def as_fast(candidate: CandidateState, best: CandidateState) -> bool:
        return CLOSE_SPEED * candidate.best_speed.mean_s <= best.best_speed.mean_s

    def cost(candidate: CandidateState) -> tuple[float, float]:
        return max(candidate.loss.kl_mean if candidate.loss else 0, NEGLIGIBLE_KL), candidate.best_speed.mean_s

    return pick_winner(sorted(candidates, key=lambda c: c.best_speed.mean_s), _beats, as_fast, cost)[0]


def _why(best: CandidateState, rivals: Sequence[CandidateState]) -> str:
    if len(rivals) == 1:
        return "Any other that ran is outside your limits, far slower, or drifts more than a little."
    if all(_beats(best, other) for other in rivals if other is not best):
        return "It is the fastest that qualifies."
    if min(len(candidate.best_speed.times_s) for candidate in rivals) < MIN_REPEATS:
        return "The repeats are too few to tell which is faster, and none as fast drifts less."
    return "No option that qualifies is clearly faster, and none as fast drifts less."


def _figures(best: CandidateState) -> str:
    speed = best.best_speed
    memory = f" needs {best.footprint} of memory," if best.footprint and best.footprint.bytes else ""
    times = f"the first token in {format_seconds(speed.ttft_s)} and a whole reply in {format_seconds(speed.mean_s)}"
    return f"It writes {format_rate(fmean(speed.decode_tps))}, with {times},{memory} and has {_drift(best)}."


def _drift(candidate: CandidateState) -> str:
    loss, reference = candidate.loss, candidate.reference
    if not (loss and reference) or reference.target == candidate.target:
        return "no drift, being its own reference"
    words = drift_words(loss.kl_mean, loss.kl_ci95)
    return f"{words} drift from {reference.target.precision} (a mean KL of {format_kl(loss.kl_mean)})"


def _placement(candidate: CandidateState) -> str:
    threads = f" with {count(candidate.threads, 'thread')}" if candidate.threads else ""
    return placement_name(candidate.target.device, candidate.target.precision) + threads


def _is_lossy(candidate: CandidateState, request: AdviceRequest) -> bool:
    return request.max_kl is None and bool(candidate.loss and candidate.loss.kl_mean >= SAFE_KL)


def _beats(one: CandidateState, other: CandidateState) -> bool:
    return one.best_speed.clearly_faster(other.best_speed)
