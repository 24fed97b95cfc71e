"""Looks up what a device's name means. The backends supply the answers, through `use_registry`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from tokenpace.engine.core.precision import RECIPE_NAME, Precision

SYSTEM_MEMORY = "system"


@dataclass(frozen=True)
class DeviceTraits:
    """The properties of a kind of device that are the same on every machine."""

    name: str
    """The device's name as stored runs spell it."""
    label: str
    """The name that people see, such as `OpenVINO GPU`."""
    backend: str = ""
    """The name of the device's backend. Empty for `auto`, an endpoint, or a backend that is not installed."""
    precisions: tuple[Precision, ...] = ()
    preferred: tuple[str, ...] = ()
    """The precisions that `auto` tries, in order."""
    auto_rank: int | None = None
    """`auto` tries the devices from the lowest rank up, and skips those that have no rank."""
    is_cpu: bool = False
    """The device is this machine's CPU."""
    own_memory: bool = False
    """Models on this device live in its own memory, as on a GPU, and not in system RAM."""
    converts: bool = False
    """The device runs a conversion or an export of a model, and not the model's own weights."""
    hosted_gpu: bool = False
    """The device is the GPU that a Space has, or that ZeroGPU lends."""
    advised: tuple[str, ...] = ()
    """The precisions that the advisor tries, if there are too many to try them all."""
    takes_recipes: bool = False
    """A quantisation recipe, such as `int4-sym`, can be used as a precision on this device."""

    @property
    def memory_pool(self) -> str:
        return self.name if self.own_memory else SYSTEM_MEMORY

    def precision(self, name: str) -> Precision | None:
        """Looks up a precision. A recipe such as `int4-sym` gives its base precision under the recipe's name."""
        if self.takes_recipes and (match := RECIPE_NAME.fullmatch(name)) and (base := self.precision(match[1])):
            return replace(base, name=name, base=base.name)
        return next((precision for precision in self.precisions if precision.name == name), None)


@dataclass(frozen=True)
class Device:
    """A device that a backend has looked for on this machine."""

    name: str
    label: str
    unavailable: str | None = None
    """Why the device cannot be used, or `None` if it can."""
    missing_precisions: dict[str, str] = field(default_factory=dict)
    """Maps each precision that the device cannot run to the reason."""
    memory_bytes: int | None = None
    """The size of the device's own memory, if it has any."""
    installable: bool = False
    """The device would be available if its backend were installed."""

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def traits(self) -> DeviceTraits:
        return traits_of(self.name)

    @property
    def precisions(self) -> list[str]:
        names = [] if self.unavailable else [precision.name for precision in self.traits.precisions]
        return [name for name in names if name not in self.missing_precisions]

    @property
    def memory_pool(self) -> str:
        return self.traits.memory_pool


class Registration(Protocol):
    """The part of a backend that parsing a target needs. None of it imports the backend's library."""

    precisions: tuple[Precision, ...]
    libraries: tuple[str, ...]
    reserved_names: str

    @property
    def device_names(self) -> tuple[str, ...]: ...

    def traits(self, device: str) -> DeviceTraits | None: ...


_registry: Callable[[], Iterable[Registration]] = tuple


def use_registry(registry: Callable[[], Iterable[Registration]]) -> None:
    global _registry
    _registry = registry


def registered() -> Iterable[Registration]:
    """Yields the backends, built-in ones first. Plug-ins are imported only if the caller reads that far."""
    return _registry()


def traits_of(device: str) -> DeviceTraits:
    found = (backend.traits(device) for backend in registered())
    return next(filter(None, found), None) or DeviceTraits(device, device)


def precision_named(name: str) -> Precision | None:
    """Returns the precision of this name from the first backend that has one."""
    devices = (backend.traits(backend.device_names[0]) for backend in registered())
    return next(filter(None, (traits.precision(name) for traits in devices if traits)), None)


def precision_names() -> list[str]:
    return list(dict.fromkeys(precision.name for backend in registered() for precision in backend.precisions))
