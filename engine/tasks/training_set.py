"""Cases as material to learn from, and the methods that can be made of them."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import Target
from tokenpace.engine.datasets.answers import Answers
from tokenpace.engine.datasets.cases import Case, CaseReader, CaseSpec
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.datasets.splits import duplicate_key
from tokenpace.engine.datasets.templates import PromptTemplate
from tokenpace.engine.tasks.method import Example, Method, MethodName
from tokenpace.engine.tasks.objects import infer_schema

DEFAULT_SHOTS = 4
MAX_CASES = 20_000
_MAX_LISTED = 40  # of labels or fields in an instruction; the reply is held to all of them regardless
_SPARE_TOKENS = 32
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def input_text(case: Case) -> str:
    """Returns what a user would send to a task for this case: its one cell, or else its filled prompt."""
    if case.text and len(case.item.sources) == 1 and not case.item.options:  # a template was filled with one cell
        return as_text(case.item.cells[case.item.sources[0]])
    return case.item.messages[-1].content if case.item.messages else case.item.prompt or ""


def plain_cases(reader: CaseReader, variant: str) -> list[Case]:
    """Reads the cases, and refuses any that is more than one text, since a task takes no more."""
    cases = list[Case]()
    for case in reader.under(variant):
        item, turns = case.item, [turn for turn in case.item.messages if turn.role != "system"]
        extras = {
            "several turns": len(turns) > 1 or item.follow_ups,
            "a picture": any(turn.images for turn in turns),
            "settings or tools of its own": item.settings or item.tool_use,
            "a system prompt unlike the first case's": cases and _system_of(case) != _system_of(cases[0]),
        }
        if extra := next((name for name, has in extras.items() if has), None):
            raise reader.at(item.line, case.number, InputError(f"A task takes one text, and this case has {extra}."))
        if len(cases) == MAX_CASES:
            raise InputError(f"A task learns from {MAX_CASES:,} cases at most. Take a sample of {reader.name}.")
        cases.append(case)
    return cases


class TrainingSet:
    """The cases that methods may learn from. `spec` has the user's own prompt and settings."""

    def __init__(self, spec: CaseSpec, variant: str, cases: Sequence[Case], answers: Answers) -> None:
        if name := next((name for name in _SAMPLING if getattr(spec.settings, name)), None):
            raise InputError(
                f"A task gives the same answer every time, so it cannot obey `settings.{name}`. Leave that out.",
                field=f"settings.{name}",
            )
        self._spec, self._answers, self.labels = spec, answers, answers.labels
        self.cases = [case for case in cases if case.expected is not None]
        self.examples = tuple(Example(text=input_text(case), answer=self._answer(case)) for case in self.cases)
        first = cases[0]
        fills = variant and (input_text(first) in first.inputs or len(PromptTemplate(variant).variables) > 1)
        self.prompt, self._system = variant if fills else None, _system_of(first) or spec.system
        self._has_instruction = bool(variant or self._system or spec.raw)
        self._schema = spec.settings.json_schema
        objects = [(case.accepted[0], input_text(case)) for case in self.cases]
        if answers.kind == "objects" and self._schema is None and not spec.check_name.startswith("json:"):
            self._schema = infer_schema(*zip(*objects, strict=True))

    @property
    def seen(self) -> tuple[str, ...]:
        return tuple(sorted({duplicate_key(example.text) for example in self.examples}))

    def as_given(self, model: str, revision: str | None) -> Method:
        """Returns the method that asks exactly as an evaluation would, with nothing added."""
        spec, settings = self._spec, self._spec.settings.replace(temperature=0)
        own = {name: getattr(spec, name) for name in ("raw", "template", "tokenizer", "tools")}
        return Method(model=model, revision=revision, prompt=self.prompt, system=self._system, settings=settings, **own)

    def method(self, name: MethodName, model: str, revision: str | None, shots: int | None = None) -> Method:
        """Returns a language model's method, whose replies are held to the labels or the schema."""
        given = self.as_given(model, revision)
        settings, remote = given.settings, Target.parse(model).remote
        can_hold = not (settings.stop or settings.stop_tokens or settings.ignore_eos or given.tools)
        if can_hold:
            settings = settings.replace(json_schema=self._schema)
        if not (remote or given.raw or settings.think or settings.reasoning_effort or settings.thinking_tokens):
            # An answer has no more tokens than bytes, so this stops only a reply that has run away.
            longest = max(len(example.answer.encode()) for example in self.examples)
            settings = settings.replace(think=False, max_tokens=settings.max_tokens or longest + _SPARE_TOKENS)
        fields: dict[str, Any] = {"name": name, "settings": settings}
        fields["labels"] = self.labels if can_hold and not self._schema else ()
        if name != "lora" and not self._has_instruction:  # an adapter needs none, and is faster without
            fields["system"] = self._instruction()
        if name in ("examples", "nearest"):
            fields["shots"] = shots = min(shots or DEFAULT_SHOTS, len(self.examples))
            # The spare one stands in when the input is itself one of the examples.
            fields["examples"] = self.examples if name == "nearest" else self._varied()[: shots + 1]
        return given.model_copy(update=fields)

    def _answer(self, case: Case) -> str:
        answer = case.accepted[0]
        if self.labels:
            return self._answers.label_of(answer) or as_text(answer)
        is_json = isinstance(answer, dict | list | tuple)
        return json.dumps(answer, ensure_ascii=False, default=str) if is_json else as_text(answer)

    def _instruction(self) -> str | None:
        if self.labels:
            listed = f": {', '.join(self.labels)}" if len(self.labels) <= _MAX_LISTED else ""
            return f"Classify the user's text. Answer only with its label{listed}."
        if fields := self._answers.fields:
            return f"Describe the user's text as a JSON object. Its fields can be {', '.join(fields[:_MAX_LISTED])}."
        return None

    def _varied(self) -> tuple[Example, ...]:
        """Returns the examples in an order that shows each answer once before it shows any twice."""
        by_answer = defaultdict(list)
        for example in random.Random(0).sample(self.examples, len(self.examples)):
            by_answer[example.answer].append(example)
        return tuple(example for turn in zip_longest(*by_answer.values()) for example in turn if example)


def _system_of(case: Case) -> str | None:
    return case.item.messages[0].content if case.item.has_system else None
