"""Model, device and precision, with what the choice will mean on this machine."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, PRECISIONS, Target, is_endpoint_name
from tokenpace.engine.core.units import format_size
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET

Values = Mapping[Any, Any]
_DEVICE_LABELS = {AUTO: "auto", "openvino": "OpenVINO, CPU", "cpu": "PyTorch, CPU"}


def _device_choices(*names: str) -> list[tuple[str, str]]:
    def label(name: str) -> str:
        if is_endpoint_name(name):
            return f"{name}, remote"
        return f"PyTorch, {name}" if name.startswith("cuda") else name.replace("openvino:", "OpenVINO, ")

    return [(_DEVICE_LABELS.get(name) or label(name), name) for name in dict.fromkeys(names)]


class TargetPicker:
    def __init__(
        self, site: Site, opened: list[Any], start: Target | None = None, label: str = "Model", remote: bool = True
    ) -> None:
        """Without `remote`, it offers no endpoints: for work that needs the model itself."""
        self._site = site
        self._endpoints = list(site.engine.router.endpoints) if remote else []
        start = start or site.default_target
        if not remote and any(target.remote and target.model == start.model for target in (start, *site.targets)):
            start = next((target for target in site.targets if not target.remote), Target(DEFAULT_MODEL))
        self._start_model = start.model
        self._ever_served: dict[str, None] = {}
        with gr.Row(elem_classes="tp-picker"):
            self.model = gr.Dropdown(
                [start.model],
                value=start.model,
                label=label,
                info="Choose one, or type a Hub id or a folder",
                allow_custom_value=True,
                scale=5,
                min_width=280,
            )
            self.device = gr.Dropdown(
                _device_choices(AUTO, "openvino", "cpu", *self._endpoints, start.device),
                value=start.device,
                label="Device",
                info="What runs it",
                filterable=False,
                scale=2,
                min_width=150,
            )
            self.precision = gr.Dropdown(
                [AUTO, *PRECISIONS],
                value=start.precision,
                label="Precision",
                info="Bits per weight",
                filterable=False,
                scale=1,
                min_width=140,
            )
        self.note = markup.panel()
        self.inputs = [self.model, self.device, self.precision]
        gr.on(opened, self._choices, self.device, self.inputs, **QUIET)
        self.device.input(self._precisions, self.device, self.precision, **QUIET)
        if self._endpoints:
            self.device.input(self._offer_models, [self.model, self.device], self.model, **QUIET)
        changes = [*opened, *(control.change for control in self.inputs)]
        gr.on(changes, self.explain, self.inputs, self.note, trigger_mode="always_last", **QUIET)

    def read(self, values: Values) -> Target:
        return self._to_target(*(values[control] for control in self.inputs))

    def show(self, target: Target) -> dict[Any, Any]:
        return {
            self.model: target.model,
            self.device: self._devices(target.device) | {"value": target.device},
            self.precision: self._precisions(target.device) | {"value": target.precision},
        }

    def explain(self, model: str, device: str, precision: str) -> str:
        engine = self._site.engine
        try:
            target = self._to_target(model, device, precision)
            if target.remote:
                return self._explain_remote(target)
            check = engine.models.check(target.model)
            option = check.choose(target.device, target.precision)
        except TokenpaceError as error:
            return markup.error(error)
        if any(resident.target == option.target for resident in engine.models.loaded()):
            state = "loaded"
        elif option.target in check.stored:
            state = "stored"
        else:
            converts = option.target.device_kind == "openvino" and check.has_weights
            state = f"{'prepared' if converts else 'downloaded'} once, at first use"
        memory = f"about {format_size(option.memory_bytes)} of memory" if option.memory_bytes else "size unknown"
        missing = [f"{d.name}: {d.unavailable}" for d in engine.devices() if d.unavailable] + [
            f"{o.target.device}/{o.target.precision}: {o.problem}"
            for o in check.options
            if o.problem and o.budget_bytes
        ]
        summary = markup.note(f"Runs as {option.target.device}/{option.target.precision} · {memory} · {state}")
        reasons = "".join(f"<li>{markup.escape(reason)}</li>" for reason in missing)
        return (
            f'<div class="tp-choice">{summary}'
            f"<details><summary>What is unavailable, and why</summary><ul>{reasons}</ul></details></div>"
        )

    def _explain_remote(self, target: Target) -> str:
        router = self._site.engine.router
        (router.check if self._endpoints else Target.parse_local)(str(target))
        summary = markup.note(f"Runs as a request to {target.device} · timings include the network")
        try:
            served = router.models(target.device)
        except TokenpaceError as error:
            return summary + markup.warnings([f"Its models could not be listed. {error}"])
        unlisted = served and target.model not in served
        return summary + markup.warnings([f"{target.device} does not list this model."] if unlisted else [])

    def _choices(self, device: str) -> tuple[Any, Any, Any]:
        return gr.update(choices=self._models(device)), self._devices(device), self._precisions(device)

    def _models(self, device: str) -> list[str]:
        """An endpoint's models come first, and the rest stay: Gradio fails if an open list shrinks."""
        engine = self._site.engine
        presets = engine.presets.load()
        models = [
            *self._served(device),
            self._start_model,
            *(target.model for target in self._site.targets if self._endpoints or not target.remote),
            # An id says more than a short name, unless two presets share it.
            *(p.model if presets.model(p.model) is p else name for name, p in presets.models.items()),
            *(stored.model for stored in engine.models.stored()),
            *self._ever_served,
        ]
        return list(dict.fromkeys(models))

    def _served(self, device: str) -> list[str]:
        if device in self._endpoints:
            with contextlib.suppress(TokenpaceError):  # the note below the picker says why
                served = self._site.engine.router.models(device)
                self._ever_served = self._ever_served | dict.fromkeys(served)
                return served
        return []

    def _offer_models(self, model: str, device: str) -> Any:
        served = self._served(device)
        if not served:
            return gr.skip()
        return gr.update(choices=self._models(device), **({"value": served[0]} if model not in served else {}))

    def _devices(self, chosen: str) -> Any:
        usable = [device.name for device in self._site.engine.devices() if not device.unavailable]
        return gr.update(choices=_device_choices(AUTO, *usable, *self._endpoints, chosen))

    def _precisions(self, device: str) -> Any:
        """What the device lacks is marked, not removed: Gradio fails if an open list shrinks."""
        offered = {p for d in self._site.engine.devices() if device in (AUTO, d.name, d.kind) for p in d.precisions}
        return gr.update(choices=[(AUTO, AUTO), *((p if p in offered else f"{p} (n/a)", p) for p in PRECISIONS)])

    def _to_target(self, model: str | None, device: str, precision: str) -> Target:
        """A whole target can be pasted as the model."""
        model = (model or "").strip()
        with contextlib.suppress(TokenpaceError):
            if (pasted := self._site.engine.router.check(model)).model != model:
                return pasted
        return Target(model, device, AUTO if is_endpoint_name(device) else precision)
