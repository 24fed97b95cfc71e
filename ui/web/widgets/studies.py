"""The one way in which a tab shows, cancels, resumes and reopens a study."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import Incomplete, InputError, TokenpaceError
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, Call, Updates, on
from tokenpace.ui.web.widgets.page_tab import PageTab, choices_of, link, named_fields

log = logging.getLogger(__name__)
# Drawing takes the model's processor, so a timed study pauses for it before each step.
DRAWING_PAUSE_S = 0.3
KIND_WORDS = {"compare": "Comparison", "batch": "Batch", "bench": "Benchmark", "evaluate": "Evaluation"}
KIND_WORDS |= {"quality": "Quality loss", "advice": "Advice", "tune": "Tuning"}
STATE_WORDS = {"waiting": "Waiting.", "running": "Running.", "done": "", "cancelled": "Stopped.", "failed": "Failed."}
STATE_WORDS |= {"interrupted": "Interrupted when Tokenpace ended."}
PAGE_ROWS = 25
_TABS = {"compare": "Compare", "batch": "Batch"}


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
        """A running study is drawn again in full whenever this changes."""
        return None

    def _reopens(self, study: Study[Any]) -> bool:
        """Says whether the latest study is shown when the address names none."""
        return True

    def _fresh_form(self) -> Updates:
        """Fills the form on a first visit that has no study to reopen."""
        return {}

    def _connect(self, form: Iterable[Any], outputs: Iterable[Any], reveal: Updates | None = None) -> None:
        """The `form` is stored with a study. `reveal` brings this view into sight when an address leads to it."""
        self._fields, self._reveal = named_fields(form), reveal or {}
        self._outputs = [self._address, self.current, self._problem, self._status, *outputs]
        everything = [*self._outputs, *self._fields.values(), *self._reveal]
        # As an input, the address keeps the value that its script gave it. Gradio would else put the old one back.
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
        """Draws a study, or none, and puts it in the address."""
        return self._redrawn(study, call) | {self._address: study.id if study else ""}

    def _refusal(self, error: TokenpaceError, labels: Mapping[str, str] | None = None) -> Updates:
        log.info("A study was refused", exc_info=error)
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
        if item:  # it is that of another view in this tab
            return self._redrawn(latest, call)
        # Views that share a tab would contend for its address.
        return self._reopened(latest, call) | ({} if self._reveal else {self._address: latest.id})

    def _reopened(self, study: Study[Any], call: Call) -> Updates:
        """Draws a study with the form that started it, unless a reload has restored a newer form."""
        stored = {} if call.event.reloaded else study.form or {}
        form = {self._fields[name]: value for name, value in stored.items() if name in self._fields}
        form = {control: value for control, value in form.items() if _takes(control, value)}
        return form | self._redrawn(study, call)

    def _cancel_or_resume(self, call: Call) -> Updates | None:
        if (study := self._study(call)) is None:
            return self._show(None, call) | self._refusal(InputError("That result has been deleted."))
        if call.event.action == "cancel":
            study.cancel()
            return None  # its end draws it
        if call.event.action == "look" and call.event.seen == study.status.updated_at.isoformat():
            return None
        if call.event.action == "resume" and study.status.resumable:  # else another tab has done so
            study = call.engine.studies.resume(study.id)
        return self._redrawn(study, call)

    def _render_status(self, study: Study[Any]) -> str:
        status = study.status
        if not status.ended:
            seen = self._milestone(study)
            return self._site.live.open(self._live(study), lambda: not study.done and self._milestone(study) == seen)
        # head/studies.js presses this when the window comes back into use: another may have gone on meanwhile.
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

    Each button carries its filter and its page, so the server remembers nothing. A running study shows its last rows.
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


def _takes(control: Any, value: Any) -> bool:
    """Says whether a control can show a stored value, which a list may have stopped offering."""
    offered = choices_of(control)
    return offered is None or all(one in offered for one in (value if isinstance(value, list) else [value]))
