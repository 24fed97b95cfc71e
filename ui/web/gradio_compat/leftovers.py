"""Limits the files, values and answers that Gradio would keep for ever on a public server."""

import logging
import os
import time
from pathlib import Path

import gradio as gr
from gradio.state_holder import SessionState

from tokenpace.engine.hosting.limits import Busy
from tokenpace.ui.web.gradio_compat.building import patch

log = logging.getLogger(__name__)

MAX_UNREAD_ANSWERS = 16
FILE_AGE_S, SWEEP_EVERY_S = 3600, 600


def keep_less(cache: Path) -> None:
    """Gives Gradio its own cache folder, which `sweep` can safely clear. Call it before the page is built."""
    cache.mkdir()
    os.environ["GRADIO_TEMP_DIR"] = str(cache.resolve())
    # Otherwise each session keeps every value that was sent, for Gradio's deep links, which the gate refuses.
    patch(SessionState, "_update_value_in_config", lambda *arguments: None)


def sweep(cache: Path) -> None:
    """Deletes old uploads. Gradio's own clearing misses broken ones, and folders."""
    oldest = time.time() - FILE_AGE_S
    for path in sorted(cache.rglob("*"), reverse=True):
        try:
            if path.stat().st_mtime < oldest:
                (path.rmdir if path.is_dir() else path.unlink)()
        except OSError:
            log.info("An old upload or its folder was not removed", exc_info=True)


def limit_unread(page: gr.Blocks, session: str) -> None:
    """Refuses a session that has too many unread answers, since Gradio keeps each until it is read."""
    queue = page._queue
    for forgotten in queue.pending_event_ids_session.keys() - queue.pending_messages_per_session.keys():
        del queue.pending_event_ids_session[forgotten]
    if len(queue.pending_event_ids_session.get(session, ())) >= MAX_UNREAD_ANSWERS:
        raise Busy("This page has too many answers waiting. Reload it.", 5)
