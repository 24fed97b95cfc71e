"""One control for a target: a button with its short name, which opens a menu of models and ways to run them."""

import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import placement_name, short_name
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, Target
from tokenpace.engine.models.placement import Option
from tokenpace.engine.serving.manager import ModelCheck
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import LATEST, Call, Updates, on, only_logged
from tokenpace.ui.web.widgets.markup import join
from tokenpace.ui.web.widgets.page_tab import link

log = logging.getLogger(__name__)
_REMOTE = "Runs on {} · timings include the network"
_SEARCH = h.input(type="search", aria_label="Find a model", placeholder="Search, or type a Hub id or a folder")


class Picker(ABC):
    """The button and its menu. A hidden text box holds the chosen target, so that it is kept like any field."""

    def __init__(self, site: Site, opened: list[Any], start: str, label: str, searchable: bool) -> None:
        self._site, self._label = site, label
        with gr.Column(elem_classes="tp-picker", min_width=220):
            self._text = gr.Textbox(start, label=label, max_lines=1, container=False, elem_classes="tp-hidden")
            self._button = markup.static(self._face(short_name(start)))
            frame = h.div(".tp-menu", popover=True)[searchable and _SEARCH, h.div["${value}"]]
            menu = markup.widget("Picker", ["browse"], frame, "")
        self.inputs, self.changed = [self._text], self._text.change
        self.redraw_on([*opened, self.changed])
        on(site, menu.browse, lambda call: self._menu(str(call.event.target_text)), outputs=[menu], mode=LATEST)

    def redraw_on(self, events: Any) -> None:
        """Redraws the button on these events, since it shows the target's state, such as whether it is loaded."""
        on(self._site, events, self._explain, self.inputs, [self._button], mode=LATEST)

    def read(self, call: Call) -> Target:
        return self._parse(call[self._text])

    def show(self, target: Target) -> Updates:
        return {self._text: str(target)}

    def _explain(self, call: Call) -> Markup:
        try:
            return self._describe(self.read(call))
        except TokenpaceError as error:
            return self._face(short_name(call.text(self._text)) or "Choose a model") + markup.error(error)

    def _face(self, name: str, state: str = "") -> Markup:
        label = h.span(".tp-unseen")[f"{self._label}: "]
        button = h.button(".tp-pick", type="button", aria_haspopup="true")[label, name]
        return join(h.div(".tp-face")[button, state and markup.note(state)])

    def _runs_as(self, target: Target, state: str) -> Markup:
        return self._face(markup.target(target, self._site.palette), state)

    @abstractmethod
    def _parse(self, text: str | None) -> Target: ...

    @abstractmethod
    def _describe(self, target: Target) -> Markup: ...

    @abstractmethod
    def _menu(self, text: str) -> Markup: ...


