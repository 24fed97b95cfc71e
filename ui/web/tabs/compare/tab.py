"""The Compare tab: its controls, and the comparison that they ask for."""

import json
from collections.abc import Callable
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.placement import Option
from tokenpace.engine.studies.compare import records
from tokenpace.engine.studies.compare.records import MAX_COLUMNS, MIN_COLUMNS, ComparisonRequest, ComparisonResult
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.plots import as_plot, race_figure
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.compare.board import EMPTY, Board, racers, render_ballot, render_figures, render_ranking
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, Updates, in_browser, on, only_logged
from tokenpace.ui.web.widgets.composer import Composer
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.page_tab import PageTab
from tokenpace.ui.web.widgets.picker import is_local, target_picker
from tokenpace.ui.web.widgets.settings import PromptControls, SamplingControls
from tokenpace.ui.web.widgets.studies import StudyView
from tokenpace.ui.wording.common import LETTERS

PAUSE_S = 1.0  # before the first column, so that drawing the page does not slow it
_WRITING = "Replies are being written. Wait for them, or press Stop all."
# Scrolls the turn that has just begun into view, with room below it for the replies.
_REVEAL = """() => setTimeout(() => {
  const top = document.getElementById("tp-writing").getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) scrollBy(0, top - innerHeight / 4);
}, 300)"""


class ColumnControls:
    """A column's header: its target, and its own system prompt and settings."""

    def __init__(self, site: Site, tab: PageTab, index: int, start: Target) -> None:
        letter, visible = LETTERS[index], index < MIN_COLUMNS
        with gr.Column(min_width=0, visible=visible, elem_classes="tp-head", elem_id=f"tp-setup-{letter}") as self.box:
            self.picker = target_picker(site, [tab.select], start, f"Model {letter}")
            with gr.Accordion("Own prompt and settings", open=False) as fold:
                self.system = gr.Textbox(label="Own system prompt", placeholder="Empty: the shared one", lines=2)
                self.own = gr.Checkbox(label="Own sampling settings", elem_classes="tp-own")
                self.sampling = SamplingControls(site, [fold.expand], self.picker)
        self.inputs = [*self.picker.inputs, self.system, self.own, *self.sampling.inputs]

    def read(self, call: Call, shared: dict[str, Any], messages: list[Message]) -> tuple[Request, str]:
        """Returns the column's request, and a description of the settings that are its own."""
        own, variant = dict[str, Any](), []
        if call[self.own]:
            own["settings"] = self.sampling.read(call)
            chosen = own["settings"].model_dump(exclude_defaults=True)
            variant.append(", ".join(f"{name} {value}" for name, value in chosen.items()) or "model defaults")
        if (system := call[self.system] or "").strip():
            own["system"] = system
            variant.append(f"system prompt {json.dumps(system, ensure_ascii=False)}")
        request = Request(target=self.picker.read(call), messages=messages, **shared | own)
        return request, ", ".join(variant)[: records.VARIANT_LENGTH]


