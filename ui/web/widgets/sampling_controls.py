"""Every field of Settings, as one component whose sliders show the value in force, the model's own included."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.settings import SAMPLING_FIELDS, Settings, parse_token_sequence
from tokenpace.engine.presets import SamplingPreset
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.kept_forms import KEPT
from tokenpace.ui.web.widgets.markup import LATEST, QUIET
from tokenpace.ui.web.widgets.picker import Picker
from tokenpace.ui.web.widgets.preset_form import preset_form
from tokenpace.ui.wording.problems import LABELS

log = logging.getLogger(__name__)
LABEL = "Sampling settings"
Typed = dict[str, str | bool]
"""The fields that differ from an untouched form. Numbers are text, so that a large seed keeps every digit."""
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


@dataclass(frozen=True)
class FormField:
    name: str
    hint: str
    slider: tuple[float, float, float] | None = None
    """The slider's least value, greatest value and step. The box beside it takes any value that Settings does."""
    lines: int = 1
    ticked: bool | None = None
    """If this is set, the field is a checkbox that starts this way."""
    choices: Mapping[str, str] | None = None
    """If this is set, the field is a list with these values and their names."""


_COMMON = (
    FormField("temperature", "Higher is more varied; 0 never varies", (0, 2, 0.05)),
    FormField("max_tokens", "The longest reply. If unset, thinking gets extra room", (1, 4096, 1)),
    FormField("top_p", "Keeps this share of the odds; 0 is off", (0, 1, 0.01)),
    FormField("top_k", "Keeps this many tokens; 0 is off", (0, 200, 1)),
    FormField("min_p", "Drops tokens under this share of the best", (0, 1, 0.01)),
    FormField("repetition_penalty", "Above 1 discourages repeating", (1, 2, 0.01)),
)
_MORE = (
    FormField("think", "For a model that can think before it answers", choices={"true": "On", "false": "Off"}),
    FormField("reasoning_effort", "For a model that has levels", choices={e: e for e in ("low", "medium", "high")}),
    FormField("thinking_tokens", "The most tokens that it may think for"),
    FormField("seed", "The same seed repeats a reply; random if empty"),
    FormField("json_schema", "The reply is then JSON that is valid under it", lines=3),
    FormField("stop", r"One on each line; \n is a newline", lines=2),
    FormField("presence_penalty", "For a token that was written before", (-2, 2, 0.05)),
    FormField("frequency_penalty", "For each time that it was", (-2, 2, 0.05)),
    FormField("logit_bias", 'By token id, such as {"13": -5}'),
    FormField("stop_tokens", "On each line an id, or a sequence such as 13,13", lines=2),
    FormField("eos_token", "An id that ends a reply, in place of the model's own"),
    FormField("ignore_eos", "Write on to Max tokens", ticked=False),
    FormField("kv_cache", "Off recomputes every step, slowly", ticked=True),
    FormField("speculate", "Faster where the reply copies; the text is the same", ticked=False),
    FormField("draft", "A smaller model that proposes tokens, such as smollm2-135m"),
)


class SamplingControls:
    def __init__(
        self,
        site: Site,
        opened: list[Any],
        default_max_tokens: int,
        speculates: bool = False,
        picker: Picker | None = None,
        saveable: bool = False,
    ) -> None:
        """With a `picker`, a slider that was not moved shows that model's own value."""
        self._site, self._picker = site, picker
        limit = site.hosting.limits.reply_tokens if site.public else None
        self._form = SamplingForm(limit, speculates)
        longest = min(default_max_tokens, limit or default_max_tokens)
        self._defaults = {"max_tokens": longest, "presence_penalty": 0, "frequency_penalty": 0}
        self._typed = gr.HTML(
            "{}",
            label=LABEL,
            html_template=self._form.render(),
            js_on_load=markup.behaviour("Sampling"),
            apply_default_css=False,
            elem_classes=["tp-sampling", KEPT],
            presets=self._presets(),
            defaults=self._defaults,
        )
        self.inputs = [self._typed]
        chosen = picker.inputs if picker else []
        triggers = [*opened, self._typed.select, *(control.change for control in chosen)]
        gr.on(triggers, self._refresh, {self._typed, *chosen}, self._typed, **LATEST)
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


