"""The History tab's filters."""

from typing import Any

import gradio as gr

from tokenpace.engine.history.choices import Choices
from tokenpace.engine.history.series import CONDITIONS
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.wording.history import machine_name

LISTED_SESSIONS = 200
_ANY = ("Any", "")
_LISTS = {
    "targets": ("Target", "Model, device and precision"),
    "machine": ("Machine", "This one, or one that was imported"),
    "session": ("Session", f"A start of Tokenpace; the newest {LISTED_SESSIONS}"),
    "kind": ("Kind of run", "The tab or command that made it"),
    "workload": ("Workload", "As a benchmark named it"),
    "version": ("Library version", "Installed when it ran"),
    "condition": ("Condition", "Warm is none of the others"),
}
_DATES = {"since": ("From", "The first day"), "until": ("Until", "The last day")}


class FilterControls:
    def __init__(self) -> None:
        with gr.Row():
            self.lists = {
                name: gr.Dropdown([_ANY], value="", label=label, info=info, filterable=False, min_width=260)
                for name, (label, info) in _LISTS.items()
            }
            self.dates = {
                name: gr.Textbox(label=label, info=f"{info}; then Enter", placeholder="2026-12-31", min_width=260)
                for name, (label, info) in _DATES.items()
            }
        self.clear = gr.Button("Clear filters", size="sm")
        self.inputs = [*self.lists.values(), *self.dates.values()]
        self.triggers = [control.change for control in self.lists.values()]
        self.triggers += [trigger for control in self.dates.values() for trigger in (control.submit, control.blur)]

    def read(self, values: Values) -> dict[str, Any]:
        chosen = {name: values[control] for name, control in (self.lists | self.dates).items() if values[control]}
        return chosen | ({"targets": [chosen["targets"]]} if "targets" in chosen else {})

    def describe(self, values: Values) -> str:
        labels = _LISTS | _DATES
        parts = [f"{labels[name][0].lower()} {values[c]}" for name, c in (self.lists | self.dates).items() if values[c]]
        return f"Filters: {', '.join(parts)}." if parts else ""

    def offer(self, choices: Choices, values: Values) -> dict[Any, Any]:
        sessions = list(choices.sessions.items())[:LISTED_SESSIONS]
        labels = {
            "machine": {machine: machine_name(machine, choices.machines) for machine in choices.machines},
            "session": {session: f"{began.astimezone():%Y-%m-%d %H:%M} · {session}" for session, began in sessions},
        }
        plain = {"targets": sorted(choices.targets), "kind": choices.kinds, "workload": choices.workloads}
        plain |= {"version": choices.versions, "condition": list(CONDITIONS)}
        labels |= {name: dict(zip(options, options, strict=True)) for name, options in plain.items()}
        updates = {}
        for name, control in self.lists.items():
            if chosen := values[control]:  # it stays on offer after its last run is deleted, or Gradio would refuse it
                labels[name].setdefault(chosen, chosen)
            updates[control] = gr.update(choices=[_ANY, *((label, value) for value, label in labels[name].items())])
        return updates
