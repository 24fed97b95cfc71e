"""The frame that Batch and each part of Evaluate share: a study's report in the middle, and its form beside it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import gradio as gr
import htpy as h
from markupsafe import Markup
from pydantic import BaseModel

from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.draw import table_html, to_fragment
from tokenpace.ui.report.files import report_of
from tokenpace.ui.report.model import Report
from tokenpace.ui.web.downloads import download_link
from tokenpace.ui.web.site import Site, Updates, Values
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of, chat_link
from tokenpace.ui.web.widgets.program import program_fold
from tokenpace.ui.web.widgets.studies import StudyView, study_link
from tokenpace.ui.web.widgets.study_fields import FileBox


class StudyPage(ABC):
    """A subclass lays out its form and reads it into a request. Its report is found by its `kind`."""

    kind: ClassVar[str]
    title: ClassVar[str]
    question: ClassVar[str]
    """What a person wants to know, in at most 25 characters, so that two fit side by side on a phone."""
    explanation: ClassVar[str]
    """How the study answers that. It is shown until there is a result."""
    start_label: ClassVar[str]
    labels: ClassVar[Mapping[str, str]]
    """The form's label for each field of the request."""
    downloads: ClassVar[Mapping[str, str]] = {"html": "Download the report", "json": "Results as JSON"}

    def __init__(self, site: Site, tab: gr.Tab, switch: gr.Radio | None = None) -> None:
        """`switch` chooses among the pages that share a tab, by their titles."""
        self._site, self._opened = site, [tab.select, address_of(tab).select]
        self._form: list[Any] = []
        """The controls whose values are stored with a study."""
        self._file: FileBox | None = None
        with gr.Row(visible=switch is None or switch.value == self.title, elem_classes="tp-study") as self.frame:
            main = gr.Column(elem_classes=["tp-main", "tp-outcome"])
            side = gr.Column(elem_classes=["tp-side", "tp-form"])
        with side:
            with gr.Row(elem_classes="tp-run"):
                start = gr.Button(self.start_label, variant="primary")
                gr.Button("Change the form", elem_classes="tp-unfold-form")  # for phones: see head/studies.js
            problem = markup.panel(elem_id=f"tp-{self.kind}-problem", elem_classes="tp-problem")
            self._lay_out_form()
        with main:
            self.view = StudyView(site, tab, (self.kind,), self.labels, f"tp-{self.kind}-status", problem)
            self._result = markup.panel(markup.waiting("Looking for your last result"), elem_id=f"tp-{self.kind}")
            self._panels = self._lay_out_panels()
        self._uploads: list[Any] = self._file.uploads if self._file else []
        outputs = [self._result, *self._panels, *self._uploads]
        reveal = {switch: self.title} if switch else None
        self.view.connect(self._form, outputs, self._show, self._live, self._milestone, reveal)
        self.started = self.view.start_on([start.click], self._read, self._uploads, self._labels_for)

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        return True

    @abstractmethod
    def _lay_out_form(self) -> None:
        """Adds the form's controls, and sets `_form`, and `_file` if it takes one."""

    @abstractmethod
    def _read(self, values: Values, visitor: gr.Request) -> BaseModel: ...

    def _lay_out_panels(self) -> list[gr.HTML]:
        """Adds panels below the report. `_fill_panels` draws them, and those that it leaves out are emptied."""
        return []

    def _fill_panels(self, study: Study[Any], visitor: gr.Request) -> Updates:
        """Draws the panels for a study that has a result, which may still be growing."""
        return {}

    def _labels_for(self, values: Values) -> Mapping[str, str]:
        """Returns the labels for an error in this form. A subclass redirects those of controls that are hidden."""
        return self.labels

    def _milestone(self, study: Study[Any]) -> object:
        """The panels of a running study are drawn again whenever this changes."""
        return None

    def _so_far(self, report: Report) -> Markup:
        """Draws the part of a running study's report that is shown live."""
        tables = [replace(table, notes=()) for table in report.tables[:1] if table.rows]
        return markup.join([table_html(table, self._site.palette) for table in tables])

    def _actions(self, study: Study[Any], report: Report, visitor: gr.Request) -> list[h.Node]:
        """Returns the links that stand below the verdict."""
        links = [action_link("Open in Chat", chat_link(report.target))] if report.target else []
        links += [download(label, study, what) for what, label in self.downloads.items()]
        return [*links, program_fold(self._site, report.target, study.latest, visitor) if report.target else None]

    def _own_file(self, values: Values, visitor: gr.Request) -> Any:
        return self._file.read(values, self.view.study(values, visitor), visitor) if self._file else None

    def _show(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        updates: Updates = dict.fromkeys([self._result, *self._panels], "")
        updates |= self._file.show(study, visitor) if self._file else {}
        if study and study.latest is not None:
            if study.done:
                report = report_of(study, self._site.palette)
                actions = markup.actions(self._actions(study, report, visitor))
                updates[self._result] = to_fragment(report, self._site.palette, self.labels, actions)
            return updates | self._fill_panels(study, visitor)
        return updates if study and not study.done else updates | {self._result: self._without_result(study, visitor)}

    def _without_result(self, study: Study[Any] | None, visitor: gr.Request) -> Markup:
        """A study that ended with nothing leads back to the last one that has a result."""
        earlier = self._site.engine_for(visitor).studies.list((self.kind,), limit=10) if study else []
        if last := next((status for status in earlier if status.state == "done"), None):
            return markup.join(h.p[markup.link(f"Back to the last result: {last.title}", study_link(last))])
        return markup.empty(self.question, self.explanation)

    def _live(self, study: Study[Any]) -> Any:
        return lambda: "" if study.latest is None else self._so_far(report_of(study, self._site.palette))


def action_link(label: str, href: str) -> h.Node:
    return h.a(".tp-action", href=href)[label]


def download(label: str, study: Study[Any], what: str) -> h.Node:
    return h.a(".tp-action", href=download_link(study.id, what), download=True)[label]
