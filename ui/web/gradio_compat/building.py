"""Builds and mounts the page, without the work that Gradio would repeat at start-up or do while idle."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from gradio.components.plot import PlotData
from gradio.routes import App

log = logging.getLogger(__name__)

CHECKED_VERSION = "6.34.0"
"""The version of Gradio that this folder and the page's scripts were checked against."""
QUEUE_POLL_S = 0.05  # Gradio's own value on Windows. Elsewhere it polls every millisecond, at a tenth of a core.
_DRAWING = Path(__file__).parent / "drawing.js"


def mount(app: FastAPI, build: Callable[[], gr.Blocks], scripts: Sequence[Path] = (), **options: Any) -> gr.Blocks:
    """Serves the page at /. The `scripts` run before it is drawn, and `options` go to `gr.mount_gradio_app`."""
    head = "".join(f"<script>{path.read_text(encoding='utf-8')}</script>" for path in (_DRAWING, *scripts))
    # Unpatched, Gradio builds the page's config six times, builds four servers for it, and imports its command line.
    patch(gr.Blocks, "_is_running_in_reload_thread", False)
    with patched(gr.Blocks, "get_config_file", lambda page: {}):
        with patched(App, "create_app", lambda *arguments, **keywords: None):
            page = build()
            _tune_queue(page)
        gr.mount_gradio_app(app, page, path="/", head=head, **options)
    page.config = page.get_config_file()
    return page


def _tune_queue(page: gr.Blocks) -> None:
    for listener in page.fns.values():
        # Gradio closes its event stream whenever nothing is pending, and a request queued at that moment can be left
        # without its answer. Only handlers that yield need the stream, so the rest go as plain requests.
        patch(listener, "queue", listener.types_generator)
        # Even a hidden spinner runs a timer at every frame.
        patch(listener, "show_progress_on", [])
    # The engine has its own queue, and times the wait in it. Gradio's queue would hide that wait, and delay Stop.
    page.queue(default_concurrency_limit=None, api_open=False)
    patch(page._queue, "sleep_when_free", QUEUE_POLL_S)
    patch(page._queue, "progress_update_sleep_when_free", QUEUE_POLL_S)


def inputs_of(page: gr.Blocks) -> set[Any]:
    """Returns every component that some listener reads."""
    return {control for listener in page.fns.values() for control in listener.inputs}


def plot_value(figure_json: str) -> PlotData:
    """Returns a `gr.Plot`'s value for a figure in Plotly's JSON, without the slow import of the plotly package."""
    return PlotData(type="plotly", plot=figure_json)


def patch(owner: Any, name: str, value: Any) -> bool:
    """Monkey-patches an attribute and returns True, or logs a warning and returns False if Gradio lacks it."""
    if name not in vars(owner):
        log.warning(
            "This Gradio has no %s.%s, so the page may be slower or use more memory. Install gradio==%s.",
            getattr(owner, "__name__", type(owner).__name__),
            name,
            CHECKED_VERSION,
        )
        return False
    setattr(owner, name, value)
    return True


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner).get(name)
    found = patch(owner, name, value)
    try:
        yield
    finally:
        if found:
            setattr(owner, name, original)