class CompareTab(StudyView):
    kind = "compare"

    def __init__(self, site: Site, tab: PageTab) -> None:
        with gr.Row(elem_classes="tp-toolbar", elem_id="tp-compare-options"):
            counts = [(f"{count} columns", count) for count in range(MIN_COLUMNS, MAX_COLUMNS + 1)]
            self._count = gr.Radio(counts, value=MIN_COLUMNS, label="Columns", elem_id="tp-count", container=False)
            self._blind = gr.Checkbox(label="Blind vote", elem_id="tp-blind", container=False)
            self._together = gr.Checkbox(label="Run together", container=False)
            self._new = gr.Button("New comparison", size="sm")
        with gr.Column(elem_classes="tp-main"):
            with gr.Column(elem_id="tp-board"):
                with gr.Row(elem_id="tp-heads"):
                    self._columns = [ColumnControls(site, tab, *each) for each in enumerate(_named_targets(site))]
                self._turns = markup.panel(markup.waiting("Opening"), elem_id="tp-compared")
                super().__init__(site, tab, "tp-writing")
            with gr.Column(elem_id="tp-ask"):
                self._ballot = markup.panel(elem_id="tp-ballot")
                self._problem.render()
                self._box = Composer(site, "Message to all", "Ask every column", "Compare", "Stop all")
        Inspector(site, tab.page, self._turns)
        self._results = markup.panel(elem_id="tp-comparison")
        self._race = gr.Plot(label="Race", show_label=False, container=False, visible=False, elem_id="tp-race")
        with gr.Accordion("Shared prompt and sampling", open=False) as fold, gr.Row():
            with gr.Column():
                self._raw = gr.Checkbox(label="Raw mode", info="Continue the text, with no template or system prompt")
                self._prompting = PromptControls(site, [fold.expand])
            with gr.Column():
                self._sampling = SamplingControls(site, [fold.expand])
        self._ranking = markup.panel(elem_id="tp-ranking")
        self._listen(site, tab)

    def _listen(self, site: Site, tab: PageTab) -> None:
        box, columns = self._box, self._columns
        # The order matters: a stored form tells controls with the same label apart by their position.
        form = [self._count, self._blind, self._together, self._raw, *self._prompting.inputs, *self._sampling.inputs]
        form += [control for column in columns for control in column.inputs]
        self._connect(form, [self._turns, self._ballot, self._results, self._race, box.stop])
        sent = self._on(box.triggers, self._send, [*form, *box.inputs], [box.attached])
        in_browser(sent.then, _REVEAL)
        self._on(self._turns.action, self._retry, form)
        self._on(self._new.click, self._start_afresh)
        on(site, box.stop.click, self._stop_replies, [self.current])
        for event in (tab.select, self._on(self._ballot.action, self._vote).then):
            on(site, event, lambda call: render_ranking(call.engine.ranking(), site.palette), errors=self._ranking)
        changes = [self._turns.change, self._count.change, *(column.picker.changed for column in columns)]
        box.count_with(self._next_requests, [self.current, *form], changes)
        on(site, self._count.change, self._show_columns, [self._count], [column.box for column in columns])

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
        """Only a comparison that is running, or waits for its vote, is reopened automatically."""
        return not study.done or bool(study.latest and study.latest.hidden)

    def _fresh_form(self) -> Updates:
        pairs = zip(self._columns, default_targets(self._site), strict=True)
        return {box: value for column, target in pairs for box, value in column.picker.show(target).items()}

    def _show_columns(self, call: Call) -> list[Any]:
        return [gr.update(visible=index < call[self._count]) for index in range(MAX_COLUMNS)]

    def _request(
        self, call: Call, question: Message, earlier: ComparisonResult, turn: int, only: int | None = None
    ) -> ComparisonRequest:
        shared = self._prompting.read(call) | {"settings": self._sampling.read(call)}
        if call[self._raw]:
            shared |= {"raw": True, "system": None, "template": None}
        read = [
            column.read(call, shared, [*earlier.conversation(index, turn), question])
            for index, column in enumerate(self._columns[: call[self._count]])
        ]
        return ComparisonRequest(
            requests=[request for request, _ in read],
            variants=[variant for _, variant in read],
            together=call[self._together],
            blind=call[self._blind],
            pause_s=PAUSE_S,
            turn=turn,
            only=only,
        )

    def _send(self, call: Call) -> Updates:
        study = self._study(call)
        if study and not study.done:
            return self._show(study, call) | self._refusal(InputError(_WRITING))
        question = self._box.read(call)
        if not (question.content.strip() or question.images or question.files):
            raise InputError("Type a message first.")
        earlier, form = study and study.latest, self._form_values(call)
        # A comparison goes on unless its names have been revealed, or Blind vote has been switched since.
        if study and earlier and earlier.blind == earlier.hidden == call[self._blind]:
            request = self._request(call, question, earlier, len(earlier.turns))
            if earlier.hidden and _contenders(request) != _contenders(study.request):
                raise InputError("The columns have changed since this blind round began. Vote, or start a new one.")
            study = call.engine.studies.resume(study.id, request, form=form)
        else:
            request = self._request(call, question, ComparisonResult(), 0)
            if request.blind:
                self._check_distinct(request)
            study = call.engine.studies.start(request, form=form)
        return self._show(study, call) | self._box.taken(call)

    def _check_distinct(self, request: ComparisonRequest) -> None:
        """Refuses a blind round whose columns are all alike. In public mode, two variants of a target are alike."""
        public = self._site.public
        if len({(target, bool(variant) if public else variant) for target, variant in _contenders(request)}) == 1:
            raise InputError("The ranking cannot tell these columns apart, so a vote would not count. Change a model.")

    def _next_requests(self, call: Call, message: Message) -> list[Request]:
        study = self._study(call)
        earlier = (study and study.latest) or ComparisonResult()
        return list(self._request(call, message, earlier, len(earlier.turns)).requests)

    def _retry(self, call: Call) -> Updates:
        study, turn = call.engine.studies.open(str(call[self.current])), int(call.event.turn)
        if not study.done or not (earlier := study.latest) or turn != len(earlier.turns) - 1:
            return self._show(study, call)  # another window has continued the comparison
        request = self._request(call, earlier.turns[-1].question, earlier, turn, int(call.event.column))
        request = request.model_copy(update={"blind": earlier.blind})
        return self._show(call.engine.studies.resume(study.id, request, form=self._form_values(call)), call)

    def _vote(self, call: Call) -> Updates:
        choice = str(call.event.choice)
        return self._show(call.engine.vote(call[self.current], int(choice) if choice.isdecimal() else choice), call)

    def _stop_replies(self, call: Call) -> None:
        with only_logged("A comparison could not be looked up"):  # cancelling a local study needs no database
            if study := self._study(call):
                study.cancel()

    def _start_afresh(self, call: Call) -> Updates:
        self._stop_replies(call)
        return self._show(None, call)


