"""An evaluation's grid: a page of its cases against its rows, and the reply in one cell.

Each button carries the filter and the page that it leads to, so the server remembers nothing.
"""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup, escape

from tokenpace.engine.core.units import format_seconds
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.studies.evaluate.results import FAILED, EvalCase, EvalReport
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import link

PAGE_CASES = 25
FILTERS: dict[str, dict[str, Any]] = {
    "All cases": {},
    "Only failures": {"marks": [FAILED]},
    "Only disagreements": {"differing": True},
}
ALL_CASES = next(iter(FILTERS))
_OUTCOMES = {True: ("passed", "✓", "Right"), False: ("failed", "✗", "Wrong"), None: ("timed", "", "Only timed")}
_CASE_CHARACTERS, _CELL_CHARACTERS = 160, 48


def render_grid(study: Study[EvalReport], names: Sequence[Markup], shown: str = ALL_CASES, page: int = 0) -> str:
    """`names` head the report's rows, which are the grid's columns."""
    report = study.latest
    checked = report is not None and any(row.total for row in report.rows)
    offered = list(FILTERS)[: 1 if not checked else 2 if len(names) == 1 else None]
    counts = {name: study.items.count(**FILTERS[name]) for name in offered}
    shown = shown if shown in counts else ALL_CASES
    last = max(counts[shown] - 1, 0) // PAGE_CASES
    page = min(max(page, 0), last)
    filters = "".join(_go(f"{name} ({total:,})", name, 0, name == shown) for name, total in counts.items())
    cases = study.items.page(page * PAGE_CASES, PAGE_CASES, **FILTERS[shown])
    body = _table(cases, names) if cases else markup.note("There are no such cases.")
    bar = f'<div class="tp-grid-bar"><div class="tp-actions">{filters}</div>{_pager(shown, page, last)}</div>'
    return markup.heading("Every reply") + bar + body


def render_cell(item: StudyItem, name: Markup) -> str:
    case = EvalCase.of(item)
    facts = {
        "Prompt": case.prompt,
        "Reply": case.reply,
        "Tool calls": "\n".join(map(as_text, case.tool_calls)),
        "Error": case.error,
        "Read as": case.answer if case.answer != case.reply else None,
        "Expected": None if case.expected is None else as_text(case.expected),
        "Log-likelihoods": "\n".join(
            f"{value:.2f}  {answer}" for answer, value in (case.log_likelihoods or {}).items()
        ),
    }
    parts = "".join(
        f"<h3>{title}</h3><pre>{escape(text)}</pre>" for title, text in facts.items() if text or title == "Reply"
    )
    times = f"First token {format_seconds(case.ttft_s)} · whole reply {format_seconds(case.total_s)}"
    run = markup.link("Open this run in History", link("History", case.run)) if case.run else ""
    title = f"Case {escape(_clipped(as_text(case.id), _CELL_CHARACTERS))}: {_OUTCOMES[case.passed][2].lower()}"
    return (
        f'<section class="tp-cell-sheet" role="dialog" aria-label="The reply"><header><h2>{title}</h2>'
        f"{markup.button('Close', 'close')}</header><p>{name}</p>{parts}"
        f"{markup.note(times + (' · measured before' if case.reused else ''))}{run}</section>"
    )


def _table(cases: list[list[StudyItem]], names: Sequence[Markup]) -> str:
    head = "".join(f'<th scope="col">{name}</th>' for name in ("Case", "Expected", *names))
    body = "".join(_case_row(items, names) for items in cases)
    return f'<div class="tp-grid" tabindex="0"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _case_row(items: list[StudyItem], names: Sequence[Markup]) -> str:
    case, by_column = EvalCase.of(items[0]), {item.column: item for item in items}
    number, text = _clipped(as_text(case.id), 16), _clipped(case.text or case.prompt, _CASE_CHARACTERS)
    expected = "" if case.expected is None else _clipped(as_text(case.expected), _CELL_CHARACTERS)
    cells = "".join(
        f'<td><span class="tp-grid-name">{name}</span>{_cell(by_column[column]) if column in by_column else "–"}</td>'
        for column, name in enumerate(names)
    )
    return (
        f'<tr><th scope="row"><b>{escape(number)}</b> {escape(text)}</th>'
        f'<td><span class="tp-grid-name">Expected</span>{escape(expected)}</td>{cells}</tr>'
    )


def _cell(item: StudyItem) -> str:
    case = EvalCase.of(item)
    style, sign, word = _OUTCOMES[case.passed]
    text = _clipped(case.error or case.answer or case.reply, _CELL_CHARACTERS) or "(nothing)"
    return (
        f'<button type="button" class="tp-cell tp-{style}" data-action="cell" data-row="{item.row}" '
        f'data-column="{item.column}"><b role="img" aria-label="{word}">{sign}</b> {escape(text)}</button>'
    )


def _pager(shown: str, page: int, last: int) -> str:
    if not last:
        return ""
    before = _go("First", shown, 0) + _go("Previous", shown, page - 1) if page else ""
    after = _go("Next", shown, page + 1) + _go("Last", shown, last) if page < last else ""
    return (
        f'<div class="tp-actions">{before}<span class="tp-note">Page {page + 1:,} of {last + 1:,}</span>{after}</div>'
    )


def _go(label: str, shown: str, page: int, pressed: bool | None = None) -> str:
    button = markup.button(label, "page", shown=shown, page=page)
    return button if pressed is None else button.replace("<button", f'<button aria-pressed="{str(pressed).lower()}"', 1)


def _clipped(text: str, limit: int) -> str:
    text = " ".join(text[: 4 * limit].split())
    return text if len(text) <= limit else text[:limit] + "…"
