"""Stops two things that Gradio does all the time, each of which takes about a tenth of a core from the model."""

from pathlib import Path

import gradio as gr

from tokenpace.ui.web.gradio_compat.patches import patch

QUEUE_POLL_S = 0.05  # Gradio's own choice on Windows; elsewhere it looks a thousand times a second
SCRIPT = (Path(__file__).parent / "idling.js").read_text(encoding="utf-8").partition("\n")[2]
"""To run when the page has loaded."""


def let_idle(page: gr.Blocks) -> None:
    """Call last, after `page.queue`."""
    patch(page._queue, "sleep_when_free", QUEUE_POLL_S)
    patch(page._queue, "progress_update_sleep_when_free", QUEUE_POLL_S)
    for listener in page.fns.values():
        # Even a hidden spinner runs a timer at every frame, and never ends it if its component is hidden meanwhile.
        patch(listener, "show_progress_on", [])