def _contenders(request: ComparisonRequest) -> list[tuple[str, str]]:
    return [(column.target, request.variant(index)) for index, column in enumerate(request.requests)]


def _named_targets(site: Site) -> list[Target]:
    """Returns a target for each column from those that the server was started with, without looking any model up."""
    return ((site.targets or [site.default_target]) * MAX_COLUMNS)[:MAX_COLUMNS]


def default_targets(site: Site) -> list[Target]:
    """Returns a target for each column on a first visit."""
    with only_logged("The default targets could not be looked up"):
        if not site.public and (found := _targets_at_hand(site)):
            return (found * MAX_COLUMNS)[:MAX_COLUMNS]
    return _named_targets(site)


def _targets_at_hand(site: Site) -> list[Target]:
    """Returns the named targets, then those that are ready to load, then those that need no conversion."""
    models, named = site.engine.models, site.targets
    is_ready: dict[Option, bool] = {}
    if first := next(filter(is_local, [*named, site.default_target]), None):
        check = models.check(first.model)
        chosen = check.choose(first.device, first.precision)
        named = [chosen.target if target == first else target for target in named]
        is_ready = {option: option.target in check.stored for option in (chosen, *check.options)}
    stored = [option for model in models.known() for option, ready in models.ready(model).items() if ready]
    stored.sort(key=lambda option: option.memory_bytes or 0)
    is_ready |= {option: True for option in stored if not models.is_encoder(option.target.model)}
    usable = [option for option, ready in is_ready.items() if not option.problem and (ready or not option.converts)]
    # Someone made each conversion on purpose, so converted targets are the likeliest to be wanted.
    usable.sort(key=lambda option: (not is_ready[option], not option.converts))
    return list(dict.fromkeys([*named, *(option.target for option in usable)]))
