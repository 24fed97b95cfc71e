"""The History tab's filters."""

from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import gradio as gr

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.history.filters import Choices
from tokenpace.engine.history.series import CONDITIONS
from tokenpace.ui.web.site import Values
from tokenpace.ui.web.widgets.kept_forms import UNKEPT
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.wording import history as phrases

LISTED_SESSIONS = 200
READ_ZONE = "() => Intl.DateTimeFormat().resolvedOptions().timeZone"
_ANY = ("Any", "")
_MARKS = {"cold": "Cold", "cached": "Cached"}
_SHARED = "shared"
_LENGTHS = {
    "up to 128 tokens": (None, 128),
    "129 to 512 tokens": (129, 512),
    "513 to 2,048 tokens": (513, 2048),
    "over 2,048 tokens": (2049, None),
}
_LISTS = {
    "targets": "Target",
    "length": "Prompt length",
    "kind": "Made by",
    "condition": "Condition",
    "machine": "Machine",
    "session": "Start of Tokenpace",
    "workload": "Workload",
    "version": "Library version",
}
_DATES = {"since": "From", "until": "Until"}
LABELS = _LISTS | _DATES
_zones = cache(available_timezones)


class FilterControls:
    def __init__(self, toolbar: gr.Row) -> None:
        with toolbar:
            self._included = gr.CheckboxGroup(
                [*((label, name) for name, label in _MARKS.items()), ("Shared", _SHARED)],
                value=list(_MARKS),
                label="Include",
                container=False,
                scale=0,
                min_width=290,
                elem_id="tp-included",
            )
        with gr.Accordion("More filters", open=False) as self.fold:
            with gr.Row():
                # Any value is allowed, so that a choice outlives its last run, a reload and a restart.
                self.lists = {
                    name: gr.Dropdown([_ANY], value="", label=label, allow_custom_value=True, min_width=230)
                    for name, label in _LISTS.items()
                }
                self.dates = {
                    name: gr.Textbox(label=label, placeholder="2026-12-31 14:30", max_lines=1, min_width=230)
                    for name, label in _DATES.items()
                }
            clear = gr.Button("Clear filters", size="sm")
        self.zone_box = gr.Textbox(label="Time zone", container=False, elem_classes=["tp-hidden", UNKEPT])
        self._boxes = boxes = self.lists | self.dates
        self.inputs = [self._included, self.zone_box, *boxes.values()]
        self.cleared = clear.click(
            lambda: [list(_MARKS), *[""] * len(boxes)], None, [self._included, *boxes.values()], **QUIET
        )
        self.triggers = [self._included.change, *(control.change for control in self.lists.values())]
        self.triggers += [trigger for control in self.dates.values() for trigger in (control.submit, control.blur)]

    def zone(self, values: Values) -> ZoneInfo | None:
        """Returns the browser's time zone, or None for the server's."""
        return ZoneInfo(name) if (name := values[self.zone_box]) in _zones() else None

    def counts_shared(self, values: Values) -> bool:
        """Returns whether runs that shared the machine count in the plots and medians."""
        return _SHARED in (values[self._included] or ())

    def read(self, values: Values) -> dict[str, Any]:
        chosen: dict[str, Any] = self._chosen(values)
        if "targets" in chosen:
            chosen["targets"] = [chosen["targets"]]
        if length := chosen.pop("length", None):
            if length not in _LENGTHS:
                raise InputError("Choose one from its list.", field="length")
            chosen["min_prompt_tokens"], chosen["max_prompt_tokens"] = _LENGTHS[length]
        return chosen | {"without_conditions": self._left_out(values), "zone": self.zone(values)}

    def describe(self, values: Values) -> str:
        parts = [f"{LABELS[name].lower()} {value}" for name, value in self._chosen(values).items()]
        parts += [f"no {_MARKS[name].lower()} runs" for name in self._left_out(values)]
        return f"Filters: {', '.join(parts)}." if parts else ""

    def offer(self, choices: Choices, values: Values, palette: Palette) -> dict[Any, Any]:
        sessions, zone = list(choices.sessions.items())[:LISTED_SESSIONS], self.zone(values)
        labels = {
            "targets": {target: palette.name(target) for target in sorted(choices.targets)},
            "condition": {name: phrases.condition_word(name) for name in CONDITIONS},
            "machine": {machine: phrases.machine_name(machine, choices.machines) for machine in choices.machines},
            "session": {session: f"{began.astimezone(zone):%Y-%m-%d %H:%M} · {session}" for session, began in sessions},
        }
        plain = {"length": list(_LENGTHS), "kind": choices.kinds, "workload": choices.workloads}
        labels |= {name: {o: o for o in options} for name, options in (plain | {"version": choices.versions}).items()}
        return {
            control: gr.update(choices=[_ANY, *((label, value) for value, label in labels[name].items())])
            for name, control in self.lists.items()
        }

    def _chosen(self, values: Values) -> dict[str, str]:
        return {name: str(values[control]) for name, control in self._boxes.items() if values[control]}

    def _left_out(self, values: Values) -> list[str]:
        return [name for name in _MARKS if name not in (values[self._included] or ())]
