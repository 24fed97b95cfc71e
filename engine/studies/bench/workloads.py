"""Turns the names of workloads, and the user's own prompts, into the requests that a benchmark times."""

import re
from dataclasses import dataclass

from tokenpace.engine.core.errors import ContextLengthError, InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import SAMPLING_FIELDS, Settings
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.grid.gateway import PreparedTarget
from tokenpace.engine.measures.latency import exact_prompt
from tokenpace.engine.presets import Presets, WorkloadPreset
from tokenpace.engine.studies.bench.records import DEFAULT_WORKLOAD, Benchmark

MAX_EXACT_TOKENS = 500_000
_LENGTHS = re.compile(r"(\d{1,9}(?:,\d{1,9}){0,63})[x×](\d{1,9})", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Workload:
    name: str
    requests: tuple[Request, ...]
    """The requests to time. Their target is filled in when they are sent."""
    prompt_tokens: int | None = None
    """The length of an exact workload's prompt, whose text depends on each target's tokenizer."""
    warnings: tuple[Notice, ...] = ()
    follow_ups: tuple[tuple[str, ...], ...] = ()
    """The user's later turns after each request."""

    def requests_for(self, target: PreparedTarget, threads: int | None) -> list[Request]:
        own: dict[str, object] = {"threads": threads}
        if self.prompt_tokens:
            context = target.source and target.source.context_length
            needed = self.prompt_tokens + (self.requests[0].settings.max_tokens or 0)
            if context and needed > context:
                too_long = f"{self.name} is {needed:,} tokens, and this model's context holds {context:,}."
                raise ContextLengthError(too_long)
            own["prompt"] = exact_prompt(self.prompt_tokens, target.tokenizer)
        return [request.model_copy(update=own) for request in self.requests]


def resolve_workloads(spec: Benchmark, presets: Presets) -> list[Workload]:
    names = spec.workloads or (() if spec.has_prompts else (DEFAULT_WORKLOAD,))
    named = {workload.name: workload for name in names for workload in _named(name.strip(), spec, presets)}
    return [*named.values(), *_own(spec, presets)]


def names_a_workload(name: str, presets: Presets) -> bool:
    return name in presets.workloads or bool(_LENGTHS.fullmatch(name.replace(" ", "")))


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


def _own(spec: Benchmark, presets: Presets) -> list[Workload]:
    items, warnings = spec.read_prompts()
    name = spec.file.name[:200].encode(errors="replace").decode() if spec.file else "own prompts"

    def request(item: Item) -> Request:
        preset = WorkloadPreset(prompt=item.prompt, messages=item.messages, raw=spec.raw and not item.messages)
        own = _request(name, preset, spec.model_copy(update={"settings": item.settings_over(spec.settings)}), presets)
        return Request(**dict(own) | dict(item.tool_use)) if item.tool_use else own

    follow_ups = tuple(item.follow_ups for item in items)
    return [Workload(name, tuple(map(request, items)), None, tuple(warnings), follow_ups)] if items else []


def _request(name: str, preset: WorkloadPreset, spec: Benchmark, presets: Presets) -> Request:
    sampling = presets.settings(preset.sampling).model_dump(exclude_defaults=True) if preset.sampling else {}
    given = sampling | spec.settings.model_dump(exclude_defaults=True)
    defaults = {
        # Greedy or seeded, so every repeat is the same work. Concurrent requests get no seed, as it stops batching.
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
