"""The ways to run the named models here, and what is already known about each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.models.placement import Option, choose, matches_device
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.serving.router import Router
from tokenpace.engine.studies.advice.records import Loss, Speed
from tokenpace.engine.studies.advice.spec import AdviceRequest
from tokenpace.engine.studies.bench.bandwidth import usable_cores
from tokenpace.engine.studies.footprint import Footprint, kept_footprint
from tokenpace.engine.studies.measurements import KeptMeasurements, conditions, fingerprint, identity
from tokenpace.engine.studies.prompts.items import Item
from tokenpace.engine.studies.quality.measurement import default_reference, rounded_reference_warning

PROMPT_TOKENS, REPLY_TOKENS = 128, 64
_TEMPLATE_TOKENS, _CHARACTERS_PER_TOKEN = 64, 3


@dataclass(eq=False)
class Prospect:
    """A candidate while it is being measured."""

    target: Target
    model: str
    """As it was named: a preset's name can bring a template."""
    source: Source
    stored: bool
    reference: Target | None = None
    speed_key: dict[str, Any] = field(default_factory=dict)
    loss_key: dict[str, Any] = field(default_factory=dict)
    speed: Speed | None = None
    loss: Loss | None = None
    footprint: Footprint | None = None
    converts: bool = False
    reused: bool = False
    ruled_out: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(replace(self.target, model=self.model))

    @property
    def todo(self) -> list[str]:
        missing = [name for name, known in (("speed", self.speed), ("quality", self.loss)) if known is None]
        if self.speed and self.footprint is None:  # otherwise it is part of measuring the speed
            missing.append("memory")
        if self.ruled_out or not missing:
            return []
        return missing if self.stored else ["convert" if self.converts else "download", *missing]


def fitting(items: Sequence[Item], prospects: Sequence[Prospect]) -> list[Item]:
    """Those that should leave room for the reply in every model's context, going by their length; else the shortest."""
    context = min((prospect.source.context_length or math.inf for prospect in prospects), default=math.inf)
    room = (context - _TEMPLATE_TOKENS - REPLY_TOKENS) * _CHARACTERS_PER_TOKEN
    return [item for item in items if characters(item) <= room] or sorted(items, key=characters)[:1]


def timed_prompts(items: Sequence[Item]) -> list[Item]:
    """The shortest, the middle one and the longest."""
    ranked = sorted(items, key=characters)
    return [ranked[place] for place in sorted({0, len(ranked) // 2, len(ranked) - 1}) if ranked]


def memory_tokens(speed: Speed, items: Sequence[Item]) -> int:
    """The length that an option's memory is measured for. An older record does not have it."""
    longest = max(map(characters, items), default=0) // _CHARACTERS_PER_TOKEN
    return speed.longest_tokens or longest + _TEMPLATE_TOKENS + REPLY_TOKENS


def characters(item: Item) -> int:
    return len(item.prompt or "") + sum(len(message.content) for message in item.messages)


def list_targets(router: Router, names: Sequence[str]) -> list[str]:
    """Each way that fits to run these models here. A whole target, or a remote one, stands for itself."""
    local, found = router.local, []
    for name in names:
        wanted = router.check(name)
        if wanted.remote or AUTO not in (wanted.device, wanted.precision):
            found.append(name)
            continue
        source = local.placer.library.find(local.presets.load().model(wanted.model).model)
        choose(wanted, local.placer.options(source))  # says why, if none fits
        usable = (option for option in _options_for(local, source, wanted) if option.problem is None)
        found += [str(replace(option.target, model=wanted.model)) for option in usable]
    return list(dict.fromkeys(found))


def _options_for(local: LocalServer, source: Source, wanted: Target) -> list[Option]:
    options = local.placer.options(source)
    # Refuses a device or precision that is not here. Too little memory is a finding, not a refusal.
    choose(wanted, [replace(option, memory_bytes=None) for option in options])
    return [
        option
        for option in options
        if (wanted.device == AUTO or matches_device(wanted.device, option.target.device))
        and wanted.precision in (AUTO, option.target.precision)
    ]


class Survey:
    """Reads no weights."""

    def __init__(
        self, local: LocalServer, records: KeptMeasurements, request: AdviceRequest, items: list[Item]
    ) -> None:
        self._local, self._placer, self._records, self._request = local, local.placer, records, request
        self._presets = local.presets.load()
        self._items = items
        self.unavailable: list[str] = []
        found = (prospect for name in request.models for prospect in self._of_model(Target.parse(name)))
        self.prospects = list({prospect.target: prospect for prospect in found}.values())

    def _of_model(self, wanted: Target) -> Iterator[Prospect]:
        source = self._placer.library.find(self._presets.model(wanted.model).model)
        for option in _options_for(self._local, source, wanted):
            device, precision = option.target.device, option.target.precision
            if not option.unavailable:
                yield self._prospect(wanted.model, source, option)
                continue
            reason = f"{device}{f'/{precision}' if option.budget_bytes else ''}: {option.unavailable}"
            if reason not in self.unavailable:
                self.unavailable.append(reason)

    def _prospect(self, model: str, source: Source, option: Option) -> Prospect:
        target, request = option.target, self._request
        prospect = Prospect(
            target, model, source, self._placer.library.is_stored(source, target), converts=option.converts
        )
        if option.problem:
            prospect.ruled_out["memory"] = option.problem
            return prospect
        prospect.reference = Target.parse(default_reference(self._local, str(target)))
        common = self._conditions(model, source) | {"target": identity(self._local, source, target)}
        timed = _texts(timed_prompts(self._items)) or PROMPT_TOKENS
        prospect.speed_key = common | {"prompts": fingerprint([timed, REPLY_TOKENS]), "cores": usable_cores()}
        prospect.loss_key = common | {
            "prompts": fingerprint(_texts(self._items) or built_in_texts("quality")),
            "reference": identity(self._local, source, prospect.reference),
        }
        if not request.fresh:
            speed = self._records.find(Speed, prospect.speed_key)
            prospect.speed = speed if speed and len(speed.decode_tps) >= request.repeats else None
            prospect.loss = self._records.find(Loss, prospect.loss_key)
            if prospect.speed:
                tokens = memory_tokens(prospect.speed, fitting(self._items, [prospect]))
                prospect.footprint = kept_footprint(self._local, source, target, tokens)
        if target == prospect.reference:
            rounded = [] if precision_of(target).exact else [rounded_reference_warning(target)]
            prospect.loss = Loss(kl_mean=0, top1_agreement=1, warnings=rounded)
        prospect.reused = bool(prospect.speed and prospect.loss and prospect.footprint)
        weights = int((source.parameters or 0) * precision_of(target).bits / 8)  # the least that they can take
        if not prospect.reused and request.max_memory and weights and weights > request.max_memory:
            prospect.ruled_out["memory"] = (
                f"its weights alone, at least {format_size(weights)}, are over the memory limit of "
                f"{format_size(request.max_memory)}"
            )
        return prospect

    def _conditions(self, model: str, source: Source) -> dict[str, Any]:
        preset = self._presets.model(model)
        return conditions(self._local, source) | {
            "tokenizer": preset.tokenizer,
            "template": preset.template and fingerprint(self._presets.template(preset.template).model_dump()),
            "raw": self._request.raw,
        }


def _texts(items: Sequence[Item]) -> list[object]:
    return [item.identity() for item in items]
