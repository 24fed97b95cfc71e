"""Every field of Settings, as one component whose sliders show the value in force, the model's own included."""

import json
import logging
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.settings import SAMPLING_FIELDS, Settings
from tokenpace.engine.presets import SamplingPreset
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.kept_forms import KEPT
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Picker, Values
from tokenpace.ui.web.widgets.preset_form import preset_form
from tokenpace.ui.web.widgets.sampling_form import SamplingForm

log = logging.getLogger(__name__)
LABEL = "Sampling settings"


class SamplingControls:
    def __init__(
        self,
        site: Site,
        opened: list[Any],
        default_max_tokens: int,
        guesses_unasked: bool = False,
        picker: Picker | None = None,
        saveable: bool = False,
    ) -> None:
        """With a `picker`, a slider that was not moved shows that model's own value."""
        self._site, self._picker = site, picker
        limit = site.hosting.limits.reply_tokens if site.public else None
        self._form = SamplingForm(limit, guesses_unasked)
        longest = min(default_max_tokens, limit or default_max_tokens)
        self._defaults = {"max_tokens": longest, "presence_penalty": 0, "frequency_penalty": 0}
        self._typed = gr.HTML(
            "{}",
            label=LABEL,
            html_template=self._form.markup(),
            js_on_load=markup.behaviour("Sampling"),
            apply_default_css=False,
            elem_classes=["tp-sampling", KEPT],
            presets=self._presets(),
            defaults=self._defaults,
        )
        self.inputs = [self._typed]
        chosen = picker.inputs if picker else []
        triggers = [*opened, self._typed.select, *(control.change for control in chosen)]
        gr.on(triggers, self._refresh, {self._typed, *chosen}, self._typed, trigger_mode="always_last", **QUIET)
        if saveable and not site.public:
            saved = preset_form(
                site, "sampling", self.inputs, lambda values: SamplingPreset(**self.read(values).model_dump())
            )
            saved.then(self._refresh, {self._typed, *chosen}, self._typed, **QUIET)

    def read(self, values: Values) -> Settings:
        try:
            typed = dict(json.loads(values[self._typed] or "{}"))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError("The sampling settings could not be read. Choose a preset to start again.") from error
        return self._form.read(typed)

    def show(self, settings: Settings) -> dict[Any, Any]:
        return {self._typed: json.dumps(self._form.write(settings))}

    def _refresh(self, values: Values, visitor: gr.Request) -> Any:
        return gr.update(presets=self._presets(), defaults=self._defaults | self._models_own(values, visitor))

    def _presets(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "about": preset.description, "typed": self._form.write(self._site.redact(preset.settings()))}
            for name, preset in self._site.presets().sampling.items()
        ]

    def _models_own(self, values: Values, visitor: gr.Request) -> dict[str, Any]:
        try:
            if self._picker is None or (target := self._picker.read(values)).remote:
                return {}
            config = self._site.engine_for(visitor).own_sampling(str(target))
            own = Settings().resolve(config).model_dump(include=set(SAMPLING_FIELDS))
            # A greedy model samples once a cut-off is set, and so has a second temperature.
            return own | {"temperature_with_cut_off": Settings(top_k=1).resolve(config).temperature}
        except TokenpaceError:
            log.info("The model's own sampling values are unknown", exc_info=True)  # the picker says why
            return {}
