"""The part that finds what to run on this machine."""

import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import parse_counts, parse_seconds, parse_size
from tokenpace.engine.studies.advice.results import Advice
from tokenpace.engine.studies.advice.spec import PROMPT_TOKENS, REPLY_TOKENS, AdviceRequest
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report import advice as wording
from tokenpace.ui.report.bench_tables import Section
from tokenpace.ui.web.plots.bench import advice_figure
from tokenpace.ui.web.plots.runs import as_plot
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.evaluate.fields import FileBox, TargetList, lines, parsed, small_box, typed
from tokenpace.ui.web.tabs.evaluate.part import Part, download_buttons, folded
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import chat_link
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.studies import DRAWING_PAUSE_S, Updates

_LABELS = {
    "models": "Models to consider",
    "prompt_tokens": "Tokens in",
    "reply_tokens": "Tokens out",
    "users": "People at once",
    "max_memory": "Memory limit",
    "max_ttft_s": "First-token limit",
    "max_kl": "Drift limit, KL",
    "threads": "Thread counts",
    "--column": "Prompt column",
    "--cases": "Your task",
}
_TASKS = "Check answers on the built-in tasks"
_TASKS_OFFER = f"To check answers, bring cases of your own to “Your task”, or tick “{_TASKS}”."
_PLOT_KEY = "Down and left is better. Larger marks take more memory, filled ones are unbeaten, faint ones excluded."


