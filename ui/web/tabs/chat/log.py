"""The transcript in the browser. It is sent once, and after that only what changed."""

import secrets
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import gradio as gr

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.conversations import ChatMessage
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import escape
from tokenpace.ui.web.widgets.transcript import render_message

PROMPTS_TO_TRY = {
    "Explain": "Explain in three sentences why the sky is blue.",
    "Write code": "Write a Python function that checks whether a word is a palindrome.",
    "Rewrite": "Rewrite this politely: Send me the report now, you are late again.",
    "List ideas": "Give me five names for a bakery by the sea.",
}


def transcript_area() -> gr.HTML:
    """Its value is a change from `ShownMessages`. It raises `action`, `inspect`, and `stale` if it missed a change."""
    prompts = "".join(
        f'<button type="button" data-prompt="{escape(prompt)}"><b>{escape(title)}</b>{escape(prompt)}</button>'
        for title, prompt in PROMPTS_TO_TRY.items()
    )
    invitation = markup.empty("Ask anything", "Every reply is timed, and plotted under History.")
    return gr.HTML(
        html_template=f'<div class="tp-messages"></div><div class="tp-start">{invitation}<div>{prompts}</div></div>',
        js_on_load=markup.script("transcript.js") + markup.PANEL_JS,
        apply_default_css=False,
        elem_id="tp-transcript",
    )


class ShownMessages:
    """What one page has been sent."""

    def __init__(self, palette: Palette) -> None:
        self._palette = palette
        self._shown: list[tuple[ChatMessage, bool]] = []
        self._version = ""

    def forget(self) -> None:
        self._shown = []

    def change_to(self, messages: Sequence[ChatMessage], runs: Mapping[str, Run], raw: bool) -> dict[str, Any]:
        wanted = [(message, raw) for message in messages]
        keep = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(self._shown, wanted, strict=False))))
        html = "".join(
            render_message(message, runs.get(message.run_id or ""), raw, self._palette, index=index)
            for index, message in enumerate(messages[keep:], keep)
        )
        base, self._version, self._shown = self._version, secrets.token_hex(4), wanted
        return {"base": base, "version": self._version, "keep": keep, "html": html}
