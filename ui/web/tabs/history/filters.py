"""The History tab's filters."""

from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.history.series import CONDITIONS
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, Updates, on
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
    """Puts the commonest filters into the toolbar, and the rest into an accordion below it."""

    def __init__(self, site: Site, toolbar: gr.Row) -> None:
        with toolbar:
            marks = [*((label, name) for name, label in _MARKS.items()), ("Shared", _SHARED)]
            self._included = gr.CheckboxGroup(
                marks, value=[*_MARKS], label="Include", container=False, scale=0, min_width=290, elem_id="tp-included"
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
        self.zone_box = markup.hidden_box("Time zone", kept=False)
        self._boxes = boxes = self.lists | self.dates
        self.inputs = [self._included, self.zone_box, *boxes.values()]
        cleared = {self._included: list(_MARKS)} | dict.fromkeys(boxes.values(), "")
        self.cleared = on(site, clear.click, lambda call: dict(cleared), outputs=cleared)
        self.triggers = [self._included.change, *(control.change for control in self.lists.values())]
        self.triggers += [trigger for control in self.dates.values() for trigger in (control.submit, control.blur)]

    def zone(self, call: Call) -> ZoneInfo | None:
        """Returns the browser's time zone, or None for the server's."""
        return ZoneInfo(name) if (name := call[self.zone_box]) in _zones() else None

    def counts_shared(self, call: Call) -> bool:
        """Returns whether runs that shared the machine count in the plots and medians."""
        return _SHARED in (call[self._included] or ())

    def read(self, call: Call) -> dict[str, Any]:
        chosen: dict[str, Any] = self._chosen(call)
        if "targets" in chosen:
            chosen["targets"] = [chosen["targets"]]
        if length := chosen.pop("length", None):
            if length not in _LENGTHS:
                raise InputError("Choose one from its list.", field="length")
            chosen["min_prompt_tokens"], chosen["max_prompt_tokens"] = _LENGTHS[length]
        return chosen | {"without_conditions": self._left_out(call), "zone": self.zone(call)}

    def describe(self, call: Call) -> str:
        parts = [f"{LABELS[name].lower()} {value}" for name, value in self._chosen(call).items()]
        parts += [f"no {_MARKS[name].lower()} runs" for name in self._left_out(call)]
        return f"Filters: {', '.join(parts)}." if parts else ""

    def offer(self, call: Call) -> Updates:
        """Fills each filter's list with what the history holds."""
        choices, palette = call.engine.shared_history.choices(), call.site.palette
        sessions, zone = list(choices.sessions.items())[:LISTED_SESSIONS], self.zone(call)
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

    def _chosen(self, call: Call) -> dict[str, str]:
        return {name: str(call[control]) for name, control in self._boxes.items() if call[control]}

    def _left_out(self, call: Call) -> list[str]:
        return [name for name in _MARKS if name not in (call[self._included] or ())]
