"""The Evaluate tab. A person chooses their question, and each question is one kind of study."""

import gradio as gr

from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.evaluate.measurements import AdvisorPart, BenchPart, QualityPart
from tokenpace.ui.web.tabs.evaluate.task import TaskPart, TunePart
from tokenpace.ui.web.widgets.calls import LATEST, Call, Updates, on
from tokenpace.ui.web.widgets.page_tab import PageTab
from tokenpace.ui.web.widgets.studies import StudyPage

PARTS: tuple[type[StudyPage], ...] = (TaskPart, TunePart, AdvisorPart, BenchPart, QualityPart)
"""In the order that a user needs them: choose or tune a model, find how to run it, then measure it in detail."""


class EvaluateTab:
    def __init__(self, site: Site, tab: PageTab) -> None:
        offered = [part for part in PARTS if part.is_offered(site)]
        questions = [(f"{part.question}\n{part.title}", part.title) for part in offered]
        switch = gr.Radio(questions, value=offered[0].title, label="Part", container=False, elem_id="tp-parts")
        parts = [part(site, tab, switch) for part in offered]

        def show_part(call: Call) -> Updates:
            return {part.frame: gr.update(visible=part.title == call[switch]) for part in parts}

        def shown_study(call: Call) -> str:
            return next((call[part.current] for part in parts if part.title == call[switch]), "")

        on(site, switch.change, show_part, [switch], [part.frame for part in parts])
        on(site, switch.input, shown_study, [switch, *(part.current for part in parts)], [tab.address], mode=LATEST)
