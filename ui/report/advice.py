"""The advisor's report, and its plan of what there is to measure."""

import math
from collections.abc import Sequence

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import UNKNOWN, count, format_duration, format_rate, format_seconds, format_size
from tokenpace.engine.measures.kl import drift_words, format_kl
from tokenpace.engine.studies.advice.records import PROMPT_TOKENS, Advice, AdviceCandidate, AdviceRequest
from tokenpace.ui.report.common import MEMORY_NOTE, attributed
from tokenpace.ui.report.evaluation import evaluation_report
from tokenpace.ui.report.model import Bar, BarChart, Named, Report, Table, Verbatim

_STEPS = {
    "speed": "measure speed and memory",
    "quality": "measure quality",
    "memory": "measure memory",
    "threads": "try thread counts",
}
_PARETO = (
    "An option is Pareto-optimal if no other of its model is as good in speed, loss and memory, and better in one."
)
Rows = Sequence[tuple[Named, AdviceCandidate]]


def advice_report(advice: Advice, palette: Palette, request: AdviceRequest | None) -> Report:
    fastest_first = sorted(advice.candidates, key=lambda candidate: candidate.reply_s or math.inf)
    rows = [(Named(palette.name(candidate.target), candidate.target), candidate) for candidate in fastest_first]
    cases = evaluation_report(advice.evaluation, palette) if advice.evaluation else None
    automatic = (
        Notice(f"Where you leave the choice to Tokenpace, it runs {palette.name(target)}.", "auto", severity="info")
        for target in advice.automatic.values()
    )
    own = attributed((name, candidate.warnings) for name, candidate in rows)
    explaining = [table for table in cases.tables[1:] if not table.detail] if cases else []
    return Report(
        "What to run on this machine",
        advice.conclusion,
        notices=[*advice.warnings, *(cases.notices if cases else ()), *own, *automatic],
        tables=[_overview(advice, rows, request), *explaining, _statistics(rows, palette)],
        charts=_charts(rows),
        listings=[Verbatim("A script that runs it without Tokenpace", advice.script)] if advice.script else [],
        target=advice.recommended,
    )


def plan_table(advice: Advice, palette: Palette) -> Table:
    """Returns the work that each option needs. The title says how much time and disk that will take."""

    def work(candidate: AdviceCandidate) -> str:
        if candidate.todo:
            return ", ".join(_STEPS.get(step, step) for step in candidate.todo)
        return (
            f"nothing: {'measured before' if candidate.reused or not candidate.excluded_by else _excluded(candidate)}"
        )

    cells = [[Named(palette.name(c.target), c.target), work(c)] for c in advice.candidates]
    return Table(_cost(advice), ("Option", "To do"), cells, [f"Unavailable: {why}" for why in advice.unavailable])


def _cost(advice: Advice) -> str:
    if not (waiting := sum(bool(candidate.todo) for candidate in advice.candidates)):
        return "Nothing needs measuring."
    time = "an unknown time" if advice.needs_s is None else f"roughly {format_duration(advice.needs_s)}"
    disk, download = advice.needs_disk_bytes, advice.needs_download_bytes
    space = "an unknown amount of disk" if disk is None else f"up to {format_size(disk)} of disk"
    cost = f"{time} and {'no more disk' if disk == 0 else space}"
    if download != 0:
        cost += f", plus the time to download {format_size(download)}" if download else ", plus the time to download"
    return f"Measuring {waiting} of {count(len(advice.candidates), 'option')} will take {cost}."


def _overview(advice: Advice, rows: Rows, request: AdviceRequest | None) -> Table:
    several = len({Target.recorded(candidate.target).model for candidate in advice.candidates}) > 1

    def remarks(candidate: AdviceCandidate) -> str:
        applying = {
            "recommended": candidate.target == advice.recommended and not (several and advice.best_of_each),
            "best of its model": several and candidate.target in advice.best_of_each.values(),
            f"with {count(candidate.threads or 0, 'thread')}": candidate.threads,
            "not fully measured": candidate.todo,
            f"ruled out: {_excluded(candidate)}": candidate.excluded_by,
        }
        return ", ".join(remark for remark, applies in applying.items() if applies)

    checked = advice.evaluation is not None
    cells = [
        [
            name,
            *[_share(candidate.accuracy, ".0%")] * checked,
            *map(format_seconds, (candidate.reply_s, candidate.ttft_s)),
            UNKNOWN if candidate.kl_mean is None else drift_words(candidate.kl_mean, candidate.kl_ci95),
            format_size(candidate.memory_bytes),
            remarks(candidate),
        ]
        for name, candidate in rows
    ]
    notes = [
        "The loss is against each model's own reference, so it says what a precision costs, not which model is better."
    ]
    if request:
        own = request.prompts is not None or request.file is not None
        prompt = "your prompts" if own else f"a prompt of {count(request.prompt_tokens or PROMPT_TOKENS, 'token')}"
        users = "one user" if request.users == 1 else f"{request.users} users at once"
        notes.insert(0, f"Times are for {prompt}, a reply of {count(request.reply_tokens, 'token')} and {users}.")
    columns = ("Option", *["Right"] * checked, "Whole reply", "First token", "Loss", "Memory", "Remarks")
    return Table("Options", columns, cells, notes)


def _statistics(rows: Rows, palette: Palette) -> Table:
    cells = [
        [
            name,
            format_rate(candidate.decode_tps),
            UNKNOWN if candidate.kl_mean is None else format_kl(candidate.kl_mean),
            _share(candidate.top1_agreement, ".1%"),
            palette.name(candidate.reference) if candidate.reference else UNKNOWN,
            format_size(candidate.disk_bytes),
            *("yes" if flag else "no" for flag in (candidate.unbeaten, candidate.reused)),
        ]
        for name, candidate in rows
    ]
    quality = ("Mean KL", "Top-1 agreement", "Reference")
    columns = ("Option", "Decode", *quality, "Disk", "Pareto-optimal", "Measured before")
    return Table("Statistics", columns, cells, [_PARETO, MEMORY_NOTE], detail=True)


def _charts(rows: Rows) -> list[BarChart]:
    waits = [Bar(name, own.reply_s, format_seconds(own.reply_s), own.reply_ci95) for name, own in rows if own.reply_s]
    losses = [
        Bar(name, 1 - candidate.top1_agreement, f"{1 - candidate.top1_agreement:.1%}")
        for name, candidate in rows
        if candidate.top1_agreement is not None
    ]
    return [
        BarChart("Wait for a whole reply", waits, "Shorter is better. The line spans the 95% interval."),
        BarChart("Next tokens that differ from the reference's", losses, "Shorter is better."),
    ]


def _share(value: float | None, layout: str) -> str:
    return UNKNOWN if value is None else format(value, layout)


def _excluded(candidate: AdviceCandidate) -> str:
    return "; ".join(candidate.excluded_by.values())
