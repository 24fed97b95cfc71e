"""The Evaluate tab: a switch between its parts, each of which is one kind of study."""

from typing import Any

import gradio as gr

from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.evaluate.advisor import AdvisorPart
from tokenpace.ui.web.tabs.evaluate.bench import BenchPart
from tokenpace.ui.web.tabs.evaluate.part import Part
from tokenpace.ui.web.tabs.evaluate.quality import QualityPart
from tokenpace.ui.web.tabs.evaluate.task import TaskPart
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values

PARTS: tuple[type[Part], ...] = (TaskPart, QualityPart, BenchPart, AdvisorPart)


class EvaluateTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        offered = [part for part in PARTS if part.is_offered(site)]
        titles = [part.title for part in offered]
        self._switch = gr.Radio(titles, value=titles[0], label="Part", container=False, elem_id="tp-parts")
        self._parts = [part(site, tab, self._switch) for part in offered]
        frames, shown = [part.frame for part in self._parts], [part.view.current for part in self._parts]
        self._switch.change(self._show_part, self._switch, frames, trigger_mode="always_last", **QUIET)
        self._switch.input(self._address, {self._switch, *shown}, address_of(tab), trigger_mode="always_last", **QUIET)

    def _show_part(self, title: str) -> list[Any]:
        return [gr.update(visible=part.title == title) for part in self._parts]

    def _address(self, values: Values) -> str:
        return next((values[part.view.current] for part in self._parts if part.title == values[self._switch]), "")
