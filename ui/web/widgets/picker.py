"""One control for a target: a button with its short name, which opens a menu of models and ways to run them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.appearance import placement_name, short_name
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, Target
from tokenpace.engine.models.placement import Option
from tokenpace.engine.serving.manager import ModelCheck
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import link
from tokenpace.ui.web.widgets.markup import QUIET, escape

log = logging.getLogger(__name__)
Values = Mapping[Any, Any]
_REMOTE = "Runs on {} · timings include the network"
_SEARCH = '<input type="search" aria-label="Find a model" placeholder="Search, or type a Hub id or a folder">'


class Picker(ABC):
    def __init__(self, site: Site, opened: list[Any], start: str, label: str, searchable: bool) -> None:
        self._site, self._label = site, label
        search = _SEARCH if searchable else ""
        with gr.Column(elem_classes="tp-picker", min_width=220):
            self._text = gr.Textbox(start, label=label, max_lines=1, container=False, elem_classes="tp-hidden")
            self.note = gr.HTML(self._face(escape(short_name(start))), js_on_load=None, apply_default_css=False)
            menu = gr.HTML(
                "",
                html_template=f'<div popover class="tp-menu">{search}<div>${{value}}</div></div>',
                js_on_load=markup.behaviour("Picker", "browse"),
                apply_default_css=False,
            )
        self.inputs = [self._text]
        gr.on([*opened, self._text.change], self.explain, self.inputs, self.note, trigger_mode="always_last", **QUIET)
        menu.browse(self._browse, None, menu, trigger_mode="always_last", **QUIET)

    def read(self, values: Values) -> Target:
        return self._parse(values[self._text])

    def show(self, target: Target) -> dict[Any, Any]:
        return {self._text: str(target)}

    def explain(self, text: str) -> str:
        """The button, and what the choice means on this machine."""
        try:
            return self._describe(self._parse(text))
        except TokenpaceError as error:
            log.info("The chosen target cannot run", exc_info=True)
            return self._face(escape(short_name(text or "") or "Choose a model")) + markup.error(error)

    def _browse(self, event: gr.EventData) -> str:
        return self._menu(str(event.target_text))

    def _face(self, name: str, state: str = "") -> str:
        label = f'<span class="tp-unseen">{escape(self._label)}: </span>'
        button = f'<button type="button" class="tp-pick" aria-haspopup="true">{label}{name}</button>'
        return f'<div class="tp-face">{button}{state}</div>'

    def _runs_as(self, target: Target, state: str) -> str:
        return self._face(markup.target(str(target), self._site.palette), markup.note(state))

    @abstractmethod
    def _parse(self, text: str | None) -> Target: ...

    @abstractmethod
    def _describe(self, target: Target) -> str: ...

    @abstractmethod
    def _menu(self, text: str) -> str: ...


class TargetPicker(Picker):
    """Any model, in any way that this machine can run it."""

    def __init__(
        self, site: Site, opened: list[Any], start: Target | None = None, label: str = "Model", remote: bool = True
    ) -> None:
        """Without `remote`, it offers no endpoints: for work that needs the model itself."""
        self._remote = remote
        start = start or site.default_target
        if not remote and any(target.remote and target.model == start.model for target in (start, *site.targets)):
            start = next((target for target in site.targets if not target.remote), Target(DEFAULT_MODEL))
        self._named = [target.model for target in (start, *site.targets) if not target.remote]
        super().__init__(site, opened, str(start), label, searchable=True)

    def _parse(self, text: str | None) -> Target:
        text = (text or "").strip()
        if "@" in text and len(text) < 255 and Path(text).is_dir():
            return Target(text)
        return self._site.engine.check_target(text) if self._remote else Target.parse_local(text)

    def _describe(self, target: Target) -> str:
        if target.remote:
            served, problem = self._served(target.device)
            unlisted = f"{target.device} does not list this model." if served and target.model not in served else ""
            face = self._runs_as(target, _REMOTE.format(target.device))
            return face + markup.warnings(filter(None, [problem, unlisted]))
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

    def _menu(self, text: str) -> str:
        try:
            target = self._parse(text)
            chosen = {str(target)} if target.remote else {target.model, self._site.presets().model(target.model).model}
            ways = markup.note(_REMOTE.format(target.device)) if target.remote else self._ways(target)
        except TokenpaceError as error:
            log.info("The chosen target cannot run", exc_info=True)
            chosen, ways = set(), markup.error(error)
        return _section("Model", self._models(chosen)) + _section("Runtime and precision", ways)

    def _models(self, chosen: set[str]) -> str:
        engine = self._site.engine
        presets = engine.presets.load()
        models = dict.fromkeys(
            [*self._named, *(stored.model for stored in engine.models.stored()), *engine.models.elsewhere()], ""
        )
        for name, preset in presets.models.items():  # an id says more than a name, unless two presets share it
            shared = sum(other.model == preset.model for other in presets.models.values()) > 1
            about = f"{name}: {preset.description}" if preset.description else f"Preset {name}"
            models[name if shared else preset.model] = (preset.description or preset.model) if shared else about
        html = "".join(
            _entry(str(Target(model)), short_name(str(Target(model))), about or model, model in chosen, stay=True)
            for model, about in models.items()
        )
        for endpoint in engine.endpoints if self._remote else ():
            served, problem = self._served(endpoint)
            named = [target.model for target in self._site.targets if target.device == endpoint]
            for target in dict.fromkeys(f"{model}@{endpoint}" for model in [*named, *served]):
                html += _entry(target, short_name(target), "A remote server", target in chosen)
            html += markup.warnings([problem] if problem else [])
        return html

    def _ways(self, target: Target) -> str:
        check = self._site.engine.models.check(target.model)
        automatic = (target.device, target.precision) == (AUTO, AUTO)
        reason = next((option.reason for option in check.options if option.reason), "The fastest that loses little")
        html = _entry(str(Target(target.model)), "Automatic", reason, automatic)
        missing: dict[str, str] = {}
        installable: dict[str, None] = {}
        for option in sorted(check.options, key=lambda option: option.target not in check.stored):
            device, precision = option.target.device, option.target.precision
            name = placement_name(device, precision if option.budget_bytes else AUTO)
            if option.install:
                installable[placement_name(device)] = None
            elif option.problem:
                missing[name] = f"{name}: {option.problem}"
            else:
                chosen = (device, precision) == (target.device, target.precision)
                html += _entry(str(Target(target.model, device, precision)), name, self._state(check, option), chosen)
        html += "".join(markup.link(f"Install {name}, under Models", link("Models")) for name in installable)
        return html + markup.folded("What is unavailable, and why", list(missing.values()))

    def _served(self, endpoint: str) -> tuple[list[str], str]:
        try:
            return self._site.engine.remote_models(endpoint), ""
        except TokenpaceError as error:
            log.info("An endpoint's models could not be listed", exc_info=True)
            return [], f"The models of {endpoint} could not be listed. {error}"


class OfferPicker(Picker):
    """On a public server: one of the operator's targets."""

    def __init__(self, site: Site, opened: list[Any], start: Target | None, label: str, remote: bool) -> None:
        self._offers = offers = site.served
        self._names = [offer.name for offer in offers.named if remote or not offer.target.remote]
        first = next((name for name in self._names if Target.parse(name) == start), self._names[0])
        super().__init__(site, opened, first, label, searchable=False)

    def show(self, target: Target) -> dict[Any, Any]:
        try:
            return {self._text: self._offers.find(str(target)).name}
        except InputError:
            log.info("A stored target is no longer offered", exc_info=True)
            return {}

    def _parse(self, text: str | None) -> Target:
        if not text:
            raise InputError("Choose a model.")
        return Target.parse(text)

    def _describe(self, target: Target) -> str:
        offer = self._offers.find(str(target))
        if not offer.ready:  # the notice above the tabs says how far it is
            return self._face(escape(short_name(offer.name)), markup.note("Not ready"))
        resolved = self._site.redact(self._offers.resolve(offer.name))
        return self._runs_as(resolved, _REMOTE.format(target.device) if target.remote else "Runs on this server")

    def _menu(self, text: str) -> str:
        entries = [_entry(name, short_name(name), name, name == text) for name in self._names]
        return _section("This server offers", "".join(entries))


def target_picker(
    site: Site, opened: list[Any], start: Target | None = None, label: str = "Model", remote: bool = True
) -> Picker:
    if site.public:
        return OfferPicker(site, opened, start, label, remote)
    return TargetPicker(site, opened, start, label, remote)


def _section(title: str, entries: str) -> str:
    return f"<section><h3>{escape(title)}</h3>{entries}</section>"


def _entry(target: str, name: str, about: str, chosen: bool, stay: bool = False) -> str:
    """With `stay`, the menu stays open for the next choice."""
    flags = f'aria-current="{str(chosen).lower()}"{" data-stay" if stay else ""}'
    text = f"<b>{escape(name)}</b><small>{escape(about)}</small>"
    return f'<button type="button" data-target="{escape(target)}" {flags}>{text}</button>'
