"""The part that times targets on workloads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.units import parse_counts
from tokenpace.engine.studies.bench.results import BenchReport
from tokenpace.engine.studies.bench.spec import DEFAULT_REPEATS, DEFAULT_WORKLOAD, Benchmark
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.bench_charts import MAX_CHARTS, charts
from tokenpace.ui.report.bench_tables import COMPARISONS, WARNINGS, headline, overview, sections
from tokenpace.ui.web.plots.bench import chart_figure
from tokenpace.ui.web.plots.runs import as_plot
from tokenpace.ui.web.tabs.evaluate.fields import FileBox, TargetList, at_field, parsed, small_box, typed
from tokenpace.ui.web.tabs.evaluate.part import Part, download_buttons, folded
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.studies import DRAWING_PAUSE_S, Updates

_DOWNLOADS = {".html": "Download the report", ".md": "Markdown table", ".csv": "Runs as CSV", ".jsonl": "Runs as JSONL"}
_LABELS = {
    "targets": "Models to time",
    "workloads": "Workloads",
    "repeats": "Repeats",
    "threads": "Threads",
    "concurrency": "Requests at once",
    "max_tokens": "Longest reply",
    "draft": "Draft model",
    "--column": "Prompt column",
}


class BenchPart(Part):
    title, kind, start_label = "Benchmark", "bench", "Run benchmark"
    labels = _LABELS
    empty = (
        "Which is faster here?",
        "Add two or more targets. They take turns on each workload, many times over, and one is called faster only "
        "if the repeats show it.",
    )

    def _lay_out_form(self) -> None:
        site, private = self._site, not self._site.public
        self._targets = TargetList(site, self._opened, _LABELS["targets"])
        limit = None if private else f"Up to {site.hosting.limits.bench_tokens:,} tokens read and written in all"
        names = list(site.presets().workloads)
        self._workloads = gr.CheckboxGroup(names, value=[DEFAULT_WORKLOAD], label=_LABELS["workloads"], info=limit)
        key = markup.panel()
        with gr.Row():
            self._lengths = small_box("Exact lengths", "such as 512x128")
            self._repeats = small_box(_LABELS["repeats"], str(DEFAULT_REPEATS))
            self._threads = small_box(_LABELS["threads"], "such as 1, 2, 4", visible=private)
            self._concurrency = small_box(_LABELS["concurrency"], "such as 1, 2, 4", visible=private)
        with gr.Accordion(f"{'Your own prompts, reply' if private else 'Reply'} length and speculation", open=False):
            self._file = FileBox(site, "A file of prompts, as one more workload") if private else None
            with gr.Row():
                self._column = small_box(_LABELS["--column"], "automatic", visible=private)
                self._length = small_box(_LABELS["max_tokens"], "the workload's own")
            self._speculate = gr.Checkbox(label="Time with speculative decoding")
            self._draft = small_box(_LABELS["draft"], "a smaller model that guesses ahead")
        self._form = [*self._targets.inputs, self._workloads, self._lengths, self._repeats, self._threads]
        self._form += [self._concurrency, self._column, self._length, self._speculate, self._draft]
        self._unstored = self._file.inputs if self._file else []
        gr.on(self._opened, self._list_workloads, None, [self._workloads, key], **QUIET)

    def _lay_out_result(self) -> list[Any]:
        with gr.Row(elem_classes="tp-charts"):
            self._plots = [gr.Plot(show_label=False, visible=False, min_width=300) for _ in range(MAX_CHARTS)]
        self._details = markup.panel(elem_id="tp-bench-details")
        return [*self._plots, self._details]

    def _list_workloads(self) -> tuple[Any, str]:
        presets = self._site.presets()
        about = [f"{name}: {preset.description}" for name, preset in presets.workloads.items()]
        about.append("Exact lengths are tokens in x tokens out. 128,512x64 tries two prompt lengths.")
        key = markup.folded("What the workloads are", about) + markup.warnings(presets.problems)
        return gr.update(choices=list(presets.workloads)), key

    def _read(self, values: Values, visitor: gr.Request) -> Benchmark:
        def counts(box: gr.Textbox, field: str) -> list[int]:
            return parsed(values, box, lambda text: parse_counts(text, "It"), field) or []

        workloads = [*(values[self._workloads] or ()), *filter(None, [typed(values, self._lengths)])]
        file = self._file.read(values, self.view.study(values, visitor), visitor) if self._file else None
        if not workloads and not file:
            raise at_field("workloads", "Choose one, or give exact lengths.")
        return Benchmark(
            targets=self._targets.read(values),
            workloads=workloads,
            file=file,
            column=typed(values, self._column),
            repeats=typed(values, self._repeats) or DEFAULT_REPEATS,
            threads=counts(self._threads, "threads"),
            concurrency=counts(self._concurrency, "concurrency") or [1],
            settings=Settings(
                max_tokens=typed(values, self._length),
                draft=typed(values, self._draft),
                speculate=values[self._speculate] or None,
            ),
            pause_s=DRAWING_PAUSE_S,
        )

    def _about_form(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        return self._file.show(study, visitor) if self._file else {}

    def _so_far(self, result: BenchReport) -> str:
        return self._table(replace(overview(result, self._site.palette), lines=[]), self._names(result))

    def _draw(self, study: Study[Any], visitor: gr.Request) -> Updates:
        report, palette = self._latest(study), self._site.palette
        names, (first, *others) = self._names(report), sections(report, palette)
        said = {section.title: section.lines for section in others}
        lead = headline(report, palette)
        html = markup.verdict(lead[0], " ".join(lead[1:])) + download_buttons(_DOWNLOADS) + self._table(first, names)
        details = markup.warnings(said.get(WARNINGS, ()), self.labels)
        if len(said.get(COMPARISONS, ())) > len(lead):
            details += markup.card("".join(map(markup.note, said[COMPARISONS])), COMPARISONS)
        details += "".join(folded(section.title, self._table(section, names)) for section in others if section.rows)
        figures = (gr.update(value=as_plot(chart_figure(chart, palette)), visible=True) for chart in charts(report))
        return {self._result: html, self._details: details, **dict(zip(self._plots, figures, strict=False))}

    def _write(self, study: Study[Any], what: str, folder: Path) -> Path:
        path = folder / f"benchmark{what if what in _DOWNLOADS else '.html'}"
        self._latest(study).export(path, palette=self._site.palette)
        return path

    def _names(self, report: BenchReport) -> dict[str, str]:
        return {result.named(self._site.palette): result.target for result in report.results}