class SamplingForm:
    """Draws the form's fields, and converts between Settings and what is typed in them."""

    def __init__(self, reply_limit: int | None, speculates: bool) -> None:
        """`reply_limit` is that of a public server. `speculates` says that speculative decoding starts ticked."""
        fields = {field.name: field for field in (*_COMMON, *_MORE)}
        if speculates:
            hint = "Faster where the reply copies. A seed turns it off"
            fields["speculate"] = replace(fields["speculate"], hint=hint, ticked=True)
        if reply_limit:
            fields["max_tokens"] = FormField("max_tokens", f"Up to {reply_limit:,} here", (1, reply_limit, 1))
            fields["draft"] = FormField("draft", "A smaller one of this server's models, to propose tokens")
            del fields["kv_cache"]
        self._fields = fields

    def render(self) -> str:
        rows = [_row(field) for field in self._fields.values()]
        preset = h.div(".tp-field")[h.span["Preset"], h.select(aria_label="Sampling preset"), h.small]
        form = markup.join(preset, rows[: len(_COMMON)], markup.fold("More settings", rows[len(_COMMON) :]))
        return f"{form}".replace("\\", "&#92;")  # Gradio reads the form as a JavaScript template

    def read(self, typed: Mapping[str, Any]) -> Settings:
        given: dict[str, Any] = {}
        for name, field in self._fields.items():
            value = typed.get(name)
            if field.ticked is not None:
                if value not in (None, field.ticked):
                    given[name] = value
            elif name == "stop":
                given[name] = read_stop_texts(str(value or ""))
            elif value is not None and (text := str(value).strip()):
                if field.slider and field.slider[2] < 1:  # a decimal comma, as in 0,7
                    text = re.sub(r"^(-?\d*),(\d{1,2})$", r"\1.\2", text)
                given[name] = _read_stop_tokens(text) if name == "stop_tokens" else text
        return Settings(**given)

    def write(self, settings: Settings) -> Typed:
        given = settings.model_dump(mode="json", exclude_defaults=True)
        if settings.stop:
            given["stop"] = write_stop_texts(settings.stop)
        if settings.stop_tokens:
            given["stop_tokens"] = "\n".join(",".join(map(str, ids)) for ids in settings.stop_tokens)
        return {
            name: given[name] if field.ticked is not None else _as_typed(given[name])
            for name, field in self._fields.items()
            if name in given and given[name] is not field.ticked
        }


def read_stop_texts(text: str) -> list[str]:
    return [re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], line) for line in text.split("\n") if line]


def write_stop_texts(stops: tuple[str, ...]) -> str:
    escaped = str.maketrans({character: f"\\{letter}" for letter, character in _ESCAPES.items()})
    return "\n".join(stop.translate(escaped) for stop in stops)


def _read_stop_tokens(text: str) -> list[tuple[int, ...]]:
    try:
        return [parse_token_sequence(line) for line in text.split("\n") if line.strip()]
    except InputError as error:
        raise InputError(str(error), field="stop_tokens") from error


def _as_typed(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _row(field: FormField) -> h.Node:
    named, title = {"name": field.name, "aria-label": LABELS[field.name]}, h.span[LABELS[field.name]]
    control: h.Node
    if field.ticked is not None:
        control = h.label[h.input(named, type="checkbox", checked=field.ticked), title]
    elif field.choices:
        choices = {"": "The model's own", **field.choices}
        control = [title, h.select(named)[(h.option(value=value)[name] for value, name in choices.items())]]
    elif field.slider:
        least, most, step = map(str, field.slider)
        # The box beside the slider is what a keyboard or a screen reader uses.
        slider = h.input(type="range", min=least, max=most, step=step, tabindex=-1, aria_hidden="true")
        reset = h.button(type="button", title="Back to the default")["Reset"]
        control = [title, reset, h.input(".tp-number", named, autocomplete="off"), slider]
    elif field.lines > 1:
        control = [title, h.textarea(named, rows=field.lines)]
    else:
        control = [title, h.input(named, autocomplete="off")]
    return h.div(".tp-field")[control, h.small[field.hint]]
