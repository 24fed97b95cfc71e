"""Small pieces of HTML. Every string that goes in is treated as text."""

import html
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

# How listeners are attached: no spinner over the output, and no entry in Gradio's API.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
# For a step that follows another: by default it is dropped if its previous call is still under way.
FOLLOW_UP = QUIET | {"trigger_mode": "multiple"}
_ACTIONS_JS, _LIVE_JS = (
    (Path(__file__).parents[1] / "static" / name).read_text(encoding="utf-8") for name in ("actions.js", "live.js")
)


class Html(str):
    """A string that is already markup."""


def escape(text: object) -> str:
    return text if isinstance(text, Html) else html.escape(str(text)).replace("\r", "&#13;")


def panel(value: str = "", **options: Any) -> gr.HTML:
    """An area whose buttons, made with `button`, raise its `action` event."""
    return gr.HTML(value, js_on_load=_ACTIONS_JS, apply_default_css=False, **options)


def live_panel(value: str = "", **options: Any) -> gr.HTML:
    """A panel that can also hold a live area, and raises `ended` when that is over."""
    return gr.HTML(value, js_on_load=_ACTIONS_JS + _LIVE_JS, apply_default_css=False, **options)


def button(label: str, action: str, **data: object) -> Html:
    attributes = "".join(f' data-{name}="{escape(value)}"' for name, value in data.items())
    return Html(f'<button type="button" class="tp-action" data-action="{action}"{attributes}>{escape(label)}</button>')


def error(message: object) -> str:
    return f'<p class="tp-error" role="alert">{escape(message)}</p>'


def warnings(messages: Iterable[str]) -> str:
    return "".join(f'<p class="tp-warning">{escape(message)}</p>' for message in messages)


def note(message: str) -> str:
    return f'<p class="tp-note">{escape(message)}</p>'


def heading(title: str) -> str:
    return f'<h2 class="tp-heading">{escape(title)}</h2>'


def progress(message: str, fraction: float | None = None) -> str:
    value = "" if fraction is None else f' value="{fraction:.3f}"'
    return f'<div class="tp-progress" role="status"><progress{value}></progress><span>{escape(message)}</span></div>'


def waiting(message: str) -> str:
    """Progress without an animation, for while a run is being timed: drawing one takes the model's processor."""
    return progress(message, 0.0)


def target_label(target: str, colour: str) -> Html:
    return Html(f'<span class="tp-target"><i style="background:{colour}"></i>{escape(target)}</span>')


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], style: str = "") -> str:
    head = "".join(f'<th scope="col">{escape(column)}</th>' for column in columns)
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="tp-table {style}" tabindex="0">{grid}</div>'


def folded(title: str, items: Sequence[str]) -> str:
    body = "".join(f"<li>{escape(item)}</li>" for item in items)
    summary = f"<summary>{escape(title)}</summary>"
    return f'<details class="tp-choice tp-folded">{summary}<ul>{body}</ul></details>' if items else ""


def shown(components: dict[Any, bool]) -> dict[Any, Any]:
    return {component: gr.update(visible=visible) for component, visible in components.items()}
