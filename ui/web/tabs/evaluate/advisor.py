"""The Advisor tab."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.core.units import parse_seconds
from tokenpace.engine.studies.advice.spec import Advice, AdviceRequest
from tokenpace.ui.web.plots.bench import advice_figure
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.visitor_tasks import DRAWING_PAUSE_S, VisitorTasks
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.wording import advice as advice_wording
from tokenpace.ui.wording import common as wording

Updates = dict[Any, Any]
_INTRODUCTION = (
    "What should you run here? The advisor tries each device and precision, and recommends the fastest within your "
    "limits. It goes on if you reload or close this page."
)
_PLOT_KEY = "Up and left is better. Larger marks take more memory, filled ones are unbeaten, faint ones excluded."


class AdvisorTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._tasks = VisitorTasks[Advice]()
        self._lay_out()
        inputs = {self._models, self._prompts, self._file, self._fresh, *self._limits}
        tab.select(self._list_models, None, self._models, **QUIET)
        self._plan_button.click(self._show_plan, inputs, self._plan, **QUIET)
        started = self._start.click(self._begin, inputs, self._plan, **QUIET)
        view = [self._start, self._cancel, self._status, self._answer, self._plot, self._table, self._winner]
        view += [self._plan, self._script, self._export, self._export_status, self._archive]
        for trigger in (started.then, tab.select):
            trigger(self._follow, None, view, **FOLLOW_UP)
        self._cancel.click(self._tasks.cancel, **QUIET)
        self._open.click(self._open_in_chat, None, [site.tab_bar, *site.tabs["Chat"].picker.inputs], **QUIET)
        self._export.click(self._pack, None, [self._export_status, self._archive], **QUIET)

    def _lay_out(self) -> None:
        def limit(label: str, info: str) -> gr.Textbox:
            return gr.Textbox(label=label, info=info, placeholder="no limit", max_lines=1, min_width=200)

        self._first = next((target.model for target in self._site.targets if not target.remote), DEFAULT_MODEL)
        self._offered = dict.fromkeys([self._first])
        gr.HTML(markup.note(_INTRODUCTION))
        self._models = gr.Dropdown(
            [self._first],
            value=[self._first],
            multiselect=True,
            allow_custom_value=True,
            label="Models to consider",
            info="Choose, or type a Hub id or a folder and press Enter. MODEL@openvino tries that device only",
        )
        with gr.Row():
            self._limits = [
                limit("Most memory", "Such as 4GB"),
                limit("Longest wait for the first token", "Such as 500ms or 2s"),
                limit("Most quality loss", "Mean KL; int8 is often under 0.01"),
            ]
        with gr.Accordion("Your own prompts, and measuring again", open=False):
            with gr.Row(equal_height=True):
                self._prompts = gr.Textbox(label="Prompts like yours", info="One on each line", lines=4, scale=2)
                self._file = gr.File(label="Or a file of them: text, JSONL or CSV", min_width=260)
            self._fresh = gr.Checkbox(label="Measure everything again", info="Otherwise valid measurements are reused")
        with gr.Row():
            self._plan_button = gr.Button("What will it take?")
            self._start = gr.Button("Measure and advise", variant="primary")
            self._cancel = gr.Button("Cancel advising", variant="stop", visible=False)
        self._status = markup.panel(elem_id="tp-advice-status")
        self._plan = markup.panel(elem_id="tp-advice-plan")
        self._answer = markup.panel(elem_id="tp-advice")
        self._plot = gr.Plot(show_label=False, visible=False, elem_classes="tp-charts")
        self._table = markup.panel(elem_id="tp-advice-table")
        with gr.Column(visible=False) as self._winner:
            gr.HTML(markup.heading("Use the winner"))
            with gr.Row():
                self._open = gr.Button("Open in Chat", variant="primary", size="md")
                self._export = gr.Button("Export the converted folder", size="md")
            self._export_status = markup.panel()
            self._archive = gr.File(label="The converted folder", visible=False, interactive=False)
            self._script = markup.panel(elem_id="tp-advice-script")

    def _list_models(self) -> Any:
        """The list only grows: Gradio fails if an open one shrinks."""
        engine = self._site.engine
        presets = [preset.model for preset in engine.presets.load().models.values()]
        self._offered = self._offered | dict.fromkeys([*presets, *(stored.model for stored in engine.models.stored())])
        return gr.update(choices=list(self._offered))

    def _read(self, values: Values) -> AdviceRequest:
        memory, wait, loss = ((values[box] or "").strip() or None for box in self._limits)
        return AdviceRequest(
            models=values[self._models] or (),
            prompts=[line.strip() for line in (values[self._prompts] or "").split("\n") if line.strip()] or None,
            file=values[self._file],
            max_memory=memory,
            max_ttft_s=wait and parse_seconds(wait),
            max_kl=loss,
            fresh=values[self._fresh],
            pause_s=DRAWING_PAUSE_S,
        )

    def _show_plan(self, values: Values) -> Iterator[str]:
        yield markup.waiting("Looking the models up")
        try:
            yield self._render_plan(self._site.engine.plan_advice(self._read(values)))
        except TokenpaceError as error:
            yield markup.error(error)

    def _begin(self, values: Values, visitor: gr.Request) -> str:
        try:
            request = self._read(values)
            plan = self._site.engine.plan_advice(request)
            self._tasks.adopt(visitor, self._site.engine.start_advice(request))
        except TokenpaceError as error:
            return markup.error(error)
        return "" if plan.complete else self._render_plan(plan)

    def _follow(self, visitor: gr.Request) -> Iterator[Updates]:
        if (task := self._tasks.of(visitor)) is None:
            yield {self._status: ""}
            return
        if watched := not task.done:
            yield self._cleared(running=True)
        for progress in self._tasks.watch(visitor, task):
            yield {self._status: markup.progress(progress.message, progress.fraction or 0.0)}
        if task.done:
            updates = self._cleared(running=False)
            try:
                advice = task.result()
                updates[self._status] = "" if advice.complete else markup.note("Cancelled. What was measured is kept.")
                updates |= self._outcome(advice) | ({self._plan: ""} if watched else {})
            except Cancelled:
                updates[self._status] = markup.note("Cancelled.")
            except TokenpaceError as error:
                updates[self._status] = markup.error(error)
            yield updates

    def _cleared(self, running: bool) -> Updates:
        hidden = dict.fromkeys((self._plot, self._winner, self._archive), False)
        emptied = dict.fromkeys((self._answer, self._table, self._export_status), "")
        return markup.shown(hidden | {self._start: not running, self._cancel: running}) | emptied

    def _outcome(self, advice: Advice) -> Updates:
        table = self._labelled(advice_wording.COLUMNS, advice_wording.rows(advice))
        updates: Updates = {
            self._answer: f'<p class="tp-answer">{markup.escape(advice.reason)}</p>',
            self._table: table
            + markup.note(advice_wording.key(advice))
            + markup.warnings(advice_wording.warnings(advice)),
        }
        if any(candidate.measured for candidate in advice.candidates):
            updates[self._plot] = gr.update(value=advice_figure(advice, self._site.palette), visible=True)
            updates[self._table] = markup.note(_PLOT_KEY) + updates[self._table]
        if advice.recommended and advice.script:
            converted = Target.parse(advice.recommended).traits.converts
            updates |= markup.shown({self._winner: True, self._export: converted})
            updates[self._script] = markup.note("This script runs it without Tokenpace.") + (
                f'<div class="tp-body"><div class="tp-code">{markup.button("Copy script", "copy-code")}'
                f"<pre><code>{markup.escape(advice.script)}</code></pre></div></div>"
            )
        return updates

    def _render_plan(self, advice: Advice) -> str:
        return (
            f'<p class="tp-answer">{markup.escape(advice_wording.plan(advice))}</p>'
            + self._labelled(advice_wording.PLAN_COLUMNS, advice_wording.plan_rows(advice))
            + markup.folded("What is unavailable here", advice.unavailable)
        )

    def _labelled(self, columns: tuple[str, ...], rows: list[list[str]]) -> str:
        short, colour = wording.short_names({row[0] for row in rows}), self._site.palette.colour
        cells = ([markup.target_label(short[target], colour(target)), *rest] for target, *rest in rows)
        return markup.table(columns, cells, "tp-last-wraps tp-named")

    def _recommended(self, visitor: gr.Request) -> str | None:
        task = self._tasks.of(visitor)
        return task.latest.recommended if task and task.latest else None

    def _open_in_chat(self, visitor: gr.Request) -> Updates:
        if (target := self._recommended(visitor)) is None:
            return gr.skip()
        return {
            self._site.tab_bar: gr.Tabs(selected="Chat"),
            **self._site.tabs["Chat"].picker.show(Target.parse(target)),
        }

    def _pack(self, visitor: gr.Request) -> Iterator[tuple[str, Any]]:
        """As a download, so that a visitor names no path on the server."""
        if (target := self._recommended(visitor)) is None:
            yield markup.error("This advice is no longer here. Ask again."), gr.skip()
            return
        yield markup.waiting("Packing the folder"), gr.update(visible=False)
        winner = Target.parse(target)
        with tempfile.TemporaryDirectory(dir=self._site.scratch) as scratch:
            name = f"{Path(winner.model).name}-{winner.precision}"
            folder, archive = Path(scratch, name), Path(scratch, f"{name}.zip")
            try:
                list(self._site.engine.models.export(target, folder))
                with zipfile.ZipFile(archive, "w") as packed:  # weights do not compress
                    for path in sorted(folder.rglob("*")):
                        packed.write(path, path.relative_to(scratch))
                shutil.rmtree(folder)
            except (TokenpaceError, OSError) as error:
                yield markup.error(getattr(error, "strerror", error)), gr.skip()
            else:
                yield "", gr.update(value=str(archive), visible=True)  # Gradio copies it before going on
