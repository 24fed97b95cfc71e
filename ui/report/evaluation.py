"""The report of an evaluation."""

import json
from collections.abc import Sequence

from tokenpace.engine.analysis.significance import PairedTest
from tokenpace.engine.core.appearance import Palette, short_name
from tokenpace.engine.core.units import UNKNOWN, count, format_seconds, format_size
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.measures.checks.summary import OTHER
from tokenpace.engine.studies.evaluate.records import EvalCase, EvalReport, EvalRow
from tokenpace.ui.report.common import MEMORY_NOTE, attributed, clipped, machine_listing, with_severity
from tokenpace.ui.report.model import (
    AnsweredCase,
    AnswerGrid,
    Axis,
    CaseReply,
    Chart,
    Guide,
    Named,
    Point,
    Report,
    Series,
    Table,
    Verbatim,
)

MAX_ANSWERS = 2000
"""An HTML file holds this many replies at most."""
_LONGEST_REPLY, _LIKELIEST_SHOWN = 4000, 10
Rows = Sequence[tuple[Named, EvalRow]]


def evaluation_report(result: EvalReport, palette: Palette) -> Report:
    """Returns an evaluation's report. It lists the replies only if the result's rows have their cases."""
    rows = list(zip(named_rows(result, palette), result.rows, strict=True))
    featured = result.featured
    leaders = [index for index in (featured, result.runner_up) if index is not None]
    return Report(
        f"Evaluation of {result.source}: {count(result.case_count, 'case')}",
        result.conclusion,
        notices=[*result.warnings, *attributed((name, _notices(result, row)) for name, row in rows)],
        tables=[
            _overview(result, rows),
            _baseline(rows, palette),
            _judgements(result, rows),
            *(_fields(name, row, detail=index != featured) for index, (name, row) in enumerate(rows)),
            *(_confusion(*rows[index], detail=index != featured) for index in leaders),
            _capacity(result, rows),
            _statistics(rows),
            *([] if featured is None else [_differences(result, rows, featured)]),
            _flips(rows, palette),
        ],
        charts=[_accuracy_chart(result, rows)],
        listings=_setup(result),
        answers=_most_telling_answers(rows),
        target=None if featured is None else result.rows[featured].task or result.rows[featured].target,
    )


def named_rows(result: EvalReport, palette: Palette) -> list[Named]:
    return [Named(name, row.target) for name, row in zip(result.row_names(palette), result.rows, strict=True)]


def answered_case(cells: Sequence[EvalCase | None]) -> AnsweredCase:
    """Returns a line of the grid of replies, from one case's cell in each row."""
    first = next(filter(None, cells))
    expected = "" if first.expected is None else as_text(first.expected)
    about = clipped(as_text(first.id), 24), clipped(first.text or first.prompt, 160), clipped(expected, 80)
    return AnsweredCase(*about, [_answer(cell, expected) if cell else None for cell in cells])


def _notices(result: EvalReport, row: EvalRow) -> list[str | None]:
    """Returns a row's notices. Its diagnosis is left out if the verdict gives it, and is only info for a loser."""
    diagnosis = row.diagnosis
    if result.featured is not None and row is result.rows[result.featured]:
        diagnosis = None if result.conclusion.outcome == "reject" else diagnosis
    elif result.featured is not None:
        diagnosis = with_severity(diagnosis, "info")
    return [with_severity(row.error, "serious"), diagnosis, *row.warnings]


def _overview(result: EvalReport, rows: Rows) -> Table:
    def remark(row: EvalRow) -> str:
        if row.error or row.dropped:
            return row.dropped or "did not finish"
        is_judged = result.complete and result.commonest and result.conclusion.outcome != "measured"
        faults = [*row.missed, *(["not clearly better than guessing"] if is_judged and not row.beats_constant else [])]
        return "; ".join(faults) or ("meets your limits" if result.complete and result.requirements else "")

    def cells(name: Named, row: EvalRow) -> list[object]:
        right = f"{row.passed:,} of {row.total:,} ({row.passed / row.total:.0%})" if row.total else UNKNOWN
        costs = [format_seconds(row.p50_s), format_seconds(row.p95_s), format_size(row.process_memory_bytes)]
        return [name, right, *costs, *[remark(row)] * remarked]

    remarked = any(map(remark, result.rows))
    columns = ["Target", "Right", "Typical reply", "95% of replies within", "Memory", *["Remarks"] * remarked]
    notes = []
    if any(row.total for row in result.rows):
        notes.append(f"Checked with “{result.check}”. {result.check_description}".strip())
    if (commonest := result.commonest) and commonest.passed > 1:
        answer, share = clipped(commonest.answer, 40), commonest.passed / commonest.total
        notes.append(f"Always answering “{answer}” would get {commonest.passed:,} right ({share:.0%}).")
    return Table("Results", columns, [cells(*named) for named in rows], notes)


