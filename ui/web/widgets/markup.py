"""Small pieces of HTML that every tab uses. A string that goes in is escaped, unless it is `Markup`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.notices import by_severity
from tokenpace.engine.core.units import count
from tokenpace.ui.report.draw import rows_html
from tokenpace.ui.wording.common import MARK_HELP, MARK_WORDS
from tokenpace.ui.wording.problems import in_page_words, page_problems

# How listeners are attached: no spinner over the output, and no entry in Gradio's API.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
# For a step that follows another. By default Gradio drops a call while the one before it is under way.
FOLLOW_UP = QUIET | {"trigger_mode": "multiple"}
# For a view that only needs to end up current.
LATEST = QUIET | {"trigger_mode": "always_last"}
UNFOLDED_NOTICES = 2
STATIC = Path(__file__).parents[1] / "static"
_RAISE_ENDED = 'element.addEventListener("tp-ended", () => trigger("ended"));'


def join(*nodes: h.Node) -> Markup:
    """Renders texts, elements and lists of them one after another. None and False are left out."""
    return Markup(h.fragment[nodes])


def script(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def behaviour(name: str, *events: str) -> str:
    """Returns a component's script, which calls `tokenpaceName` in static/head/. Gradio looks for `events` in it."""
    return f"tokenpace{name}({{element, trigger, props, watch}}); /* {json.dumps(events)} */"


PANEL_JS = behaviour("Panel", "action", "inspect")


def panel(value: str = "", **options: Any) -> gr.HTML:
    """Adds an area whose buttons, made with `button`, raise its `action` event."""
    return gr.HTML(value, js_on_load=PANEL_JS, apply_default_css=False, **options)


def live_panel(value: str = "", **options: Any) -> gr.HTML:
    """Adds a panel that can also hold a live area, and raises `ended` when that is over."""
    return gr.HTML(value, js_on_load=PANEL_JS + _RAISE_ENDED, apply_default_css=False, **options)


def button(label: str, action: str, **data: object) -> Markup:
    attributes = {f"data-{name}": str(value) for name, value in data.items()}
    return join(h.button(".tp-action", attributes, type="button", data_action=action)[label])


def actions(*buttons: h.Node) -> Markup:
    return join(h.div(".tp-actions")[buttons])


def link(label: str, href: str) -> Markup:
    return join(h.a(".tp-link", href=href)[label])


def error(problem: object, labels: Mapping[str, str] | None = None) -> Markup:
    """Shows an error in the page's words, and marks the control at fault. `labels` names a tab's own fields."""
    causes = [
        [h.tp_cause(label=p.label, message=p.message)[str(p)] if p.label else str(p), " "]
        for p in page_problems(problem, labels)
    ]
    return join(h.p(".tp-error", role="alert")[causes])


def warnings(messages: Iterable[str], labels: Mapping[str, str] | None = None) -> Markup:
    """Shows notices, the most serious first. Every serious one is in sight, and a crowd of small ones is folded."""
    notices = by_severity(messages)
    lines = [h.p(".tp-warning", data_severity=n.severity)[in_page_words(n, labels)] for n in notices]
    unfolded = max(UNFOLDED_NOTICES, sum(notice.severity == "serious" for notice in notices))
    rest = lines[unfolded:]
    return join(lines[:unfolded], fold(count(len(rest), "more note"), rest) if rest else None)


def note(message: str) -> Markup:
    return join(h.p(".tp-note")[message])


def heading(title: str) -> Markup:
    return join(h.h2(".tp-heading")[title])


def card(content: h.Node, title: str = "") -> Markup:
    return join(h.section(".tp-card")[title and heading(title), content])


def empty(title: str, how: str) -> Markup:
    """Stands in a view that has nothing yet. `how` says how to fill it."""
    return join(h.div(".tp-empty")[h.h2[title], h.p[how]])


def fold(title: str, content: h.Node, is_open: bool = False) -> Markup:
    return join(h.details(".tp-fold", open=is_open)[h.summary[title], content])


def folded(title: str, items: Sequence[str]) -> Markup:
    """Shows a list one click away, or nothing if it is empty."""
    return fold(title, h.ul[(h.li[in_page_words(item)] for item in items)]) if items else join()


def facts(values: Mapping[str, h.Node]) -> Markup:
    """Lists names and their values, without those that are empty."""
    return join(h.dl(".tp-facts")[([h.dt[name], h.dd[value]] for name, value in values.items() if value)])


def preformatted(text: str) -> Markup:
    return join(h.pre(".tp-text")["\n", text])  # a browser drops the first newline in <pre>


def moment(when: datetime) -> Markup:
    """Shows a time in the browser's zone."""
    when = when.astimezone(UTC)
    return join(h.tp_time(datetime=f"{when:%Y-%m-%dT%H:%M:%SZ}")[f"{when:%Y-%m-%d %H:%M} UTC"])


def marks(names: Iterable[str]) -> Markup:
    return Markup(" ").join(h.span(".tp-mark", title=MARK_HELP.get(name))[MARK_WORDS.get(name, name)] for name in names)


def progress(message: str, fraction: float | None = None) -> Markup:
    bar = h.progress(value=None if fraction is None else f"{fraction:.3f}")
    return join(h.div(".tp-progress", role="status")[bar, h.span[message]])


def waiting(message: str) -> Markup:
    """Shows progress without an animation, which would take processor time from a run that is being timed."""
    return progress(message, 0.0)


def target(target: str, palette: Palette) -> Markup:
    dot = h.i(style=f"background:{palette.colour(target)}")
    return join(h.span(".tp-target", title=target)[dot, palette.name(target)])


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], style: str = "") -> Markup:
    """Shows a table. On a phone each row becomes a card, headed by its first cell."""
    return rows_html(columns, rows, style)
