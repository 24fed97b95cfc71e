"""The part of Evaluate that times targets on workloads."""

from collections.abc import Mapping
from typing import Any, ClassVar

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.studies.bench.records import DEFAULT_REPEATS, DEFAULT_WORKLOAD, Benchmark
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, on
from tokenpace.ui.web.widgets.studies import DRAWING_PAUSE_S
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm
from tokenpace.ui.web.widgets.study_page import StudyPage


class BenchPart(StudyPage):
    kind, title, question, start_label = "bench", "Benchmark", "Which is faster?", "Run benchmark"
    explanation = (
        "Add two or more models, or two ways to run one. They take turns on each workload, many times over, and one "
        "is called faster only if the repeats show it."
    )
    downloads: ClassVar[Mapping[str, str]] = {
        "html": "Download the report",
        "md": "Markdown",
        "csv": "Runs as CSV",
        "jsonl": "Runs as JSONL",
    }

    def _lay_out_form(self, form: StudyForm) -> None:
        site, private = self._site, not self._site.public
        form.targets("targets", "Models to time")
        limit = None if private else f"Up to {site.hosting.limits.bench_tokens:,} tokens read and written in all"
        names, sweep = list(site.presets().workloads), "such as 1, 2, 4" if private else None
        workloads = gr.CheckboxGroup(names, value=[DEFAULT_WORKLOAD], label="Workloads", info=limit)
        on(site, form.opened, self._list_workloads, outputs=[form.add("workloads", workloads), markup.panel()])
        form.boxes(
            lengths=("Exact lengths", "such as 512x128"),
            repeats=("Repeats", str(DEFAULT_REPEATS)),
            threads=("Threads", sweep),
            concurrency=("Requests at once", sweep),
        )
        with gr.Accordion(f"{'Your own prompts, reply' if private else 'Reply'} length and speculation", open=False):
            if private:
                form.prompts("Prompts to time", "One on each line, as one more workload")
            form.boxes(max_tokens=("Longest reply", "the workload's own"), draft=("Draft model", "a smaller model"))
            form.add("speculate", gr.Checkbox(label="Time with speculative decoding"), lambda ticked: ticked or None)

    def _list_workloads(self, call: Call) -> tuple[Any, str]:
        presets = self._site.presets()
        about = [f"{name}: {preset.description}" for name, preset in presets.workloads.items()]
        about.append("Exact lengths are tokens in x tokens out. 128,512x64 tries two prompt lengths.")
        key = markup.join(markup.folded("What the workloads are", about), markup.warnings(presets.problems))
        return gr.update(choices=list(presets.workloads)), key

    def _request(self, fields: Fields, call: Call) -> Benchmark:
        workloads = [*(fields.pop("workloads") or ()), *filter(None, [fields.pop("lengths", None)])]
        if not (workloads or "prompts" in fields or "file" in fields):
            raise InputError("Choose one, or give exact lengths.", field="workloads")
        settings = Settings(**{name: fields.pop(name) for name in Settings.model_fields if name in fields})
        return Benchmark(workloads=workloads, settings=settings, pause_s=DRAWING_PAUSE_S, **fields)