class TargetPicker(Picker):
    """Offers any model, in any way that this machine can run it, and the saved tasks."""

    def __init__(self, site: Site, opened: list[Any], start: Target | None, label: str, remote: bool) -> None:
        self._remote = remote
        start = start or site.default_target
        if not remote and any(not is_local(each) and each.model == start.model for each in (start, *site.targets)):
            start = next(filter(is_local, site.targets), Target(DEFAULT_MODEL))
        self._named = [target.model for target in (start, *site.targets) if is_local(target)]
        super().__init__(site, opened, str(start), label, searchable=True)

    def _parse(self, text: str | None) -> Target:
        text = (text or "").strip()
        if "@" in text and len(text) < 255 and Path(text).is_dir():
            return Target(text)
        return self._site.engine.check_target(text) if self._remote else Target.parse_local(text)

    def _describe(self, target: Target) -> Markup:
        if target.task:
            return self._runs_as(target, self._site.engine.tasks.get(target.task).summary)
        if target.remote:
            served, problem = self._served(target.device)
            unlisted = f"{target.device} does not list this model." if served and target.model not in served else ""
            return self._runs_as(target, _REMOTE.format(target.device)) + markup.warnings([problem, unlisted])
        check = self._site.engine.models.check(target.model)
        option = check.choose(target.device, target.precision)
        preset = f"Preset {target.model} · " if target.model in self._site.presets().models else ""
        return self._runs_as(option.target, preset + self._state(check, option))

    def _state(self, check: ModelCheck, option: Option) -> str:
        if any(resident.target == option.target for resident in self._site.engine.models.loaded()):
            state = "Loaded"
        else:
            first_use = "Converted" if option.converts and check.has_weights else "Downloaded"
            state = "Ready to load" if option.target in check.stored else f"{first_use} at first use"
        footprint = self._site.engine.footprint(str(option.target))
        return f"{state} · {footprint} of memory" if footprint.bytes else state

    def _menu(self, text: str) -> Markup:
        try:
            target = self._parse(text)
            if is_local(target):
                chosen, ways = {target.model, self._site.presets().model(target.model).model}, self._ways(target)
            else:
                about = "A task runs as it was saved." if target.task else _REMOTE.format(target.device)
                chosen, ways = {str(target)}, markup.note(about)
        except TokenpaceError as error:
            chosen, ways = set(), markup.error(error)
        return join(_section("Model", self._models(chosen)), _section("Runtime and precision", ways))

    def _models(self, chosen: set[str]) -> list[h.Node]:
        engine, presets = self._site.engine, self._site.presets()
        stored = [model for model in {each.model: None for each in engine.models.stored()} if self._writes(model)]
        models = dict.fromkeys([*self._named, *stored, *engine.models.elsewhere()], "")
        for name, preset in presets.models.items():  # an id says more than a name, unless two presets share it
            shared = sum(other.model == preset.model for other in presets.models.values()) > 1
            about = f"{name}: {preset.description}" if preset.description else f"Preset {name}"
            models[name if shared else preset.model] = (preset.description or preset.model) if shared else about
        tasks = engine.tasks.list() if self._remote else []
        entries: list[h.Node] = [_entry(str(task.target), task.summary, str(task.target) in chosen) for task in tasks]
        entries += [_entry(str(Target(m)), about or m, m in chosen, stay=True) for m, about in models.items()]
        for endpoint in engine.endpoints if self._remote else ():
            served, problem = self._served(endpoint)
            named = [target.model for target in self._site.targets if target.device == endpoint]
            targets = dict.fromkeys(f"{model}@{endpoint}" for model in [*named, *served])
            entries += [_entry(target, "A remote server", target in chosen) for target in targets]
            entries.append(markup.warnings([problem]))
        return entries

    def _writes(self, model: str) -> bool:
        """Returns False for a sentence encoder, which is stored like any model but cannot reply."""
        with only_logged("A stored model could not be looked up"):
            return not self._site.engine.models.is_encoder(model)
        return True

    def _ways(self, target: Target) -> Markup:
        """Lists the automatic choice, a smaller one and a more exact one, with the other options collapsed."""
        check = self._site.engine.models.check(target.model)
        usable = [option for option in check.options if not option.problem]
        current = [o for o in usable if (o.target.device, o.target.precision) == (target.device, target.precision)]

        def entry(option: Option, why: str = "") -> h.Node:
            device, precision = option.target.device, option.target.precision
            about = " · ".join(filter(None, [why, self._state(check, option)]))
            value = str(Target(target.model, device, precision))
            return _entry(value, about, option in current, placement_name(device, precision))

        first: list[h.Node] = []
        reasons = _suggestions(check, usable) if usable else {}
        if usable:
            auto = check.choose()
            why = auto.reason or "Fast, and loses little"
            about = f"{placement_name(auto.target.device, auto.target.precision)} · {why}"
            first.append(
                _entry(str(Target(target.model)), about, target.device == target.precision == AUTO, "Automatic")
            )
        suggested = dict.fromkeys([*reasons, *current])
        rest = [entry(option) for option in usable if option not in suggested]
        missing = {
            f"{placement_name(o.target.device, o.target.precision if o.budget_bytes else AUTO)}: {o.problem}": None
            for o in check.options
            if o.problem and not o.install
        }
        installable = dict.fromkeys(placement_name(o.target.device) for o in check.options if o.install)
        return join(
            first,
            [entry(option, reasons.get(option, "")) for option in suggested],
            markup.fold(f"{len(rest)} more ways to run it", rest) if rest else None,
            [markup.link(f"Install {name}, under Models", link("Models")) for name in installable],
            markup.folded("What is unavailable, and why", list(missing)),
        )

    def _served(self, endpoint: str) -> tuple[list[str], str]:
        try:
            return self._site.engine.remote_models(endpoint), ""
        except TokenpaceError as error:
            log.info("An endpoint's models could not be listed", exc_info=True)
            return [], f"The models of {endpoint} could not be listed. {error}"


