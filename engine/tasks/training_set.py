"""Turns training cases into methods, an inferred JSON schema, and augmented examples."""

import contextlib
import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise, zip_longest
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import Target
from tokenpace.engine.datasets.answers import Answers
from tokenpace.engine.datasets.cases import Case, CaseReader, CaseSpec
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.datasets.splits import duplicate_key
from tokenpace.engine.datasets.templates import PromptTemplate
from tokenpace.engine.tasks.method import Example, Method, MethodName

DEFAULT_SHOTS = 4
MAX_CASES = 20_000
_MAX_LISTED = 40  # the most labels or fields that an instruction lists; the schema still has them all
_SPARE_TOKENS = 32
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MAX_ENUM_VALUES, _CASES_FOR_EACH_VALUE = 20, 4
_SWAPPED_SHARE = 0.5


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
        if answers.kind == "objects" and self._schema is None and not spec.check_name.startswith("json:"):
            self._schema = infer_schema([(case.accepted[0], input_text(case)) for case in self.cases])

    @property
    def seen(self) -> tuple[str, ...]:
        return tuple(sorted({duplicate_key(example.text) for example in self.examples}))

    def as_given(self, model: str, revision: str | None) -> Method:
        """Returns the method that asks exactly as an evaluation would, with nothing added."""
        spec, settings = self._spec, self._spec.settings.replace(temperature=0)
        own = {name: getattr(spec, name) for name in ("raw", "template", "tokenizer", "tools")}
        return Method(model=model, revision=revision, prompt=self.prompt, system=self._system, settings=settings, **own)

    def method(self, name: MethodName, model: str, revision: str | None, shots: int | None = None) -> Method:
        """Returns a language model's method, whose replies are constrained to the labels or the schema."""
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
        if name != "lora" and not self._has_instruction:  # an adapter needs no instruction, and is faster without
            fields["system"] = self._instruction()
        if name in ("examples", "nearest"):
            fields["shots"] = shots = min(shots or DEFAULT_SHOTS, len(self.examples))
            # One extra example is kept, for when the input is itself one of the examples.
            fields["examples"] = self.examples if name == "nearest" else self._varied()[: shots + 1]
        return given.model_copy(update=fields)

    def _answer(self, case: Case) -> str:
        return self._answers.label_of(case.accepted[0]) or as_text(case.accepted[0])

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


def infer_schema(answers: Sequence[tuple[Any, str]]) -> dict[str, Any]:
    """Returns a JSON schema that allows all these answers. Each is a pair of a value and its input text."""
    options = []
    for kind in dict.fromkeys(type(value) for value, _ in answers):
        own = [(value, text) for value, text in answers if type(value) is kind]
        schema: dict[str, Any] = {"type": _TYPES.get(kind, "null")}
        if kind is dict:
            schema |= _object_schema(own)
        elif kind is list and (items := [(item, text) for value, text in own for item in value]):
            schema["items"] = infer_schema(items)
        elif kind is str and _are_categories(own):
            schema["enum"] = sorted({value for value, _ in own})
        options.append(schema)
    return options[0] if len(options) == 1 else {"anyOf": options}


def _object_schema(answers: Sequence[tuple[Any, str]]) -> dict[str, Any]:
    objects = [each for each, _ in answers]
    names = list(dict.fromkeys(name for each in objects for name in each))
    earlier = {pair for each in objects for pair in combinations(each, 2)}
    names.sort(key=lambda name: sum(second == name for _, second in earlier))
    fields = {name: infer_schema([(each[name], text) for each, text in answers if name in each]) for name in names}
    if all(names.index(first) < names.index(second) for first, second in earlier):
        required = [name for name in names if all(name in each for each in objects)]
        return {"properties": fields, "required": required, "additionalProperties": False}
    # The examples list their fields in different orders, usually that of the text. `properties` would force one.
    patterns = {"^" + re.sub(r"([\\.^$*+?()\[\]{}|])", r"\\\1", name) + "$": field for name, field in fields.items()}
    return {"patternProperties": patterns, "additionalProperties": False, "maxProperties": len(names)}


def _are_categories(answers: Sequence[tuple[Any, str]]) -> bool:
    """Whether a field is an enum of a few values. A field that is mostly copied from the input is not."""
    counts = Counter(value for value, _ in answers)
    few = len(counts) <= min(_MAX_ENUM_VALUES, len(answers) // _CASES_FOR_EACH_VALUE) and min(counts.values()) > 1
    copied = sum(value.casefold() in text.casefold() for value, text in answers)
    return few and len(counts) > 1 and copied < len(answers) / 2


class ValueSwapper:
    """Makes a new example by replacing extracted values, in its text and its answer, with other examples' values.

    A model then learns to copy from the text, where it would otherwise learn the few examples by heart. This is done
    only if every value of the answer is quoted from the text, so that no other field can be made wrong.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        self._spans = {example: spans for example in examples if (spans := _quoted_spans(example))}
        self._values = defaultdict(list)
        for example, spans in self._spans.items():
            for start, end, name in spans:
                self._values[name].append(example.text[start:end])

    def varied(self, example: Example, rng: random.Random) -> Example:
        if example not in self._spans:
            return example
        text, answer = example.text, json.loads(example.answer)
        for start, end, name in reversed(self._spans[example]):
            if rng.random() < _SWAPPED_SHARE:
                answer[name] = rng.choice(self._values[name])
                text = text[:start] + answer[name] + text[end:]
        return Example(text=text, answer=json.dumps(answer, ensure_ascii=False))


def _quoted_spans(example: Example) -> list[tuple[int, int, str]]:
    """Returns where each field's value stands in the text, or nothing unless each stands there once, by itself."""
    answer, spans = None, []
    with contextlib.suppress(ValueError):
        answer = json.loads(example.answer)
    for name, value in answer.items() if isinstance(answer, dict) else ():
        if value is None or value == "":
            continue
        found = list(re.finditer(rf"(?<!\w){re.escape(value)}(?!\w)", example.text)) if isinstance(value, str) else []
        if len(found) != 1:
            return []
        spans.append((*found[0].span(), name))
    spans.sort()
    return spans if all(before[1] <= after[0] for before, after in pairwise(spans)) else []
