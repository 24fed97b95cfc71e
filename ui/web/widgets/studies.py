"""The one way in which a tab starts, shows, cancels and resumes a study."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gradio as gr
from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of, link
from tokenpace.ui.web.widgets.kept_forms import UNKEPT, choices_of, named_fields
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.picker import Values

log = logging.getLogger(__name__)
Updates = dict[Any, Any]
# Drawing takes the model's processor, so a timed study pauses for it before each step.
DRAWING_PAUSE_S = 0.3
KIND_WORDS = {"compare": "Comparison", "batch": "Batch", "bench": "Benchmark", "evaluate": "Evaluation"}
KIND_WORDS |= {"quality": "Quality loss", "advice": "Advice"}
STATE_WORDS = {"waiting": "Waiting.", "running": "Running.", "done": "", "cancelled": "Stopped.", "failed": "Failed."}
STATE_WORDS |= {"interrupted": "Interrupted when Tokenpace ended."}
STILL_RUNNING = "This one is still running. Wait for it to end, or stop it."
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
        """The id of the one that is shown. The browser holds it, so that it outlives the server."""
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
        inputs: Iterable[Any] = (),
        keep_files: bool = False,
    ) -> Any:
        def start(values: Values, visitor: gr.Request) -> Updates:
            try:
                if (shown := self.study(values, visitor)) and not shown.done:
                    return self.updates(shown, visitor) | self.refusal(InputError(STILL_RUNNING))
                studies, request = self._site.engine_for(visitor).studies, read(values, visitor)
                study = studies.start(request, form=self.form_of(values), keep_files=keep_files)
            except TokenpaceError as error:
                return self.refusal(error)
            return self.updates(study, visitor)

        return gr.on(triggers, start, {self.current, *self._form, *inputs}, self.outputs, **QUIET)

    def study(self, shown: Values | str, visitor: gr.Request) -> Study[Any] | None:
        """The one that the page shows, unless it has been deleted."""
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

    def refusal(self, error: TokenpaceError) -> Updates:
        """Keeps the last result and what was typed."""
        log.info("A study was refused", exc_info=error)
        return {self.problem: markup.error(error, self._labels)}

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
                lambda: (_render_progress(study.status) if self._progress else "") + draw(),
                lambda: not study.done and self._redraw(study) == seen,
            )
        # head/studies.js presses this when the window comes back into use: another may have gone on meanwhile.
        look = f'<button hidden data-action="look" data-seen="{status.updated_at.isoformat()}"></button>'
        html = look + markup.warnings(filter(None, [status.unsaved]))
        if status.failure:
            html += markup.error(status.failure, self._labels)
        if status.resumable:
            resume = markup.button("Try again" if status.failure else "Resume", "resume")
            html += _status_line(markup.note(f"{STATE_WORDS[status.state]} {status.outcome}"), resume)
        return html


def _render_progress(status: StudyStatus) -> str:
    progress = status.progress or Progress("wait", "Starting")
    still = progress.fraction is None and progress.stage not in _ANIMATED  # an animation takes the model's processor
    line = _status_line(
        markup.progress(progress.message, 0 if still else progress.fraction), markup.button("Cancel", "cancel")
    )
    return line + markup.warnings(filter(None, [status.unsaved]))


def _status_line(text: str, button: str) -> str:
    return f'<div class="tp-study-status">{button}{text}</div>'


def _takes(control: Any, value: Any) -> bool:
    offered = choices_of(control)
    return offered is None or all(one in offered for one in (value if isinstance(value, list) else [value]))
