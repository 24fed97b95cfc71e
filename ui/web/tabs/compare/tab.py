"""The Compare tab."""

from collections.abc import Callable

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.studies.compare.records import ComparisonRequest, ComparisonResult
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.plots import as_plot, race_figure
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.compare.board import EMPTY, Board, racers, render_ballot, render_figures, render_ranking
from tokenpace.ui.web.tabs.compare.form import CompareForm
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, Updates, in_browser, on, only_logged
from tokenpace.ui.web.widgets.composer import Composer
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.page_tab import PageTab
from tokenpace.ui.web.widgets.studies import StudyView

_WRITING = "Replies are being written. Wait for them, or press Stop all."
# Scrolls the turn that has just begun into view, with room below it for the replies.
_REVEAL = """() => setTimeout(() => {
  const top = document.getElementById("tp-writing").getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) scrollBy(0, top - innerHeight / 4);
}, 300)"""


class CompareTab(StudyView):
    kind = "compare"

    def __init__(self, site: Site, tab: PageTab) -> None:
        self._form = form = CompareForm(site, [tab.select])
        with gr.Row(elem_classes="tp-toolbar", elem_id="tp-compare-options"):
            form.lay_out_options()
            new = gr.Button("New comparison", size="sm")
        with gr.Column(elem_classes="tp-main"):
            with gr.Column(elem_id="tp-board"):
                with gr.Row(elem_id="tp-heads"):
                    form.lay_out_headers()
                self._turns = markup.panel(markup.waiting("Opening"), elem_id="tp-compared")
                super().__init__(site, tab, "tp-writing")
            with gr.Column(elem_id="tp-ask"):
                self._ballot = markup.panel(elem_id="tp-ballot")
                self._problem.render()
                self._box = Composer(site, "Message to all", "One message for every column", "Compare", "Stop all")
        Inspector(site, tab.page, self._turns)
        self._results = markup.panel(elem_id="tp-comparison")
        self._race = gr.Plot(label="Race", show_label=False, container=False, visible=False, elem_id="tp-race")
        form.lay_out_shared()
        ranking, box = markup.panel(elem_id="tp-ranking"), self._box

        self._connect(form.inputs, [self._turns, self._ballot, self._results, self._race, box.stop])
        sent = self._on(box.triggers, self._send, [*form.inputs, *box.inputs], [box.attached])
        in_browser(sent.then, _REVEAL)
        self._on(self._turns.action, self._retry, form.inputs)
        self._on(new.click, self._start_afresh)
        on(site, box.stop.click, self._stop_replies, [self.current])
        for event in (tab.select, self._on(self._ballot.action, self._vote).then):
            on(site, event, lambda call: render_ranking(call.engine.ranking(), site.palette), errors=ranking)
        changes = [self._turns.change, form.count.change, *(column.picker.changed for column in form.columns)]
        box.count_with(self._next_requests, [self.current, *form.inputs], changes)
        for column in form.columns:  # a comparison loads its targets
            column.picker.redraw_on(self._ended.then)

    def _draw(self, study: Study[ComparisonResult] | None, call: Call) -> Updates:
        running = bool(study and not study.done)
        board = Board(study.latest, self._site.palette) if study and study.latest else None
        ended = board if board and not running else None
        racing = racers(ended) if ended else []
        return {
            self._turns: board.written(running) if board else EMPTY,
            self._ballot: render_ballot(ended) if ended else "",
            self._results: render_figures(ended, call.engine) if ended else "",
            self._race: gr.update(value=as_plot(race_figure(racing)) if racing else None, visible=bool(racing)),
            self._box.stop: gr.update(visible=running),
        }

    def _live(self, study: Study[ComparisonResult]) -> Callable[[], str]:
        assert study.latest  # a turn is published before it begins
        return Board(study.latest, self._site.palette).live(study)

    def _reopens(self, study: Study[ComparisonResult]) -> bool:
        """Only a comparison that is running, or waits for its vote, is opened unasked."""
        return not study.done or bool(study.latest and study.latest.hidden)

    def _fresh_form(self) -> Updates:
        return self._form.defaults()

    def _send(self, call: Call) -> Updates:
        study = self._study(call)
        if study and not study.done:
            return self._show(study, call) | self._refusal(InputError(_WRITING))
        question = self._box.read(call)
        if not (question.content.strip() or question.images or question.files):
            raise InputError("Type a message first.")
        earlier, form = study and study.latest, self._form_values(call)
        if study and earlier and earlier.blind == earlier.hidden == call[self._form.blind]:
            request = self._form.read(call, question, earlier, len(earlier.turns))
            if earlier.hidden and _contenders(request) != _contenders(study.request):
                raise InputError("The columns have changed since this blind round began. Vote, or start a new one.")
            study = call.engine.studies.resume(study.id, request, form=form)
        else:
            request = self._form.read(call, question, ComparisonResult(), 0)
            if request.blind:
                self._check_distinct(request)
            study = call.engine.studies.start(request, form=form)
        return self._show(study, call) | self._box.taken(call)

    def _check_distinct(self, request: ComparisonRequest) -> None:
        """A public ranking does not show visitors' own settings, so it cannot tell two sets of them apart."""
        public = self._site.public
        if len({(target, bool(variant) if public else variant) for target, variant in _contenders(request)}) == 1:
            raise InputError("The ranking cannot tell these columns apart, so a vote would not count. Change a model.")

    def _next_requests(self, call: Call, message: Message) -> list[Request]:
        study = self._study(call)
        earlier = (study and study.latest) or ComparisonResult()
        return list(self._form.read(call, message, earlier, len(earlier.turns)).requests)

    def _retry(self, call: Call) -> Updates:
        study, turn = call.engine.studies.open(str(call[self.current])), int(call.event.turn)
        if not study.done or not (earlier := study.latest) or turn != len(earlier.turns) - 1:
            return self._show(study, call)  # another window has gone on with it
        request = self._form.read(call, earlier.turns[-1].question, earlier, turn, int(call.event.column))
        request = request.model_copy(update={"blind": earlier.blind})
        return self._show(call.engine.studies.resume(study.id, request, form=self._form_values(call)), call)

    def _vote(self, call: Call) -> Updates:
        choice = str(call.event.choice)
        return self._show(call.engine.vote(call[self.current], int(choice) if choice.isdecimal() else choice), call)

    def _stop_replies(self, call: Call) -> None:
        with only_logged("A comparison could not be looked up"):  # one that runs here is stopped without the database
            if study := self._study(call):
                study.cancel()

    def _start_afresh(self, call: Call) -> Updates:
        self._stop_replies(call)
        return self._show(None, call)


def _contenders(request: ComparisonRequest) -> list[tuple[str, str]]:
    return [(column.target, request.variant(index)) for index, column in enumerate(request.requests)]
