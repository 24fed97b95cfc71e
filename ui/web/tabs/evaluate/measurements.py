"""The parts of Evaluate that measure how a model runs here: the best way, its speed, and what a precision loses."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, Target
from tokenpace.engine.studies.advice.records import PROMPT_TOKENS, REPLY_TOKENS, AdviceRequest
from tokenpace.engine.studies.bench.records import DEFAULT_REPEATS, DEFAULT_WORKLOAD, Benchmark
from tokenpace.engine.studies.evaluate.records import EvalRequest
from tokenpace.engine.studies.quality import DEFAULT_REPLY_TOKENS, QualityRequest
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.advice import plan_table
from tokenpace.ui.report.model import Report
from tokenpace.ui.web.downloads import CONVERTED_MODEL
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import LATEST, Call, on
from tokenpace.ui.web.widgets.picker import is_local
from tokenpace.ui.web.widgets.studies import DRAWING_PAUSE_S, StudyPage, download
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm

BUILT_IN, PROMPTS, CHAT = "Built-in texts", "My prompts", "A saved chat"


class AdvisorPart(StudyPage):
    kind, title, question, start_label = "advice", "Advisor", "How do I run it best?", "Measure and advise"
    explanation = (
        "The advisor tries each runtime, precision and thread count of a model, and recommends the fastest for your "
        "kind of work, within your limits. Ask first what it will take."
    )

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        return not site.public

    def _lay_out_form(self, form: StudyForm) -> None:
        ask_for_plan = gr.Button("What will it take?", size="md")
        self._plan = markup.panel(elem_id="tp-advice-plan")
        form.targets("models", "Models to consider", remote=False, options=True, whole=True)
        form.boxes(
            prompt_tokens=("Tokens in", str(PROMPT_TOKENS)),
            reply_tokens=("Tokens out", str(REPLY_TOKENS)),
            users=("People at once", "1"),
            max_memory=("Memory limit", "such as 4GB"),
            max_ttft_s=("First-token limit", "such as 500ms"),
        )
        tasks = gr.Checkbox(label="Check answers on the built-in tasks")
        form.add("evaluation", tasks, lambda ticked: EvalRequest() if ticked else None)
        with gr.Accordion("Your own prompts, and what to measure", open=False):
            form.prompts("Prompts like yours")
            form.boxes(max_kl=("Drift limit, KL", "such as 0.01"), threads=("Thread counts", "half the cores, and all"))
            form.add("every_option", gr.Checkbox(label="Measure slow options in full too"))
            form.add("fresh", gr.Checkbox(label="Measure everything again"))
        inputs = [self.current, *form.inputs]
        on(self._site, ask_for_plan.click, self._show_plan, inputs, errors=self._plan, labels=form.labels)

    def _lay_out_panels(self) -> list[gr.HTML]:
        return [self._plan]

    def _request(self, fields: Fields, call: Call) -> AdviceRequest:
        if len(users := fields.pop("users", [1])) != 1:
            raise InputError("Give one number.", field="users")
        return AdviceRequest(users=users[0], pause_s=DRAWING_PAUSE_S, **fields)

    def _show_plan(self, call: Call) -> Iterator[str]:
        yield markup.waiting("Looking the models up")
        request = self._request(self._form.read(call), call)
        plan = plan_table(self._site.engine.plan_advice(request), self._site.palette)
        steps = [f"{name}: {work}" for name, work in plan.rows]
        yield markup.join(h.p[plan.title], markup.folded("What there is to do", [*steps, *plan.notes]))

    def _actions(self, study: Study[Any], report: Report, call: Call) -> list[h.Node]:
        converted = report.target and Target.recorded(report.target).traits.converts
        export = [download("Export the converted folder", study, CONVERTED_MODEL)] if converted else []
        return [*super()._actions(study, report, call), *export]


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


class QualityPart(StudyPage):
    kind, title, question, start_label = "quality", "Quality", "What does shrinking lose?", "Measure"
    explanation = (
        "A model is shrunk by storing it at a lower precision, such as int4. Here it reads the same text as the same "
        "model at a higher precision, and you see how much its predictions change, and how much memory that saves."
    )

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        """Quality is not offered on a public server with only one local target, since it needs a reference."""
        return not site.public or sum(map(is_local, site.targets)) > 1

    def _lay_out_form(self, form: StudyForm) -> None:
        site = self._site
        # The highest precision on offer has nothing to be measured against.
        offered = list(filter(is_local, site.targets)) if site.public else []
        lowest = min(offered, key=lambda target: target.fidelity, default=None)
        form.target("target", "Target model", lowest, remote=False)
        about = f"The same model, at the highest precision {'on offer' if site.public else 'that fits'}"
        automatic = gr.Checkbox(True, label="Choose the reference for me", info=about)
        with form.only_if(automatic, [False], errors_at="target"):
            model = DEFAULT_MODEL if site.default_target.task else site.default_target.model
            highest = offered[-1] if offered else Target(model, AUTO, "fp32")
            form.target("reference", "Reference model", highest, remote=False)
        source = gr.Radio([BUILT_IN, PROMPTS, CHAT], value=BUILT_IN, label="Measure on", elem_classes="tp-segments")
        form.add("source", source)
        with form.only_if(source, [PROMPTS]):
            form.prompts("Prompts to answer")
        with form.only_if(source, [CHAT]):
            chats = form.add("conversation", gr.Dropdown([], value=None, label="Saved chat", filterable=False))
        with form.only_if(source, [PROMPTS, CHAT]):
            form.boxes(max_tokens=("Reply length", f"{DEFAULT_REPLY_TOKENS} tokens at most"))
        on(site, [*form.opened, source.change], _list_chats, outputs=[chats], mode=LATEST)

    def _request(self, fields: Fields, call: Call) -> QualityRequest:
        source = fields.pop("source")
        if source == PROMPTS and not ("prompts" in fields or "file" in fields):
            raise InputError("Type some, or choose a file.", field="prompts")
        if source == CHAT:
            if not fields["conversation"]:
                raise InputError("Choose one, or have a chat in the Chat tab first.", field="conversation")
            chat = call.engine.conversations.open(str(fields["conversation"]))
            request = chat.setup.request(chat.messages)
            fields |= request.model_dump(include={"raw", "system", "template", "tokenizer"})
            fields["conversation"] = request.messages
        return QualityRequest(**fields)


def _list_chats(call: Call) -> Any:
    return gr.update(choices=[(chat.title, chat.id) for chat in call.engine.conversations.list()])
