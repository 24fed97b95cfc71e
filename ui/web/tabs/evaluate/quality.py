"""The part of Evaluate that measures what a lower precision loses."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import gradio as gr

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, Target
from tokenpace.engine.studies.quality import DEFAULT_REPLY_TOKENS, QualityRequest
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import target_picker
from tokenpace.ui.web.widgets.study_fields import Boxes, OwnPrompts
from tokenpace.ui.web.widgets.study_page import StudyPage

log = logging.getLogger(__name__)
BUILT_IN, PROMPTS, CHAT = "Built-in texts", "My prompts", "A saved chat"
_AUTOMATIC = "Choose the reference for me"


class QualityPart(StudyPage):
    kind, title, question, start_label = "quality", "Quality", "What does shrinking lose?", "Measure"
    explanation = (
        "A model is shrunk by storing it at a lower precision, such as int4. Here it reads the same text as the same "
        "model at a higher precision, and you see how much its predictions change, and how much memory that saves."
    )
    labels: ClassVar[Mapping[str, str]] = {
        "target": "Target model",
        "reference": "Reference model",
        "prompts": "Prompts to answer",
        "conversation": "Saved chat",
        "max_tokens": "Reply length",
        "column": "Prompt column",
    }

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        """A public server with one target has no reference for it."""
        return not site.public or sum(not (target.remote or target.task) for target in site.targets) > 1

    def _lay_out_form(self) -> None:
        site, opened, labels = self._site, self._opened, self.labels
        gr.HTML(markup.heading(labels["target"]), js_on_load=None, apply_default_css=False)
        # The highest precision on offer has nothing to be measured against.
        local = [target for target in site.targets if site.public and not (target.remote or target.task)]
        lowest = min(local, key=lambda target: target.fidelity, default=None)
        self._target = target_picker(site, opened, lowest, labels["target"], remote=False)
        best = "on offer" if site.public else "that fits"
        self._automatic = gr.Checkbox(True, label=_AUTOMATIC, info=f"The same model, at the highest precision {best}")
        with gr.Column(visible=False, elem_classes="tp-side") as reference_box:
            model = DEFAULT_MODEL if site.default_target.task else site.default_target.model
            start = local[-1] if local else Target(model, AUTO, "fp32")
            self._reference = target_picker(site, [self._automatic.change], start, labels["reference"], remote=False)
        self._source = gr.Radio(
            [BUILT_IN, PROMPTS, CHAT], value=BUILT_IN, label="Measure on", elem_classes="tp-segments"
        )
        with gr.Column(visible=False, elem_classes="tp-side") as prompts_box:
            self._prompts = OwnPrompts(site, labels)
        self._chat = gr.Dropdown([], value=None, label=labels["conversation"], visible=False, filterable=False)
        with gr.Column(visible=False, elem_classes="tp-side") as length_box:
            self._length = Boxes(labels, max_tokens=f"{DEFAULT_REPLY_TOKENS} tokens at most")
        self._form = [*self._target.inputs, *self._reference.inputs, self._automatic, self._source]
        self._form += [*self._prompts.inputs, self._chat, *self._length.inputs]
        self._file = self._prompts.file
        self._automatic.change(lambda chosen: gr.update(visible=not chosen), self._automatic, reference_box, **QUIET)
        boxes = [prompts_box, self._chat, length_box]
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

    def _labels_for(self, values: Values) -> Mapping[str, str]:
        return {**self.labels, **({"reference": self.labels["target"]} if values[self._automatic] else {})}

    def _read(self, values: Values, visitor: gr.Request) -> QualityRequest:
        source, fields = values[self._source], dict[str, Any]()
        if source == PROMPTS and not (fields := self._prompts.read(values, self._own_file(values, visitor))):
            raise InputError("Type some, or choose a file.", field="prompts")
        if source == CHAT:
            if not values[self._chat]:
                raise InputError("Choose one, or have a chat in the Chat tab first.", field="conversation")
            chat = self._site.engine_for(visitor).conversations.open(str(values[self._chat]))
            request = chat.setup.request(chat.messages)
            fields = request.model_dump(include={"raw", "system", "template", "tokenizer"})
            fields["conversation"] = request.messages
        fields |= {} if source == BUILT_IN else self._length.read(values)
        reference = None if values[self._automatic] else self._reference.read(values)
        return QualityRequest(target=self._target.read(values), reference=reference, **fields)
