"""The cases of an evaluation. They stay in their file, which is read once for each row of the grid."""

import os
import string
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import SAMPLING_FIELDS, SEED_LIMIT
from tokenpace.engine.datasets.cells import is_blank, normal, structured
from tokenpace.engine.datasets.formats import Row
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.layouts import EXPECTED_COLUMNS, ID_COLUMNS, to_item, with_prompt
from tokenpace.engine.datasets.pictures import PICTURE_COLUMNS, Pictures
from tokenpace.engine.datasets.reader import read_items
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.studies.evaluate.checks import as_text, folded, make_check
from tokenpace.engine.studies.evaluate.results import Commonest
from tokenpace.engine.studies.evaluate.spec import MAX_CHOICES, EvalRequest
from tokenpace.engine.studies.evaluate.variants import Variant, variable_name
from tokenpace.engine.studies.measurements import fingerprint

BUILT_IN = "the built-in tasks"
BUILT_IN_TOKENS = 32
MAX_LABELS = 20
_LABEL_CHARACTERS = 200


@dataclass(frozen=True)
class Case:
    number: int
    id: Any
    item: Item
    expected: Any
    choices: tuple[str, ...] = ()
    """The row's own."""
    text: str = ""


def built_in_cases() -> list[dict[str, Any]]:
    tasks: dict[str, Any] = built_in_texts("tasks")
    return [{"id": name, "prompt": prompt, "expected": expected} for name, (prompt, expected) in tasks.items()]


class CaseReader:
    def __init__(self, request: EvalRequest, max_bytes: int | None = None, pictures: Pictures | None = None) -> None:
        self._request, file = request, request.file
        self._pictures = pictures or Pictures(file.parent if file else Path())
        several = len(request.prompts) > 1
        self.variants = dict(zip(request.prompts, string.ascii_uppercase if several else [""], strict=False)) or {
            "": ""
        }
        """Each template, with its name."""
        self._templates = {source: Variant(source, self.variants[source]) for source in request.prompts}
        column = request.column
        if file and request.prompts and ".txt" not in map(str.lower, file.suffixes):
            column = self._templates[request.prompts[0]].variables[0]  # it tells the header from a title
        self._set = read_items(built_in_cases() if request.built_in else request.cases, file, column, max_bytes)
        self.name = file.name if file else BUILT_IN if request.built_in else "your cases"
        self.notes = self._set.notes
        self._stamp = self._file_stamp()

    def under(self, variant: str) -> Iterator[Case]:
        for number, row in enumerate(self._set.rows()):
            if number % 64 == 0 and self._file_stamp() != self._stamp:
                raise InputError(f"{self.name} has changed since the evaluation began. Run it again.")
            try:
                yield self._case(number, row, self._templates.get(variant))
            except InputError as error:
                raise self.at(row.line, number, error) from error

    def at(self, line: int | None, number: int, error: Exception) -> InputError:
        place = f"line {line}" if line else f"case {number + 1}"
        return InputError(f"{self.name}, {place}: {error}" if self._request.file else f"{place.capitalize()}: {error}")

    def request(self, item: Item, **fields: Any) -> Request:
        asked = self._request
        request = item.request(
            asked.settings,
            raw=asked.raw,
            system=asked.system,
            template=asked.template,
            tokenizer=asked.tokenizer,
            tools=asked.tools,
            **fields,
        )
        own = request.settings
        changes: dict[str, Any] = {"max_tokens": own.max_tokens or (BUILT_IN_TOKENS if asked.built_in else None)}
        if own.temperature is None and not (own.top_k or own.top_p or own.min_p):
            changes["temperature"] = 0.0
        elif own.temperature != 0 and "seed" not in item.settings:
            # One seed for all would give every case the same luck.
            changes["seed"] = int(fingerprint([own.seed, item.identity()]), 16) % min(SEED_LIMIT, 2**31)
        return request.model_copy(update={"settings": own.model_copy(update=changes)})

    def _case(self, number: int, row: Row, template: Variant | None) -> Case:
        if row.problem:
            raise InputError(row.problem)
        cells = row.value if isinstance(row.value, Mapping) else None
        named = {normal(name): value for name, value in (cells or {}).items()}
        column = self._request.expected and normal(self._request.expected)
        used = set(map(variable_name, template.variables)) if template else {normal(self._request.column)}
        if not column and len(found := [name for name in EXPECTED_COLUMNS if name in named.keys() - used]) > 1:
            raise InputError(f"The expected answer could be {' or '.join(map(repr, found))}. Name it with --expected.")
        rest = {name: value for name, value in (cells or {}).items() if normal(name) not in (column, *PICTURE_COLUMNS)}
        text = ""
        if template:
            if cells is None and not isinstance(row.value, str):
                raise InputError(
                    "A prompt template needs rows with columns. Leave it out to send the chats as they are."
                )
            columns = cells or {"text": row.value, "prompt": row.value}
            prompt = template.render(columns)
            text = " · ".join(as_text(value) for name, value in columns.items() if variable_name(name) in used)
            item = with_prompt({k: v for k, v in rest.items() if variable_name(k) not in used}, row.line, prompt)
        else:
            item = to_item(row.value if cells is None else rest, row.line, self._request.column)
        if item.problem:
            raise InputError(item.problem)
        item = self._pictures.added_to(item, {name: cell for name, cell in named.items() if name != column})
        expected = named.get(column) if column else item.expected
        own_id = next((named[name] for name in ID_COLUMNS if not is_blank(named.get(name))), number + 1)
        case = Case(number, own_id, item, None if is_blank(expected) else expected, text=text[:_LABEL_CHARACTERS])
        return _with_choices(case, named.get("choices")) if self._request.ranks and not self._request.choices else case

    def _file_stamp(self) -> tuple[int, int] | None:
        file = self._request.file
        return (file.stat().st_mtime_ns, file.stat().st_size) if file and file.exists() else None


