"""The one way in which a tab starts, shows, cancels and resumes a study."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gradio as gr
import htpy as h
from pydantic import BaseModel

from tokenpace.engine.core.errors import Incomplete, InputError, TokenpaceError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.site import Site, Updates, Values
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of, link
from tokenpace.ui.web.widgets.kept_forms import UNKEPT, choices_of, named_fields
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET

log = logging.getLogger(__name__)
# Drawing takes the model's processor, so a timed study pauses for it before each step.
DRAWING_PAUSE_S = 0.3
KIND_WORDS = {"compare": "Comparison", "batch": "Batch", "bench": "Benchmark", "evaluate": "Evaluation"}
KIND_WORDS |= {"quality": "Quality loss", "advice": "Advice", "tune": "Tuning"}
STATE_WORDS = {"waiting": "Waiting.", "running": "Running.", "done": "", "cancelled": "Stopped.", "failed": "Failed."}
STATE_WORDS |= {"interrupted": "Interrupted when Tokenpace ended."}
STILL_RUNNING = "This one is still running. Wait for it to end, or stop it."
PAGE_ROWS = 25
DOUBLE_CLICK_S = 1.0
_TABS = {"compare": "Compare", "batch": "Batch"}
_ANIMATED = ("download", "convert", "load")


def study_link(status: StudyStatus) -> str:
    return link(_TABS.get(status.kind, "Evaluate"), status.id)


class StudyView:
    """Lays out a line for errors and one for the status. The tab draws the result, and calls `connect`."""

    def __init__(
        self,
        site: Site,
        tab: gr.Tab,
        kinds: Sequence[str],
        labels: Mapping[str, str] | None = None,
        elem_id: str | None = None,
        problem: gr.HTML | None = None,
    ) -> None:
        """`labels` are for `markup.error`. `problem` is a panel for errors, if the tab has laid one out."""
        self._site, self._tab, self._kinds, self._labels = site, tab, kinds, labels
        self._address = address_of(tab)
        self.current = gr.Textbox(label="Study", container=False, elem_classes=["tp-hidden", UNKEPT])
        """The id of the study that is shown. The browser holds it, so that it outlives the server."""
        self.problem = problem or markup.panel(elem_id=elem_id and f"{elem_id}-problem")
        self.status = markup.live_panel(elem_id=elem_id)

    def connect(
        self,
        form: Iterable[Any],
        outputs: Iterable[Any],
        show: Callable[[Study[Any] | None, gr.Request], Updates],
        live: Callable[[Study[Any]], Callable[[], str]] | None = None,
        redraw: Callable[[Study[Any]], object] = lambda study: None,
        reveal: Updates | None = None,
        *,
        progress: bool = True,
        reopens: Callable[[Study[Any]], bool] = lambda study: True,
        fresh: Callable[[gr.Request], Updates] = lambda visitor: {},
    ) -> None:
        """`form` is stored with a study, and `show` draws one into `outputs`.

        While it runs, `live` draws under the progress, or without `progress` in its place, and `show` is called again
        whenever `redraw` gives something else. `reveal` brings the view into sight when an address leads to it.
        An address without an id shows the latest study if that `reopens`, and else fills the form with `fresh`.
        """
        self._form, self._show, self._live, self._redraw = list(form), show, live, redraw
        self._reveal, self._progress, self._reopens, self._fresh = reveal or {}, progress, reopens, fresh
        self._fields = named_fields(self._form)
        self.outputs = list(dict.fromkeys([self._address, self.current, self.problem, self.status, *outputs]))
        everything = list(dict.fromkeys([*self.outputs, *self._fields.values(), *self._reveal]))
        # As an input, the address keeps the value that its script gave it. Gradio would else put the old one back.
        self.opened = self._address.opened(self._open, self._address, everything, **FOLLOW_UP)
        self.ended = self.status.ended(self._catch_up, self.current, self.outputs, **FOLLOW_UP)
        self.status.action(self._act, self.current, self.outputs, **FOLLOW_UP)

    def start_on(
        self,
        triggers: Sequence[Any],
        read: Callable[[Values, gr.Request], BaseModel],
        inputs: Iterable[Any],
        labels_for: Callable[[Values], Mapping[str, str]],
    ) -> Any:
        """Has the triggers start the study that `read` makes of the form and of `inputs`, such as uploads."""
        controls, clicks = [self.current, *self._form, *inputs], _Clicks()

        def start(values: Values, visitor: gr.Request) -> Updates:
            click = f"{visitor.session_hash} {[values[control] for control in controls]}"
            try:
                with clicks.handling(click) as is_first:
                    if not is_first:
                        return gr.skip()
                    if (shown := self.study(values, visitor)) and not shown.done:
                        return self.updates(shown, visitor) | self.refusal(InputError(STILL_RUNNING))
                    studies, request = self._site.engine_for(visitor).studies, read(values, visitor)
                    return self.updates(studies.start(request, form=self.form_of(values), keep_files=True), visitor)
            except TokenpaceError as error:
                return self.refusal(error, labels_for(values))

        return gr.on(triggers, start, set(controls), self.outputs, **QUIET)

    def study(self, shown: Values | str, visitor: gr.Request) -> Study[Any] | None:
        """Returns the study that the page shows, unless it has been deleted."""
        study_id = shown[self.current] if isinstance(shown, Mapping) else shown
        try:
            study = self._site.engine_for(visitor).studies.open(study_id) if study_id else None
        except InputError:
            log.info("The shown study is gone", exc_info=True)
            return None
        return study if study and study.kind in self._kinds else None

    def form_of(self, values: Values) -> dict[str, Any]:
        return {name: values[control] for name, control in self._fields.items()}

    def updates(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        """Shows a study, or none, and puts it in the address."""
        return self._drawn(study, visitor) | {self._address: study.id if study else ""}

    def refusal(self, error: TokenpaceError, labels: Mapping[str, str] | None = None) -> Updates:
        """Shows an error, and keeps the last result and what was typed."""
        log.info("A study was refused", exc_info=error)
        return {self.problem: markup.error(error, labels or self._labels)}

    def _drawn(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        # The status comes first: a study that ends while it is drawn is then drawn again.
        status = self._render_status(study) if study else ""
        shown = {self.current: study.id if study else "", self.problem: "", self.status: status}
        try:
            return shown | self._show(study, visitor)
        except TokenpaceError as error:
            return shown | self.refusal(error)

    def _open(self, item: str, visitor: gr.Request, event: gr.EventData) -> Any:
        studies = self._site.engine_for(visitor).studies
        try:
            if item and studies.status(item).kind in self._kinds:
                study = studies.open(item)
                return self._reveal | self._reopened(study, visitor, event.reloaded)
            latest = [studies.open(status.id) for status in studies.list(self._kinds, limit=1)]
        except TokenpaceError as error:
            return self._drawn(None, visitor) | self.refusal(error)
        if not (latest and self._reopens(latest[0])):
            return self._drawn(None, visitor) | ({} if event.reloaded or item else self._fresh(visitor))
        if item:  # it is that of another view in this tab
            return self._drawn(latest[0], visitor)
        # Views that share a tab would contend for its address.
        return self._reopened(latest[0], visitor, event.reloaded) | (
            {} if self._reveal else {self._address: latest[0].id}
        )

    def _reopened(self, study: Study[Any], visitor: gr.Request, keep_form: bool) -> Updates:
        stored = {} if keep_form else study.form or {}
        known = {self._fields[name]: value for name, value in stored.items() if name in self._fields}
        return {control: value for control, value in known.items() if _takes(control, value)} | self._drawn(
            study, visitor
        )

    def _catch_up(self, study_id: str, visitor: gr.Request) -> Any:
        try:
            return self._drawn(self.study(study_id, visitor), visitor)
        except TokenpaceError as error:
            return self.refusal(error)

    def _act(self, study_id: str, visitor: gr.Request, event: gr.EventData) -> Any:
        try:
            if (study := self.study(study_id, visitor)) is None:
                return self.updates(None, visitor) | self.refusal(InputError("That result has been deleted."))
            if event.action == "cancel":
                study.cancel()
                return gr.skip()  # its end draws it
            if event.action == "resume" and study.status.resumable:  # else another tab has done so
                study = self._site.engine_for(visitor).studies.resume(study.id)
            elif event.action == "look" and event.seen == study.status.updated_at.isoformat():
                return gr.skip()
        except TokenpaceError as error:
            return self.refusal(error)
        return self._drawn(study, visitor)

    def _render_status(self, study: Study[Any]) -> str:
        status = study.status
        if not status.ended:
            seen, draw = self._redraw(study), self._live(study) if self._live else str
            return self._site.live.open(
                lambda: f"{_render_progress(study.status) if self._progress else ''}{draw()}",
                lambda: not study.done and self._redraw(study) == seen,
            )
        # head/studies.js presses this when the window comes back into use: another may have gone on meanwhile.
        look = h.button(hidden=True, data_action="look", data_seen=status.updated_at.isoformat())
        failure = status.failure if status.failure and status.failure.code != Incomplete.code else None
        resume = markup.button("Try again" if status.failure else "Resume", "resume")
        line = h.div(".tp-study-status")[resume, markup.note(f"{STATE_WORDS[status.state]} {status.outcome}")]
        return markup.join(
            look,
            markup.warnings(filter(None, [status.unsaved])),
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

        def button(text: str, to_filter: str, to_page: int, pressed: str | None = None) -> h.Node:
            where = {"data-action": "page", "data-shown": to_filter, "data-page": str(to_page)}
            return h.button(".tp-action", where, type="button", aria_pressed=pressed)[text]

        chosen = [button(f"{label} ({n:,})", label, 0, str(label == shown).lower()) for label, n in counts.items()]
        turns = [
            [button("First", shown, 0), button("Previous", shown, page - 1)] if page else None,
            h.span(".tp-note")[f"Page {page + 1:,} of {last + 1:,}"] if last else None,
            [button("Next", shown, page + 1), button("Last", shown, last)] if page < last else None,
        ]
        has_choice = study.done and (last or len(counts) > 1)
        self.bar = h.div(".tp-pager")[markup.actions(chosen), markup.actions(turns)] if has_choice else None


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


def _render_progress(status: StudyStatus) -> str:
    progress = status.progress or Progress("wait", "Starting")
    still = progress.fraction is None and progress.stage not in _ANIMATED  # an animation takes the model's processor
    bar = markup.progress(progress.message, 0 if still else progress.fraction)
    line = h.div(".tp-study-status")[markup.button("Cancel", "cancel"), bar]
    return markup.join(line, markup.warnings(filter(None, [status.unsaved])))


def _takes(control: Any, value: Any) -> bool:
    """Says whether a control can show a stored value, which a list may have stopped offering."""
    offered = choices_of(control)
    return offered is None or all(one in offered for one in (value if isinstance(value, list) else [value]))
