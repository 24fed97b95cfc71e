"""The report of a tuning: an evaluation's report, plus the plan, confidence, suspect labels and training loss."""

import statistics
from dataclasses import replace

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.units import format_duration
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.studies.tune.records import TuneReport
from tokenpace.ui.report.common import clipped
from tokenpace.ui.report.evaluation import evaluation_report
from tokenpace.ui.report.model import Axis, Chart, Point, Report, Series, Table

_LOSS_POINTS = 40


def tuning_report(result: TuneReport, palette: Palette) -> Report:
    report = evaluation_report(result, palette)
    overview, *others = report.tables
    took = f"It took {format_duration(result.seconds)}, apart from downloads."
    overview = replace(
        overview, columns=["Method", *overview.columns[1:]], notes=[result.scoring, *overview.notes, took]
    )
    advice = (*report.verdict.next_steps, *filter(None, [result.more_examples]))
    skipped = any(step.state == "skipped" for step in result.plan)
    return replace(
        report,
        title=f"Tuning on {result.source}",
        verdict=replace(report.verdict, next_steps=advice),
        tables=[overview, _suspects(result), *others, replace(plan_table(result), detail=not skipped)],
        charts=[_coverage(result), *report.charts, loss_chart(result)],
    )


def plan_table(result: TuneReport) -> Table:
    return Table("Plan", ("Method", "State", "Why"), [[step.name, step.state, step.note] for step in result.plan])


def loss_chart(result: TuneReport) -> Chart:
    """Plots the training loss as means of several steps, since one step's loss depends mostly on its minibatch."""
    size = len(result.loss) // _LOSS_POINTS + 1
    groups = (result.loss[at : at + size] for at in range(0, len(result.loss), size))
    points = [Point(group[-1][0], statistics.fmean(loss for _, loss in group)) for group in groups]
    axes = Axis("Passes over the cases"), Axis("Loss")
    note = "The loss falls as the adapter learns its cases. Only the held-out cases show whether it does the task."
    return Chart("Training the adapter", *axes, [Series("Training loss", None, points)] if points else [], note=note)


def _coverage(result: TuneReport) -> Chart:
    half = next((at for at in result.coverage if at.answered >= 0.5), None)
    points = [
        Point(at.answered, at.accuracy, label=f"at least {at.threshold:.0%} sure" if at is half else "")
        for at in result.coverage
    ]
    axes = Axis("Share of cases answered, surest first", share=True), Axis("Right answers", share=True)
    note = "On cases that it had not seen. A task can abstain on the rest, or pass them to a larger model."
    series = [Series("The best method", None, points)] if points else []
    return Chart("Accuracy if it answers only when sure", *axes, series, note=note)


def _suspects(result: TuneReport) -> Table:
    rows = [
        [
            as_text(each.id),
            clipped(each.text, 100),
            clipped(each.expected, 60),
            clipped(each.suggested, 60),
            "its duplicate has that" if each.confidence is None else f"{each.confidence:.0%} sure",
        ]
        for each in result.suspects
    ]
    note = "A method that had not seen the case disagrees with it. Either can be wrong: read them, and tune again."
    return Table("Expected answers that look wrong", ("Case", "Text", "Expected", "Perhaps", "Why"), rows, [note])
