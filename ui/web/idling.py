"""Stops two things that Gradio does all the time, each of which takes about a tenth of a core from the model."""

import gradio as gr

QUEUE_POLL_S = 0.05  # Gradio's own choice on Windows; elsewhere it looks a thousand times a second


def let_idle(page: gr.Blocks) -> None:
    """Call last, after `page.queue`."""
    page._queue.sleep_when_free = page._queue.progress_update_sleep_when_free = QUEUE_POLL_S
    for listener in page.fns.values():
        # Even a hidden spinner runs a timer at every frame, and never ends it if its component is hidden meanwhile.
        listener.show_progress_on = []
