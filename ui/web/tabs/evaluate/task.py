"""The parts of Evaluate that work on the user's own cases: finding a model that does the task, and tuning one."""

import re
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.studies.evaluate.records import FAILED, EvalRequest
from tokenpace.engine.studies.study import Study
from tokenpace.engine.studies.tune.records import DEFAULT_MINUTES, TuneRequest
from tokenpace.engine.tasks.training_set import DEFAULT_SHOTS
from tokenpace.ui.report.draw import answers_html, chart_html, table_html
from tokenpace.ui.report.evaluation import answered_case, named_rows
from tokenpace.ui.report.model import AnswerGrid
from tokenpace.ui.report.tuning import loss_chart, plan_table
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.evaluate import ballot
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, Call, Updates, on
from tokenpace.ui.web.widgets.page_tab import link
from tokenpace.ui.web.widgets.studies import Pager, StudyPage
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm, lines
from tokenpace.ui.wording.typed import read_typed

TYPED, FILE, BUILT_IN = "Typed", "A file", "Built-in tasks"
_CHECKS = {
    "auto": "it gives the answer (automatic)",
    "exact": "it is exactly the answer",
    "contains": "it contains the answer",
    "number": "its number is the answer",
    "choice": "the answer is the likeliest choice",
    "json": "its JSON has the answer",
    "regex": "it matches a pattern",
    "tool": "it calls the right tool",
    "judge": "another model judges it good",
}
_DETAILS = {
    "choice": "billing, delivery… (else all the answers)",
    "json": "one field, such as label (else all of them)",
    "regex": r"Answer: (\w+) (else the answer is the pattern)",
    "judge": "The reply is polite and answers the question.",
}
"""The checks that take an argument, such as a pattern or a rubric, each with the placeholder of its box."""
_ANSWER_MARK = re.compile(r"=>|\t")
_VARIANT_BORDER = re.compile(r"(?m)^[ \t]*-{3,}[ \t\r]*$")


def typed_cases(text: str | None) -> list[dict[str, str]]:
    """Reads a `question => answer` case from each line. A tab works too, for two pasted spreadsheet columns."""
    cases = []
    for line in lines(text):
        mark = max(_ANSWER_MARK.finditer(line), key=lambda found: found.start(), default=None)
        question, answer = (line[: mark.start()], line[mark.end() :]) if mark else (line, "")
        cases.append({"text": question.strip(), "expected": answer.strip()})
    return cases


def _lay_out_cases(form: StudyForm, sources: list[str]) -> None:
    """Adds the controls for the cases, their prompts and their check. `_with_check` reads them."""
    source = gr.Radio(sources, value=sources[0], label="Cases", elem_classes="tp-segments")
    with form.only_if(source, [TYPED], errors_at="file"):
        example = "I was charged twice. => billing\nWhere is my parcel? => delivery"
        typed = gr.Textbox(label="Cases, one on each line", placeholder=example, lines=3, max_lines=8)
        form.add("cases", typed, typed_cases)
    with form.only_if(source, [FILE], errors_at="cases"):
        form.file("file", "File of cases")
        form.boxes(column=("Prompt column", "automatic"), expected=("Answer column", "automatic"))
    with form.only_if(source, [TYPED, FILE]):
        about = "Optional. {{text}} is the case, or name a column. A line of --- starts another"
        example = "Answer billing or delivery: {{text}}"
        prompts = gr.Textbox(label="Prompts to try", info=about, placeholder=example, lines=2, max_lines=8)
        form.add("prompts", prompts, _variants)
        closed = ("regex", "judge") if form.site.public else ()
        checks = [(words, name) for name, words in _CHECKS.items() if name not in closed]
        check = form.add("check", gr.Dropdown(checks, value="auto", label="A reply is right if", filterable=False))
        with form.only_if(check, _DETAILS, errors_at="check"):
            detail = gr.Textbox(label="Field, pattern, answers or rubric", lines=2, max_lines=4)
            form.add("choices", detail, lambda text: (text or "").strip())
        with form.only_if(check, ["judge"]):
            form.target("judge", "Judge")
    on(form.site, check.change, lambda call: gr.update(placeholder=_DETAILS.get(call[check], "")), [check], [detail])


def _with_check(fields: Fields) -> Fields:
    """Refuses a form with no cases, and joins the check with its detail, as in `json:label`."""
    if fields.get("cases") == []:
        raise InputError("Type a few, each as question => answer, or choose a file.", field="cases")
    if "file" in fields and fields["file"] is None:
        raise InputError("Choose one: CSV, Excel, JSONL, JSON, Parquet or text.", field="file")
    check, detail = fields.pop("check", "auto"), fields.pop("choices", "")
    if check == "judge" and not detail:
        raise InputError("Say what a good reply is, so that the judge can tell.", field="choices")
    if check == "choice":
        return fields | {"check": check, **read_typed(choices=detail)}
    return fields if check == "auto" else fields | {"check": f"{check}:{detail}" if detail else check}


