"""Lists the devices and precisions on which a model can run, and decides what `auto` means for it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tokenpace.engine.backends.registry import DEFAULT_CONVERTER, provider_of, providers
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import Device, traits_of
from tokenpace.engine.core.errors import InputError, ModelError, NotInstalled, brief
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.models.folders import original_of, why_unknown
from tokenpace.engine.presets import RecipePreset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Option:
    """An option is one device and precision for one model, with the memory that it needs there."""

    target: Target
    memory_bytes: int | None
    """The estimated memory of the weights and a KV cache."""
    budget_bytes: int | None
    unavailable: str | None = None
    """Says why the option cannot run, if the machine or the model lacks something."""
    converts: bool = False
    """Whether this option needs the model to be converted first."""
    process_bytes: int | None = None
    """The estimated memory of a whole process that runs only this option. For a GPU, it is the GPU's memory."""
    install: str | None = None
    """The backend to install, where that is all that the option lacks."""
    reason: str | None = None
    """Why `auto` takes this option before all others, once the model has been measured."""
    threads: int | None = None
    """`auto` runs a measured option with this many threads."""

    @property
    def fits(self) -> bool | None:
        if self.memory_bytes is None or self.budget_bytes is None:
            return None
        return self.memory_bytes <= self.budget_bytes

    @property
    def problem(self) -> str | None:
        if self.unavailable or self.fits is not False:
            return self.unavailable
        needed, budget = format_size(self.memory_bytes), format_size(self.budget_bytes)
        return f"it needs about {needed} of memory, and the budget is {budget}"


def list_options(
    source: Source,
    devices: Sequence[Device],
    budget: Callable[[Device], int],
    recipes: Mapping[str, RecipePreset] | None = None,
) -> list[Option]:
    return [option for device in devices for option in _options_on(device, source, budget, recipes or {})]


def _options_on(
    device: Device, source: Source, budget: Callable[[Device], int], recipes: Mapping[str, RecipePreset]
) -> list[Option]:
    provider, options = provider_of(device.name), []
    room = None if device.unavailable and not device.installable else budget(device)
    libraries = 0 if device.traits.own_memory else provider.library_bytes
    try:
        varied = ((device.traits.precision(name), recipe) for name, recipe in recipes.items())
        of_recipes = [provider.follow_recipe(precision, recipe) for precision, recipe in varied if precision]
        for precision in [*provider.offered(source, device), *of_recipes]:
            needed = provider.memory_needed(source, precision)
            fault = None if room is None else _why_not(source, device, precision)
            option = Option(
                Target(source.name, device.name, precision.name),
                memory_bytes=needed,
                budget_bytes=room,
                unavailable=fault or device.unavailable,
                converts=provider.preparation(source, precision).converts,
                process_bytes=needed and needed + libraries,
                install=provider.name if device.installable and not fault else None,
            )
            options.append(option)
    except Exception as error:  # one backend's fault must not keep the model from the others
        log.info("%s could not judge %s", provider.label, source.name, exc_info=True)
        return [Option(Target(source.name, device.name), None, None, f"{provider.label} failed ({brief(error)})")]
    return options or [Option(Target(source.name, device.name), None, None, device.unavailable)]


def _why_not(source: Source, device: Device, precision: Precision) -> str | None:
    provider = provider_of(device.name)
    if source.is_encoder:
        runs = (device.name, precision.name) == (DEFAULT_CONVERTER, "fp32")
        return None if runs else "a sentence encoder runs only on OpenVINO, in fp32"
    if provider.has_export(source, precision.name):
        return None
    if not source.weight_files:
        makers = (other.label for other in providers() if any(other.has_export(source, p) for p in source.exports))
        return f"this model is an export for {' and '.join(makers)}, in {' and '.join(source.exports)} only"
    if (packed := source.quantisation) and packed.method not in provider.reads_quantised:
        return f"{provider.label} cannot read weights quantised with {packed.label}, so name {original_of(source)}"
    return why_unknown(source) or provider.why_not(source, device, precision)


def choose(target: Target, options: Sequence[Option]) -> Option:
    """Picks the option for a target. It resolves the parts that are `auto`, and never changes the others."""
    measured = next((option for option in options if option.reason and option.problem is None), None)
    if measured and target.device == target.precision == AUTO:
        return measured
    on_device = [option for option in options if matches_device(target.device, option.target.device)]
    if not on_device:
        kin = [option for option in options if option.target.device_kind == target.device_kind]
        reason = kin[0].unavailable if kin and all(option.unavailable for option in kin) else "there is no such unit"
        raise ModelError(f"{target.device} is not available here: {reason}. {_alternatives(options)}")
    candidates = _in_order_of_preference(on_device, target.precision)
    if not candidates:
        lack = "name a device that has it" if target.device == AUTO else "this model is not offered in that precision"
        reason = next((o.unavailable for o in on_device if o.target.precision == AUTO), lack)
        raise ModelError(f"{target} cannot run here: {reason}. {_alternatives(options)}")
    if chosen := next((option for option in candidates if option.problem is None), None):
        return chosen
    if too_large := [option for option in candidates if not option.unavailable]:
        smallest = min(too_large, key=lambda option: option.memory_bytes or 0)
        raise ModelError(
            f"There is too little memory for {smallest.target}: {smallest.problem}. {_alternatives(options)} "
            "TOKENPACE_MEMORY_BUDGET sets the budget."
        )
    if waiting := next((option for option in candidates if option.install), None):
        raise NotInstalled(str(waiting.install), provider_of(waiting.target.device).label)
    reasons = "; ".join(dict.fromkeys(str(option.unavailable) for option in candidates))
    machine_lacks_it = all(option.budget_bytes is None for option in candidates)
    error = ModelError if machine_lacks_it else InputError
    raise error(f"{target} cannot run here: {reasons}. {_alternatives(options)}")


def _in_order_of_preference(options: Sequence[Option], precision: str) -> list[Option]:
    by_place = {(option.target.device, option.target.precision): option for option in options}
    places = [
        (device, name)
        for device in dict.fromkeys(option.target.device for option in options)
        for name in (traits_of(device).preferred if precision == AUTO else [precision])
    ]
    return [by_place[place] for place in places if place in by_place]


def matches_device(wanted: str, device: str) -> bool:
    """Says whether a wanted name covers a device. `cuda` covers `cuda:1`, but `openvino` covers only the CPU."""
    if wanted == AUTO:
        return traits_of(device).auto_rank is not None
    return device == wanted or (not traits_of(wanted).is_cpu and device.startswith((f"{wanted}:", f"{wanted}.")))


def _alternatives(options: Sequence[Option]) -> str:
    usable: dict[str, list[str]] = {}
    for option in options:
        if option.problem is None:
            usable.setdefault(option.target.device, []).append(option.target.precision)
    if not usable:
        return "Choose a smaller model."
    return "It can run on " + " or ".join(f"{device} ({', '.join(names)})" for device, names in usable.items()) + "."
