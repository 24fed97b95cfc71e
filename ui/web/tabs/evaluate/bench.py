"""The Benchmark tab."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.units import parse_counts
from tokenpace.engine.studies.bench.charts import MAX_CHARTS, charts
from tokenpace.engine.studies.bench.results import BenchReport
from tokenpace.engine.studies.bench.spec import DEFAULT_REPEATS, DEFAULT_WORKLOAD, Benchmark
from tokenpace.engine.studies.bench.tables import Section, overview, sections
from tokenpace.ui.web.plots.bench import chart_figure
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.visitor_tasks import DRAWING_PAUSE_S, VisitorTasks
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.offer_picker import target_picker
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.wording import common as wording

Updates = dict[Any, Any]
_EXPORTS = {".html": "HTML report", ".md": "Markdown table", ".csv": "Runs as CSV", ".jsonl": "Runs as JSONL"}
_INTRODUCTION = "Targets take turns on each workload, many times over. It goes on if you reload or close this page."


class BenchTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._tasks = VisitorTasks[BenchReport]()
        self._lay_out(tab)
        tab.select(self._list_workloads, None, [self._workloads, self._workload_key], **QUIET)
        self._add.click(
            self._add_target, {*self._picker.inputs, self._targets}, [self._targets, self._problem], **QUIET
        )
        inputs = {*self._picker.inputs, *self._boxes.values(), self._targets, self._workloads, *self._files}
        started = self._start.click(self._begin, inputs | {self._speculate}, self._problem, **QUIET)
        view = [self._start, self._cancel, self._status, self._overview, self._details, self._ending]
        for trigger in (started.then, tab.select):
            trigger(self._follow, None, [*view, *self._plots, *self._downloads.values()], **FOLLOW_UP)
        self._cancel.click(self._tasks.cancel, **QUIET)

    def _lay_out(self, tab: gr.Tab) -> None:
        def box(label: str, info: str, placeholder: str) -> gr.Textbox:
            return gr.Textbox(label=label, info=info, placeholder=placeholder, max_lines=1, min_width=200)

        public, tokens = self._site.public, self._site.hosting.limits.bench_tokens
        limit = f" On this server it can read and write {tokens:,} tokens in all." if public else ""
        gr.HTML(markup.note(_INTRODUCTION + limit))
        self._picker = target_picker(self._site, [tab.select], label="Model to time")
        self._add = gr.Button("Add to the targets", size="md")
        self._targets = gr.Textbox(label="Targets", info="One on each line. If empty, the one chosen above", lines=2)
        self._workloads = gr.CheckboxGroup(
            list(self._site.presets().workloads),
            value=[DEFAULT_WORKLOAD],
            label="Workloads",
            info="What each target is asked to do",
        )
        self._workload_key = markup.panel()
        with gr.Row():
            self._boxes = {
                "lengths": box("Exact lengths", "In x out; 128,512x64 is a sweep", "such as 512x128"),
                "repeats": box("Repeats", "Warm runs of each", str(DEFAULT_REPEATS)),
            }
            if not public:
                self._boxes["threads"] = box("Threads", "On the CPU; 1,2,4 is a sweep", "the backend's own")
                self._boxes["concurrency"] = box("Concurrency", "Requests at once; 1,2,4 is a sweep", "1")
        with gr.Accordion(f"{'Reply' if public else 'Your own prompts, reply'} length and speculation", open=False):
            label = "A text, JSONL or CSV file of prompts, as one more workload"
            self._files = [] if public else [gr.File(label=label, height=140)]
            with gr.Row():
                self._boxes["max_tokens"] = box("Longest reply", "Tokens; not for exact lengths", "the workload's own")
                self._boxes["draft"] = box("Draft target", "A smaller model that guesses ahead", "none")
                self._speculate = gr.Checkbox(label="Time with speculation", info="The results are labelled")
        self._problem = markup.panel(elem_id="tp-bench-problem")
        with gr.Row():
            self._start = gr.Button("Run benchmark", variant="primary")
            self._cancel = gr.Button("Cancel benchmark", variant="stop", visible=False)
        self._status = markup.panel(elem_id="tp-bench-status")
        self._overview = markup.panel(elem_id="tp-bench")
        with gr.Column(visible=False) as self._ending:
            with gr.Row():
                self._downloads = {suffix: gr.DownloadButton(label, size="md") for suffix, label in _EXPORTS.items()}
            gr.HTML(markup.note("The plots show means, with 95% intervals."))
            with gr.Row(elem_classes="tp-charts"):
                self._plots = [gr.Plot(show_label=False, visible=False, min_width=320) for _ in range(MAX_CHARTS)]
            self._details = markup.panel(elem_id="tp-bench-details")

    def _list_workloads(self) -> tuple[Any, str]:
        presets = self._site.presets()
        key = markup.folded("What the workloads are", [f"{n}: {p.description}" for n, p in presets.workloads.items()])
        return gr.update(choices=list(presets.workloads)), key + markup.warnings(presets.problems)

    def _add_target(self, values: Values) -> tuple[Any, str]:
        try:
            targets = [*_lines(values[self._targets]), str(self._picker.read(values))]
        except TokenpaceError as error:
            return gr.skip(), markup.error(error)
        return "\n".join(dict.fromkeys(targets)), ""

    def _read(self, values: Values) -> Benchmark:
        typed = {name: (values[box] or "").strip() for name, box in self._boxes.items()}
        workloads = [*(values[self._workloads] or ()), *([typed["lengths"]] if typed["lengths"] else [])]
        file = values[self._files[0]] if self._files else None
        if not workloads and not file:
            more = ", give exact lengths, or add a file of prompts" if self._files else ", or give exact lengths"
            raise InputError(f"Choose a workload{more}.")
        return Benchmark(
            targets=_lines(values[self._targets]) or [self._picker.read(values)],
            workloads=workloads,
            file=file,
            repeats=typed["repeats"] or DEFAULT_REPEATS,
            threads=parse_counts(typed.get("threads", ""), "Threads"),
            concurrency=parse_counts(typed.get("concurrency", ""), "Concurrency") or [1],
            settings=Settings(
                max_tokens=typed["max_tokens"] or None,
                draft=typed["draft"] or None,
                speculate=values[self._speculate] or None,
            ),
            pause_s=DRAWING_PAUSE_S,
        )

    def _begin(self, values: Values, visitor: gr.Request) -> str:
        try:
            self._tasks.adopt(visitor, self._site.engine_for(visitor).start_bench(self._read(values)))
        except TokenpaceError as error:
            return markup.error(error)
        return ""

    def _follow(self, visitor: gr.Request) -> Iterator[Updates]:
        if (task := self._tasks.of(visitor)) is None:
            yield {self._status: ""}
            return
        if not task.done:
            yield markup.shown({self._start: False, self._cancel: True, self._ending: False}) | {self._overview: ""}
        for progress in self._tasks.watch(visitor, task):
            so_far = self._render(task.latest, [overview(task.latest)]) if task.latest else ""
            yield {self._status: markup.progress(progress.message, progress.fraction or 0.0), self._overview: so_far}
        if not task.done:
            return
        updates = markup.shown({self._start: True, self._cancel: False, self._ending: False}) | {self._overview: ""}
        with tempfile.TemporaryDirectory(dir=self._site.scratch) as folder:  # Gradio copies the exports
            try:
                report = task.result()
                updates[self._status] = "" if report.complete else markup.note("Cancelled. Finished runs are kept.")
                updates |= self._outcome(report, Path(folder))
            except Cancelled:
                updates[self._status] = markup.note("Cancelled.")
            except TokenpaceError as error:
                updates[self._status] = markup.error(error)
            yield updates

    def _outcome(self, report: BenchReport, folder: Path) -> Updates:
        every, figures = sections(report), [chart_figure(chart, self._site.palette) for chart in charts(report)]
        first = [section for section in every if section is every[0] or not section.rows]
        updates: Updates = {
            self._overview: self._render(report, first),
            self._details: self._render(report, [section for section in every if section not in first]),
            self._ending: gr.update(visible=True),
        }
        for number, plot in enumerate(self._plots):
            updates[plot] = (
                gr.update(value=figures[number], visible=True) if figures[number:] else gr.update(visible=False)
            )
        for suffix, button in self._downloads.items():
            report.export(path := folder / f"benchmark{suffix}")
            updates[button] = gr.update(value=str(path))
        return updates

    def _render(self, report: BenchReport, shown: list[Section]) -> str:
        short = wording.short_names({result.target for result in report.results})
        labels = {
            r.label: markup.target_label(
                short[r.target] + r.label[len(r.target) :], self._site.palette.colour(r.target)
            )
            for r in report.results
        }
        html = ""
        for section in shown:
            html += markup.heading(section.title)
            if section.rows:
                html += markup.table(
                    section.columns, ([labels[r[0]], *r[1:]] for r in section.rows), "tp-tall tp-named"
                )
            is_warning = section.title == "Warnings"
            html += markup.warnings(section.lines) if is_warning else "".join(map(markup.note, section.lines))
        return html


def _lines(text: str | None) -> list[str]:
    return [line.strip() for line in (text or "").split("\n") if line.strip()]
