"""The sampling form's fields: their markup, and Settings to and from what is typed in them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.settings import Settings, parse_token_sequence
from tokenpace.ui.web.widgets.markup import escape
from tokenpace.ui.wording.problems import LABELS

Typed = dict[str, str | bool]
"""By field, and only what differs from an untouched form. Numbers are text, so that a large seed keeps every digit."""
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


@dataclass(frozen=True)
class FormField:
    name: str
    hint: str
    slider: tuple[float, float, float] | None = None
    """Least, most and step. The box beside it takes any value that Settings does."""
    lines: int = 1
    ticked: bool | None = None
    """For a checkbox: how it starts."""
    choices: Mapping[str, str] | None = None
    """For a list: each value's name."""


_COMMON = (
    FormField("temperature", "Higher is more varied; 0 never varies", (0, 2, 0.05)),
    FormField("max_tokens", "The longest reply", (1, 4096, 1)),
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
    FormField("draft", "A smaller model that guesses ahead, such as smollm2-135m"),
)


class SamplingForm:
    def __init__(self, reply_limit: int | None, guesses_unasked: bool) -> None:
        """A public server has a `reply_limit`."""
        fields = {field.name: field for field in (*_COMMON, *_MORE)}
        if guesses_unasked:
            hint = "Faster where the reply copies. A seed turns it off"
            fields["speculate"] = replace(fields["speculate"], hint=hint, ticked=True)
        if reply_limit:
            fields["max_tokens"] = FormField("max_tokens", f"Up to {reply_limit:,} here", (1, reply_limit, 1))
            fields["draft"] = FormField("draft", "A smaller one of this server's models, to guess ahead")
            del fields["kv_cache"]
        self._fields = fields

    def markup(self) -> str:
        rows = [_row(field) for field in self._fields.values()]
        preset = '<select aria-label="Sampling preset"></select>'
        return (
            f'<div class="tp-field"><span>Preset</span>{preset}<small></small></div>{"".join(rows[: len(_COMMON)])}'
            f"<details><summary>More settings</summary>{''.join(rows[len(_COMMON) :])}</details>"
        )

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
        raise InputError(f"stop_tokens: {error}") from error


def _as_typed(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _row(field: FormField) -> str:
    label = escape(LABELS[field.name])
    named = f'name="{field.name}" aria-label="{label}"'
    hint = escape(field.hint).replace("\\", "&#92;")  # Gradio reads the form as a JavaScript template
    title = f"<span>{label}</span>"
    if field.ticked is not None:
        control = f'<label><input type="checkbox" {named}{" checked" * field.ticked}>{title}</label>'
    elif field.choices:
        choices = {"": "The model's own", **field.choices}
        options = "".join(f'<option value="{value}">{name}</option>' for value, name in choices.items())
        control = f"{title}<select {named}>{options}</select>"
    elif field.slider:
        least, most, step = field.slider
        # The box is what a keyboard or a screen reader uses.
        slider = f'<input type="range" min="{least}" max="{most}" step="{step}" tabindex="-1" aria-hidden="true">'
        reset = '<button type="button" title="Back to the default">Reset</button>'
        control = f'{title}{reset}<input {named} class="tp-number" autocomplete="off">{slider}'
    elif field.lines > 1:
        control = f'{title}<textarea {named} rows="{field.lines}"></textarea>'
    else:
        control = f'{title}<input {named} autocomplete="off">'
    return f'<div class="tp-field">{control}<small>{hint}</small></div>'