def _lay_out_limits(form: StudyForm) -> None:
    with gr.Accordion("Limits", open=False):
        form.boxes(
            min_accuracy=("Least accuracy", "such as 80%"),
            max_p95_s=("Longest wait, p95", "such as 1.5s"),
            max_memory=("Most memory", "such as 1GB"),
            users=("Users at once", None if form.site.public else "such as 1, 2, 4"),
        )


def _lay_out_overwrite(form: StudyForm) -> None:
    form.add("overwrite", gr.Checkbox(label="Replace a task of this name", elem_classes=markup.UNKEPT))


def _variants(text: str | None) -> list[str]:
    return [variant.strip() for variant in _VARIANT_BORDER.split(text or "") if variant.strip()]


class TaskPart(StudyPage):
    kind, title, question, start_label = "evaluate", "Your task", "Which model does my task?", "Evaluate"
    explanation = (
        "Type a few cases with their right answers, or bring a file of them. Each model answers them all, and you see "
        "how many it gets right, how fast, and in how much memory. With no cases at hand, try the built-in tasks."
    )

    def _lay_out_form(self, form: StudyForm) -> None:
        _lay_out_cases(form, [TYPED, FILE, BUILT_IN])
        form.targets("targets", "Models to try", options=True)
        _lay_out_limits(form)
        if not self._site.public:
            with gr.Accordion("Examples, and saving as a task", open=False):
                form.file("examples", "File of examples")
                form.boxes(shots=("Examples to show", str(DEFAULT_SHOTS)), save=("Save the best as", "such as router"))
                _lay_out_overwrite(form)
        with gr.Accordion("System prompt and settings", open=False):
            form.system_prompt_and_template(folded=True)
            form.add("tools", gr.Textbox(label="Tools", info="A JSON list, in OpenAI's form", max_lines=8))
            form.add("raw", gr.Checkbox(label="Raw mode", info="No chat template"))
            form.add("fresh", gr.Checkbox(label="Ask again what was asked before"))
            form.sampling()

    def _request(self, fields: Fields, call: Call) -> EvalRequest:
        return EvalRequest(**_with_check(fields))

    def _lay_out_panels(self) -> list[gr.HTML]:
        self._answers = answers = markup.panel(elem_id=f"tp-{self.kind}-answers")
        on(self._site, answers.action, self._turn_or_vote, [self.current], [self._result], errors=answers, mode=EVERY)
        return [answers]

    def _fill_panels(self, study: Study[Any], call: Call) -> Updates:
        return {self._answers: self._draw_answers(study)} if study.done else {}

    def _turn_or_vote(self, call: Call) -> Updates:
        if not ((study := self._study(call)) and study.latest):
            return {self._answers: ""}
        if call.event.action not in ballot.ACTIONS:
            return {self._answers: self._draw_answers(study, call.event)}
        # The report is hidden until the voting ends, since it would show whose replies these are.
        if shown := ballot.after(call.event, call.engine.studies, study.id):
            return {self._result: "", self._answers: shown}
        updates = self._draw(self._study(call), call)
        return {panel: updates[panel] for panel in self._panels}

    def _draw_answers(self, study: Study[Any], event: gr.EventData | None = None) -> Markup:
        result, palette = study.latest, self._site.palette
        assert result
        names = named_rows(result, palette)
        filters: dict[str, dict[str, Any]] = {"All cases": {}}
        if any(row.total for row in result.rows) and not result.votes:
            filters["Only failures"] = {"marks": [FAILED]}
            if len(names) > 1:
                filters["Only disagreements"] = {"differing": True}
        pager = Pager(study, filters, event)
        by_column = ({item.column: result.case_of(item) for item in items} for items in pager.rows)
        cases = [answered_case([cells.get(column) for column in range(len(names))]) for cells in by_column]
        grid = answers_html(AnswerGrid(names, cases, len(cases)), palette, link("History") + "/", self.kind)
        voting = ballot.invitation(result) if study.kind == TaskPart.kind else None
        replies = grid if cases else markup.note("No such cases.")
        return markup.join(voting, markup.heading("Every reply"), pager.bar, replies)


class TunePart(TaskPart):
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
        _lay_out_overwrite(form)
        _lay_out_cases(form, [FILE, TYPED])
        _lay_out_limits(form)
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
        return TuneRequest(**_with_check(fields))

    def _so_far(self, study: Study[Any]) -> h.Node:
        result, palette = study.latest, self._site.palette
        assert result
        loss, plan = chart_html(loss_chart(result), palette), table_html(plan_table(result), palette)
        return [h.p[h.strong[result.conclusion.headline]], loss, plan, super()._so_far(study)]
