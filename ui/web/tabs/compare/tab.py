"""The Compare tab."""

from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, Target
from tokenpace.engine.history.conversations import ChatSetup
from tokenpace.engine.studies.compare.comparison import MAX_COLUMNS, MIN_COLUMNS
from tokenpace.ui.web.plots.runs import race_figure
from tokenpace.ui.web.recent import Recent
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.compare import view as compare_view
from tokenpace.ui.web.tabs.compare.session import Column, CompareSession
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.offer_picker import target_picker
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls
from tokenpace.ui.wording.common import LETTERS

Updates = dict[Any, Any]


class _ColumnControls:
    def __init__(self, site: Site, opened: list[Any], index: int, start: Target) -> None:
        letter = LETTERS[index]
        with gr.Column(
            min_width=340, visible=index < MIN_COLUMNS, elem_classes="tp-main", elem_id=f"tp-setup-{letter}"
        ) as self.box:
            self.picker = target_picker(site, opened, start, f"Model {letter}")
            with gr.Accordion(f"Own settings for {letter}", open=False):
                self.own = gr.Checkbox(label=f"Use these for {letter}", info="Instead of the shared sampling settings")
                self.sampling = SamplingControls(site, opened, DEFAULT_MAX_TOKENS)
        self.inputs = [*self.picker.inputs, self.own, *self.sampling.inputs]


class CompareTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._sessions = Recent[CompareSession](lambda session: session.busy)
        site.withholders.append(self._withheld_runs)
        site.watchers.append(self._notice_run)
        self._lay_out(page, [tab.select])
        self._connect(page, tab)

    def _lay_out(self, page: gr.Blocks, opened: list[Any]) -> None:
        site = self._site
        model = next((target.model for target in site.targets if not target.remote), DEFAULT_MODEL)
        precisions = [Target(model, AUTO, p) for p in ("int8", "fp16", "int4", "fp32")]
        as_named = len(site.targets) > 1 or site.default_target.remote
        starts = [*site.targets, *precisions][:MAX_COLUMNS] if as_named else precisions
        if site.public:
            starts = (site.targets * MAX_COLUMNS)[:MAX_COLUMNS]
        with gr.Row():
            self._columns = [_ColumnControls(site, opened, index, start) for index, start in enumerate(starts)]
        with gr.Row():
            self._count = gr.Radio(
                list(range(MIN_COLUMNS, MAX_COLUMNS + 1)),
                value=MIN_COLUMNS,
                label="Columns",
                info="Targets to compare",
                min_width=240,
            )
            self._together = gr.Checkbox(
                label="Run together", min_width=240, info="Otherwise they take turns, which is fair"
            )
            self._blind = gr.Checkbox(
                label="Blind", min_width=240, info="Starts afresh, shuffled and unnamed until you vote"
            )
        with gr.Row(elem_classes="tp-compose"):
            self._message = gr.Textbox(
                label="Message to all",
                placeholder="One message for every column",
                container=False,
                max_lines=8,
                scale=8,
            )
            self._send = gr.Button("Compare", variant="primary", min_width=100)
            self._stop = gr.Button("Stop all", variant="stop", min_width=100, visible=False)
            self._new = gr.Button("New", min_width=64)
        self._problem = markup.panel()
        self._replies = markup.live_panel(compare_view.EMPTY, elem_id="tp-compared")
        self._results = markup.panel(elem_id="tp-comparison")
        self._race = gr.Plot(label="Race: tokens against time", visible=False, elem_id="tp-race")
        Inspector(site, page, [self._replies])
        with gr.Accordion("Shared prompt and sampling", open=False), gr.Row():
            with gr.Column():
                self._raw = gr.Checkbox(label="Raw mode", info="Continue the text, with no template or system prompt")
                self._prompting = PromptControls(site, opened)
            with gr.Column():
                self._sampling = SamplingControls(site, opened, DEFAULT_MAX_TOKENS)
        gr.HTML(markup.heading("Ranking from blind votes"))
        self._ranking = markup.panel(elem_id="tp-ranking")

    def _connect(self, page: gr.Blocks, tab: gr.Tab) -> None:
        inputs = {self._count, self._together, self._blind, self._message, self._raw}
        inputs |= {*self._prompting.inputs, *self._sampling.inputs, *(box for c in self._columns for box in c.inputs)}
        view = [self._problem, self._replies, self._results, self._race, self._message, self._send, self._stop]
        gr.on([self._message.submit, self._send.click], self._begin, inputs, view, **QUIET)
        self._replies.ended(self._end, self._message, view, **FOLLOW_UP)
        self._replies.action(self._vote, None, [*view, self._ranking], **QUIET)
        self._stop.click(self._stop_replies, **QUIET)
        self._new.click(self._start_afresh, None, view, **QUIET)
        boxes = [column.box for column in self._columns]
        self._count.change(
            lambda count: [gr.update(visible=i < count) for i in range(MAX_COLUMNS)], self._count, boxes, **QUIET
        )
        tab.select(self._rank, None, self._ranking, **QUIET)
        page.unload(self._leave)

    def _read(self, values: Values) -> list[Column]:
        shared = {"raw": values[self._raw], **self._prompting.read(values)}
        return [
            Column(
                ChatSetup(
                    target=str(controls.picker.read(values)),
                    settings=(controls.sampling if values[controls.own] else self._sampling).read(values),
                    **shared,
                ),
                values[controls.own],
            )
            for controls in self._columns[: values[self._count]]
        ]

    def _begin(self, values: Values, visitor: gr.Request) -> Updates:
        session, blind = self._sessions.get(visitor.session_hash), values[self._blind]
        if session is None or (not session.busy and (blind, blind) != (session.blind, session.hidden)):
            session = CompareSession(self._site.engine_for(visitor), blind)
        try:
            session.send(values[self._message], self._read(values), values[self._together])
        except TokenpaceError as error:
            return {self._problem: markup.error(error)}
        self._sessions.put(visitor.session_hash, session)
        draw = compare_view.live_drawer(session, self._site.palette)
        return {
            self._replies: self._site.live.open(draw, lambda: session.busy),
            self._message: "",
            self._problem: "",
            self._results: "",
            self._race: gr.update(visible=False),
        } | self._buttons(True)

    def _end(self, typing: str, visitor: gr.Request) -> Updates:
        session = self._sessions.get(visitor.session_hash)
        if session is None:
            return self._buttons(False)
        if session.busy or not session.prompt:
            return gr.skip()
        typed = session.prompt
        answered = any(column.live.run for column in session.columns)
        return self._show(session) | (
            {} if answered else {self._message: f"{typed}\n{typing}" if typing not in ("", None, typed) else typed}
        )

    def _show(self, session: CompareSession) -> Updates:
        palette = self._site.palette
        runs = {letter: run for letter, run in compare_view.shown_runs(session).items() if not run.remote}
        return self._buttons(False) | {
            self._problem: markup.error(session.problem) if session.problem else "",
            self._replies: compare_view.render_columns(session, palette),
            self._results: compare_view.render_results(session, palette),
            self._race: gr.update(value=race_figure(runs, palette) if runs else None, visible=bool(runs)),
        }

    def _buttons(self, running: bool) -> Updates:
        return {self._send: gr.update(visible=not running), self._stop: gr.update(visible=running)}

    def _vote(self, visitor: gr.Request, event: gr.EventData) -> Updates:
        session = self._sessions.get(visitor.session_hash) or CompareSession(self._site.engine_for(visitor), False)
        try:
            session.vote(str(event.choice))
        except TokenpaceError as error:
            return {self._problem: markup.error(error)}
        return self._show(session) | {self._ranking: self._rank(visitor)}

    def _notice_run(self, run: Run) -> None:
        for session in self._sessions.values():
            session.notice_run(run)

    def _withheld_runs(self) -> set[str]:
        return {run_id for session in self._sessions.values() for run_id in session.withheld_runs()}

    def _rank(self, visitor: gr.Request) -> str:
        try:
            return compare_view.render_ranking(self._site.engine_for(visitor).ranking())
        except StorageError as error:
            return markup.error(error)

    def _stop_replies(self, visitor: gr.Request) -> None:
        if session := self._sessions.get(visitor.session_hash):
            session.stop()

    def _start_afresh(self, visitor: gr.Request) -> Updates:
        self._leave(visitor)
        return self._show(CompareSession(self._site.engine_for(visitor), False))

    def _leave(self, visitor: gr.Request) -> None:
        if session := self._sessions.pop(visitor.session_hash):
            session.stop()
