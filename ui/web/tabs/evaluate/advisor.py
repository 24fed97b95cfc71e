"""The part of Evaluate that finds the best way to run a model on this machine."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.advice.records import PROMPT_TOKENS, REPLY_TOKENS, AdviceRequest
from tokenpace.engine.studies.evaluate.records import EvalRequest
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.advice import plan_table
from tokenpace.ui.report.model import Report
from tokenpace.ui.web.downloads import CONVERTED_MODEL
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.studies import DRAWING_PAUSE_S
from tokenpace.ui.web.widgets.study_fields import Boxes, OwnPrompts, TargetList
from tokenpace.ui.web.widgets.study_page import StudyPage, download


class AdvisorPart(StudyPage):
    kind, title, question, start_label = "advice", "Advisor", "How do I run it best?", "Measure and advise"
    explanation = (
        "The advisor tries each runtime, precision and thread count of a model, and recommends the fastest for your "
        "kind of work, within your limits. Ask first what it will take."
    )
    labels: ClassVar[Mapping[str, str]] = {
        "models": "Models to consider",
        "prompt_tokens": "Tokens in",
        "reply_tokens": "Tokens out",
        "users": "People at once",
        "max_memory": "Memory limit",
        "max_ttft_s": "First-token limit",
        "max_kl": "Drift limit, KL",
        "threads": "Thread counts",
        "prompts": "Prompts like yours",
        "column": "Prompt column",
        "evaluation": "Check answers on the built-in tasks",
    }

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        return not site.public

    def _lay_out_form(self) -> None:
        site, labels = self._site, self.labels
        self._ask_for_plan = gr.Button("What will it take?", size="md")
        self._plan = markup.panel(elem_id="tp-advice-plan")
        self._models = TargetList(site, self._opened, labels["models"], False, options=True, whole_by_default=True)
        self._work = Boxes(
            labels,
            prompt_tokens=str(PROMPT_TOKENS),
            reply_tokens=str(REPLY_TOKENS),
            users="1",
            max_memory="such as 4GB",
            max_ttft_s="such as 500ms",
        )
        self._tasks = gr.Checkbox(label=labels["evaluation"])
        with gr.Accordion("Your own prompts, and what to measure", open=False):
            self._prompts = OwnPrompts(site, labels)
            self._more = Boxes(labels, max_kl="such as 0.01", threads="half the cores, and all")
            self._every = gr.Checkbox(label="Measure slow options in full too")
            self._fresh = gr.Checkbox(label="Measure everything again")
        self._form = [*self._models.inputs, *self._work.inputs, self._tasks, *self._prompts.inputs]
        self._form += [*self._more.inputs, self._every, self._fresh]
        self._file = self._prompts.file

    def _lay_out_panels(self) -> list[gr.HTML]:
        inputs = {self.view.current, *self._form, *self._prompts.file.uploads}
        self._ask_for_plan.click(self._show_plan, inputs, self._plan, **QUIET)
        return [self._plan]

    def _read(self, values: Values, visitor: gr.Request) -> AdviceRequest:
        fields = self._work.read(values) | self._more.read(values)
        if len(users := fields.pop("users", [1])) != 1:
            raise InputError("Give one number.", field="users")
        return AdviceRequest(
            models=self._models.read(values),
            users=users[0],
            evaluation=EvalRequest() if values[self._tasks] else None,
            every_option=values[self._every],
            fresh=values[self._fresh],
            pause_s=DRAWING_PAUSE_S,
            **fields | self._prompts.read(values, self._own_file(values, visitor)),
        )

    def _show_plan(self, values: Values, visitor: gr.Request) -> Iterator[str]:
        yield markup.waiting("Looking the models up")
        try:
            plan = plan_table(self._site.engine.plan_advice(self._read(values, visitor)), self._site.palette)
        except TokenpaceError as error:
            yield markup.error(error, self.labels)
            return
        steps = [f"{name}: {work}" for name, work in plan.rows]
        yield markup.join(h.p[plan.title], markup.folded("What there is to do", [*steps, *plan.notes]))

    def _actions(self, study: Study[Any], report: Report, visitor: gr.Request) -> list[h.Node]:
        converted = report.target and Target.recorded(report.target).traits.converts
        export = [download("Export the converted folder", study, CONVERTED_MODEL)] if converted else []
        return [*super()._actions(study, report, visitor), *export]
