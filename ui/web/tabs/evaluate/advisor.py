"""The part of Evaluate that finds the best way to run a model on this machine."""

from collections.abc import Iterator
from typing import Any

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.advice.records import PROMPT_TOKENS, REPLY_TOKENS, AdviceRequest
from tokenpace.engine.studies.evaluate.records import EvalRequest
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.advice import plan_table
from tokenpace.ui.report.model import Report
from tokenpace.ui.web.downloads import CONVERTED_MODEL
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, on
from tokenpace.ui.web.widgets.studies import DRAWING_PAUSE_S
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm
from tokenpace.ui.web.widgets.study_page import StudyPage, download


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
