"""The picker of a public server: one list, of the operator's targets."""

from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.hosting.menu import Menu
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import TargetPicker, Values
from tokenpace.ui.wording import common as wording


class OfferPicker:
    def __init__(self, menu: Menu, opened: list[Any], start: Target | None, label: str, remote: bool) -> None:
        self._menu = menu
        names = [offer.name for offer in menu.offers if remote or not offer.target.remote]
        short = wording.short_names(
            {name for name in names if "@" in name}
        )  # on a phone, the end is what tells them apart
        self._list = gr.Dropdown(
            [(short.get(name, name), name) for name in names],
            value=next((name for name in names if Target.parse(name) == start), names[0]),
            label=label,
            info="One of those that this server offers",
            filterable=False,
            elem_classes="tp-picker",
        )
        self.note = markup.panel()
        self.inputs = [self._list]
        gr.on([*opened, self._list.change], self.explain, self.inputs, self.note, trigger_mode="always_last", **QUIET)

    def read(self, values: Values) -> Target:
        if not values[self._list]:
            raise InputError("Choose a model.")
        return Target.parse(values[self._list])

    def show(self, target: Target) -> dict[Any, Any]:
        try:
            return {self._list: self._menu.find(str(target)).name}
        except InputError:  # it is no longer offered
            return {}

    def explain(self, name: str) -> str:
        try:
            target = self._menu.resolve(name or "")
        except TokenpaceError:  # the notice above the tabs says how far it is
            return ""
        if target.remote:
            return markup.note(f"Runs as a request to {target.device} · timings include the network")
        return markup.note(f"Runs as {target.device}/{target.precision}")


def target_picker(
    site: Site, opened: list[Any], start: Target | None = None, label: str = "Model", remote: bool = True
) -> TargetPicker | OfferPicker:
    if site.policy:
        return OfferPicker(site.policy.menu, opened, start, label, remote)
    return TargetPicker(site, opened, start, label, remote)
