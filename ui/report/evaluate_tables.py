"""A report as tables and sentences, which the command, the page and the HTML file all show."""

from tokenpace.engine.analysis.significance import PairedTest
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.units import UNKNOWN, count, format_seconds, format_size
from tokenpace.engine.measures.checks.summary import OTHER
from tokenpace.engine.measures.memory import MEMORY_MEANING
from tokenpace.engine.studies.evaluate.results import EvalReport, EvalRow
from tokenpace.ui.report.bench_tables import Section


def sections(report: EvalReport, palette: Palette | None = None) -> list[Section]:
    """The overview, then those of the others that have anything to say."""
    palette = palette or Palette(row.target for row in report.rows)
    names = report.row_names(palette)
    found = [
        _overview(report, names),
        _capacity(report, names),
        _differences(report, names),
        _flips(report, names, palette),
        _baseline(report, names, palette),
        *(_confusion(report.rows[i], names[i]) for i in (report.leader, report.runner_up) if i is not None),
    ]
    return [section for section in found if section.rows]


def notes(report: EvalReport, palette: Palette | None = None) -> list[str]:
    """The warnings, each once, with the rows that it is about."""
    about: dict[str, list[str]] = {}
    for row, name in zip(report.rows, report.row_names(palette), strict=True):
        for warning in filter(None, [row.error, *row.warnings]):
            about.setdefault(warning, []).append(name)
    own = (text if len(names) == len(report.rows) else f"{'; '.join(names)}: {text}" for text, names in about.items())
    return [*report.warnings, *own]


def _overview(report: EvalReport, names: list[str]) -> Section:
    def cells(row: EvalRow, name: str) -> list[str]:
        return [
            name,
            f"{row.passed:,} of {row.total:,}" if row.total else UNKNOWN,
            f"{row.accuracy:.0%} ({row.ci95[0]:.0%} to {row.ci95[1]:.0%})" if row.ci95 else UNKNOWN,
            f"{format_seconds(row.ttft_p50_s)} / {format_seconds(row.ttft_p95_s)}",
            f"{format_seconds(row.p50_s)} / {format_seconds(row.p95_s)}",
            format_size(row.process_memory_bytes),
            *(["; ".join(row.missed) or "met"] if gated else []),
        ]

    gated = report.complete and (bool(report.requirements) or any(row.missed for row in report.rows))
    columns = ["Target", "Right", "Accuracy (95% interval)", "First token p50 / p95", "Reply p50 / p95", "Memory"]
    lines = [f"Half of the requests took at most p50, and 95% at most p95, one at a time. Memory is {MEMORY_MEANING}."]
    if (commonest := report.commonest) and commonest.passed > 1:
        share = commonest.passed / commonest.total
        lines.insert(
            0, f"Always answering “{commonest.answer[:40]}” would get {commonest.passed:,} right ({share:.0%})."
        )
    if cached := [row for row in report.rows if row.cached_tokens and row.prompt_tokens]:
        low, high = (f"{pick(row.cached_tokens or 0 for row in cached):,.0f}" for pick in (min, max))
        lines.append(
            "What the prompts share, such as the system prompt, was read once, as it would be in service: "
            f"{low if low == high else f'{low} to {high}'} tokens a request came from the prefix cache."
        )
    elif any(row.prompt_tokens for row in report.rows):
        lines.append("No prefix cache was reported, so every prompt counts as read whole.")
    if reused := sum(row.reused for row in report.rows):
        lines.append(f"{reused:,} of the {sum(row.done for row in report.rows):,} replies were measured before.")
    return Section("Results", (*columns, *["Requirements"] * gated), list(map(cells, report.rows, names)), lines)


def _capacity(report: EvalReport, names: list[str]) -> Section:
    named = list(zip(report.rows, names, strict=True))
    rows = [
        [
            name,
            f"{level.users:,}",
            f"{level.requests_per_s or 0:.2f}",
            *map(format_seconds, (level.ttft_p95_s, level.p95_s)),
        ]
        for row, name in named
        for level in row.capacity
    ]
    limit = format_seconds(report.requirements.get("max_p95_s"))
    lines = [
        f"{name} holds {count(row.users_held, 'user')} within your limit of {limit}"
        + (", and more were not tried." if row.users_held == row.capacity[-1].users else ".")
        for row, name in named
        if row.users_held is not None
    ]
    lines.append("Each user sends the next request as soon as the last is answered.")
    return Section("Capacity", ("Target", "Users", "Requests/s", "First token p95", "Reply p95"), rows, lines)


def _tested(test: PairedTest, swap: bool, better: str, worse: str) -> list[str]:
    gained, lost = (test.lost, test.gained) if swap else (test.gained, test.lost)
    finding = "could be chance" if not test.significant else better if gained > lost else worse
    return [f"{gained:,}", f"{lost:,}", f"{test.p_value:.2g}", finding]


def _differences(report: EvalReport, names: list[str]) -> Section:
    leader = report.leader
    rows = [
        [names[each.row + each.other - leader], *_tested(each.test, each.row == leader, "better", "worse")]
        for each in report.comparisons
        if leader is not None and leader in (each.row, each.other)
    ]
    lines = ["A paired test on the cases where two rows differ, allowing for the number of rows. It needs p ≤ 0.05."]
    columns = ("Target", "Only it is right", "Only it is wrong", "p", "Finding")
    return Section(f"Against {names[leader or 0]}", columns, rows, lines)


def _flips(report: EvalReport, names: list[str], palette: Palette) -> Section:
    rows = [
        [name, palette.name(row.flips.reference), f"{row.flips.right_to_wrong:,}", f"{row.flips.wrong_to_right:,}"]
        for row, name in zip(report.rows, names, strict=True)
        if row.flips
    ]
    lines = ["Against the model's highest precision among the rows. Answers can flip while the total stays the same."]
    return Section("Flips", ("Target", "Against", "Right to wrong", "Wrong to right"), rows, lines)


def _baseline(report: EvalReport, names: list[str], palette: Palette) -> Section:
    rows = [
        [
            name,
            "the same row" if change.same_row else palette.name(change.target),
            *_tested(change.test, False, "improved", "regressed"),
        ]
        for row, name in zip(report.rows, names, strict=True)
        if (change := row.baseline)
    ]
    return Section("Against the baseline", ("Target", "Against", "Gained", "Lost", "p", "Finding"), rows, [])


def _confusion(row: EvalRow, name: str) -> Section:
    table = row.confusion or {}
    given = [*table, *([OTHER] if any(counts[OTHER] for counts in table.values()) else [])]
    rows = [[label, *(f"{counts[answer]:,}" for answer in given)] for label, counts in table.items()]
    return Section(f"What {name} answered", ("Expected", *given), rows, [])
