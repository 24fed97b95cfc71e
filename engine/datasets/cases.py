"""Cases: prompts with their expected answers. They stay in their file, which is read again for each use."""

import hashlib
import itertools
import json
import string
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import SEED_LIMIT, Settings
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.core.validation import Text, Validated, one_as_tuple
from tokenpace.engine.datasets.cells import as_text, folded, is_blank, parse_cell
from tokenpace.engine.datasets.items import MAX_CHOICES, READINGS, Item, Prompts
from tokenpace.engine.datasets.layouts import ASSERTION_COLUMN, Layout
from tokenpace.engine.datasets.messages import Pictures, to_tools
from tokenpace.engine.datasets.reader import read_items
from tokenpace.engine.datasets.templates import PromptTemplate
from tokenpace.engine.presets import built_in_texts

BUILT_IN = "the built-in tasks"
BUILT_IN_TOKENS = 32
MAX_VARIANTS = 26
_SHOWN_CHARACTERS = 200


class CaseSpec(Validated):
    """A spec says where the cases are, how each is put to a model, and how its reply is checked."""

    cases: Prompts | None = None
    """The cases as a list. Each is a text, a list of messages, or a row as a dict."""
    file: Path | None = None
    column: Text | None = None
    """The column that holds the prompts, if there is no template."""
    prompts: tuple[Annotated[Text, Field(max_length=1_000_000)], ...] = Field(default=(), max_length=MAX_VARIANTS)
    """Templates over a row's columns. With none, each row is sent as it is."""
    expected: Text | None = None
    """The column that holds the right answers."""
    only: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    """The positions, from 0, of the cases to use. By default all are used."""
    check: Text | Callable[[str, Any], object] | None = None
    """The name of a check, `auto` by default, or a function of the reply and the expected answer."""
    choices: tuple[Annotated[Text, Field(min_length=1)], ...] = Field(default=(), max_length=MAX_CHOICES)
    """The answers that the check `choice` ranks. By default, a row's own options, or else all the expected answers."""
    raw: bool = False
    system: Text | None = None
    template: Text | None = None
    tokenizer: Text | None = None
    settings: Settings = Field(default_factory=Settings)
    """Decoding is greedy unless these say how to sample."""
    tools: tuple[Tool, ...] = ()
    """The tools offered with every case that has none of its own. OpenAI's JSON is taken too, also as text."""

    _one_or_several = field_validator("prompts", mode="before")(one_as_tuple)
    _read_tools = field_validator("tools", mode="before")(to_tools)

    @model_validator(mode="after")
    def _cases_are_consistent(self) -> Self:
        if self.cases is not None and self.file is not None:
            raise ValueError("Give either cases or a file")
        if self.built_in and (self.prompts or self.column or self.expected or self.check_name != "auto"):
            raise ValueError("The built-in tasks have their own prompts, answers and check. Give cases of your own")
        if self.prompts and self.column:
            raise ValueError("A prompt template names its own columns. Leave the column out")
        if len(set(self.prompts)) < len(self.prompts):
            raise ValueError("Two of the prompts are the same. Give each once")
        if self.raw and (self.system or self.template):
            raise ValueError("Raw mode sends the text as it is: leave out the system prompt and the template")
        if self.choices and not self.ranks:
            raise ValueError("Listed answers are for the check 'choice'. Choose that, or leave them out")
        if self.ranks:
            given = self.settings.model_dump(exclude_defaults=True)
            if refused := [name for name in given if name not in ("temperature", "think") or given[name]]:
                raise ValueError(f"The check 'choice' writes no reply, so it cannot obey {', '.join(refused)}")
            if self.tools:
                raise ValueError("The check 'choice' writes no reply, so it can call no tool. Use the check 'tool'")
        return self

    @property
    def built_in(self) -> bool:
        return self.cases is None and self.file is None

    @property
    def ranks(self) -> bool:
        """Returns whether the model ranks listed answers and writes no reply."""
        return isinstance(self.check, str) and self.check.strip().lower() == "choice"

    @property
    def check_name(self) -> str:
        return getattr(self.check, "__name__", "function") if callable(self.check) else self.check or "auto"


@dataclass(frozen=True)
class Case:
    """A prompt with its right answer."""

    number: int
    """The case's position among the cases in use, from 0."""
    id: Any
    item: Item
    expected: Any
    """The right answer, or a list of right answers. If it is `None`, the case is only timed."""
    choices: tuple[str, ...] = ()
    """The row's own options, of which `expected` is one."""
    text: str = ""
    """The start of the cells that a template was filled with, for a report to show."""
    inputs: tuple[str, ...] = ()
    """The whole text of the cells that the prompt was made from."""

    @property
    def expected_column(self) -> str:
        return next(iter(self.item.expected_columns), "")

    @property
    def accepted(self) -> list[Any]:
        """Returns every answer that counts as right: each entry of an expected list, or an option and its letter."""
        listed = parse_cell(self.expected) if not self.choices else self.expected
        if isinstance(listed, list | tuple) and listed and not any(isinstance(x, Mapping | list) for x in listed):
            return [each for each in listed if not is_blank(each)] or [self.expected]
        if isinstance(listed, list | tuple):
            return [listed]
        return [self.expected, *(marker for marker, text in self.markers.items() if text == self.expected)]

    @property
    def markers(self) -> dict[str, str]:
        """Maps each option's letter or number to its text. A marker that is also some option's text is left out."""
        if not (self.choices and self.item.options):
            return {}
        texts = set(map(folded, self.choices))
        pairs = zip(self.item.options.markers, self.choices, strict=True)
        return {marker: text for marker, text in pairs if folded(marker) not in texts}

    @property
    def key(self) -> str:
        """Returns a hash of the case's content. It does not depend on the position, the id or the prompt template."""
        pictures = [image.digest for message in self.item.messages for image in message.images]
        return _digest([self.inputs, self.choices, pictures, folded(self.expected)])


