"""The part that measures what a precision loses."""

import logging
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.studies.quality.results import QualityReport
from tokenpace.engine.studies.quality.spec import DEFAULT_REPLY_TOKENS, QualityRequest
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report import quality as wording
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.evaluate.fields import FileBox, at_field, lines, small_box, typed
from tokenpace.ui.web.tabs.evaluate.part import Part
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values, target_picker
from tokenpace.ui.web.widgets.studies import Updates

log = logging.getLogger(__name__)
BUILT_IN, PROMPTS, CHAT = "Built-in texts", "My prompts", "A saved chat"
_LABELS = {
    "target": "Target model",
    "reference": "Reference model",
    "prompts": "Prompts to answer",
    "conversation": "Saved chat",
    "max_tokens": "Reply length",
    "--column": "Prompt column",
}


class QualityPart(Part):
    title, kind, start_label = "Quality", "quality", "Measure"
    labels = _LABELS
    empty = (
        "What does a precision lose?",
        "Choose a target, such as a model in int4. It reads the same text as the same model at a higher precision, "
        "and you see how far its predictions drift, and how much memory that saves.",
    )

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        """A public server with one target has no reference for it."""
        return not site.public or sum(not target.remote for target in site.targets) > 1

    def _lay_out_form(self) -> None:
        site, opened = self._site, self._opened
        gr.HTML(markup.heading(_LABELS["target"]), js_on_load=None, apply_default_css=False)
        # The highest precision on offer has nothing to be measured against.
        local = [target for target in site.targets if site.public and not target.remote]
        lowest = min(local, key=lambda target: target.fidelity, default=None)
        self._target = target_picker(site, opened, lowest, _LABELS["target"], remote=False)
        best = "on offer" if site.public else "that fits"
        self._automatic = gr.Checkbox(
            True, label="Choose the reference for me", info=f"The same model, at the highest precision {best}"
        )
        with gr.Column(visible=False, elem_classes="tp-side") as reference_box:
            start = site.targets[-1] if site.public else Target(site.default_target.model, AUTO, "fp32")
            self._reference = target_picker(site, [self._automatic.change], start, _LABELS["reference"], remote=False)
        self._source = gr.Radio(
            [BUILT_IN, PROMPTS, CHAT], value=BUILT_IN, label="Measure on", elem_classes="tp-segments"
        )
        with gr.Column(visible=False, elem_classes="tp-side") as prompts_box:
            self._prompts = gr.Textbox(label=_LABELS["prompts"], info="One on each line", lines=3, max_lines=8)
            self._file = FileBox(site, "Or a file of prompts")
            self._column = small_box(_LABELS["--column"], "automatic")
        self._chat = gr.Dropdown([], value=None, label=_LABELS["conversation"], visible=False, filterable=False)
        self._length = small_box(_LABELS["max_tokens"], f"{DEFAULT_REPLY_TOKENS} tokens at most", visible=False)
        self._form = [*self._target.inputs, *self._reference.inputs, self._automatic, self._source, self._prompts]
        self._form += [self._column, self._chat, self._length]
        self._unstored = self._file.inputs
        self._automatic.change(lambda chosen: gr.update(visible=not chosen), self._automatic, reference_box, **QUIET)
        boxes = [prompts_box, self._chat, self._length]
        gr.on([*opened, self._source.change], self._boxes_for_source, self._source, boxes, **QUIET)

    def _boxes_for_source(self, source: str, visitor: gr.Request) -> list[Any]:
        chats: dict[str, Any] = {}
        try:
            if source == CHAT:
                chats["choices"] = [(c.title, c.id) for c in self._site.engine_for(visitor).conversations.list()]
        except StorageError:
            log.info("The saved chats could not be listed", exc_info=True)  # the Chat tab reports it
        return [
            gr.update(visible=source == PROMPTS),
            gr.update(visible=source == CHAT, **chats),
            gr.update(visible=source != BUILT_IN),
        ]

    def _read(self, values: Values, visitor: gr.Request) -> QualityRequest:
        source, fields = values[self._source], dict[str, Any]()
        if source == PROMPTS:
            fields = self._own_prompts(values, visitor)
        elif source == CHAT:
            if not values[self._chat]:
                raise at_field("conversation", "Choose one, or have a chat in the Chat tab first.")
            chat = self._site.engine_for(visitor).conversations.open(str(values[self._chat]))
            request = chat.setup.request(chat.messages)
            fields = {
                "conversation": request.messages,
                **request.model_dump(include={"raw", "system", "template", "tokenizer"}),
            }
        if source != BUILT_IN:
            fields["max_tokens"] = typed(values, self._length) or DEFAULT_REPLY_TOKENS
        reference = None if values[self._automatic] else self._reference.read(values)
        return QualityRequest(target=self._target.read(values), reference=reference, **fields)

    def _own_prompts(self, values: Values, visitor: gr.Request) -> dict[str, Any]:
        prompts, file = lines(values[self._prompts]), self._file.read(values, self.view.study(values, visitor), visitor)
        if bool(prompts) == bool(file):
            raise at_field("prompts", "Either type some or choose a file.")
        return {"file": file, "column": typed(values, self._column)} if file else {"prompts": prompts}

    def _about_form(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        return self._file.show(study, visitor)

    def _draw(self, study: Study[Any], visitor: gr.Request) -> Updates:
        report: QualityReport = self._latest(study)
        summary = self._shortened(wording.quality_summary(report), (report.target, report.reference))
        html = self._verdict(report.verdict) + markup.warnings(report.warnings, self.labels) + markup.note(summary)
        html += markup.table(wording.QUALITY_COLUMNS, wording.quality_rows(report))
        html += markup.heading("The scale") + markup.table(wording.SCALE_COLUMNS, wording.scale_rows(report))
        html += markup.note(wording.SCALE_KEY)
        if report.worst_tokens:
            html += markup.heading("Where they differ most") + markup.note(wording.WORST_TOKEN_KEY)
            html += markup.table(wording.WORST_TOKEN_COLUMNS, wording.worst_token_rows(report))
        return {self._result: html}
