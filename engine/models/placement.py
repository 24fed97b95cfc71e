"""Where a model can run, and what `auto` means for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenpace.engine.backends.devices import Device
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.target import AUTO, PRECISIONS, Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.models.memory import memory_needed
from tokenpace.engine.models.source import Source

# The fastest precision that loses little, then ever smaller ones, then whatever an export offers.
_PREFERRED = {
    "cuda": ("bf16", "fp16", "int8", "int4"),
    "openvino": ("int8", "int4", "fp16", "bf16", "fp32"),
    "cpu": ("fp32", "bf16"),
}


@dataclass(frozen=True)
class Option:
    """One device and precision for one model."""

    target: Target
    memory_bytes: int | None
    """An estimate."""
    budget_bytes: int | None
    unavailable: str | None = None
    """The reason, if the machine or the model lacks it."""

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


def list_options(source: Source, devices: Sequence[Device], budget: Callable[[Device], int]) -> list[Option]:
    return [
        Option(
            Target(source.name, device.name, precision),
            memory_needed(source, device.kind, precision),
            None if device.unavailable else budget(device),
            _why_not(source, device, precision),
        )
        for device in devices
        for precision in PRECISIONS
    ]


def _why_not(source: Source, device: Device, precision: str) -> str | None:
    if device.unavailable:
        return device.unavailable
    if device.kind == "openvino" and precision in source.exports:
        return None
    if not source.weight_files:
        return f"this model is an OpenVINO export, in {' and '.join(source.exports)} only"
    return device.missing_precisions.get(precision)


def choose(target: Target, options: Sequence[Option]) -> Option:
    """Fills in what the target leaves to `auto`, and never changes what it names."""
    on_device = [option for option in options if matches_device(target.device, option.target.device)]
    if not on_device:
        kin = [option for option in options if option.target.device_kind == target.device_kind]
        reason = kin[0].unavailable if kin and all(option.unavailable for option in kin) else "there is no such unit"
        raise ModelError(f"{target.device} is not available here: {reason}. {_alternatives(options)}")
    devices = dict.fromkeys(option.target.device for option in on_device)
    by_place = {(option.target.device, option.target.precision): option for option in on_device}
    candidates = [
        by_place[device, precision]
        for device in devices
        for precision in (_PREFERRED[device.partition(":")[0]] if target.precision == AUTO else [target.precision])
    ]
    if chosen := next((option for option in candidates if option.problem is None), None):
        return chosen
    if too_large := [option for option in candidates if not option.unavailable]:
        smallest = min(too_large, key=lambda option: option.memory_bytes or 0)
        raise ModelError(
            f"There is too little memory for {smallest.target}: {smallest.problem}. {_alternatives(options)} "
            "TOKENPACE_MEMORY_BUDGET sets the budget."
        )
    reasons = "; ".join(dict.fromkeys(str(option.unavailable) for option in candidates))
    machine_lacks_it = all(option.budget_bytes is None for option in candidates)
    error = ModelError if machine_lacks_it else InputError
    raise error(f"{target} cannot run here: {reasons}. {_alternatives(options)}")


def matches_device(wanted: str, device: str) -> bool:
    if wanted == AUTO:
        return not device.startswith("openvino:")
    return device == wanted or (wanted != "openvino" and device.startswith((f"{wanted}:", f"{wanted}.")))


def _alternatives(options: Sequence[Option]) -> str:
    usable: dict[str, list[str]] = {}
    for option in options:
        if option.problem is None:
            usable.setdefault(option.target.device, []).append(option.target.precision)
    if not usable:
        return "Choose a smaller model."
    return "It can run on " + " or ".join(f"{device} ({', '.join(names)})" for device, names in usable.items()) + "."