def built_in_cases() -> list[dict[str, Any]]:
    tasks: dict[str, Any] = built_in_texts("tasks")
    return [{"id": name, "prompt": prompt, "expected": expected} for name, (prompt, expected) in tasks.items()]


class CaseReader:
    """Streams the cases that a spec describes. `max_bytes` and `pictures` set a public server's limits."""

    def __init__(self, spec: CaseSpec, max_bytes: int | None = None, pictures: Pictures | None = None) -> None:
        self.spec, file = spec, spec.file
        letters = string.ascii_uppercase if len(spec.prompts) > 1 else [""]
        self.variants = dict(zip(spec.prompts or [""], letters, strict=False))
        """Each template with its letter. With no template, the only key is the empty string."""
        self._templates = {source: PromptTemplate(source, self.variants[source]) for source in spec.prompts}
        rows, first = built_in_cases() if spec.built_in else spec.cases, next(iter(self._templates.values()), None)
        self._set = read_items(rows, file, spec.column, max_bytes, template=first, pictures=pictures)
        self.name = file.name if file else BUILT_IN if spec.built_in else "your cases"
        self.notes = self._set.notes
        self._stamp = self._file_stamp()

    def under(self, variant: str = "") -> Iterator[Case]:
        """Yields the cases with their prompts made by this template."""
        only, numbers = None if self.spec.only is None else set(self.spec.only), itertools.count()
        for position, item in self._items(variant):
            if only is None or position in only:
                yield self._case(next(numbers), position, item)

    def at(self, line: int | None, number: int, error: Exception) -> InputError:
        """Returns the error with the case's line or number in front, as in "cases.csv, line 7: …"."""
        place = f"line {line}" if line else f"case {number + 1}"
        text = f"{self.name}, {place}: {error}" if self.spec.file else f"{place.capitalize()}: {error}"
        return InputError(text, getattr(error, "code", None), field=getattr(error, "field", None))

    def request(self, item: Item, **fields: Any) -> Request:
        """Returns the request for a case, with `fields` such as its target."""
        common = {name: getattr(self.spec, name) for name in ("raw", "system", "template", "tokenizer", "tools")}
        request = item.request(self.spec.settings, **common | fields)
        own = request.settings
        changes: dict[str, Any] = {"max_tokens": own.max_tokens or (BUILT_IN_TOKENS if self.spec.built_in else None)}
        if own.temperature is None and not (own.top_k or own.top_p or own.min_p):
            changes["temperature"] = 0.0
        elif own.temperature != 0 and "seed" not in item.settings:
            # With one seed for all, every case would draw the same random numbers.
            changes["seed"] = int(_digest([own.seed, item.identity()]), 16) % min(SEED_LIMIT, 2**31)
        return request.model_copy(update={"settings": own.model_copy(update=changes)})

    def _items(self, variant: str) -> Iterator[tuple[int, Item]]:
        layout = Layout(self.spec.column, self._templates.get(variant), self.spec.expected, not self.spec.ranks)
        for position, item in enumerate(replace(self._set, layout=layout)):
            if position % 64 == 0 and self._file_stamp() != self._stamp:
                raise InputError(f"{self.name} has changed since the evaluation began. Run it again.")
            if item.problem:
                raise self.at(item.line, position, InputError(item.problem, field=item.problem_field))
            if len(item.expected_columns) > 1:
                either = " or ".join(map(repr, item.expected_columns))
                error = InputError(f"The expected answer could be {either}. Name its column.", field="expected")
                raise self.at(item.line, position, error)
            yield position, item

    def _case(self, number: int, position: int, item: Item) -> Case:
        column, expected, choices = next(iter(item.expected_columns), ""), item.expected, tuple[str, ...]()
        if isinstance(parsed := parse_cell(expected), dict) and not column.startswith(ASSERTION_COLUMN):
            expected = parsed
        is_null = expected is None and column and item.cells[column] is None  # a table's empty cell is not a null
        if is_null and self.spec.check_name.strip().lower().startswith("json"):
            expected = "null"
        if item.options and self._option_reading:
            choices = () if self.spec.choices else item.options.texts
            expected = None if expected is None else item.options.named_by(expected)[self._option_reading]
        used = {name for template in self._templates.values() for name in template.variables} or set(item.sources)
        inputs = [item.cells[name] for name in sorted(used & item.cells.keys())] or [item.identity()]
        texts = tuple(map(as_text, inputs))
        shown = " · ".join(texts)[:_SHOWN_CHARACTERS] if self._templates else ""
        return Case(number, position + 1 if item.id is None else item.id, item, expected, choices, shown, texts)

    @cached_property
    def _option_reading(self) -> str | None:
        """Returns which of READINGS fits every expected answer in the file, or `None` if they name no options."""
        fitting, any_fits, misfit = list(READINGS), False, None
        for position, item in self._items(next(iter(self.variants))):
            if item.options and item.expected is not None:
                own = item.options.named_by(item.expected)
                any_fits |= bool(own)
                if not (left := [reading for reading in fitting if reading in own]) and not misfit:
                    before = f" by {fitting[0]}, as the rows before it do" if own else ""
                    problem = f"The expected answer {as_text(item.expected)[:80]!r} does not name an option{before}."
                    misfit = self.at(item.line, position, InputError(f"{problem} Give every answer as a letter."))
                fitting = left or fitting
        if misfit and (any_fits or self.spec.ranks):
            raise misfit
        return None if misfit else fitting[0]

    def _file_stamp(self) -> tuple[int, int] | None:
        file = self.spec.file
        return (file.stat().st_mtime_ns, file.stat().st_size) if file and file.exists() else None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
