"""The Evaluate tab. A person chooses their question, and each question is one kind of study."""

from typing import Any

import gradio as gr

from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.tabs.evaluate.advisor import AdvisorPart
from tokenpace.ui.web.tabs.evaluate.bench import BenchPart
from tokenpace.ui.web.tabs.evaluate.quality import QualityPart
from tokenpace.ui.web.tabs.evaluate.task import TaskPart
from tokenpace.ui.web.tabs.evaluate.tune import TunePart
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.markup import LATEST
from tokenpace.ui.web.widgets.study_page import StudyPage

PARTS: tuple[type[StudyPage], ...] = (TaskPart, TunePart, AdvisorPart, BenchPart, QualityPart)
"""In the order of a journey: find a model that does the task or teach one, then how to run it, then look closer."""


class EvaluateTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        offered = [part for part in PARTS if part.is_offered(site)]
        questions = [(f"{part.question}\n{part.title}", part.title) for part in offered]
        self._switch = gr.Radio(questions, value=offered[0].title, label="Part", container=False, elem_id="tp-parts")
        self._parts = [part(site, tab, self._switch) for part in offered]
        frames, shown = [part.frame for part in self._parts], [part.view.current for part in self._parts]
        self._switch.change(self._show_part, self._switch, frames, **LATEST)
        self._switch.input(self._address, {self._switch, *shown}, address_of(tab), **LATEST)

    def _show_part(self, title: str) -> list[Any]:
        return [gr.update(visible=part.title == title) for part in self._parts]

    def _address(self, values: Values) -> str:
        return next((values[part.view.current] for part in self._parts if part.title == values[self._switch]), "")
