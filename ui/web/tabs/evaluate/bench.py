"""The part of Evaluate that times targets on workloads."""

from collections.abc import Mapping
from typing import Any, ClassVar

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.studies.bench.records import DEFAULT_REPEATS, DEFAULT_WORKLOAD, Benchmark
from tokenpace.ui.web.site import Values
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.studies import DRAWING_PAUSE_S
from tokenpace.ui.web.widgets.study_fields import Boxes, OwnPrompts, TargetList
from tokenpace.ui.web.widgets.study_page import StudyPage


class BenchPart(StudyPage):
    kind, title, question, start_label = "bench", "Benchmark", "Which is faster?", "Run benchmark"
    explanation = (
        "Add two or more models, or two ways to run one. They take turns on each workload, many times over, and one "
        "is called faster only if the repeats show it."
    )
    labels: ClassVar[Mapping[str, str]] = {
        "targets": "Models to time",
        "workloads": "Workloads",
        "lengths": "Exact lengths",
        "repeats": "Repeats",
        "threads": "Threads",
        "concurrency": "Requests at once",
        "prompts": "Prompts to time",
        "column": "Prompt column",
        "max_tokens": "Longest reply",
        "draft": "Draft model",
        "speculate": "Time with speculative decoding",
    }
    downloads: ClassVar[Mapping[str, str]] = {
        "html": "Download the report",
        "md": "Markdown",
        "csv": "Runs as CSV",
        "jsonl": "Runs as JSONL",
    }

    def _lay_out_form(self) -> None:
        site, labels, private = self._site, self.labels, not self._site.public
        self._targets = TargetList(site, self._opened, labels["targets"])
        limit = None if private else f"Up to {site.hosting.limits.bench_tokens:,} tokens read and written in all"
        names = list(site.presets().workloads)
        self._workloads = gr.CheckboxGroup(names, value=[DEFAULT_WORKLOAD], label=labels["workloads"], info=limit)
        key, sweep = markup.panel(), "such as 1, 2, 4" if private else None
        self._boxes = Boxes(
            labels, lengths="such as 512x128", repeats=str(DEFAULT_REPEATS), threads=sweep, concurrency=sweep
        )
        with gr.Accordion(f"{'Your own prompts, reply' if private else 'Reply'} length and speculation", open=False):
            self._prompts = OwnPrompts(site, labels, "One on each line, as one more workload") if private else None
            self._settings = Boxes(labels, max_tokens="the workload's own", draft="a smaller model")
            self._speculate = gr.Checkbox(label=labels["speculate"])
        self._form = [*self._targets.inputs, self._workloads, *self._boxes.inputs, *self._settings.inputs]
        self._form += [self._speculate, *(self._prompts.inputs if self._prompts else ())]
        self._file = self._prompts.file if self._prompts else None
        gr.on(self._opened, self._list_workloads, None, [self._workloads, key], **QUIET)

    def _list_workloads(self) -> tuple[Any, str]:
        presets = self._site.presets()
        about = [f"{name}: {preset.description}" for name, preset in presets.workloads.items()]
        about.append("Exact lengths are tokens in x tokens out. 128,512x64 tries two prompt lengths.")
        key = markup.join(markup.folded("What the workloads are", about), markup.warnings(presets.problems))
        return gr.update(choices=list(presets.workloads)), key

    def _read(self, values: Values, visitor: gr.Request) -> Benchmark:
        fields = self._boxes.read(values)
        workloads = [*(values[self._workloads] or ()), *filter(None, [fields.pop("lengths", None)])]
        own = self._prompts.read(values, self._own_file(values, visitor)) if self._prompts else {}
        if not workloads and not own:
            raise InputError("Choose one, or give exact lengths.", field="workloads")
        return Benchmark(
            targets=self._targets.read(values),
            workloads=workloads,
            settings=Settings(**self._settings.read(values), speculate=values[self._speculate] or None),
            pause_s=DRAWING_PAUSE_S,
            **fields | own,
        )
