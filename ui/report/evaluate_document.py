"""A report as one HTML file that needs no script and no network."""

import json
from collections.abc import Sequence
from html import escape

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.units import count, format_seconds, format_size
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.studies.evaluate.results import EvalCase, EvalReport
from tokenpace.ui.report.bench_tables import Section
from tokenpace.ui.report.evaluate_plot import plot
from tokenpace.ui.report.evaluate_tables import notes, sections

MAX_CELLS = 2000
_LONGEST_TEXT, _SUMMARY_CHARACTERS = 2000, 70
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tokenpace evaluation</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 1240px; margin: 0 auto; padding: 16px 20px 48px; overflow-wrap: break-word; }
h1, .quiet, figcaption p { font-size: 14px; font-weight: 400; opacity: .75; margin: 4px 0; }
h2 { font-size: 18px; margin: 32px 0 6px; } h3 { font-size: 15px; margin: 12px 0 4px; }
.verdict { font-size: 20px; line-height: 1.4; margin: 12px 0; }
.missed { border-left: 4px solid #d9483b; padding: 4px 12px; background: #d9483b18; }
figure { display: flex; flex-wrap: wrap; gap: 0 24px; align-items: center; margin: 16px 0; }
svg { flex: 0 1 600px; } figcaption { flex: 1 1 280px; font-size: 14px; }
.table { overflow-x: auto; } table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 16px 5px 0; border-bottom: 1px solid #8884; text-align: left; vertical-align: top; }
th { vertical-align: bottom; } .cards td:not(:last-child) { white-space: nowrap; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 4px 0; padding: 8px; background: #8881; font-size: 13px; }
summary, label { cursor: pointer; } label { margin-right: 16px; }
.grid table { width: 100%; } .grid :is(th, td) { padding: 5px 8px; } .grid td:has(details) { min-width: 130px; }
.passed { background: #0f9d8f1f; } .failed { background: #d9483b1f; }
#failures:checked ~ .grid tbody tr:not(.fails), #disagreements:checked ~ .grid tbody tr:not(.differs) { display: none; }
@media (max-width: 600px) {
  .verdict { font-size: 17px; }
  .cards thead { display: none; } .cards :is(table, tbody, tr, td) { display: block; }
  .cards tr { padding: 6px 0; border-bottom: 1px solid #8884; } .cards tr td:nth-child(n) {
    border: 0; padding: 0; white-space: normal;
  }
  .cards td:first-child { font-weight: 600; } .cards td + td::before { content: attr(data-label) ": "; opacity: .75; }
}
</style>
"""


def to_html(report: EvalReport, palette: Palette | None = None) -> str:
    """The grid is there if the rows have their cases."""
    palette = palette or Palette(row.target for row in report.rows)
    when = f", {report.created_at:%Y-%m-%d %H:%M} UTC" if report.created_at else ""
    verdict, stop, evidence = report.reason.partition(". ")
    lead, colon, rest = (verdict + stop).partition(": ")
    warnings = notes(report, palette)
    parts = [
        f"<h1>Tokenpace evaluation of {escape(report.source)}: {count(report.case_count, 'case')}{when}</h1>",
        f'<p class="verdict"><b>{escape(lead + colon)}</b>{escape(rest)}</p><p>{escape(evidence)}</p>',
        *(f'<p class="missed">Missed. {escape(line)}</p>' for line in report.missed),
        plot(report, palette),
        *map(_section, sections(report, palette)),
        *(["<h2>To keep in mind</h2>", *(f"<p>{escape(line)}</p>" for line in warnings)] if warnings else []),
        _grid(report, report.row_names(palette)),
        *_setup(report),
    ]
    return (_HEAD + "\n".join(parts) + "\n</html>\n").encode(errors="replace").decode()


def _table(columns: Sequence[str], body: str, kind: str) -> str:
    head = "".join(f"<th>{escape(column)}</th>" for column in columns)
    return f'<div class="table {kind}"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _section(section: Section) -> str:
    def cells(row: Sequence[str]) -> str:
        labelled = zip(section.columns, row, strict=True)
        return "".join(f'<td data-label="{escape(column)}">{escape(cell)}</td>' for column, cell in labelled)

    kind = "cards" if section.columns[0] == "Target" else ""
    table = _table(section.columns, "".join(f"<tr>{cells(row)}</tr>" for row in section.rows), kind)
    lines = "".join(f'<p class="quiet">{escape(line)}</p>' for line in section.lines)
    return f"<h2>{escape(section.title)}</h2>{table}{lines}"


def _grid(report: EvalReport, names: list[str]) -> str:
    """Of a stopped evaluation, a row has only the first of the cases."""
    ran = [(row.cases, name) for row, name in zip(report.rows, names, strict=True) if row.cases]
    if not ran:
        return ""
    cases = [[own[n] if n < len(own) else None for own, _ in ran] for n in range(max(len(own) for own, _ in ran))]
    outcomes = [{cell.passed for cell in cells if cell} for cells in cases]
    most_telling = sorted(range(len(cases)), key=lambda n: (len(outcomes[n]) == 1, False not in outcomes[n]))
    shown = sorted(most_telling[: max(MAX_CELLS // len(ran), 1)])
    body = "".join(
        _case(cases[n], "fails" * (False in outcomes[n]) + " differs" * (len(outcomes[n]) > 1)) for n in shown
    )
    filters = {
        "all": f"All {len(shown):,}",
        "failures": f"Failures ({sum(False in outcomes[n] for n in shown):,})",
        "disagreements": f"Disagreements ({sum(len(outcomes[n]) > 1 for n in shown):,})",
    }
    choices = "".join(
        f'<input type="radio" name="show" id="{name}"{" checked" * (name == "all")}><label for="{name}">{label}</label>'
        for name, label in filters.items()
    )
    part = f" These are {len(shown):,} of {len(cases):,} cases, with disagreements and failures chosen first."
    told = f'<p class="quiet">Open a cell for its prompt and reply.{part * (len(shown) < len(cases))}</p>'
    table = _table(["Id", "Case", "Expected", *(name for _, name in ran)], body, "grid")
    return f"<h2>Cases</h2>{told}<div>{choices}{table}</div>"


def _case(cells: Sequence[EvalCase | None], classes: str) -> str:
    first = next(filter(None, cells))
    expected = "" if first.expected is None else as_text(first.expected)
    about = (as_text(first.id), first.text or first.prompt, expected)
    own = "".join(f"<td>{_short(text, 2 * _SUMMARY_CHARACTERS)}</td>" for text in about)
    return f'<tr class="{classes}">{own}{"".join(map(_cell, cells))}</tr>'


def _cell(cell: EvalCase | None) -> str:
    if cell is None:
        return "<td></td>"
    kind, sign = {True: ("passed", "✓ "), False: ("failed", "✗ "), None: ("", "")}[cell.passed]
    summary = _short(cell.error or cell.answer or cell.reply or "(no text)", _SUMMARY_CHARACTERS)
    ranked = sorted((cell.log_likelihoods or {}).items(), key=lambda pair: -pair[1])[:10]
    reply = "\n".join(f"{answer}: log-likelihood {value:.2f}" for answer, value in ranked) or cell.error or cell.reply
    reply = "\n".join(filter(None, [reply, *map(as_text, cell.tool_calls)]))
    return (
        f'<td class="{kind}"><details><summary>{sign}{summary}</summary>Prompt<pre>{escape(cell.prompt)}</pre>'
        f"Reply, in {format_seconds(cell.total_s)}<pre>{_short(reply, _LONGEST_TEXT)}</pre></details></td>"
    )


def _short(text: str, limit: int) -> str:
    return escape(text if len(text) <= limit else text[:limit] + "…")


def _setup(report: EvalReport) -> list[str]:
    texts = {f"Prompt {row.variant_name}": row.variant for row in report.rows if row.variant}
    texts |= {"System prompt": report.system} if report.system else {}
    texts |= {"Settings": json.dumps(report.settings, ensure_ascii=False)} if report.settings else {}
    texts |= {"Tools": json.dumps(report.tools, ensure_ascii=False, indent=1)} if report.tools else {}
    machine, memory = report.machine, format_size(report.machine.get("memory_bytes"))
    lines = [
        f"{machine.get('cpu')}, {machine.get('cores')} cores, {memory}, {machine.get('os')}",
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        f"Targets: {', '.join(dict.fromkeys(row.target for row in report.rows))}",
    ]
    return [
        f"<h2>What was asked</h2><p>Replies were judged by the check “{escape(report.check)}”.</p>",
        *(f"<h3>{title}</h3><pre>{escape(text)}</pre>" for title, text in texts.items()),
        "<h2>Machine and versions</h2>",
        *(f'<p class="quiet">{escape(line)}</p>' for line in lines),
    ]
