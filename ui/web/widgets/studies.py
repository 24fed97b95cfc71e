"""The base classes with which a tab starts, shows, cancels, resumes and reopens a study."""

import json
import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr
import htpy as h
from markupsafe import Markup
from pydantic import BaseModel

from tokenpace.engine.core.errors import Incomplete, InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.studies.evaluate.records import EvalReport
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.draw import table_html, to_fragment
from tokenpace.ui.report.files import report_of
from tokenpace.ui.report.model import Report
from tokenpace.ui.web.downloads import download_link
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, Call, Updates, on
from tokenpace.ui.web.widgets.page_tab import PageTab, accepts, chat_link, link, named_fields
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm
from tokenpace.ui.web.widgets.transcript import STARTING

log = logging.getLogger(__name__)
# Drawing the page takes CPU time from the model, so a timed study pauses for it before each step.
DRAWING_PAUSE_S = 0.3
KIND_WORDS = {"compare": "Comparison", "batch": "Batch", "bench": "Benchmark", "evaluate": "Evaluation"}
KIND_WORDS |= {"quality": "Quality loss", "advice": "Advice", "tune": "Tuning"}
STATE_WORDS = {"waiting": "Waiting.", "running": "Running.", "done": "", "cancelled": "Stopped.", "failed": "Failed."}
STATE_WORDS |= {"interrupted": "Interrupted when Tokenpace ended."}
PAGE_ROWS = 25
_TABS = {"compare": "Compare", "batch": "Batch"}
DOUBLE_CLICK_S = 1.0
_ANIMATED = ("download", "convert", "load")  # at any other stage, an animation would take CPU time from the model


def study_link(status: StudyStatus) -> str:
    return link(_TABS.get(status.kind, "Evaluate"), status.id)


class StudyView(ABC):
    """Shows one study of a kind, with its status. A subclass lays out the rest, and then calls `_connect`."""

    kind: ClassVar[str]

    def __init__(self, site: Site, tab: PageTab, status_id: str) -> None:
        """Lays out the status. The subclass renders `_problem`, the panel for errors, where that belongs."""
        self._site, self._address = site, tab.address
        self._labels: Mapping[str, str] = {}
        self.current = markup.hidden_box("Study", kept=False)
        """This holds the id of the study that is shown."""
        self._problem = markup.panel(elem_id=f"tp-{self.kind}-problem", elem_classes="tp-problem", render=False)
        self._status = markup.panel(elem_id=status_id)

    @abstractmethod
    def _draw(self, study: Study[Any] | None, call: Call) -> Updates:
        """Draws a study's result, or that there is no study."""

    @abstractmethod
    def _live(self, study: Study[Any]) -> Callable[[], str]:
        """Returns the function that draws the status of a running study, many times a second."""

    def _milestone(self, study: Study[Any]) -> object:
        """Returns a value that marks a running study's stage. When it changes, the whole view is drawn again."""
        return None

    def _reopens(self, study: Study[Any]) -> bool:
        """Says whether the latest study is shown when the URL names none."""
        return True

    def _fresh_form(self) -> Updates:
        """Fills the form on a first visit that has no study to reopen."""
        return {}

    def _connect(self, form: Iterable[Any], outputs: Iterable[Any], reveal: Updates | None = None) -> None:
        """Attaches the listeners. The `form` is stored with a study, and `reveal` shows this view when linked to."""
        self._fields, self._reveal = named_fields(form), reveal or {}
        self._outputs = [self._address, self.current, self._problem, self._status, *outputs]
        everything = [*self._outputs, *self._fields.values(), *self._reveal]
        # The address is also an input, or Gradio would replace the value that its script set with the old one.
        on(self._site, self._address.opened, self._open, [self._address], everything, mode=EVERY)
        self._ended = self._on(self._status.ended, lambda call: self._redrawn(self._study(call), call), mode=EVERY)
        self._on(self._status.action, self._cancel_or_resume, mode=EVERY)

    def _on(self, events: Any, handler: Any, inputs: Any = (), outputs: Any = (), mode: str | None = None) -> Any:
        """Attaches a handler that can read the shown study and draw another."""
        inputs, outputs = [self.current, *inputs], [*self._outputs, *outputs]
        return on(self._site, events, handler, inputs, outputs, errors=self._problem, labels=self._labels, mode=mode)

    def _study(self, call: Call) -> Study[Any] | None:
        """Returns the study that the page shows, unless it has been deleted."""
        try:
            study = call.engine.studies.open(call[self.current]) if call[self.current] else None
        except InputError:
            log.info("The shown study is gone", exc_info=True)
            return None
        return study if study and study.kind == self.kind else None

    def _form_values(self, call: Call) -> dict[str, Any]:
        return {name: call[control] for name, control in self._fields.items()}

    def _show(self, study: Study[Any] | None, call: Call) -> Updates:
        """Draws a study, or the empty view, and puts the study's id in the URL."""
        return self._redrawn(study, call) | {self._address: study.id if study else ""}

    def _refusal(self, error: TokenpaceError, labels: Mapping[str, str] | None = None) -> Updates:
        return {self._problem: markup.error(error, labels or self._labels)}

    def _redrawn(self, study: Study[Any] | None, call: Call) -> Updates:
        # The status comes first: a study that ends while it is drawn is then drawn again.
        status = self._render_status(study) if study else ""
        shown = {self.current: study.id if study else "", self._problem: "", self._status: status}
        try:
            return shown | self._draw(study, call)
        except TokenpaceError as error:
            return shown | self._refusal(error)

    def _open(self, call: Call) -> Updates:
        studies, item = call.engine.studies, call[self._address]
        try:
            if item and studies.status(item).kind == self.kind:
                return self._reveal | self._reopened(studies.open(item), call)
            latest = studies.latest(self.kind)
        except TokenpaceError as error:
            return self._redrawn(None, call) | self._refusal(error)
        if not (latest and self._reopens(latest)):
            return self._redrawn(None, call) | ({} if call.event.reloaded or item else self._fresh_form())
        if item:  # the URL names a study of another view in this tab
            return self._redrawn(latest, call)
        # Views that share a tab leave the URL alone, or they would overwrite each other's.
        return self._reopened(latest, call) | ({} if self._reveal else {self._address: latest.id})

    def _reopened(self, study: Study[Any], call: Call) -> Updates:
        """Draws a study with the form that started it, unless a reload has restored a newer form."""
        stored = {} if call.event.reloaded else study.form or {}
        form = {self._fields[name]: value for name, value in stored.items() if name in self._fields}
        accepted = {control: value for control, value in form.items() if accepts(control, value)}
        return accepted | self._redrawn(study, call)

    def _cancel_or_resume(self, call: Call) -> Updates | None:
        if (study := self._study(call)) is None:
            return self._show(None, call) | self._refusal(InputError("That result has been deleted."))
        if call.event.action == "cancel":
            study.cancel()
            return None  # the status's `ended` event redraws the view
        if call.event.action == "look" and call.event.seen == study.status.updated_at.isoformat():
            return None
        if call.event.action == "resume" and study.status.resumable:  # otherwise another tab has resumed it
            study = call.engine.studies.resume(study.id)
        return self._redrawn(study, call)

    def _render_status(self, study: Study[Any]) -> str:
        status = study.status
        if not status.ended:
            seen = self._milestone(study)
            return self._site.live.open(self._live(study), lambda: not study.done and self._milestone(study) == seen)
        # head/studies.js clicks this when the window regains the focus, in case another window changed the study.
        look = h.button(hidden=True, data_action="look", data_seen=status.updated_at.isoformat())
        failure = status.failure if status.failure and status.failure.code != Incomplete.code else None
        resume = markup.button("Try again" if status.failure else "Resume", "resume")
        line = h.div(".tp-study-status")[resume, markup.note(f"{STATE_WORDS[status.state]} {status.outcome}")]
        return markup.join(
            look,
            markup.warnings([status.unsaved]),
            markup.error(failure, self._labels) if failure else None,  # an incomplete result says why itself
            line if status.resumable else None,
        )


