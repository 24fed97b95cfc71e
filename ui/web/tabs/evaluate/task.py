"""The part of Evaluate that finds which model, prompt and precision does the user's own task."""

from collections.abc import Mapping
from typing import Any

import gradio as gr
from markupsafe import Markup

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.studies.evaluate.records import FAILED, EvalRequest
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.draw import answers_html
from tokenpace.ui.report.evaluation import answered_case, named_rows
from tokenpace.ui.report.model import AnswerGrid
from tokenpace.ui.web.site import Updates, Values
from tokenpace.ui.web.tabs.evaluate import ballot, task_form
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import link
from tokenpace.ui.web.widgets.markup import FOLLOW_UP
from tokenpace.ui.web.widgets.studies import Pager
from tokenpace.ui.web.widgets.study_page import StudyPage

_FILTERS: dict[str, dict[str, Any]] = {
    "All cases": {},
    "Only failures": {"marks": [FAILED]},
    "Only disagreements": {"differing": True},
}


class TaskPart(StudyPage):
    kind, title, question, start_label = "evaluate", "Your task", "Which model does my task?", "Evaluate"
    explanation = (
        "Type a few cases with their right answers, or bring a file of them. Each model answers them all, and you see "
        "how many it gets right, how fast, and in how much memory. With no cases at hand, try the built-in tasks."
    )
    labels = task_form.LABELS

    def _lay_out_form(self) -> None:
        self._fields = task_form.TaskForm(self._site, self._opened)
        self._form, self._file = self._fields.inputs, self._fields.cases.file

    def _lay_out_panels(self) -> list[gr.HTML]:
        self._answers = markup.panel(elem_id=f"tp-{self.kind}-answers")
        self._answers.action(self._act, self.view.current, [self._result, self._answers], **FOLLOW_UP)
        return [self._answers]

    def _read(self, values: Values, visitor: gr.Request) -> EvalRequest:
        return EvalRequest(**self._fields.read(values, self._own_file(values, visitor), visitor))

    def _labels_for(self, values: Values) -> Mapping[str, str]:
        return self._fields.cases.labels(values)

    def _fill_panels(self, study: Study[Any], visitor: gr.Request) -> Updates:
        return {self._answers: self._draw_answers(study)} if study.done else {}

    def _act(self, study_id: str, visitor: gr.Request, event: gr.EventData) -> Updates:
        try:
            if not ((study := self.view.study(study_id, visitor)) and study.latest):
                return {self._answers: ""}
            if event.action not in ballot.ACTIONS:
                return {self._answers: self._draw_answers(study, event)}
            # The report is hidden until the voting ends, since it would show whose replies these are.
            if shown := ballot.after(event, self._site.engine_for(visitor).studies, study_id):
                return {self._result: "", self._answers: shown}
            updates = self._show(self.view.study(study_id, visitor), visitor)
            return {panel: updates[panel] for panel in (self._result, self._answers)}
        except TokenpaceError as error:
            return {self._answers: markup.error(error)}

    def _draw_answers(self, study: Study[Any], event: gr.EventData | None = None) -> Markup:
        result, palette = study.latest, self._site.palette
        assert result
        names, scored = named_rows(result, palette), any(row.total for row in result.rows) and not result.votes
        pager = Pager(study, dict(list(_FILTERS.items())[: 1 + scored + (scored and len(names) > 1)]), event)
        by_column = ({item.column: result.case_of(item) for item in items} for items in pager.rows)
        cases = [answered_case([cells.get(column) for column in range(len(names))]) for cells in by_column]
        grid = answers_html(AnswerGrid(names, cases, len(cases)), palette, link("History") + "/", self.kind)
        voting = ballot.invitation(result) if study.kind == TaskPart.kind else None
        replies = grid if cases else markup.note("No such cases.")
        return markup.join(voting, markup.heading("Every reply"), pager.bar, replies)
