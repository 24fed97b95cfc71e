"""The part of Evaluate that turns cases into a saved task."""

from collections.abc import Mapping
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.studies.study import Study
from tokenpace.engine.studies.tune.records import DEFAULT_MINUTES, TuneRequest
from tokenpace.ui.report.draw import chart_html, table_html
from tokenpace.ui.report.tuning import loss_chart, plan_table, tuning_report
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.tabs.evaluate import task_form
from tokenpace.ui.web.tabs.evaluate.task import TaskPart
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.kept_forms import UNKEPT
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.study_fields import Boxes, FileBox, TargetList

LABELS = task_form.LABELS | {
    "name": "Name of the task",
    "minutes": "Minutes",
    "test": "File of test cases",
    "abstain_below": "Least confidence",
    "pass_to": "Model to ask if unsure",
}


class TunePart(TaskPart):
    kind, title, question, start_label = "tune", "Tune", "Can it learn my task?", "Tune"
    explanation = (
        "Bring examples with their right answers: about 10 for each label, or 100 to extract fields. Tokenpace tries "
        "classifiers, examples in the prompt and a trained adapter, scores each on cases that it has not seen, and "
        "saves the best as a task that you can chat with and call."
    )
    labels = LABELS

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        return not site.public

    def _lay_out_form(self) -> None:
        self._naming = Boxes(LABELS, name="such as router", minutes=f"{DEFAULT_MINUTES:g}")
        self._overwrite = gr.Checkbox(label=LABELS["overwrite"], elem_classes=UNKEPT)
        self._cases = task_form.CaseFields(self._site, self._opened, (task_form.FILE, task_form.TYPED))
        self._limits = task_form.limit_boxes(self._site)
        with gr.Accordion("Test cases, models and when to abstain", open=False):
            self._test = FileBox(self._site, LABELS["test"])
            self._unsure = Boxes(LABELS, abstain_below="such as 80%", pass_to="such as smollm2-1.7b")
            self._chooses = gr.Checkbox(label="Choose the models myself")
            with gr.Column(visible=False, elem_classes="tp-side") as models:
                self._targets = TargetList(self._site, self._opened, LABELS["targets"])
        self._chooses.change(lambda on: gr.update(visible=on), self._chooses, models, **QUIET)
        groups = (self._naming, self._cases, self._limits, self._test, self._unsure, self._targets)
        self._form = [*(control for group in groups for control in group.inputs), self._chooses]
        self._file = self._cases.file
        self._file.uploads += [*self._test.uploads, self._overwrite]  # these are read, and not stored with the form

    def _read(self, values: Values, visitor: gr.Request) -> TuneRequest:
        if "name" not in (naming := self._naming.read(values)):
            raise InputError("Type one, such as router. The task is then the model task:router.", field="name")
        return TuneRequest(
            **naming | self._unsure.read(values) | self._limits.read(values),
            **self._cases.read(values, self._own_file(values, visitor)),
            targets=self._targets.read(values) if values[self._chooses] else (),
            test=self._test.read(values, None, visitor),
            overwrite=values[self._overwrite],
        )

    def _labels_for(self, values: Values) -> Mapping[str, str]:
        return LABELS | self._cases.labels(values)

    def _live(self, study: Study[Any]) -> Any:
        def draw() -> Markup | str:
            if (result := study.latest) is None:
                return ""
            palette, loss = self._site.palette, loss_chart(result)
            return markup.join(
                h.p[h.strong[result.conclusion.headline]],
                chart_html(loss, palette) if loss.series else None,
                table_html(plan_table(result), palette),
                self._so_far(tuning_report(result, palette)),
            )

        return draw
