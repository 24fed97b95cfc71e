"""The Quality tab."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import Cancelled, InputError, StorageError, TokenpaceError
from tokenpace.engine.core.events import Measured, Progress
from tokenpace.engine.core.quality import QualityReport
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.studies.quality.spec import DEFAULT_REPLY_TOKENS, QualityRequest
from tokenpace.ui.web.site import Cancellations, Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.offer_picker import target_picker
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.wording import quality as wording

BUILT_IN, PROMPTS, CHAT = "Built-in texts", "My prompts", "A saved chat"
_INTRODUCTION = "A target and a reference read the same tokens. The figures say how far the target's predictions drift."


class QualityTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._running = Cancellations()
        best = "other precision on offer" if site.public else "precision that fits"
        gr.HTML(markup.note(_INTRODUCTION))
        with gr.Row():
            with gr.Column(min_width=340, elem_classes="tp-main"):
                self._target = target_picker(site, [tab.select], label="Target model", remote=False)
            with gr.Column(min_width=340, elem_classes="tp-main"):
                self._automatic = gr.Checkbox(
                    True, label="Choose the reference for me", info=f"The same model, at the highest {best}"
                )
                with gr.Column(visible=False, elem_classes="tp-main") as reference_box:
                    self._reference = target_picker(
                        site,
                        [tab.select],
                        site.targets[-1] if site.public else Target(site.default_target.model, AUTO, "fp32"),
                        "Reference model",
                        remote=False,
                    )
        self._source = gr.Radio(
            [BUILT_IN, PROMPTS, CHAT],
            value=BUILT_IN,
            label="Measure on",
            info="Prose, code, JSON and six languages; or the reference's own replies to your messages",
        )
        with gr.Row(visible=False, equal_height=True) as prompts_box:
            self._prompts = gr.Textbox(label="Prompts to answer", info="One on each line", lines=5, scale=2)
            self._file = gr.File(label="Or a text, JSONL or CSV file", min_width=260)
        self._chat = gr.Dropdown(
            [],
            value=None,
            label="Saved chat",
            info="Each of your messages is answered anew",
            visible=False,
            filterable=False,
        )
        self._length = gr.Textbox(
            label="Reply length",
            info="Tokens, at most",
            placeholder=str(DEFAULT_REPLY_TOKENS),
            max_lines=1,
            visible=False,
        )
        with gr.Row():
            self._start = gr.Button("Measure", variant="primary")
            self._cancel = gr.Button("Cancel measuring", variant="stop", visible=False)
        result = markup.panel(elem_id="tp-quality")

        def show_source(source: str) -> list[Any]:
            return [gr.update(visible=shown) for shown in (source == PROMPTS, source == CHAT, source != BUILT_IN)]

        self._automatic.change(
            lambda automatic: gr.update(visible=not automatic), self._automatic, reference_box, **QUIET
        )
        self._source.change(show_source, self._source, [prompts_box, self._chat, self._length], **QUIET)
        tab.select(self._saved_chats, None, self._chat, **QUIET)
        inputs = {*self._target.inputs, *self._reference.inputs, self._automatic, self._source}
        inputs |= {self._prompts, self._file, self._chat, self._length}
        self._start.click(self._measure, inputs, [result, self._start, self._cancel], **QUIET)
        self._cancel.click(self._running.cancel, **QUIET)
        page.unload(self._running.cancel)

    def _saved_chats(self, visitor: gr.Request) -> Any:
        with contextlib.suppress(StorageError):  # the Chat tab reports it
            chats = self._site.engine_for(visitor).conversations.list()
            return gr.update(choices=[(chat.title, chat.id) for chat in chats])
        return gr.skip()

    def _read(self, values: Values, visitor: gr.Request) -> QualityRequest:
        fields: dict[str, Any] = {}
        if values[self._source] == PROMPTS:
            lines = [line.strip() for line in (values[self._prompts] or "").split("\n") if line.strip()]
            fields = {"file": values[self._file], "prompts": (lines or None) if values[self._file] else lines}
        elif values[self._source] == CHAT:
            if not values[self._chat]:
                raise InputError("Choose a saved chat, or have one in the Chat tab first.")
            chat = self._site.engine_for(visitor).conversations.open(values[self._chat])
            request = chat.setup.request(chat.messages)
            fields = {
                "conversation": request.messages,
                **request.model_dump(include={"raw", "system", "template", "tokenizer"}),
            }
        return QualityRequest(
            target=self._target.read(values),
            reference=None if values[self._automatic] else self._reference.read(values),
            max_tokens=(values[self._length] or "").strip() or DEFAULT_REPLY_TOKENS,
            **fields,
        )

    def _measure(self, values: Values, visitor: gr.Request) -> Iterator[tuple[str, Any, Any]]:
        hidden, shown, outcome = gr.update(visible=False), gr.update(visible=True), ""
        try:
            stream = self._site.engine_for(visitor).stream_quality(self._read(values, visitor))
            with self._running.of(visitor, stream.cancel):
                for *_, event in stream.chunks(0.2):
                    if isinstance(event, Progress):
                        yield markup.progress(event.message, event.fraction), dict(hidden), dict(shown)
                    elif isinstance(event, Measured):
                        outcome = _render(event.report)
        except Cancelled:
            outcome = markup.note("Cancelled.")
        except TokenpaceError as error:
            outcome = markup.error(error)
        yield outcome, shown, hidden


def _render(report: QualityReport) -> str:
    html = markup.note(wording.quality_summary(report)) + markup.warnings(report.warnings)
    html += markup.table(wording.QUALITY_COLUMNS, wording.quality_rows(report))
    if report.worst_tokens:
        html += markup.heading("Where they differ most") + markup.note(wording.WORST_TOKEN_KEY)
        html += markup.table(wording.WORST_TOKEN_COLUMNS, wording.worst_token_rows(report))
    return html
