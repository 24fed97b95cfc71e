"""The ways to run the named models here, and what is already known about each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.models.placement import Option, choose, matches_device
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.studies.advice.records import Loss, Speed, ThreadSweep
from tokenpace.engine.studies.advice.spec import PROMPT_TOKENS, REPLY_TOKENS, AdviceRequest
from tokenpace.engine.studies.bench.bandwidth import usable_cores
from tokenpace.engine.studies.footprint import Footprint, kept_footprint
from tokenpace.engine.studies.measurements import KeptMeasurements, conditions, fingerprint, identity
from tokenpace.engine.studies.quality.measurement import default_reference, rounded_reference_warning

_WORTH_SETTING = 1.05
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
    named: bool = False
    """It was asked for by device and precision, so it is measured however slow it is."""
    glanced: bool = False
    """Its speed has too few repeats, and only tells whether it is worth more."""
    dropped: str | None = None
    """Why it is not."""
    threads_to_try: tuple[int, ...] = ()
    sweep: ThreadSweep | None = None
    disturbed: bool = False
    """It was timed on a busy machine."""

    @property
    def name(self) -> str:
        return str(replace(self.target, model=self.model))

    @property
    def todo(self) -> list[str]:
        needs = {
            "speed": self.speed is None or self.glanced,
            "quality": self.loss is None,
            "memory": self.speed is not None and self.footprint is None,  # at first it counts as part of the speed
            "threads": bool(self.threads_to_try) and self.sweep is None,
        }
        missing = [step for step, needed in needs.items() if needed]
        if self.ruled_out or self.dropped or not missing:
            return []
        return missing if self.stored else ["convert" if self.converts else "download", *missing]

    @property
    def threads(self) -> int | None:
        """The count that is clearly faster than the backend's own, if there is one."""
        if not (self.sweep and self.speed and (own := self.sweep.speeds.get(own_threads(self.speed)))):
            return None
        threads, best = min(self.sweep.speeds.items(), key=lambda entry: entry[1].mean_s)
        return threads if best.clearly_faster(own) and own.mean_s > _WORTH_SETTING * best.mean_s else None

    @property
    def best_speed(self) -> Speed | None:
        return self.sweep.speeds[threads] if self.sweep and (threads := self.threads) else self.speed


def own_threads(speed: Speed) -> int:
    return speed.threads or usable_cores()


def fitting(items: Sequence[Item], prospects: Sequence[Prospect], reply_tokens: int) -> list[Item]:
    """Those that should leave room for the reply in every model's context, going by their length; else the shortest."""
    context = min((prospect.source.context_length or math.inf for prospect in prospects), default=math.inf)
    room = (context - _TEMPLATE_TOKENS - reply_tokens) * _CHARACTERS_PER_TOKEN
    return [item for item in items if characters(item) <= room] or sorted(items, key=characters)[:1]


def timed_prompts(items: Sequence[Item]) -> list[Item]:
    """The shortest, the middle one and the longest."""
    ranked = sorted(items, key=characters)
    return [ranked[place] for place in sorted({0, len(ranked) // 2, len(ranked) - 1}) if ranked]


def memory_tokens(prospect: Prospect, items: Sequence[Item]) -> int:
    """The length that an option's memory is measured for. An older record does not have it."""
    if prospect.speed and prospect.speed.longest_tokens:
        return prospect.speed.longest_tokens
    longest = max(map(characters, fitting(items, [prospect], REPLY_TOKENS)), default=0) // _CHARACTERS_PER_TOKEN
    return longest + _TEMPLATE_TOKENS + REPLY_TOKENS


def characters(item: Item) -> int:
    return len(item.prompt or "") + sum(len(message.content) for message in item.messages)


def thread_counts(request: AdviceRequest) -> tuple[int, ...]:
    if request.threads is not None:
        return tuple(sorted(set(request.threads)))
    usable = usable_cores()
    physical = min(psutil.cpu_count(logical=False) or usable, usable)
    return tuple(sorted({max(physical // 2, 1), physical, usable}))


def sweep_key(prospect: Prospect, request: AdviceRequest) -> dict[str, Any]:
    return prospect.speed_key | {"threads": thread_counts(request), "repeats": request.repeats}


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
        options = _options_for(self._local, source, wanted)
        if wanted.precision == AUTO and not self._request.every_option:
            options = self._worth_preparing(source, options)
        for option in options:
            device, precision = option.target.device, option.target.precision
            if not option.unavailable:
                prospect = self._prospect(wanted.model, source, option)
                prospect.named = AUTO not in (wanted.device, wanted.precision)
                yield prospect
                continue
            reason = (
                f"{device}{f'/{precision}' if option.budget_bytes and not option.install else ''}: {option.unavailable}"
            )
            if reason not in self.unavailable:
                self.unavailable.append(reason)

    def _worth_preparing(self, source: Source, options: list[Option]) -> list[Option]:
        """Those that their backend advises, and any others that are stored already."""

        def is_advised(option: Option) -> bool:
            return not (advised := option.target.traits.advised) or option.target.precision in advised

        covered = {option.target.device for option in options if is_advised(option)}
        return [
            option
            for option in options
            if is_advised(option)
            or option.target.device not in covered
            or (not option.unavailable and self._placer.library.is_stored(source, option.target))
        ]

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
        timed = _texts(timed_prompts(self._items)) or request.prompt_tokens or PROMPT_TOKENS
        prospect.speed_key = common | {"prompts": fingerprint([timed, request.reply_tokens]), "cores": usable_cores()}
        if request.users > 1:
            prospect.speed_key["users"] = request.users
        prospect.loss_key = common | {
            "prompts": fingerprint(_texts(self._items) or built_in_texts("quality")),
            "reference": identity(self._local, source, prospect.reference),
        }
        if not request.fresh:
            self._recall(prospect)
        if target == prospect.reference:
            rounded = [] if precision_of(target).exact else [rounded_reference_warning(target)]
            prospect.loss = Loss(kl_mean=0, top1_agreement=1, warnings=rounded)
        prospect.reused = bool(prospect.speed and not prospect.glanced and prospect.loss and prospect.footprint)
        weights = int((source.parameters or 0) * precision_of(target).bits / 8)  # the least that they can take
        if not prospect.reused and request.max_memory and weights and weights > request.max_memory:
            prospect.ruled_out["memory"] = (
                f"its weights alone, at least {format_size(weights)}, are over the memory limit of "
                f"{format_size(request.max_memory)}"
            )
        return prospect

    def _recall(self, prospect: Prospect) -> None:
        request = self._request
        prospect.loss = self._records.find(Loss, prospect.loss_key)
        prospect.speed = speed = self._records.find(Speed, prospect.speed_key)
        if speed:
            prospect.glanced = len(speed.decode_tps) < request.repeats
            tokens = memory_tokens(prospect, self._items)
            prospect.footprint = kept_footprint(self._local, prospect.source, prospect.target, tokens, request.users)
            prospect.sweep = self._records.find(ThreadSweep, sweep_key(prospect, request))

    def _conditions(self, model: str, source: Source) -> dict[str, Any]:
        preset = self._presets.model(model)
        return conditions(self._local, source) | {
            "tokenizer": preset.tokenizer,
            "template": preset.template and fingerprint(self._presets.template(preset.template).model_dump()),
            "raw": self._request.raw,
        }


def _texts(items: Sequence[Item]) -> list[object]:
    return [item.identity() for item in items]
