"""Building the page once, where Gradio would describe it six times and build four servers for it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from gradio.routes import App

from tokenpace.ui.web.gradio_compat import idling
from tokenpace.ui.web.gradio_compat.patches import patch, patched

_DRAWING = Path(__file__).parent / "drawing.js"


def mount(app: FastAPI, build: Callable[[], gr.Blocks], scripts: Sequence[Path] = (), **options: Any) -> gr.Blocks:
    """Serves the page at /. The `scripts` run before it is drawn. The options are those of `gr.mount_gradio_app`."""
    head = "".join(f"<script>{path.read_text(encoding='utf-8')}</script>" for path in (_DRAWING, *scripts))
    with patched(gr.Blocks, "get_config_file", lambda page: {}):
        with patched(App, "create_app", lambda *arguments, **keywords: None):
            page = build()
            _queue_only_generators(page)
        gr.mount_gradio_app(app, page, path="/", head=head, **options)
    page.config = page.get_config_file()
    return page


def _queue_only_generators(page: gr.Blocks) -> None:
    # Gradio closes its event stream whenever nothing is pending, and a request queued at that moment can be left
    # without its answer. Only handlers that yield need the stream; the rest go as plain requests.
    for listener in page.fns.values():
        patch(listener, "queue", listener.types_generator)
    # The engine has a queue of its own, which times the wait. Gradio's would hide it, and hold up Stop.
    page.queue(default_concurrency_limit=None, api_open=False)
    idling.let_idle(page)
