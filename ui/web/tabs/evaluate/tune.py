"""The part of Evaluate that turns cases into a saved task."""

from typing import Any

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.studies.study import Study
from tokenpace.engine.studies.tune.records import DEFAULT_MINUTES, TuneRequest
from tokenpace.ui.report.draw import chart_html, table_html
from tokenpace.ui.report.tuning import loss_chart, plan_table
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.evaluate import task
from tokenpace.ui.web.widgets.calls import Call
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm


class TunePart(task.TaskPart):
    kind, title, question, start_label = "tune", "Tune", "Can it learn my task?", "Tune"
    explanation = (
        "Bring examples with their right answers: about 10 for each label, or 100 to extract fields. Tokenpace tries "
        "classifiers, examples in the prompt and a trained adapter, scores each on cases that it has not seen, and "
        "saves the best as a task that you can chat with and call."
    )

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        return not site.public

    def _lay_out_form(self, form: StudyForm) -> None:
        form.boxes(name=("Name of the task", "such as router"), minutes=("Minutes", f"{DEFAULT_MINUTES:g}"))
        task.lay_out_overwrite(form)
        task.lay_out_cases(form, [task.FILE, task.TYPED])
        task.lay_out_limits(form)
        with gr.Accordion("Test cases, models and when to abstain", open=False):
            form.file("test", "File of test cases")
            form.boxes(
                abstain_below=("Least confidence", "such as 80%"),
                pass_to=("Model to ask if unsure", "such as smollm2-1.7b"),
            )
            with form.only_if(gr.Checkbox(label="Choose the models myself"), [True]):
                form.targets("targets", "Models to try")

    def _request(self, fields: Fields, call: Call) -> TuneRequest:
        if "name" not in fields:
            raise InputError("Type one, such as router. The task is then the model task:router.", field="name")
        return TuneRequest(**task.with_check(fields))

    def _so_far(self, study: Study[Any]) -> h.Node:
        result, palette = study.latest, self._site.palette
        assert result
        loss, plan = chart_html(loss_chart(result), palette), table_html(plan_table(result), palette)
        return [h.p[h.strong[result.conclusion.headline]], loss, plan, super()._so_far(study)]
