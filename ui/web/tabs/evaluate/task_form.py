"""The form of an evaluation."""

import re
from typing import Any

import gradio as gr

from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.units import parse_counts, parse_seconds, parse_share, parse_size
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.evaluate.fields import FileBox, TargetList, at_field, lines, parsed, small_box, typed
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls

TYPED, FILE, BUILT_IN = "Typed", "A file", "Built-in tasks"
LABELS = {
    "targets": "Models to try",
    "cases": "Cases, one on each line",
    "file": "File of cases",
    "prompts": "Prompts to try",
    "expected": "Answer column",
    "column": "Prompt column",
    "check": "A reply is right if",
    "choices": "Field, pattern or answers",
    "tools": "Tools",
    "min_accuracy": "Least accuracy",
    "max_p95_s": "Longest wait, p95",
    "max_memory": "Most memory",
    "users": "Users at once",
}
LABELS |= {f"--{field}": LABELS[field] for field in ("expected", "column", "check", "choices", "tools", "users")}
LABELS |= {"--prompt": LABELS["prompts"], "--raw": "Raw mode", "--fresh": "Ask again what was asked before"}
_CHECKS = {
    "exact": "it is the answer",
    "contains": "it contains the answer",
    "number": "its number is the answer",
    "choice": "the answer is the likeliest choice",
    "json": "a field of its JSON is the answer",
    "regex": "it matches a pattern",
    "tool": "it calls the right tool",
}
_DETAILS = {
    "choice": "billing, delivery… (else all the answers)",
    "json": "label, or result.items.0",
    "regex": r"Answer: (\w+) (else the answer is the pattern)",
}
_ANSWER_MARK = re.compile(r"=>|\t")
_VARIANT_BORDER = re.compile(r"(?m)^[ \t]*-{3,}[ \t\r]*$")


def typed_cases(text: str | None) -> list[dict[str, str]]:
    """A tab marks the answer too, so that two columns can be pasted from a spreadsheet."""
    cases = []
    for line in lines(text):
        mark = max(_ANSWER_MARK.finditer(line), key=lambda found: found.start(), default=None)
        question, answer = (line[: mark.start()], line[mark.end() :]) if mark else (line, "")
        cases.append({"text": question.strip(), "expected": answer.strip()})
    return cases


class TaskForm:
    def __init__(self, site: Site, opened: list[Any]) -> None:
        self._source = gr.Radio([TYPED, FILE, BUILT_IN], value=TYPED, label="Cases", elem_classes="tp-segments")
        self._cases = gr.Textbox(
            label=LABELS["cases"],
            placeholder="I was charged twice. => billing\nWhere is my parcel? => delivery",
            lines=3,
            max_lines=8,
        )
        with gr.Column(visible=False, elem_classes="tp-side") as file_box:
            self.file = FileBox(site, LABELS["file"])
            with gr.Row():
                self._column = small_box(LABELS["column"], "automatic")
                self._expected = small_box(LABELS["expected"], "automatic")
        with gr.Column(elem_classes="tp-side") as own_box:
            self._prompts = gr.Textbox(
                label=LABELS["prompts"],
                info="Optional. {{text}} is the case, or name a column. A line of --- starts another",
                placeholder="Answer billing or delivery: {{text}}",
                lines=2,
                max_lines=8,
            )
            checks = [(words, name) for name, words in _CHECKS.items() if not (site.public and name == "regex")]
            self._check = gr.Dropdown(checks, value="exact", label=LABELS["check"], filterable=False)
            self._detail = small_box(LABELS["choices"], "", visible=False)
        self._targets = TargetList(site, opened, LABELS["targets"], options=True)
        with gr.Accordion("Limits", open=False), gr.Row():
            self._accuracy = small_box(LABELS["min_accuracy"], "such as 80%")
            self._p95 = small_box(LABELS["max_p95_s"], "such as 1.5s")
            self._memory = small_box(LABELS["max_memory"], "such as 1GB")
            self._users = small_box(LABELS["users"], "such as 1, 2, 4", visible=not site.public)
        with gr.Accordion("System prompt and settings", open=False):
            self._prompting = PromptControls(site, opened, folded=True)
            self._tools = gr.Textbox(label=LABELS["tools"], info="A JSON list, in OpenAI's form", max_lines=8)
            self._raw = gr.Checkbox(label=LABELS["--raw"], info="No chat template")
            self._fresh = gr.Checkbox(label=LABELS["--fresh"])
            self._sampling = SamplingControls(site, opened, DEFAULT_MAX_TOKENS)
        self.inputs = [
            *(self._source, self._cases, self._column, self._expected, self._prompts, self._check, self._detail),
            *(self._accuracy, self._p95, self._memory, self._users, self._tools, self._raw, self._fresh),
            *(*self._targets.inputs, *self._prompting.inputs, *self._sampling.inputs),
        ]
        self._source.change(_boxes_for_source, self._source, [self._cases, file_box, own_box], **QUIET)
        self._check.change(_box_for_check, self._check, self._detail, **QUIET)

    def read(self, values: Values, shown: Study[Any] | None, visitor: gr.Request) -> EvalRequest:
        return EvalRequest(
            targets=self._targets.read(values),
            **({} if values[self._source] == BUILT_IN else self._own_task(values, shown, visitor)),
            min_accuracy=parsed(values, self._accuracy, parse_share, "min_accuracy"),
            max_p95_s=parsed(values, self._p95, parse_seconds, "max_p95_s"),
            max_memory=parsed(values, self._memory, parse_size, "max_memory"),
            users=parsed(values, self._users, lambda text: parse_counts(text, "It"), "users") or (),
            tools=typed(values, self._tools) or (),
            raw=values[self._raw],
            fresh=values[self._fresh],
            settings=self._sampling.read(values),
            **self._prompting.read(values),
        )

    def _own_task(self, values: Values, shown: Study[Any] | None, visitor: gr.Request) -> dict[str, Any]:
        variants = (variant.strip() for variant in _VARIANT_BORDER.split(values[self._prompts] or ""))
        fields: dict[str, Any] = {"prompts": [variant for variant in variants if variant], **self._judging(values)}
        if values[self._source] == TYPED:
            if not (cases := typed_cases(values[self._cases])):
                raise at_field("cases", "Type a few, each as question => answer, or choose the built-in tasks.")
            return fields | {"cases": cases}
        if (file := self.file.read(values, shown, visitor)) is None:
            raise at_field("file", "Choose one: CSV, Excel, JSONL, JSON, Parquet or text.")
        return fields | {"file": file, "column": typed(values, self._column), "expected": typed(values, self._expected)}

    def _judging(self, values: Values) -> dict[str, Any]:
        check, detail = values[self._check], typed(values, self._detail)
        if check == "json" and not detail:
            raise at_field("choices", "Name the field that holds the answer, such as label.")
        if check == "choice" and detail:
            return {"check": check, "choices": [one.strip() for one in detail.split("|" if "|" in detail else ",")]}
        if check in _DETAILS and detail:
            return {"check": f"{check}:{detail}"}
        return {"check": None if check == "exact" else check}  # with no check named, cases may be only timed


def _boxes_for_source(source: str) -> list[Any]:
    return [gr.update(visible=shown) for shown in (source == TYPED, source == FILE, source != BUILT_IN)]


def _box_for_check(check: str) -> Any:
    return gr.update(visible=check in _DETAILS, placeholder=_DETAILS.get(check, ""))
