"""Turns the names of workloads, and the user's own prompts, into the requests that a benchmark times."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import SAMPLING_FIELDS, Settings
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.reader import read_items
from tokenpace.engine.presets import Presets, WorkloadPreset
from tokenpace.engine.studies.bench.records import DEFAULT_WORKLOAD, Benchmark

MAX_PROMPTS = 1000
MAX_EXACT_TOKENS = 500_000
_LENGTHS = re.compile(r"(\d{1,9}(?:,\d{1,9}){0,63})[x×](\d{1,9})", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Workload:
    name: str
    requests: tuple[Request, ...]
    """These name no target yet."""
    prompt_tokens: int | None = None
    """The length of an exact workload's prompt, whose text depends on each target's tokenizer."""
    warnings: tuple[Notice, ...] = ()
    follow_ups: tuple[tuple[str, ...], ...] = ()
    """The user's later turns after each request."""


def resolve_workloads(spec: Benchmark, presets: Presets) -> list[Workload]:
    own = spec.prompts is not None or spec.file is not None
    names = spec.workloads or (() if own else (DEFAULT_WORKLOAD,))
    found = [workload for name in names for workload in _named(name.strip(), spec, presets)]
    return [*{workload.name: workload for workload in found}.values(), *([_own(spec, presets)] if own else [])]


def names_a_workload(name: str, presets: Presets) -> bool:
    return name in presets.workloads or bool(_LENGTHS.fullmatch(name.replace(" ", "")))


def read_prompts(
    prompts: Iterable[Any] | None, file: Path | None, column: str | None, limit: int | None = MAX_PROMPTS
) -> tuple[list[Item], list[Notice]]:
    """Returns the usable prompts, and notices about the file and the rows that hold none."""
    source = read_items(prompts, file, column)
    items = list(itertools.islice(source, limit and limit + 1))
    if limit and len(items) > limit:
        raise InputError(f"There are over {limit:,} prompts, and each would be measured. Keep a sample of them.")
    problems = [f"Skipped {item.place(number)}: {item.problem}" for number, item in enumerate(items, 1) if item.problem]
    if len(problems) == len(items):
        raise InputError(" ".join(["There are no prompts to measure. Add some.", *problems[:3]]))
    problems[3:] = [f"{len(problems) - 3:,} more prompts were skipped."] * (len(problems) > 3)
    notices = [*source.survey().notes, *(Notice(problem, "row_skipped") for problem in problems)]
    return [item for item in items if not item.problem], notices


def _named(name: str, spec: Benchmark, presets: Presets) -> list[Workload]:
    if name in presets.workloads:
        preset = presets.workloads[name]
        return [Workload(name, (_request(name, preset, spec, presets),))]
    if not (match := _LENGTHS.fullmatch(name.replace(" ", ""))):
        known = f"There is no workload {name[:80]!r}. Choose from {', '.join(presets.workloads)}"
        raise InputError(" ".join([f"{known}, or give lengths such as 512x128.", *presets.problems]))
    lengths, reply = [int(length) for length in match[1].split(",")], int(match[2])
    if not all(1 <= tokens <= MAX_EXACT_TOKENS for tokens in (*lengths, reply)):
        raise InputError(f"The lengths in {name} must be from 1 to {MAX_EXACT_TOKENS:,} tokens.")
    if spec.settings.stop or spec.settings.stop_tokens or spec.settings.json_schema:
        raise InputError(f"A stop or a schema would end {name} early. Leave it out, or choose another workload.")
    exact = spec.model_copy(update={"settings": spec.settings.replace(max_tokens=reply, ignore_eos=True)})
    blank = WorkloadPreset(prompt="", raw=True)
    return [Workload(f"{n}x{reply}", (_request(f"{n}x{reply}", blank, exact, presets),), n) for n in lengths]


def _own(spec: Benchmark, presets: Presets) -> Workload:
    items, warnings = read_prompts(spec.prompts, spec.file, spec.column)
    name = spec.file.name[:200].encode(errors="replace").decode() if spec.file else "own prompts"

    def request(item: Item) -> Request:
        preset = WorkloadPreset(prompt=item.prompt, messages=item.messages, raw=spec.raw and not item.messages)
        own = _request(name, preset, spec.model_copy(update={"settings": item.settings_over(spec.settings)}), presets)
        return Request(**dict(own) | dict(item.tool_use)) if item.tool_use else own

    follow_ups = tuple(item.follow_ups for item in items)
    return Workload(name, tuple(map(request, items)), None, tuple(warnings), follow_ups)


def _request(name: str, preset: WorkloadPreset, spec: Benchmark, presets: Presets) -> Request:
    sampling = presets.settings(preset.sampling).model_dump(exclude_defaults=True) if preset.sampling else {}
    given = sampling | spec.settings.model_dump(exclude_defaults=True)
    defaults = {
        # Greedy or seeded, so that every repeat is the same work. But a seeded request shares no steps.
        "temperature": None if given.keys() & set(SAMPLING_FIELDS) else 0,
        "seed": 0 if max(spec.concurrency) == 1 else None,
        "max_tokens": preset.max_tokens,
        "ignore_eos": preset.ignore_eos and "json_schema" not in given,
        "speculate": "draft" in given,
    }
    has_system = preset.raw or any(message.role == "system" for message in preset.messages[:1])
    return Request(
        prompt=preset.prompt,
        messages=preset.messages,
        raw=preset.raw,
        system=None if has_system else spec.system or preset.system,
        template=None if preset.raw else spec.template,
        tokenizer=spec.tokenizer,
        settings=Settings(**defaults | given),
        reuse_key=None,
        workload=name,
        owner=spec.owner,
    )