def _judgements(result: EvalReport, rows: Rows) -> Table:
    cells = [
        [rows[each.row][0], clipped(each.case_id, 24), "pass" if each.passed else "fail", clipped(each.reason, 300)]
        for each in (result.judge.samples if result.judge else ())
    ]
    return Table("Some of the judge's reasons", ("Target", "Case", "Score", "Reason"), cells)


def _statistics(rows: Rows) -> Table:
    cells = [
        [
            name,
            f"{row.ci95[0]:.0%} to {row.ci95[1]:.0%}" if row.ci95 else UNKNOWN,
            f"{format_seconds(row.ttft_p50_s)} / {format_seconds(row.ttft_p95_s)}",
            f"{row.cached_tokens or 0:,.0f} of {row.prompt_tokens:,.0f}" if row.prompt_tokens else UNKNOWN,
            f"{row.reused:,} of {row.done:,}",
        ]
        for name, row in rows
    ]
    columns = ("Target", "Accuracy, 95% interval", "First token p50 / p95", "Prompt tokens cached", "Measured before")
    notes = [
        "Requests were sent one at a time. Half took at most p50, which is the typical time, and 95% at most p95.",
        "What the prompts share, such as a system prompt, is cached as it would be in service.",
        MEMORY_NOTE,
    ]
    return Table("Statistics", columns, cells, notes, detail=True)


def _fields(name: Named, row: EvalRow, detail: bool) -> Table:
    cells = [
        [field, *(UNKNOWN if share is None else f"{share:.0%}" for share in (score.precision, score.recall, score.f1))]
        for field, score in row.fields.items()
    ]
    note = (
        "Precision is the share of the values given that were right, and recall the share of the expected values "
        f"that were found. F1 combines the two. Whole records right: {row.passed:,} of {row.total:,}."
    )
    return Table(f"Each field, for {name}", ("Field", "Precision", "Recall", "F1"), cells, [note], detail)


def _confusion(name: Named, row: EvalRow, detail: bool) -> Table:
    table = row.confusion or {}
    given = [*table, *([OTHER] if any(counts.get(OTHER) for counts in table.values()) else [])]
    cells = [[label, *(f"{counts.get(answer) or ''}" for answer in given)] for label, counts in table.items()]
    return Table(f"What {name} answered", ("Expected", *given), cells, detail=detail)


def _capacity(result: EvalReport, rows: Rows) -> Table:
    cells = [
        [name, f"{at.users:,}", f"{at.requests_per_s or 0:.2f}", *map(format_seconds, (at.ttft_p95_s, at.p95_s))]
        for name, row in rows
        for at in row.capacity
    ]
    limit = format_seconds(result.requirements.get("max_p95_s"))
    notes = [
        f"{name} serves {count(row.users_held, 'user')} at once within your limit of {limit}"
        + (", and more were not tried." if row.users_held == max(at.users for at in row.capacity) else ".")
        for name, row in rows
        if row.users_held and row.capacity
    ]
    notes.append("Each user sends the next request as soon as the last is answered.")
    columns = ("Target", "Users", "Requests a second", "95% of first tokens within", "95% of replies within")
    return Table("Several users at once", columns, cells, notes)


def _baseline(rows: Rows, palette: Palette) -> Table:
    def finding(test: PairedTest, regressed: bool) -> str:
        improved = test.significant and test.gained > test.lost
        return f"{'regressed' if regressed else 'improved' if improved else 'could be chance'} (p = {test.p_value:.2g})"

    cells = [
        [
            name,
            "the same row" if change.same_row else palette.name(change.target),
            *(f"{number:,}" for number in (change.test.cases, change.test.gained, change.test.lost)),
            finding(change.test, change.regressed),
        ]
        for name, row in rows
        if (change := row.baseline)
    ]
    return Table("Against the baseline", ("Target", "Against", "Shared cases", "Gained", "Lost", "Finding"), cells)


def _differences(result: EvalReport, rows: Rows, featured: int) -> Table:
    cells: list[list[object]] = []
    for each in result.comparisons:
        if featured in (each.row, each.other):
            test, other = each.test, each.other if each.row == featured else each.row
            gained, lost = (test.gained, test.lost) if other == each.row else (test.lost, test.gained)
            finding = "could be chance" if not test.significant else "better" if gained > lost else "worse"
            cells.append([rows[other][0], f"{gained:,}", f"{lost:,}", finding, f"{test.p_value:.2g}"])
    columns = ("Target", "Only it is right", "Only it is wrong", "Finding", "p")
    note = "A paired test on the cases where two rows differ, allowing for the number of rows. It needs p ≤ 0.05."
    return Table(f"Could the differences from {rows[featured][0]} be chance?", columns, cells, [note], detail=True)


