"""Small pieces of HTML that every tab uses. A string that goes in is escaped, unless it is `Markup`."""

import json
import logging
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
from tokenpace.ui.wording.common import MARK_HELP, MARK_WORDS
from tokenpace.ui.wording.problems import in_page_words, page_problems

log = logging.getLogger(__name__)
UNKEPT = "tp-unkept"
"""A control with this CSS class is not restored after a reload."""
KEPT = "tp-kept"
"""An HTML component with this CSS class has its value restored like any field's."""
UNFOLDED_NOTICES = 2
STATIC = Path(__file__).parents[1] / "static"


def join(*nodes: h.Node) -> Markup:
    """Renders texts, elements and lists of them one after another. None and False are left out."""
    return Markup(h.fragment[nodes])


def static(html: str, **options: Any) -> gr.HTML:
    """Adds HTML that has no script."""
    return gr.HTML(html, js_on_load=None, apply_default_css=False, **options)


def widget(name: str, events: Sequence[str], template: h.Node, value: Any = None, **options: Any) -> gr.HTML:
    """Adds HTML whose script is the function `tokenpace<name>` in static/head/. The script can fire the `events`."""
    # Gradio finds a component's own events by searching its script for their names.
    script = f"tokenpace{name}({{element, trigger, props, watch}}); /* {json.dumps(events)} */"
    return gr.HTML(value, html_template=join(template), js_on_load=script, apply_default_css=False, **options)


def panel(value: str = "", **options: Any) -> gr.HTML:
    """Adds an area for a handler to fill. A `button` in it fires `action`, and a live area's end fires `ended`."""
    return widget("Panel", ["action", "inspect", "ended"], "${value}", value, **options)


def hidden_box(label: str, value: str = "", kept: bool = True) -> gr.Textbox:
    """Adds a hidden text box, for state that must outlive a server restart and, if `kept`, a page reload."""
    classes = ["tp-hidden"] if kept else ["tp-hidden", UNKEPT]
    return gr.Textbox(value, label=label, container=False, elem_classes=classes)


def search_box(label: str, placeholder: str = "", **options: Any) -> gr.Textbox:
    return gr.Textbox("", label=label, placeholder=placeholder or label, container=False, max_lines=1, **options)


def button(label: str, action: str, pressed: bool | None = None, **data: object) -> Markup:
    """Returns a button whose event has the `action` and the `data`, as text. With `pressed`, it is a toggle."""
    attributes = {f"data-{name}": str(value) for name, value in data.items()}
    state = None if pressed is None else str(pressed).lower()
    return join(h.button(".tp-action", attributes, type="button", data_action=action, aria_pressed=state)[label])


def link_button(label: str, href: str, download: bool = False) -> Markup:
    return join(h.a(".tp-action", href=href, download=download)[label])


def actions(*buttons: h.Node) -> Markup:
    return join(h.div(".tp-actions")[buttons])


def link(label: str, href: str) -> Markup:
    return join(h.a(".tp-link", href=href)[label])


def error(problem: object, labels: Mapping[str, str] | None = None) -> Markup:
    """Shows an error in the page's words, and marks the control at fault. `labels` names a tab's own fields."""
    if isinstance(problem, Exception):
        log.info("The page shows an error", exc_info=problem)
    causes = [
        [h.tp_cause(label=p.label, message=p.message)[str(p)] if p.label else str(p), " "]
        for p in page_problems(problem, labels)
    ]
    return join(h.p(".tp-error", role="alert")[causes])


def warnings(messages: Iterable[str | None]) -> Markup:
    """Shows notices, the most serious first. All serious ones are visible; of the others, any excess is collapsed."""
    notices = by_severity(filter(None, messages))
    lines = [h.p(".tp-warning", data_severity=n.severity)[in_page_words(n)] for n in notices]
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
    """Shows that a view has nothing yet. `how` says how to fill it."""
    return join(h.div(".tp-empty")[h.h2[title], h.p[how]])


def fold(title: str, content: h.Node, is_open: bool = False) -> Markup:
    return join(h.details(".tp-fold", open=is_open)[h.summary[title], content])


def folded(title: str, items: Sequence[str]) -> Markup:
    """Shows a collapsed list, or nothing if the list is empty."""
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


def target(target: object, palette: Palette) -> Markup:
    """Shows a target's short name after a dot of its colour."""
    name = str(target)
    return join(h.span(".tp-target", title=name)[h.i(style=f"background:{palette.colour(name)}"), palette.name(name)])