def _with_choices(case: Case, cell: Any) -> Case:
    if is_blank(cell):
        return case
    listed = structured(cell)
    listed = (
        listed.split("|") if isinstance(listed, str) else listed.get("text") if isinstance(listed, dict) else listed
    )
    if not isinstance(listed, list | tuple) or not 2 <= len(listed) <= MAX_CHOICES or any(map(is_blank, listed)):
        raise InputError(f"`choices` must list 2 to {MAX_CHOICES} answers, as JSON or with | between them.")
    choices, expected = tuple(as_text(choice).strip() for choice in listed), case.expected
    # MMLU gives the right answer's position, and ARC its letter.
    places = {str(i): c for i, c in enumerate(choices)} | dict(zip(string.ascii_lowercase, choices, strict=False))
    is_position = type(expected) is int and all(isinstance(choice, str) for choice in listed)
    if is_position or folded(expected) not in map(folded, choices):
        expected = places.get(folded(expected), expected)
    return replace(case, expected=expected, choices=choices)


class CaseSet(CaseReader):
    """Making one reads every case under every prompt, so that a bad one is refused before any work."""

    def __init__(self, request: EvalRequest) -> None:
        super().__init__(request)
        self.check = make_check(request)
        self.shared_start: dict[str, str] = {}
        """For each variant, the text that all of its prompts begin with."""
        self._spellings: dict[str, str] = {}
        self._label_numbers = array("i")
        """For each case, which of the spellings it expects; -1 for none."""
        self._needs_common_choices = False
        for variant in self.variants:
            self._survey(variant)
        self.count, counts = len(self._label_numbers), Counter(n for n in self._label_numbers if n >= 0)
        self.checked, answers = counts.total(), list(self._spellings.values())
        if not self.count:
            raise InputError(f"There are no cases in {self.name}. Add some.")
        gated = request.min_accuracy is not None
        if not self.checked and (request.expected or request.check or request.baseline or gated):
            column = (
                f"The column {request.expected!r} is absent or empty" if request.expected else "No column holds one"
            )
            raise InputError(f"No case has an expected answer to check. {column}: name the right one with --expected.")
        self.commonest, self.has_commonest = None, [False] * self.count
        if self.checked:
            ((top, times),) = counts.most_common(1)
            self.commonest = Commonest(answers[top], times, self.checked)
            self.has_commonest = [number == top for number in self._label_numbers]
        few = 2 <= len(answers) <= min(MAX_LABELS, self.checked - 1) and max(map(len, answers)) < _LABEL_CHARACTERS
        self.labels = sorted(answers, key=folded) if few and self.check.has_labels else []
        self.choices = request.choices or tuple(sorted(answers, key=folded))
        if self._needs_common_choices and not 2 <= len(set(map(folded, self.choices))) <= MAX_CHOICES:
            raise InputError(
                f"The check `choice` needs 2 to {MAX_CHOICES} answers to rank, not {len(self.choices):,}. "
                "List them with --choices, or give each row a column `choices`."
            )

    def _survey(self, variant: str) -> None:
        first, numbers, longest = not self.shared_start, dict[str, int](), 0
        for case in self.under(variant):
            try:
                request = self.request(case.item)
                text = request.conversation()[-1].content
                if self.check.of_calls and not request.tools:
                    raise InputError("The check `tool` needs tools. Give them with --tools, or in the row.")
                label = None if case.expected is None else self._label(case)
                if self._request.ranks:
                    self._check_ranked(case, case.choices or self._request.choices)
            except InputError as error:
                raise self.at(case.item.line, case.number, error) from error
            longest = max(longest, len(text))
            so_far = self.shared_start.get(variant, text)
            self.shared_start[variant] = os.path.commonprefix([so_far, text])  # noqa: RUF071
            if first and label is not None:
                key = fingerprint(folded(label)) if len(label) > _LABEL_CHARACTERS else folded(label)
                self._spellings.setdefault(key, label if self._request.ranks else label[:_LABEL_CHARACTERS])
                self._label_numbers.append(numbers.setdefault(key, len(numbers)))
            elif first:
                self._label_numbers.append(-1)
        if len(self.shared_start.get(variant, "")) == longest:  # a lone prompt must not be read before it is timed
            self.shared_start[variant] = ""

    def _label(self, case: Case) -> str:
        """The expected answer as people wrote it, or the part of it that counts."""
        wanted = self.check.wanted(case.expected)
        is_whole = not self.check.has_labels or folded(wanted) == folded(case.expected)
        return as_text(case.expected if is_whole else wanted).strip()

    def label_of(self, case: Case) -> str:
        return self._spellings[folded(self._label(case))]

    def _check_ranked(self, case: Case, choices: Sequence[str]) -> None:
        self._needs_common_choices |= not case.choices
        if case.item.follow_ups or case.item.settings.keys() - {"seed", *SAMPLING_FIELDS, "max_tokens"}:
            raise InputError("The check `choice` writes no reply, so it cannot obey the row's later turns or settings.")
        if choices and case.expected is not None and folded(case.expected) not in map(folded, choices):
            raise InputError(f"The expected answer {as_text(case.expected)[:80]!r} is not among the listed ones.")