def _flips(rows: Rows, palette: Palette) -> Table:
    cells = [
        [name, palette.name(flips.reference), f"{flips.right_to_wrong:,}", f"{flips.wrong_to_right:,}"]
        for name, row in rows
        if (flips := row.flips)
    ]
    columns = ("Target", "Against", "Right to wrong", "Wrong to right")
    note = "Against the model's highest precision among the rows. Answers can change while the total stays the same."
    return Table("Answers that change with the precision", columns, cells, [note], detail=True)


def _accuracy_chart(result: EvalReport, rows: Rows) -> Chart:
    series = [
        Series(name.text, row.target, [Point(row.p95_s, row.accuracy, row.ci95)])
        for name, row in rows
        if row.accuracy is not None and row.p95_s is not None and not row.error
    ]
    guides, slowest = [], max((each.points[0].x for each in series), default=0)
    if result.commonest and result.commonest.passed > 1:
        guides.append(Guide("always the commonest answer", y=result.commonest.passed / result.commonest.total))
    if least := result.requirements.get("min_accuracy"):
        guides.append(Guide(f"your minimum, {least:.0%}", y=least))
    if (limit := result.requirements.get("max_p95_s")) and limit < 1.5 * slowest:  # a far limit would crowd the points
        guides.append(Guide(f"your limit, {format_seconds(limit)}", x=limit))
    axes = Axis("Seconds within which 95% of replies came"), Axis("Right answers", share=True)
    note = "The line through a point spans its likely accuracy (95% interval)."
    return Chart("Accuracy against waiting time", *axes, series, guides, note)


def _setup(result: EvalReport) -> list[Verbatim]:
    texts = {f"Prompt {row.variant_name}".strip(): row.variant for row in result.rows}
    texts |= {"System prompt": result.system or ""}
    texts |= {f"Rubric of the judge, {short_name(result.judge.target)}": result.judge.rubric} if result.judge else {}
    for title, value in (("Settings", result.settings), ("Tools", result.tools)):
        texts[title] = json.dumps(value, ensure_ascii=False, indent=1) if value else ""
    machine = machine_listing(result.machine, result.versions, result.created_at, (row.target for row in result.rows))
    return [*(Verbatim(title, text) for title, text in texts.items() if text), machine]


def _most_telling_answers(rows: Rows) -> AnswerGrid | None:
    """Returns as many cases as fit: disagreements first, then failures. A row that stopped has only the first cases."""
    if not (ran := [(name, row.cases) for name, row in rows if row.cases]):
        return None
    total = max(len(own) for _, own in ran)
    cases = [[own[number] if number < len(own) else None for _, own in ran] for number in range(total)]
    outcomes = [{cell.passed for cell in cells if cell} for cells in cases]
    telling = sorted(range(total), key=lambda number: (len(outcomes[number]) == 1, False not in outcomes[number]))
    shown = sorted(telling[: max(MAX_ANSWERS // len(ran), 1)])
    return AnswerGrid([name for name, _ in ran], [answered_case(cases[number]) for number in shown], total)


def _answer(cell: EvalCase, expected: str) -> CaseReply:
    likeliest = sorted((cell.log_likelihoods or {}).items(), key=lambda pair: -pair[1])[:_LIKELIEST_SHOWN]
    calls, confidence = "\n".join(map(as_text, cell.tool_calls)), cell.confidence
    details = {
        "Prompt": cell.prompt,
        "Reply": cell.reply[:_LONGEST_REPLY] + "…" * (len(cell.reply) > _LONGEST_REPLY),
        "Tool calls": calls,
        "Error": cell.error,
        "Read as": None if cell.answer == cell.reply else cell.answer,
        "Expected": expected,
        "Your vote": ("Good" if cell.passed else "Not good") if cell.voted else None,
        "Why": cell.reason,
        "Confidence": None if confidence is None else f"{confidence:.0%}",
        "Log-likelihoods": "\n".join(f"{value:.2f}  {answer}" for answer, value in likeliest),
        "Time": f"First token {format_seconds(cell.ttft_s)}, whole reply {format_seconds(cell.total_s)}"
        + ", measured before" * cell.reused,
    }
    text = clipped(cell.error or cell.answer or cell.reply or calls, 60) or "(nothing)"
    return CaseReply(cell.passed, text, [Verbatim(title, shown) for title, shown in details.items() if shown], cell.run)