class Pager:
    """One page of a study's rows under one filter, and the bar of buttons that lead to the others.

    Each button carries its filter and its page, so the server keeps no state. A running study shows its last rows.
    """

    def __init__(self, study: Study[Any], filters: Mapping[str, Mapping[str, Any]], event: gr.EventData | None) -> None:
        """`filters` has the arguments for `study.items`, by label. `event` is from the button that was pressed."""
        counts = {label: study.items.count(**chosen) for label, chosen in filters.items()}
        shown = event.shown if event and event.shown in list(counts) else next(iter(counts))
        last = max(counts[shown] - 1, 0) // PAGE_ROWS
        page = min(int(event.page[:9]), last) if event and isinstance(event.page, str) and event.page.isdecimal() else 0
        offset = page * PAGE_ROWS if study.done else max(counts[shown] - PAGE_ROWS, 0)
        self.rows = study.items.page(offset, PAGE_ROWS, **filters[shown])

        def turn(label: str, to_page: int) -> h.Node:
            return markup.button(label, "page", shown=shown, page=to_page)

        chosen = [
            markup.button(f"{label} ({rows:,})", "page", pressed=label == shown, shown=label, page=0)
            for label, rows in counts.items()
        ]
        turns = [
            page > 0 and [turn("First", 0), turn("Previous", page - 1)],
            last > 0 and h.span(".tp-note")[f"Page {page + 1:,} of {last + 1:,}"],
            page < last and [turn("Next", page + 1), turn("Last", last)],
        ]
        has_choice = study.done and (last or len(counts) > 1)
        self.bar = h.div(".tp-pager")[markup.actions(chosen), markup.actions(turns)] if has_choice else None


class StudyPage(StudyView):
    """The frame of Batch and of each part of Evaluate: a study's report in the middle, and its form beside it.

    A subclass lays out the form, and makes a request of its fields. The report is found by the `kind`.
    """

    title: ClassVar[str]
    question: ClassVar[str]
    """What a person wants to know, in at most 25 characters, so that two fit side by side on a phone."""
    explanation: ClassVar[str]
    """How the study answers the question. It is shown until there is a result."""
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
        for picker in self._form.pickers:  # a study loads its targets, and may measure their memory
            picker.redraw_on(self._ended.then)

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
        """Returns the links that go below the verdict."""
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
        """Explains what the page is for or, if a study ended with nothing, links to the last one with a result."""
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
            so_far = study.latest is not None and self._so_far(study)
            return markup.join(line, markup.warnings([status.unsaved]), so_far)

        return draw


class _Clicks:
    """Recognises the second half of a double click, which can reach the server before the first is answered."""

    def __init__(self) -> None:
        self._handled_until: dict[str, float] = {}
        self._lock = threading.Lock()

    @contextmanager
    def handling(self, click: str) -> Iterator[bool]:
        """Yields False for a duplicate of a click that is being handled, or that has just succeeded."""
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
    """Shows Python that calls the target. It has an evaluation's winning prompt, unless a saved task holds that."""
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
