"""Draws a Report as Markdown, as an HTML file and as a part of the page. ui/cli/output.py draws it for a terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape
from markupsafe import Markup

from tokenpace.engine.core.appearance import COLOURS, Palette
from tokenpace.engine.core.notices import by_severity
from tokenpace.ui.report import plot
from tokenpace.ui.report.model import AnswerGrid, BarChart, Chart, Report, Table
from tokenpace.ui.wording.problems import in_page_words

TEMPLATES = Path(__file__).parent / "templates"
STYLESHEET = TEMPLATES / "report.css"
# Markdown's special characters, and whatever would start an automatic link or a list.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~#$]|:(?=//)|(?<=www)\.|^[-+]", re.IGNORECASE)
_NUMBERED = re.compile(r"^(\d+)([.)])")


def markdown_text(text: object) -> str:
    """Returns Markdown on one line that shows exactly this text."""
    return _NUMBERED.sub(r"\1\\\2", _MARKDOWN.sub(r"\\\g<0>", " ".join(str(text).split())))


_JINJA = Environment(
    loader=FileSystemLoader(TEMPLATES),
    autoescape=select_autoescape(["html.jinja"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_JINJA.globals |= {"by_severity": by_severity, "plot": plot, "COLOURS": COLOURS, "zip": zip}
_JINJA.filters["md"] = markdown_text


def to_markdown(report: Report) -> str:
    return _JINJA.get_template("report.md.jinja").render(report=report, worded=in_page_words)


def to_html(report: Report, palette: Palette) -> str:
    """Returns a self-contained HTML document, which needs no script and no network."""
    stylesheet = Markup(STYLESHEET.read_text(encoding="utf-8"))
    body = to_fragment(report, palette)
    page = _JINJA.get_template("file.html.jinja").render(title=report.title, body=body, stylesheet=stylesheet)
    return page.encode(errors="replace").decode()


def to_fragment(
    report: Report, palette: Palette, labels: Mapping[str, str] | None = None, actions: Markup | None = None
) -> Markup:
    """Returns HTML for the page. `labels` are the form's names for fields, and `actions` stand below the verdict."""
    return _macro("report", report, palette, partial(in_page_words, labels=labels), actions)


def table_html(table: Table, palette: Palette) -> Markup:
    return _macro("section", table, palette)


def rows_html(columns: Sequence[str], rows: Iterable[Sequence[object]], style: str = "") -> Markup:
    """Returns a bare table, whose cells are text or Markup. On a phone each row becomes a card."""
    return _macro("table", columns, rows, None, style)


def chart_html(chart: Chart | BarChart, palette: Palette) -> Markup:
    return _macro("chart", chart, palette)


def answers_html(grid: AnswerGrid, palette: Palette, history_link: str, key: str) -> Markup:
    """Returns the grid of replies. A run's id is added to `history_link` to open it, and `key` keeps ids unique."""
    return _macro("answers", grid, palette, history_link, key)


def _macro(name: str, *arguments: Any) -> Markup:
    return Markup(getattr(_JINJA.get_template("report.html.jinja").module, name)(*arguments))
