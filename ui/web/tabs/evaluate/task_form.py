"""The form of an evaluation."""

import re
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.tasks.training_set import DEFAULT_SHOTS
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.widgets.kept_forms import UNKEPT
from tokenpace.ui.web.widgets.markup import QUIET, heading
from tokenpace.ui.web.widgets.picker import target_picker
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls
from tokenpace.ui.web.widgets.study_fields import Boxes, FileBox, TargetList, lines
from tokenpace.ui.wording.typed import read_typed

TYPED, FILE, BUILT_IN = "Typed", "A file", "Built-in tasks"
LABELS = {
    "targets": "Models to try",
    "cases": "Cases, one on each line",
    "file": "File of cases",
    "prompts": "Prompts to try",
    "expected": "Answer column",
    "column": "Prompt column",
    "check": "A reply is right if",
    "choices": "Field, pattern, answers or rubric",
    "judge": "Judge",
    "min_accuracy": "Least accuracy",
    "max_p95_s": "Longest wait, p95",
    "max_memory": "Most memory",
    "users": "Users at once",
    "examples": "File of examples",
    "shots": "Examples to show",
    "save": "Save the best as",
    "overwrite": "Replace a task of this name",
    "fresh": "Ask again what was asked before",
}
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
"""The checks that take a detail, each with the placeholder of its box."""
_ANSWER_MARK = re.compile(r"=>|\t")
_VARIANT_BORDER = re.compile(r"(?m)^[ \t]*-{3,}[ \t\r]*$")


def typed_cases(text: str | None) -> list[dict[str, str]]:
    """Reads a case from each line. A tab marks the answer too, so two columns can be pasted from a spreadsheet."""
    cases = []
    for line in lines(text):
        mark = max(_ANSWER_MARK.finditer(line), key=lambda found: found.start(), default=None)
        question, answer = (line[: mark.start()], line[mark.end() :]) if mark else (line, "")
        cases.append({"text": question.strip(), "expected": answer.strip()})
    return cases


class CaseFields:
    """The controls that say what the cases are, and how they are asked and judged."""

    def __init__(self, site: Site, opened: list[Any], sources: tuple[str, ...] = (TYPED, FILE, BUILT_IN)) -> None:
        first = sources[0]
        self._source = gr.Radio(list(sources), value=first, label="Cases", elem_classes="tp-segments")
        self._typed = gr.Textbox(
            label=LABELS["cases"],
            placeholder="I was charged twice. => billing\nWhere is my parcel? => delivery",
            lines=3,
            max_lines=8,
            visible=first == TYPED,
        )
        with gr.Column(visible=first == FILE, elem_classes="tp-side") as file_box:
            self.file = FileBox(site, LABELS["file"])
            self._columns = Boxes(LABELS, column="automatic", expected="automatic")
        with gr.Column(elem_classes="tp-side") as own_box:
            self._prompts = gr.Textbox(
                label=LABELS["prompts"],
                info="Optional. {{text}} is the case, or name a column. A line of --- starts another",
                placeholder="Answer billing or delivery: {{text}}",
                lines=2,
                max_lines=8,
            )
            checks = [
                (words, name) for name, words in _CHECKS.items() if not (site.public and name in ("regex", "judge"))
            ]
            self._check = gr.Dropdown(checks, value="auto", label=LABELS["check"], filterable=False)
            self._detail = gr.Textbox(label=LABELS["choices"], max_lines=4, visible=False)
            with gr.Column(visible=False, elem_classes="tp-side") as judge_box:
                gr.HTML(heading(LABELS["judge"]), js_on_load=None, apply_default_css=False)
                self._judge = target_picker(site, opened, label=LABELS["judge"])
        self.inputs = [self._source, self._typed, *self.file.inputs, *self._columns.inputs]
        self.inputs += [self._prompts, self._check, self._detail, *self._judge.inputs]
        self._source.change(_boxes_for_source, self._source, [self._typed, file_box, own_box], **QUIET)
        self._check.change(_box_for_check, self._check, [self._detail, judge_box], **QUIET)

    def read(self, values: Values, file: Path | None) -> dict[str, Any]:
        if values[self._source] == BUILT_IN:
            return {}
        variants = (variant.strip() for variant in _VARIANT_BORDER.split(values[self._prompts] or ""))
        fields: dict[str, Any] = {"prompts": [variant for variant in variants if variant], **self._judging(values)}
        if values[self._source] == TYPED:
            if not (cases := typed_cases(values[self._typed])):
                raise InputError("Type a few, each as question => answer, or choose a file.", field="cases")
            return fields | {"cases": cases}
        if file is None:
            raise InputError("Choose one: CSV, Excel, JSONL, JSON, Parquet or text.", field="file")
        return fields | {"file": file, **self._columns.read(values)}

    def labels(self, values: Values) -> dict[str, str]:
        """Returns the form's labels, with an error in a hidden control shown at the one that is in sight."""
        hidden = {TYPED: ("file", "column", "expected"), FILE: ("cases",)}.get(values[self._source], ())
        shown = LABELS | dict.fromkeys(hidden, LABELS["cases" if values[self._source] == TYPED else "file"])
        return shown | ({} if values[self._check] in _DETAILS else {"choices": LABELS["check"]})

    def _judging(self, values: Values) -> dict[str, Any]:
        check, detail = values[self._check], (values[self._detail] or "").strip()
        if check == "choice":
            return {"check": check, **read_typed(choices=detail)}
        if check == "judge":
            if not detail:
                raise InputError("Say what a good reply is, so that the judge can tell.", field="choices")
            return {"check": f"judge:{detail}", "judge": str(self._judge.read(values))}
        return {"check": None if check == "auto" else f"{check}:{detail}" if check in _DETAILS and detail else check}