class PublicPicker(Picker):
    """Offers a public server's visitors the targets that its operator named."""

    def __init__(self, site: Site, opened: list[Any], start: Target | None, label: str, remote: bool) -> None:
        self._names = [each.name for each in site.served.named if remote or is_local(each.target)]
        first = next((name for name in self._names if Target.parse(name) == start), self._names[0])
        super().__init__(site, opened, first, label, searchable=False)

    def show(self, target: Target) -> Updates:
        with only_logged("A stored target is not offered"):
            return {self._text: self._site.served.find(str(target)).name}
        return {}

    def _parse(self, text: str | None) -> Target:
        if not text:
            raise InputError("Choose a model.")
        return Target.parse(text)

    def _describe(self, target: Target) -> Markup:
        served = self._site.served.find(str(target))
        if not served.ready:  # the notice above the tabs says how far it is
            return self._face(short_name(served.name), "Not ready")
        resolved = self._site.redact(self._site.served.resolve(served.name))
        return self._runs_as(resolved, _REMOTE.format(target.device) if target.remote else "Runs on this server")

    def _menu(self, text: str) -> Markup:
        return join(_section("This server offers", [_entry(name, name, name == text) for name in self._names]))


def target_picker(
    site: Site, opened: list[Any], start: Target | None = None, label: str = "Model", remote: bool = True
) -> Picker:
    """Adds a picker. Without `remote` it offers no endpoints or tasks, for work that needs the model itself."""
    return (PublicPicker if site.public else TargetPicker)(site, opened, start, label, remote)


def is_local(target: Target) -> bool:
    """Says whether the target is a model on this machine, and neither an endpoint's nor a saved task."""
    return not (target.remote or target.task)


def _suggestions(check: ModelCheck, usable: list[Option]) -> dict[Option, str]:
    """Returns a smaller and a more exact alternative to the automatic choice. What is on disk is preferred."""
    auto = check.choose().target

    def nearest(options: list[Option]) -> list[Option]:
        return sorted(options, key=lambda o: (o.target not in check.stored, o.target.device != auto.device))[:1]

    bits = auto.fidelity[0]
    smaller = nearest([option for option in usable if option.target.fidelity[0] < bits])
    exact = nearest([option for option in usable if option.target.fidelity[0] > bits])
    return dict.fromkeys(smaller, "Smaller, and loses more") | dict.fromkeys(exact, "More exact, and larger")


def _section(title: str, entries: h.Node) -> h.Node:
    return h.section[h.h3[title], entries]


def _entry(target: str, about: str, chosen: bool, name: str = "", stay: bool = False) -> h.Node:
    """Returns a menu entry. With `stay`, the menu stays open after it is chosen, so that a runtime can be too."""
    button = h.button(type="button", data_target=target, aria_current=str(chosen).lower(), data_stay=stay)
    return button[h.b[name or short_name(target)], h.small[about]]
