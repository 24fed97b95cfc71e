"""The frame that Batch and each part of Evaluate share: a study's report in the middle, and its form beside it."""

import json
import math
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr
import htpy as h
from markupsafe import Markup
from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.evaluate.records import EvalReport
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.draw import table_html, to_fragment
from tokenpace.ui.report.files import report_of
from tokenpace.ui.report.model import Report
from tokenpace.ui.web.downloads import download_link
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, Updates
from tokenpace.ui.web.widgets.page_tab import PageTab, chat_link
from tokenpace.ui.web.widgets.studies import StudyView, study_link
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm
from tokenpace.ui.web.widgets.transcript import STARTING

DOUBLE_CLICK_S = 1.0
_ANIMATED = ("download", "convert", "load")  # at any other stage, an animation would take the model's processor


class StudyPage(StudyView):
    """A subclass lays out its form and makes a request of that form's fields. Its report is found by its `kind`."""

    title: ClassVar[str]
    question: ClassVar[str]
    """What a person wants to know, in at most 25 characters, so that two fit side by side on a phone."""
    explanation: ClassVar[str]
    """How the study answers that. It is shown until there is a result."""
    start_label: ClassVar[str]
    downloads: ClassVar[Mapping[str, str]] = {"html": "Download the report", "json": "Results as JSON"}

    def __init__(self, site: Site, tab: PageTab, switch: gr.Radio | None = None) -> None:
        """`switch` chooses among the pages that share a tab, by their titles."""
        self._form, self._clicks = StudyForm(site, tab.shown, self._study), _Clicks()
        with gr.Row(visible=switch is None or switch.value == self.title, elem_classes="tp-study") as self.frame:
            with gr.Column(elem_classes=["tp-main", "tp-outcome"]) as main:
                super().__init__(site, tab, f"tp-{self.kind}-status")
                self._result = markup.panel(markup.waiting("Looking for your last result"), elem_id=f"tp-{self.kind}")
            with gr.Column(elem_classes=["tp-side", "tp-form"]):
                with gr.Row(elem_classes="tp-run"):
                    start = gr.Button(self.start_label, variant="primary")
                    gr.Button("Change the form", elem_classes="tp-unfold-form")  # for phones: see head/studies.js
                self._problem.render()
                self._lay_out_form(self._form)
        self._labels = self._form.labels
        with main:
            self._panels = [self._result, *self._lay_out_panels()]
        outputs = [*self._panels, self._form.own_file.again] if self._form.own_file else self._panels
        self._connect(self._form.inputs, outputs, {switch: self.title} if switch else None)
        self._on([start.click], self._start, self._form.inputs)

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        return True

    @abstractmethod
    def _lay_out_form(self, form: StudyForm) -> None: ...

    @abstractmethod
    def _request(self, fields: Fields, call: Call) -> BaseModel: ...

    def _lay_out_panels(self) -> list[gr.HTML]:
        """Adds panels below the report. `_fill_panels` draws them, and those that it leaves out are emptied."""
        return []

    def _fill_panels(self, study: Study[Any], call: Call) -> Updates:
        """Draws the panels for a study that has a result, which may still be growing."""
        return {}

    def _so_far(self, study: Study[Any]) -> h.Node:
        """Draws the part of a running study's report that is shown live."""
        first = report_of(study, self._site.palette).tables[:1]
        return [table_html(replace(table, notes=()), self._site.palette) for table in first if table.rows]

    def _actions(self, study: Study[Any], report: Report, call: Call) -> list[h.Node]:
        """Returns the links that stand below the verdict."""
        links: list[h.Node] = [download(label, study, what) for what, label in self.downloads.items()]
        if not (target := report.target):
            return links
        return [markup.link_button("Open in Chat", chat_link(target)), *links, _program(target, study.latest, call)]

    def _start(self, call: Call) -> Updates | None:
        try:
            with self._clicks.handling(f"{call.page_id} {list(call.values.values())}") as is_first:
                if not is_first:
                    return None
                if (shown := self._study(call)) and not shown.done:
                    still_running = InputError("This one is still running. Wait for it to end, or stop it.")
                    return self._show(shown, call) | self._refusal(still_running)
                request = self._request(self._form.read(call), call)
                study = call.engine.studies.start(request, form=self._form_values(call), keep_files=True)
                return self._show(study, call)
        except TokenpaceError as error:
            return self._refusal(error, self._form.labels_in_sight(call))

    def _draw(self, study: Study[Any] | None, call: Call) -> Updates:
        updates: Updates = dict.fromkeys(self._panels, "")
        if self._form.own_file:
            updates |= self._form.own_file.offer_again(study, call)
        if study and study.latest is not None:
            if study.done:
                report = report_of(study, self._site.palette)
                actions = markup.actions(self._actions(study, report, call))
                updates[self._result] = to_fragment(report, self._site.palette, self._labels, actions)
            return updates | self._fill_panels(study, call)
        return updates if study and not study.done else updates | {self._result: self._without_result(study, call)}

    def _without_result(self, study: Study[Any] | None, call: Call) -> Markup:
        """A study that ended with nothing leads back to the last one that has a result."""
        earlier = call.engine.studies.list((self.kind,), limit=10) if study else []
        if last := next((status for status in earlier if status.state == "done"), None):
            return markup.join(h.p[markup.link(f"Back to the last result: {last.title}", study_link(last))])
        return markup.empty(self.question, self.explanation)

    def _live(self, study: Study[Any]) -> Any:
        def draw() -> str:
            status = study.status
            progress = status.progress or STARTING
            fraction = progress.fraction if progress.stage in _ANIMATED else progress.fraction or 0
            bar = markup.progress(progress.message, fraction)
            line = h.div(".tp-study-status")[markup.button("Cancel", "cancel"), bar]
            return markup.join(
                line, markup.warnings([status.unsaved]), study.latest is not None and self._so_far(study)
            )

        return draw


