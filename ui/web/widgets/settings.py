"""The controls for how a model is asked: the system prompt, the chat template and sampling, and their presets."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS, SAMPLING_FIELDS, Settings, parse_token_sequence
from tokenpace.engine.presets import Preset, SamplingPreset, TemplatePreset
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import LATEST, Call, Updates, on, only_logged
from tokenpace.ui.web.widgets.picker import Picker
from tokenpace.ui.wording.problems import LABELS

MODELS_OWN, USERS_OWN = "(the model's own)", "(my own Jinja)"  # in brackets, which no preset's name has
Typed = dict[str, str | bool]
"""The fields that differ from an untouched form. Numbers are text, so that a large seed keeps every digit."""
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


@dataclass(frozen=True)
class FormField:
    """One field of Settings, as the sampling form shows it."""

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


def preset_form(site: Site, what: str, inputs: Sequence[Any], build: Callable[[Call], Preset]) -> Any:
    """Adds a form that saves a preset, and returns its listener, so that lists can refresh after it."""
    with gr.Accordion(f"Save as a {what} preset", open=False):
        name = gr.Textbox(label=f"Name of the {what} preset", info="Commands know it by this name too", max_lines=1)
        overwrite = gr.Checkbox(label="Replace a preset of that name", info="Otherwise a name in use is refused")
        button = gr.Button(f"Save {what} preset", size="md")
        outcome = markup.panel()

    def save(call: Call) -> str:
        return markup.note(f"Saved in {site.engine.presets.save(call.text(name), build(call), call[overwrite])}")

    return on(site, button.click, save, [name, overwrite, *inputs], errors=outcome)


class PromptControls:
    """The system prompt and the chat template. A private server also takes Jinja, and another tokenizer."""

    def __init__(self, site: Site, opened: list[Any], folded: bool = False) -> None:
        """With `folded`, everything but the system prompt is in a closed accordion."""
        self._site, self._own_choice = site, [] if site.public else [USERS_OWN]
        self._system = gr.Textbox(label="System prompt", placeholder="Standing instructions", lines=2)
        with gr.Accordion("Template", open=False) if folded else contextlib.nullcontext():
            choices, about = [MODELS_OWN, *self._own_choice], "How turns are laid out for the model"
            self._template = gr.Dropdown(choices, label="Chat template", info=about, allow_custom_value=True)
            self.inputs = [self._system, self._template]
            on(site, opened, self._list_templates, outputs=[self._template])
            if not site.public:
                self._add_jinja_and_tokenizer()

    def _add_jinja_and_tokenizer(self) -> None:
        site, template = self._site, self._template
        with gr.Column(visible=False) as own:
            self._jinja = gr.Textbox(label="Jinja template", info="Loops over messages; runs in a sandbox", lines=5)
            saved = preset_form(site, "template", [self._jinja], lambda call: TemplatePreset(jinja=self._own(call)))
        self._tokenizer = gr.Textbox(label="Tokenizer", info="The base model, for an export that has none", max_lines=1)
        self.inputs += [self._jinja, self._tokenizer]
        on(site, template.change, lambda call: gr.update(visible=call[template] == USERS_OWN), [template], [own])
        on(site, saved.then, self._list_templates, outputs=[template])

    def read(self, call: Call) -> dict[str, Any]:
        name = call[self._template]
        chosen = {
            "system": call[self._system] if call.text(self._system) else None,
            "template": None if name == MODELS_OWN else str(name or "") or None,
        }
        if self._site.public:
            return chosen
        own = {"template": self._own(call)} if name == USERS_OWN else {}
        return chosen | own | {"tokenizer": call.text(self._tokenizer) or None}

    def show(self, system: str | None, template: str | None, tokenizer: str | None) -> Updates:
        shown = {self._system: system or "", self._template: template or MODELS_OWN}
        if self._site.public:
            return shown
        own = {self._template: USERS_OWN, self._jinja: template} if "{" in (template or "") else {}
        return shown | own | {self._tokenizer: tokenizer or ""}

    def _own(self, call: Call) -> str:
        if "{" not in call.text(self._jinja):
            raise InputError("This holds no Jinja. Write some, or choose another chat template.", field="jinja")
        return call[self._jinja]

    def _list_templates(self, call: Call) -> Any:
        return gr.update(choices=[MODELS_OWN, *self._site.presets().templates, *self._own_choice])


class SamplingControls:
    """Every field of Settings, as one component whose sliders show the value in force."""

    def __init__(self, site: Site, opened: list[Any], picker: Picker | None = None, in_chat: bool = False) -> None:
        """With a `picker`, a slider that was not moved shows that model's own value.

        In the chat, speculative decoding starts ticked, and the settings can be saved as a preset.
        """
        self._site, self._picker = site, picker
        limit = site.hosting.limits.reply_tokens if site.public else None
        self._form = SamplingForm(limit, speculates=in_chat)
        longest = min(DEFAULT_MAX_TOKENS, limit or DEFAULT_MAX_TOKENS)
        self._defaults = {"max_tokens": longest, "presence_penalty": 0, "frequency_penalty": 0}
        props = {"label": "Sampling settings", "presets": self._presets(), "defaults": self._defaults}
        classes = ["tp-sampling", markup.KEPT]
        self._typed = markup.widget("Sampling", [], self._form.render(), "{}", elem_classes=classes, **props)
        self.inputs = [self._typed]
        events = [[*opened, self._typed.select, *([picker.changed] if picker else [])]]
        if in_chat and not site.public:
            events.append(preset_form(site, "sampling", self.inputs, self._as_preset).then)
        for each in events:
            on(site, each, self._refresh, [self._typed, *(picker.inputs if picker else ())], self.inputs, mode=LATEST)

    def read(self, call: Call) -> Settings:
        try:
            typed = dict(json.loads(call[self._typed] or "{}"))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError("The sampling settings could not be read. Choose a preset to start again.") from error
        return self._form.read(typed)

    def show(self, settings: Settings) -> Updates:
        return {self._typed: json.dumps(self._form.write(settings))}

    def _as_preset(self, call: Call) -> SamplingPreset:
        return SamplingPreset(**self.read(call).model_dump())

    def _refresh(self, call: Call) -> Any:
        defaults = dict[str, Any](self._defaults)
        with only_logged("The model's own sampling values are unknown"):
            if self._picker and not (target := self._picker.read(call)).remote:
                config = call.engine.own_sampling(str(target))
                defaults |= Settings().resolve(config).model_dump(include=set(SAMPLING_FIELDS))
                # A greedy model samples once top-k, top-p or min-p is set, and so has a second default temperature.
                defaults["temperature_with_cut_off"] = Settings(top_k=1).resolve(config).temperature
        return gr.update(presets=self._presets(), defaults=defaults)

    def _presets(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "about": preset.description, "typed": self._form.write(self._site.redact(preset.settings()))}
            for name, preset in self._site.presets().sampling.items()
        ]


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

    def render(self) -> Markup:
        rows = [_row(field) for field in self._fields.values()]
        preset = h.div(".tp-field")[h.span["Preset"], h.select(aria_label="Sampling preset"), h.small]
        form = markup.join(preset, rows[: len(_COMMON)], markup.fold("More settings", rows[len(_COMMON) :]))
        return form.replace("\\", Markup("&#92;"))  # Gradio reads the form as a JavaScript template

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