def limit_boxes(site: Site) -> Boxes:
    with gr.Accordion("Limits", open=False):
        users = None if site.public else "such as 1, 2, 4"
        return Boxes(
            LABELS, min_accuracy="such as 80%", max_p95_s="such as 1.5s", max_memory="such as 1GB", users=users
        )


class TaskForm:
    def __init__(self, site: Site, opened: list[Any]) -> None:
        self.cases = CaseFields(site, opened)
        self._targets = TargetList(site, opened, LABELS["targets"], options=True)
        self._limits = limit_boxes(site)
        with gr.Accordion("Examples, and saving as a task", open=False, visible=not site.public):
            self._examples = FileBox(site, LABELS["examples"])
            self._saving = Boxes(LABELS, shots=str(DEFAULT_SHOTS), save=None if site.public else "such as router")
            self._overwrite = gr.Checkbox(label=LABELS["overwrite"], elem_classes=UNKEPT)
        self.cases.file.uploads += [*self._examples.uploads, self._overwrite]  # read, and not stored with the form
        with gr.Accordion("System prompt and settings", open=False):
            self._prompting = PromptControls(site, opened, folded=True)
            self._tools = gr.Textbox(label="Tools", info="A JSON list, in OpenAI's form", max_lines=8)
            self._raw = gr.Checkbox(label="Raw mode", info="No chat template")
            self._fresh = gr.Checkbox(label=LABELS["fresh"])
            self._sampling = SamplingControls(site, opened, DEFAULT_MAX_TOKENS)
        groups = (
            self.cases,
            self._targets,
            self._limits,
            self._examples,
            self._saving,
            self._prompting,
            self._sampling,
        )
        self.inputs = [*(control for group in groups for control in group.inputs), self._tools, self._raw, self._fresh]

    def read(self, values: Values, file: Path | None, visitor: gr.Request) -> dict[str, Any]:
        """Returns the fields of an EvalRequest."""
        return {
            "targets": self._targets.read(values),
            "examples": self._examples.read(values, None, visitor),
            "overwrite": values[self._overwrite],
            **self._saving.read(values),
            "raw": values[self._raw],
            "fresh": values[self._fresh],
            "settings": self._sampling.read(values),
            **self.cases.read(values, file),
            **self._limits.read(values),
            **read_typed(tools=values[self._tools]),
            **self._prompting.read(values),
        }


def _boxes_for_source(source: str) -> list[Any]:
    return [gr.update(visible=shown) for shown in (source == TYPED, source == FILE, source != BUILT_IN)]


def _box_for_check(check: str) -> list[Any]:
    return [
        gr.update(visible=check in _DETAILS, placeholder=_DETAILS.get(check, "")),
        gr.update(visible=check == "judge"),
    ]