class _Clicks:
    """Recognises the second half of a double click, which can reach the server before the first is answered."""

    def __init__(self) -> None:
        self._handled_until: dict[str, float] = {}
        self._lock = threading.Lock()

    @contextmanager
    def handling(self, click: str) -> Iterator[bool]:
        """Yields False for a click that equals one which is being handled, or has just been handled with success."""
        with self._lock:
            self._handled_until = {other: end for other, end in self._handled_until.items() if end > time.monotonic()}
            is_first = click not in self._handled_until
            self._handled_until.setdefault(click, math.inf)
        end = 0.0
        try:
            yield is_first
            end = time.monotonic() + DOUBLE_CLICK_S
        finally:
            if is_first:
                with self._lock:
                    self._handled_until[click] = end


def download(label: str, study: Study[Any], what: str) -> Markup:
    return markup.link_button(label, download_link(study.id, what), download=True)


def _program(target: str, result: Any, call: Call) -> h.Node:
    """Shows Python that calls the target, with an evaluation's own prompt if the target does not hold that."""
    parsed, prompt, system = Target.recorded(target), "your text", None
    if parsed.task is None and isinstance(result, EvalReport) and result.featured is not None:
        prompt, system = result.rows[result.featured].variant or prompt, result.system
    # The API has neither a study's unsaved tasks nor endpoints that the operator did not name.
    if not call.site.public and (parsed.remote or Path(parsed.task or "").is_absolute()):
        program = _with_engine(target, prompt, system)
    else:
        address = call.request.headers.get("origin") or str(call.request.base_url).rstrip("/")
        program = _with_openai(f"{address}/v1", call.site.served.public_name(target), prompt, system)
    listing = h.div(".tp-listing")[markup.button("Copy", "copy-code"), h.pre[h.code[program]]]
    return markup.fold("Use it from a program", listing)


def _with_openai(url: str, model: str, prompt: str, system: str | None) -> str:
    turns = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
    return (
        "from openai import OpenAI\n\n"
        f'client = OpenAI(base_url={_literal(url)}, api_key="the server\'s key, if it has one")\n'
        f"messages = {_literal(turns)}\n"
        f"reply = client.chat.completions.create(model={_literal(model)}, messages=messages, temperature=0)\n"
        "choice = reply.choices[0]\n"
        f"print(choice.message.content{', choice.confidence' if Target.recorded(model).task else ''})"
    )


def _with_engine(target: str, prompt: str, system: str | None) -> str:
    given = {"target": target, "system": system, "prompt": prompt}
    fields = ", ".join(f"{name}={_literal(text)}" for name, text in given.items() if text)
    return (
        "from tokenpace import Engine, Request, Settings\n\n"
        "with Engine() as engine:\n"
        f"    print(engine.generate(Request({fields}, settings=Settings(temperature=0))).text)"
    )


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
