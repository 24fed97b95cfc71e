"""The Compare tab."""

import logging
from collections.abc import Callable

import gradio as gr

from tokenpace.engine.core.errors import InputError, StorageError, TokenpaceError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.studies.compare.records import ComparisonRequest, ComparisonResult
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.plots.runs import as_plot, race_figure
from tokenpace.ui.web.site import Site, Updates, Values
from tokenpace.ui.web.tabs.compare.board import EMPTY, Board, racers, render_ballot, render_figures, render_ranking
from tokenpace.ui.web.tabs.compare.form import CompareForm
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.composer import Composer
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.studies import StudyView

log = logging.getLogger(__name__)
_WRITING = "Replies are being written. Wait for them, or press Stop all."
# Scrolls the turn that has just begun into view, with room below it for the replies.
_REVEAL = """() => setTimeout(() => {
  const top = document.getElementById("tp-writing").getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) scrollBy(0, top - innerHeight / 4);
}, 300)"""


class CompareTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site, self._form = site, CompareForm(site, [tab.select])
        with gr.Row(elem_classes="tp-toolbar", elem_id="tp-compare-options"):
            self._form.lay_out_options()
            new = gr.Button("New comparison", size="sm")
        with gr.Column(elem_classes="tp-main"):
            with gr.Column(elem_id="tp-board"):
                with gr.Row(elem_id="tp-heads"):
                    self._form.lay_out_headers()
                self._turns = markup.panel(markup.waiting("Opening"), elem_id="tp-compared")
                problem = markup.panel(elem_id="tp-compare-problem", render=False)
                self._view = StudyView(site, tab, ["compare"], elem_id="tp-writing", problem=problem)
            with gr.Column(elem_id="tp-ask"):
                self._ballot = markup.panel(elem_id="tp-ballot")
                problem.render()
                self._box = box = Composer(
                    site, "Message to all", "One message for every column", "Compare", "Stop all"
                )
        Inspector(site, page, [self._turns])
        self._results = markup.panel(elem_id="tp-comparison")
        self._race = gr.Plot(label="Race", show_label=False, container=False, visible=False, elem_id="tp-race")
        self._form.lay_out_shared()
        self._ranking = markup.panel(elem_id="tp-ranking")

        view = self._view
        view.connect(
            self._form.inputs,
            [self._turns, self._ballot, self._results, self._race, box.stop],
            self._show,
            live=self._live,
            progress=False,
            reopens=lambda study: not study.done or bool(study.latest and study.latest.hidden),
            fresh=lambda visitor: self._form.defaults(),
        )
        inputs = {view.current, *self._form.inputs}
        sent = gr.on(box.triggers, self._send, {*inputs, *box.inputs}, [*view.outputs, box.attached], **QUIET)
        sent.then(None, js=_REVEAL, **QUIET)
        box.count_with(self._next_requests, list(inputs), [self._turns.change, *self._form.changes])
        self._form.describe_targets_after(view.ended)
        self._turns.action(self._retry, inputs, view.outputs, **QUIET)
        voted = self._ballot.action(self._vote, view.current, view.outputs, **QUIET)
        box.stop.click(self._stop_replies, view.current, **QUIET)
        new.click(self._start_afresh, view.current, view.outputs, **QUIET)
        for trigger in (tab.select, voted.then):
            trigger(self._rank, None, self._ranking, **QUIET)

    def _show(self, study: Study[ComparisonResult] | None, visitor: gr.Request) -> Updates:
        palette, running = self._site.palette, bool(study and not study.done)
        board = Board(study.latest, palette) if study and study.latest else None
        ended = board if board and not running else None
        racing = racers(ended) if ended else []
        return {
            self._turns: board.written(running) if board else EMPTY,
            self._ballot: render_ballot(ended) if ended else "",
            self._results: render_figures(ended, self._site.engine_for(visitor)) if ended else "",
            self._race: gr.update(value=as_plot(race_figure(racing)) if racing else None, visible=bool(racing)),
            self._box.stop: gr.update(visible=running),
        }

    def _live(self, study: Study[ComparisonResult]) -> Callable[[], str]:
        assert study.latest  # a turn is published before it begins
        return Board(study.latest, self._site.palette).live(study)

    def _send(self, values: Values, visitor: gr.Request) -> Updates:
        view, studies = self._view, self._site.engine_for(visitor).studies
        try:
            study = view.study(values, visitor)
            if study and not study.done:
                return view.updates(study, visitor) | view.refusal(InputError(_WRITING))
            question = self._box.read(values)
            if not (question.content.strip() or question.images or question.files):
                raise InputError("Type a message first.")
            earlier, form = study and study.latest, view.form_of(values)
            if study and earlier and earlier.blind == earlier.hidden == values[self._form.blind]:
                request = self._form.read(values, question, earlier, len(earlier.turns))
                if earlier.hidden and _contenders(request) != _contenders(study.request):
                    raise InputError("The columns have changed since this blind round began. Vote, or start a new one.")
                study = studies.resume(study.id, request, form=form)
            else:
                request = self._form.read(values, question, ComparisonResult(), 0)
                if request.blind:
                    self._check_distinct(request)
                study = studies.start(request, form=form)
        except TokenpaceError as error:
            return view.refusal(error)
        return view.updates(study, visitor) | self._box.taken(values)

    def _check_distinct(self, request: ComparisonRequest) -> None:
        """A public ranking does not show visitors' own settings, so it cannot tell two sets of them apart."""
        public = self._site.public
        if len({(target, bool(variant) if public else variant) for target, variant in _contenders(request)}) == 1:
            raise InputError("The ranking cannot tell these columns apart, so a vote would not count. Change a model.")

    def _next_requests(self, values: Values, visitor: gr.Request, message: Message) -> list[Request]:
        study = self._view.study(values, visitor)
        earlier = (study and study.latest) or ComparisonResult()
        return list(self._form.read(values, message, earlier, len(earlier.turns)).requests)

    def _retry(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Updates:
        view, studies = self._view, self._site.engine_for(visitor).studies
        try:
            study = studies.open(str(values[view.current]))
            if not study.done or not (earlier := study.latest) or int(event.turn) != len(earlier.turns) - 1:
                return view.updates(study, visitor)  # another window has gone on with it
            question = earlier.turns[-1].question
            request = self._form.read(values, question, earlier, int(event.turn), int(event.column))
            request = request.model_copy(update={"blind": earlier.blind})
            return view.updates(studies.resume(study.id, request, form=view.form_of(values)), visitor)
        except TokenpaceError as error:
            return view.refusal(error)

    def _vote(self, study_id: str, visitor: gr.Request, event: gr.EventData) -> Updates:
        view, choice = self._view, str(event.choice)
        try:
            study = self._site.engine_for(visitor).vote(study_id, int(choice) if choice.isdecimal() else choice)
        except TokenpaceError as error:
            return view.refusal(error)
        return view.updates(study, visitor)

    def _stop_replies(self, study_id: str, visitor: gr.Request) -> None:
        try:
            if study := self._view.study(study_id, visitor):
                study.cancel()
        except StorageError:  # one that runs here needs no database to be stopped
            log.info("A comparison could not be looked up", exc_info=True)

    def _start_afresh(self, study_id: str, visitor: gr.Request) -> Updates:
        self._stop_replies(study_id, visitor)
        return self._view.updates(None, visitor)

    def _rank(self, visitor: gr.Request) -> str:
        try:
            return render_ranking(self._site.engine_for(visitor).ranking(), self._site.palette)
        except StorageError as error:
            log.info("The votes could not be read", exc_info=True)
            return markup.error(error)


def _contenders(request: ComparisonRequest) -> list[tuple[str, str]]:
    return [(column.target, request.variant(index)) for index, column in enumerate(request.requests)]
