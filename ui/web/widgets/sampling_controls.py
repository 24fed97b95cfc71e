"""Widgets for every field of Settings."""

import json
import re
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.settings import SAMPLING_FIELDS, Settings, parse_token_sequence
from tokenpace.engine.presets import SamplingPreset
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.preset_form import preset_form

DEFAULT_PRESET = "model-default"
_OWN = "model's own"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def read_stop_texts(text: str) -> list[str]:
    return [re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], line) for line in text.split("\n") if line]


def write_stop_texts(stops: tuple[str, ...]) -> str:
    escaped = str.maketrans({character: f"\\{letter}" for letter, character in _ESCAPES.items()})
    return "\n".join(stop.translate(escaped) for stop in stops)


def _as_typed(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


class SamplingControls:
    """Numbers are typed as text: a box can then be empty, and a large seed keeps every digit."""

    def __init__(self, site: Site, opened: list[Any], default_max_tokens: int, guesses_unasked: bool = False) -> None:
        self._site = site
        longest, draft = "The longest reply", "A smaller one that guesses, such as smollm2-135m"
        if site.public:
            limit = site.hosting.limits.reply_tokens
            longest, draft = f"Up to {limit:,} here", "A smaller one of this server's, to guess ahead"
            default_max_tokens = min(default_max_tokens, limit)

        def number(label: str, info: str, placeholder: str = _OWN) -> gr.Textbox:
            return gr.Textbox(label=label, info=info, placeholder=placeholder, max_lines=1, min_width=120)

        self._preset = gr.Dropdown(
            [DEFAULT_PRESET], label="Sampling preset", info="Fills the boxes below", allow_custom_value=True
        )
        with gr.Row():
            self._numbers = {
                "max_tokens": number("Max tokens", longest, str(default_max_tokens)),
                "temperature": number("Temperature", "0 is greedy"),
                "top_k": number("Top-k", "Tokens kept; 0 is off"),
                "top_p": number("Top-p", "Mass kept; 0 is off"),
                "min_p": number("Min-p", "Share of the top token"),
                "repetition_penalty": number("Repetition penalty", "1 is off"),
                "presence_penalty": number("Presence penalty", "For a token written before", "0"),
                "frequency_penalty": number("Frequency penalty", "For each time it was", "0"),
                "seed": number("Seed", "Repeats a reply", "random"),
                "eos_token": number("End token", "An id that ends a reply"),
            }
        self._stop = gr.Textbox(label="Stop texts", info="One on each line; \\\\n is a newline", lines=2)
        self._stop_tokens = gr.Textbox(
            label="Stop tokens", info="On each line an id, or a sequence such as 13,13", lines=2
        )
        self._switches = {"ignore_eos": gr.Checkbox(label="Ignore the end token", info="Write on to Max tokens")}
        if not site.public:
            self._switches["kv_cache"] = gr.Checkbox(
                True, label="Use the KV cache", info="Off recomputes every step, slowly"
            )
        self._guesses_unasked = guesses_unasked
        guessing = "Faster where the reply copies" + (
            ". A seed turns it off" if guesses_unasked else "; the text is the same"
        )
        self._speculate = gr.Checkbox(guesses_unasked, label="Guess tokens ahead", info=guessing)
        self._texts = {
            "draft": gr.Textbox(label="Draft model", info=draft, max_lines=1),
            "json_schema": gr.Textbox(
                label="JSON schema", info="The reply is then JSON that is valid under it", lines=2, max_lines=12
            ),
            "logit_bias": gr.Textbox(label="Token bias", info='Added to logits, such as {"13": -5}', max_lines=1),
        }
        self.inputs = [*self._numbers.values(), self._stop, self._stop_tokens, *self._switches.values()]
        self.inputs += [self._speculate, *self._texts.values()]
        if not site.public:
            saved = preset_form(
                site, "sampling", self.inputs, lambda values: SamplingPreset(**self.read(values).model_dump())
            )
            opened = [*opened, saved.then]
        for trigger in opened:
            trigger(self._preset_names, None, self._preset, **QUIET)
        self._preset.select(self._apply_preset, self._preset, self.inputs, **QUIET)

    def read(self, values: Values) -> Settings:
        sequences = filter(str.strip, (values[self._stop_tokens] or "").split("\n"))
        typed = {name: (values[box] or "").strip() for name, box in (self._numbers | self._texts).items()}
        return Settings(
            **{name: text for name, text in typed.items() if text},
            speculate=None if values[self._speculate] == self._guesses_unasked else values[self._speculate],
            stop=read_stop_texts(values[self._stop] or ""),
            stop_tokens=[parse_token_sequence(line) for line in sequences],
            **{name: values[box] for name, box in self._switches.items()},
        )

    def show(self, settings: Settings, only: set[str] | None = None) -> dict[Any, Any]:
        given = settings.model_dump(mode="json", exclude_defaults=True)
        shown = {name: (box, _as_typed(given.get(name, ""))) for name, box in (self._numbers | self._texts).items()} | {
            "speculate": (self._speculate, given.get("speculate", self._guesses_unasked)),
            "stop": (self._stop, write_stop_texts(settings.stop)),
            "stop_tokens": (self._stop_tokens, "\n".join(",".join(map(str, ids)) for ids in settings.stop_tokens)),
            **{name: (box, getattr(settings, name)) for name, box in self._switches.items()},
        }
        return dict(pair for name, pair in shown.items() if only is None or name in only)

    def _preset_names(self) -> Any:
        return gr.update(choices=list(self._site.presets().sampling))

    def _apply_preset(self, name: str) -> dict[Any, Any]:
        try:
            settings = self._site.hide(self._site.presets().settings(name))
        except TokenpaceError:
            return gr.skip()
        # A length, a stop or a schema that was typed stays, unless the preset has its own.
        return self.show(
            settings,
            {
                *SAMPLING_FIELDS,
                "presence_penalty",
                "frequency_penalty",
                *settings.model_dump(exclude_defaults=True),
            },
        )
