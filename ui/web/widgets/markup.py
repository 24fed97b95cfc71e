"""Small pieces of HTML. Every string that goes in is treated as text."""

import html
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.appearance import Palette, short_name
from tokenpace.ui.wording.common import MARK_HELP, MARK_WORDS
from tokenpace.ui.wording.problems import in_page_words, page_problems

# How listeners are attached: no spinner over the output, and no entry in Gradio's API.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
# For a step that follows another: by default it is dropped if its previous call is still under way.
FOLLOW_UP = QUIET | {"trigger_mode": "multiple"}
_RAISE_ENDED = 'element.addEventListener("tp-ended", () => trigger("ended"));'
SHORT_CELL, LONG_CELL = 14, 32  # characters
STATIC = Path(__file__).parents[1] / "static"


class Html(str):
    """A string that is already markup."""


def escape(text: object) -> str:
    return text if isinstance(text, Html) else html.escape(str(text)).replace("\r", "&#13;")


def script(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def behaviour(name: str, *events: str) -> str:
    """A component's script that calls `tokenpaceName` of static/head/. Gradio finds its events by their names in it."""
    return f"tokenpace{name}({{element, trigger, props, watch}}); /* {json.dumps(events)} */"


PANEL_JS = behaviour("Panel", "action", "inspect")


def panel(value: str = "", **options: Any) -> gr.HTML:
    """An area whose buttons, made with `button`, raise its `action` event."""
    return gr.HTML(value, js_on_load=PANEL_JS, apply_default_css=False, **options)


def live_panel(value: str = "", **options: Any) -> gr.HTML:
    """A panel that can also hold a live area, and raises `ended` when that is over."""
    return gr.HTML(value, js_on_load=PANEL_JS + _RAISE_ENDED, apply_default_css=False, **options)


def button(label: str, action: str, **data: object) -> Html:
    attributes = "".join(f' data-{name}="{escape(value)}"' for name, value in data.items())
    return Html(f'<button type="button" class="tp-action" data-action="{action}"{attributes}>{escape(label)}</button>')


def link(label: str, href: str) -> Html:
    return Html(f'<a class="tp-link" href="{escape(href)}">{escape(label)}</a>')


def error(problem: object, labels: Mapping[str, str] | None = None) -> str:
    """In the page's words. `labels` names a tab's own fields and flags; the control of that label is marked too."""
    lines = [
        f'<tp-cause label="{escape(p.label)}" message="{escape(p.message)}">{escape(p)}</tp-cause>'
        if p.label
        else escape(p)
        for p in page_problems(problem, labels)
    ]
    return f'<p class="tp-error" role="alert">{" ".join(lines)}</p>'


def warnings(messages: Iterable[str], labels: Mapping[str, str] | None = None) -> str:
    return "".join(f'<p class="tp-warning">{escape(in_page_words(message, labels))}</p>' for message in messages)


def note(message: str) -> str:
    return f'<p class="tp-note">{escape(message)}</p>'


def heading(title: str) -> str:
    return f'<h2 class="tp-heading">{escape(title)}</h2>'


def verdict(sentence: str, evidence: str = "") -> str:
    """The answer in large type. `evidence` is a line of text below it."""
    return f'<div class="tp-verdict"><p>{escape(sentence)}</p>{note(evidence) if evidence else ""}</div>'


def card(content: str, title: str = "") -> str:
    """`content` is markup."""
    return f'<section class="tp-card">{heading(title) if title else ""}{content}</section>'


def empty(title: str, how: str) -> str:
    """For a view with nothing in it yet; `how` says how to fill it."""
    return f'<div class="tp-empty"><h2>{escape(title)}</h2><p>{escape(how)}</p></div>'


def moment(when: datetime) -> Html:
    """Shown in the browser's time zone."""
    when = when.astimezone(UTC)
    return Html(f'<tp-time datetime="{when:%Y-%m-%dT%H:%M:%SZ}">{when:%Y-%m-%d %H:%M} UTC</tp-time>')


def marks(names: Iterable[str]) -> Html:
    badge = '<span class="tp-mark" title="{}">{}</span>'
    return Html(" ".join(badge.format(escape(MARK_HELP.get(n, "")), escape(MARK_WORDS.get(n, n))) for n in names))


def progress(message: str, fraction: float | None = None) -> str:
    value = "" if fraction is None else f' value="{fraction:.3f}"'
    return f'<div class="tp-progress" role="status"><progress{value}></progress><span>{escape(message)}</span></div>'


def waiting(message: str) -> str:
    """Progress without an animation, for while a run is being timed: drawing one takes the model's processor."""
    return progress(message, 0.0)


def target(target: str, palette: Palette) -> Html:
    dot = f'<i style="background:{palette.colour(target)}"></i>'
    return Html(f'<span class="tp-target" title="{escape(target)}">{dot}{escape(palette.name(target))}</span>')


def target_label(target: str, colour: str) -> Html:
    return Html(f'<span class="tp-target"><i style="background:{colour}"></i>{escape(short_name(target))}</span>')


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], style: str = "") -> str:
    """On a phone each row becomes a card, headed by its first cell."""

    def cells(row: Sequence[object]) -> str:
        return "".join(_cell(column, cell) for column, cell in zip(columns, row, strict=False))

    head = "".join(f'<th scope="col">{escape(column)}</th>' for column in columns)
    body = "".join(f"<tr>{cells(row)}</tr>" for row in rows)
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="tp-table {style}" tabindex="0">{grid}</div>'


def _cell(column: str, content: object) -> str:
    """A short figure stays on one line with its unit, and a long text gets the whole width of a phone."""
    length = len(re.sub(r"<[^>]*>", "", content) if isinstance(content, Html) else str(content))
    size = " data-short" if length <= SHORT_CELL else " data-long" if length > LONG_CELL else ""
    return f'<td data-label="{escape(column)}"{size}>{escape(content)}</td>'


def folded(title: str, items: Sequence[str]) -> str:
    body = "".join(f"<li>{escape(item)}</li>" for item in items)
    summary = f"<summary>{escape(title)}</summary>"
    return f'<details class="tp-choice tp-folded">{summary}<ul>{body}</ul></details>' if items else ""


def shown(components: dict[Any, bool]) -> dict[Any, Any]:
    return {component: gr.update(visible=visible) for component, visible in components.items()}
