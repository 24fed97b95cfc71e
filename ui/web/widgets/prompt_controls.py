"""The controls for the system prompt, the chat template and the tokenizer."""

import contextlib
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.presets import TemplatePreset
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.preset_form import preset_form

# In brackets, which no preset's name has.
MODELS_OWN, USERS_OWN = "(the model's own)", "(my own Jinja)"


class PromptControls:
    def __init__(self, site: Site, opened: list[Any], folded: bool = False) -> None:
        """With `folded`, everything but the system prompt is one click away."""
        self._site = site
        self._system = gr.Textbox(label="System prompt", placeholder="Standing instructions", lines=2)
        with gr.Accordion("Template", open=False) if folded else contextlib.nullcontext():
            self._add_template(opened)

    def _add_template(self, opened: list[Any]) -> None:
        site = self._site
        self._own_choice = [] if site.public else [USERS_OWN]
        self._template = gr.Dropdown(
            [MODELS_OWN, *self._own_choice],
            label="Chat template",
            info="How turns are laid out for the model",
            allow_custom_value=True,
        )
        self.inputs = [self._system, self._template]
        gr.on(opened, self._template_names, None, self._template, **QUIET)
        if not site.public:
            self._add_own_template_and_tokenizer().then(self._template_names, None, self._template, **QUIET)

    def _add_own_template_and_tokenizer(self) -> Any:
        with gr.Column(visible=False) as own:
            self._jinja = gr.Textbox(label="Jinja template", info="Loops over messages; runs in a sandbox", lines=5)
            saved = preset_form(
                self._site, "template", [self._jinja], lambda values: TemplatePreset(jinja=self._own_jinja(values))
            )
        self._tokenizer = gr.Textbox(label="Tokenizer", info="The base model, for an export that has none", max_lines=1)
        self.inputs += [self._jinja, self._tokenizer]
        self._template.change(lambda name: gr.update(visible=name == USERS_OWN), self._template, own, **QUIET)
        return saved

    def read(self, values: Values) -> dict[str, Any]:
        name = values[self._template]
        chosen = {
            "system": values[self._system] if (values[self._system] or "").strip() else None,
            "template": None if name == MODELS_OWN else str(name or "") or None,
        }
        if self._site.public:
            return chosen
        own = {"template": self._own_jinja(values)} if name == USERS_OWN else {}
        return chosen | own | {"tokenizer": (values[self._tokenizer] or "").strip() or None}

    def show(self, system: str | None, template: str | None, tokenizer: str | None) -> dict[Any, Any]:
        shown = {self._system: system or "", self._template: template or MODELS_OWN}
        if self._site.public:
            return shown
        own = {self._template: USERS_OWN, self._jinja: template} if "{" in (template or "") else {}
        return shown | own | {self._tokenizer: tokenizer or ""}

    def _own_jinja(self, values: Values) -> str:
        if "{" not in (values[self._jinja] or ""):
            raise InputError("This holds no Jinja. Write some, or choose another chat template.", field="jinja")
        return values[self._jinja]

    def _template_names(self) -> Any:
        return gr.update(choices=[MODELS_OWN, *self._site.presets().templates, *self._own_choice])
