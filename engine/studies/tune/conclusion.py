"""Chooses a tuning's winner, and estimates its accuracy on new cases, corrected for selection bias."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenpace.engine.analysis.significance import NEGLIGIBLE, Outcomes, wilson
from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.units import count, format_seconds
from tokenpace.engine.studies.evaluate.records import EvalReport
from tokenpace.engine.studies.evaluate.rows import RowState
from tokenpace.engine.studies.evaluate.verdict import BETTER_METHOD, USUAL_MIN_ACCURACY
from tokenpace.engine.studies.tune.records import TuneReport, TuneRequest
from tokenpace.engine.tasks.confidence import Coverage, coverage_curve

MAX_SUSPECTS, MAX_CURVE_POINTS = 20, 100
_RESAMPLES = 1000
_FITTED_LOSS = 0.1


def choose(report: EvalReport, finished: Sequence[RowState], may_miss: bool) -> RowState | None:
    """Returns the most accurate row that does the task. A language model must beat a classifier by a margin."""
    floor = 0 if may_miss else report.requirements.get("min_accuracy", USUAL_MIN_ACCURACY)

    def merit(row: RowState) -> tuple[object, ...]:
        result, method = report.rows[row.column], row.resolved.method
        accuracy = (result.accuracy or 0) + (NEGLIGIBLE + 1e-9) * method.is_classifier
        # On a tie the encoder wins, since it copes better with wording that the cases lack.
        return not result.missed, accuracy, result.field_f1 or 0, method.name == "encoder", -(result.p50_s or 0)

    def is_useful(row: RowState) -> bool:
        result = report.rows[row.column]
        return result.beats_constant and (result.accuracy or 0) >= floor and (may_miss or not result.missed)

    return max(filter(is_useful, finished), key=merit, default=None)


def without_selection_bias(outcomes: Sequence[Outcomes]) -> float:
    """Estimates the accuracy on new cases of whichever row scores best on these.

    This is bootstrap bias correction (Tsamardinos, Greasidou and Borboudakis, 2018): each resample of the cases picks
    its own best row, which is then scored on the cases that the resample left out.
    """
    passed = np.array(outcomes) == 1  # rows × cases
    size = passed.shape[1]
    drawn = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), _RESAMPLES)
    picked, left_out = passed[(drawn @ passed.T).argmax(axis=1)], drawn == 0
    optimism = passed.mean(axis=1).max() - (picked & left_out).sum() / max(left_out.sum(), 1)
    return float(passed.mean(axis=1).max() - max(optimism, 0) * (len(outcomes) > 1))


def with_findings(
    report: TuneReport,
    request: TuneRequest,
    rivals: Sequence[RowState],
    alone: RowState | None,
    chosen: RowState | None,
) -> TuneReport:
    """Adds the expected accuracy, coverage and verdict. `alone` is the best row, and `chosen` adds any fallback."""
    suspects = sorted(report.suspects, key=lambda suspect: -(suspect.confidence or 2))[:MAX_SUSPECTS]
    report = replace(report, suspects=suspects, more_examples=report.more_examples or _more_examples(report, alone))
    if not rivals:
        advice = "Allow more minutes, or choose a smaller model."
        verdict = Verdict("incomplete", "No verdict: no method was scored on all the cases.", (), (advice,))
        return report if any(row.error for row in report.rows) else report.concluded(verdict, complete=False)
    best = without_selection_bias([row.outcomes for row in rivals])
    if not (alone and chosen and report.conclusion.outcome == "use"):
        return replace(report, accuracy=best)
    row, name = report.rows[chosen.column], report.row_names()[chosen.column]
    luck = max(0.0, (report.rows[alone.column].accuracy or 0) - best)
    accuracy = (row.accuracy or 0) - luck
    if round(accuracy, 2) < round(request.min_accuracy or 0, 2):
        headline = f"These cases cannot show that {name} meets your minimum."
        why = f"It got {row.accuracy:.0%}, but as the best of {len(rivals)} it is likely to get {accuracy:.0%}."
        return report.concluded(Verdict("undecided", headline, (why,), ("Add more cases.",)), accuracy=accuracy)
    low, high = wilson(round(accuracy * row.total), row.total)
    curve = coverage_curve(alone.calibrated_confidences().tolist(), (alone.outcomes == 1).tolist())
    only_classifies = chosen is alone and alone.resolved.method.is_classifier
    evidence = [f"It uses {name}, and needs no language model." if only_classifies else f"It uses {name}."]
    evidence += [report.conclusion.evidence[0], f"It got {row.passed:,} of {row.total:,} right."]
    if f"{accuracy:.0%}" != f"{row.accuracy:.0%}":
        evidence[-1] += f" The figure above allows for its being the best of {len(rivals)}."
    evidence += [f"Its F1 over the fields is {row.field_f1:.2f}."] if row.field_f1 is not None else []
    evidence += _when_unsure(report, request, curve, alone, chosen)
    headline = f"Use task:{request.name}: it gets about {accuracy:.0%} right (likely {low:.0%} to {high:.0%})."
    thinned = curve[:: len(curve) // MAX_CURVE_POINTS + 1]
    coverage = thinned if thinned[-1] is curve[-1] else [*thinned, curve[-1]]
    return report.concluded(Verdict("use", headline, tuple(evidence)), accuracy=accuracy, coverage=coverage)


def unsaved(report: TuneReport) -> TuneReport:
    """Returns the report of a tuning that saved no task, which fails the gate and has advice of its own."""
    verdict = report.conclusion
    tried_already = {BETTER_METHOD, *(row.diagnosis for row in report.rows)}
    steps = [step for step in verdict.next_steps if step not in tried_already]
    if verdict.outcome == "reject":
        steps.append("Check that the expected answers follow from the texts, add cases, or name a larger model.")
    verdict = replace(verdict.with_evidence("No task was saved."), next_steps=tuple(steps))
    return report.concluded(verdict, recommended=None, missed=report.missed or [verdict.headline])


def _when_unsure(
    report: TuneReport, request: TuneRequest, curve: list[Coverage], alone: RowState, chosen: RowState
) -> list[str]:
    if request.threshold is None:
        half = next(point for point in curve if point.answered >= 0.5)
        return [f"The surer half of its answers were {half.accuracy:.0%} right."] if half.answered < 0.6 else []
    sure = next((point for point in reversed(curve) if point.threshold >= request.threshold), Coverage(1, 0, 0))
    kept = f"It is at least {request.threshold:.0%} sure of {sure.answered:.0%} of the cases"
    kept += f", and gets {sure.accuracy:.0%} of those right." if sure.answered else "."
    if chosen is alone:
        return [kept, "It abstains on the rest."]
    first = report.rows[alone.column]
    return [
        kept,
        f"It passes the other {1 - sure.answered:.0%} to {short_name(str(request.pass_to))}. Without that, it gets "
        f"{first.passed:,} right, and answers 95% of requests within {format_seconds(first.p95_s)}.",
    ]


def _more_examples(report: TuneReport, best: RowState | None) -> str:
    """Says whether more examples would help an adapter, going by its training loss and its mistakes."""
    if not (best and best.resolved.method.name == "lora" and report.loss):
        return "More examples would let an adapter be trained or improved. A prompt shows the model only a few."
    wrong = report.rows[best.column].total - report.rows[best.column].passed
    if not wrong:
        return "More examples would mainly make the score surer, since the adapter got every case right."
    if np.mean([loss for _, loss in report.loss[-20:]]) > _FITTED_LOSS:
        return "More minutes would help before more examples: the adapter had not yet learnt the cases that it has."
    mistakes = count(wrong, "new one")
    return f"More examples would probably help: the adapter learnt its own cases, and got {mistakes} wrong."
