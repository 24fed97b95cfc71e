"""The part of Evaluate that measures what a lower precision loses."""

from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, Target
from tokenpace.engine.studies.quality import DEFAULT_REPLY_TOKENS, QualityRequest
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import LATEST, Call, on
from tokenpace.ui.web.widgets.picker import is_local
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm
from tokenpace.ui.web.widgets.study_page import StudyPage

BUILT_IN, PROMPTS, CHAT = "Built-in texts", "My prompts", "A saved chat"


class QualityPart(StudyPage):
    kind, title, question, start_label = "quality", "Quality", "What does shrinking lose?", "Measure"
    explanation = (
        "A model is shrunk by storing it at a lower precision, such as int4. Here it reads the same text as the same "
        "model at a higher precision, and you see how much its predictions change, and how much memory that saves."
    )

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        """A public server with one target has no reference for it."""
        return not site.public or sum(map(is_local, site.targets)) > 1

    def _lay_out_form(self, form: StudyForm) -> None:
        site = self._site
        markup.static(markup.heading("Target model"))
        # The highest precision on offer has nothing to be measured against.
        offered = list(filter(is_local, site.targets)) if site.public else []
        lowest = min(offered, key=lambda target: target.fidelity, default=None)
        form.target("target", "Target model", lowest, remote=False)
        about = f"The same model, at the highest precision {'on offer' if site.public else 'that fits'}"
        automatic = gr.Checkbox(True, label="Choose the reference for me", info=about)
        with form.only_if(automatic, [False], errors_at="target"):
            model = DEFAULT_MODEL if site.default_target.task else site.default_target.model
            highest = offered[-1] if offered else Target(model, AUTO, "fp32")
            form.target("reference", "Reference model", highest, remote=False)
        source = gr.Radio([BUILT_IN, PROMPTS, CHAT], value=BUILT_IN, label="Measure on", elem_classes="tp-segments")
        form.add("source", source)
        with form.only_if(source, [PROMPTS]):
            form.prompts("Prompts to answer")
        with form.only_if(source, [CHAT]):
            chats = form.add("conversation", gr.Dropdown([], value=None, label="Saved chat", filterable=False))
        with form.only_if(source, [PROMPTS, CHAT]):
            form.boxes(max_tokens=("Reply length", f"{DEFAULT_REPLY_TOKENS} tokens at most"))
        on(site, [*form.opened, source.change], _list_chats, outputs=[chats], mode=LATEST)

    def _request(self, fields: Fields, call: Call) -> QualityRequest:
        source = fields.pop("source")
        if source == PROMPTS and not ("prompts" in fields or "file" in fields):
            raise InputError("Type some, or choose a file.", field="prompts")
        if source == CHAT:
            if not fields["conversation"]:
                raise InputError("Choose one, or have a chat in the Chat tab first.", field="conversation")
            chat = call.engine.conversations.open(str(fields["conversation"]))
            request = chat.setup.request(chat.messages)
            fields |= request.model_dump(include={"raw", "system", "template", "tokenizer"})
            fields["conversation"] = request.messages
        return QualityRequest(**fields)


def _list_chats(call: Call) -> Any:
    return gr.update(choices=[(chat.title, chat.id) for chat in call.engine.conversations.list()])
