"""What can be learnt from expected objects: a JSON schema that fits them, and new examples made from their parts."""

import contextlib
import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import Any

from tokenpace.engine.tasks.method import Example

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MAX_ENUM_VALUES, _CASES_FOR_EACH_VALUE = 20, 4
_SWAPPED_SHARE = 0.5


def infer_schema(values: Sequence[Any], texts: Sequence[str]) -> dict[str, Any]:
    """Returns a schema that allows each of the values. `texts` are their inputs, in the same order."""
    options = []
    for kind in dict.fromkeys(map(type, values)):
        own, own_texts = zip(*(pair for pair in zip(values, texts, strict=True) if type(pair[0]) is kind), strict=True)
        schema: dict[str, Any] = {"type": _TYPES.get(kind, "null")}
        if kind is dict:
            schema |= _object(own, own_texts)
        elif kind is list and (items := [(v, t) for each, t in zip(own, own_texts, strict=True) for v in each]):
            schema["items"] = infer_schema(*zip(*items, strict=True))
        elif kind is str and _are_categories(own, own_texts):
            schema["enum"] = sorted(set(own))
        options.append(schema)
    return options[0] if len(options) == 1 else {"anyOf": options}


def _object(objects: Sequence[dict[str, Any]], texts: Sequence[str]) -> dict[str, Any]:
    names = list(dict.fromkeys(name for each in objects for name in each))
    earlier = {pair for each in objects for pair in combinations(each, 2)}
    names.sort(key=lambda name: sum(second == name for _, second in earlier))
    fields = {}
    for name in names:
        having = [(each[name], text) for each, text in zip(objects, texts, strict=True) if name in each]
        fields[name] = infer_schema(*zip(*having, strict=True))
    if all(names.index(first) < names.index(second) for first, second in earlier):
        required = [name for name in names if all(name in each for each in objects)]
        return {"properties": fields, "required": required, "additionalProperties": False}
    # The examples list their fields in different orders, usually that of the text. `properties` would force one.
    patterns = {"^" + re.sub(r"([\\.^$*+?()\[\]{}|])", r"\\\1", name) + "$": field for name, field in fields.items()}
    return {"patternProperties": patterns, "additionalProperties": False, "maxProperties": len(names)}


def _are_categories(values: Sequence[str], texts: Sequence[str]) -> bool:
    """Whether a field chooses among a few fixed values. One that is copied from the text may have others."""
    counts = Counter(values)
    few = len(counts) <= min(_MAX_ENUM_VALUES, len(values) // _CASES_FOR_EACH_VALUE) and min(counts.values()) > 1
    copied = sum(value.casefold() in text.casefold() for value, text in zip(values, texts, strict=True))
    return few and len(counts) > 1 and copied < len(values) / 2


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
