"""The notices above the tabs: the state of the storage and of the models, the limits and the login."""

from typing import Any

import gradio as gr
import htpy as h

from tokenpace.engine.core.units import count, format_size
from tokenpace.engine.hosting.limits import Limits
from tokenpace.ui.web.site import Site, caller_of
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET

REFRESH_S = 4
_TEMPORARY = "This server's disk is temporary: chats and history are lost when it restarts."


class Notices:
    def __init__(self, site: Site, page: gr.Blocks) -> None:
        self._site = site
        standing = markup.panel(elem_id="tp-terms") if site.public or site.hosting.users else None
        self.panel = markup.panel(elem_id="tp-notices")
        timer = gr.Timer(REFRESH_S, active=False)
        self.outputs = [self.panel, timer]
        gr.on([page.load, timer.tick], self.refresh, None, self.outputs, **QUIET)
        if standing:
            page.load(self._terms, None, standing, **QUIET)

    def refresh(self) -> tuple[str, Any]:
        site = self._site
        waiting = [offer for offer in site.served.named if not offer.ready]
        notice = site.storage.notice
        html = markup.join(
            markup.warnings([*([notice] if notice else []), *(offer.state for offer in waiting if offer.failed)]),
            (markup.waiting(offer.state) for offer in waiting if not offer.failed),
            site.storage.temporary and markup.note(_TEMPORARY),
        )
        return html, gr.Timer(active=any(not offer.failed for offer in waiting))

    def _terms(self, visitor: gr.Request) -> str:
        name = caller_of(visitor).name
        keeper = "your login" if name else "this browser, through a cookie"
        privacy = (
            f"Your chats and prompts belong to {keeper}. Other visitors see your timings, but no text. "
            "The server's operator can read everything."
        )
        lines = [privacy, *_limit_lines(self._site.hosting.limits)] if self._site.public else []
        leave = h.form(method="post", action="logout")[name, " ", h.button(".tp-action")["Log out"]]
        return markup.join(markup.folded("A shared server: privacy and limits", lines), name and leave)


def _limit_lines(limits: Limits) -> list[str]:
    return [
        f"A prompt has at most {limits.prompt_characters:,} characters, with its earlier turns, "
        f"and a reply {limits.reply_tokens:,} tokens.",
        f"You can make {limits.requests_per_minute:,} requests a minute, and {limits.requests_at_once:,} at once. "
        f"The queue holds {limits.queue_length:,}.",
        f"A batch has at most {limits.batch_replies:,} replies, and it or a benchmark {limits.bench_tokens:,} tokens.",
        f"An evaluation has at most {limits.evaluation_replies:,} replies.",
        f"You can run {count(limits.measurements_each, 'measurement')} at a time, "
        f"and the server keeps the last {limits.kept_studies:,} results of all its visitors.",
        f"A file has at most {format_size(limits.upload_bytes)}, and a JSON schema {limits.schema_depth} levels.",
    ]