class AdvisorPart(Part):
    title, kind, start_label = "Advisor", "advice", "Measure and advise"
    labels = _LABELS
    empty = (
        "How should a model run here?",
        "The advisor tries each runtime, precision and thread count of a model, and recommends the fastest for your "
        "kind of work, within your limits. Ask first what it will take.",
    )

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        return not site.public

    def _lay_out_form(self) -> None:
        self._plan_button = gr.Button("What will it take?", size="md")
        self._plan = markup.panel(elem_id="tp-advice-plan")
        self._models = TargetList(
            self._site, self._opened, _LABELS["models"], remote=False, options=True, whole_by_default=True
        )
        with gr.Row():
            self._boxes = {
                name: small_box(_LABELS[name], placeholder)
                for name, placeholder in {
                    "prompt_tokens": str(PROMPT_TOKENS),
                    "reply_tokens": str(REPLY_TOKENS),
                    "users": "1",
                    "max_memory": "such as 4GB",
                    "max_ttft_s": "such as 500ms",
                    "max_kl": "such as 0.01",
                }.items()
            }
        self._tasks = gr.Checkbox(label=_TASKS)
        with gr.Accordion("Your own prompts, and what to measure", open=False):
            self._prompts = gr.Textbox(label="Prompts like yours", info="One on each line", lines=3, max_lines=8)
            self._file = FileBox(self._site, "Or a file of them")
            with gr.Row():
                self._column = small_box(_LABELS["--column"], "automatic")
                self._threads = small_box(_LABELS["threads"], "half the cores, and all")
            self._every = gr.Checkbox(label="Measure slow options in full too")
            self._fresh = gr.Checkbox(label="Measure everything again")
        self._form = [*self._models.inputs, *self._boxes.values(), self._tasks, self._prompts, self._column]
        self._form += [self._threads, self._every, self._fresh]
        self._unstored = self._file.inputs

    def _lay_out_result(self) -> list[Any]:
        self._use = gr.Button("Open in Chat", variant="primary", size="sm", visible=False, elem_id="tp-use-advice")
        self._plot = gr.Plot(show_label=False, visible=False, elem_classes="tp-charts")
        self._details = markup.panel(elem_id="tp-advice-details")
        self._plan_button.click(self._show_plan, {self.view.current, *self._form, *self._unstored}, self._plan, **QUIET)
        return [self._plot, self._details, self._use, self._plan]

    def _read(self, values: Values, visitor: gr.Request) -> AdviceRequest:
        boxes = self._boxes
        numbers = {name: typed(values, boxes[name]) for name in ("prompt_tokens", "reply_tokens", "users", "max_kl")}
        return AdviceRequest(
            models=self._models.read(values),
            prompts=lines(values[self._prompts]) or None,
            file=self._file.read(values, self.view.study(values, visitor), visitor),
            column=typed(values, self._column),
            max_memory=parsed(values, boxes["max_memory"], parse_size, "max_memory"),
            max_ttft_s=parsed(values, boxes["max_ttft_s"], parse_seconds, "max_ttft_s"),
            threads=parsed(values, self._threads, lambda text: parse_counts(text, "It"), "threads"),
            evaluation=EvalRequest() if values[self._tasks] else None,
            every_option=values[self._every],
            fresh=values[self._fresh],
            pause_s=DRAWING_PAUSE_S,
            **{name: text for name, text in numbers.items() if text},
        )

    def _show_plan(self, values: Values, visitor: gr.Request) -> Iterator[str]:
        yield markup.waiting("Looking the models up")
        try:
            advice = self._site.engine.plan_advice(self._read(values, visitor))
        except TokenpaceError as error:
            yield self.view.refusal(error)[self.view.problem]
            return
        steps = [self._shortened(f"{target}: {work}", [target]) for target, work in wording.plan_rows(advice)]
        yield (
            f"<p>{markup.join(wording.plan(advice))}</p>"
            + markup.folded("What there is to do", steps)
            + markup.folded("What is unavailable here", advice.unavailable)
        )

    def _about_form(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        return self._file.show(study, visitor)

    def _so_far(self, result: Advice) -> str:
        return self._options(result)

    def _draw(self, study: Study[Any], visitor: gr.Request) -> Updates:
        advice: Advice = self._latest(study)
        targets = [candidate.target for candidate in advice.candidates]
        said = [*wording.automatic(advice), *([_TASKS_OFFER] if advice.best_of_each else [])]
        html = self._verdict(advice.reason.replace(", at ", ". It runs at ", 1), targets) + "".join(
            markup.note(self._shortened(s, targets)) for s in said
        )
        details = self._options(advice) + markup.note(wording.mix(study.request))
        details += markup.note(self._shortened(wording.key(advice), [*targets, *wording.references(advice)]))
        details += markup.warnings((self._shortened(text, targets) for text in wording.warnings(advice)), self.labels)
        updates: Updates = {}
        if any(candidate.measured for candidate in advice.candidates):
            updates[self._plot] = gr.update(value=as_plot(advice_figure(advice, self._site.palette)), visible=True)
            details = markup.note(_PLOT_KEY) + details
        if advice.recommended:
            updates[self._use] = gr.update(visible=True, link=chat_link(advice.recommended))
            if Target.recorded(advice.recommended).traits.converts:
                html += download_buttons({"folder": "Export the converted folder"})
        if advice.script:
            code = f"{markup.button('Copy script', 'copy-code')}<pre><code>{markup.join(advice.script)}</code></pre>"
            script = f'<div class="tp-body"><div class="tp-code">{code}</div></div>'
            details += folded("A script that runs it without Tokenpace", script)
        return updates | {self._result: html, self._details: details}

    def _options(self, advice: Advice) -> str:
        columns, rows = wording.table(advice)
        targets = [candidate.target for candidate in advice.candidates]
        short = [[self._shortened(cell, targets) for cell in row] for row in rows]
        return self._table(Section("", tuple(columns), short), {self._site.palette.name(t): t for t in targets})

    def _write(self, study: Study[Any], what: str, folder: Path) -> Path:
        """As a download, so that nobody names a path on the server."""
        if (target := self._latest(study).recommended) is None:
            raise InputError("No option is recommended, so there is nothing to export.")
        winner = Target.parse(target)
        name = f"{Path(winner.model).name}-{winner.precision}"
        list(self._site.engine.models.export(target, folder / name))
        with zipfile.ZipFile(archive := folder / f"{name}.zip", "w") as packed:  # weights do not compress
            for path in sorted((folder / name).rglob("*")):
                packed.write(path, path.relative_to(folder))
        shutil.rmtree(folder / name)
        return archive
