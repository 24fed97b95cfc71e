"""Finds the backends and their devices. Other packages add backends under the entry point `tokenpace.backends`."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import metadata
from typing import NoReturn

from tokenpace.engine.backends.llamacpp.provider import LlamaCppProvider
from tokenpace.engine.backends.openvino.provider import OpenVINOProvider
from tokenpace.engine.backends.provider import ModelFiles, Provider
from tokenpace.engine.backends.pytorch.provider import PyTorchProvider
from tokenpace.engine.core.devices import SYSTEM_MEMORY, Device
from tokenpace.engine.core.errors import ModelError, brief
from tokenpace.engine.core.machine import available_memory, release_freed_memory
from tokenpace.engine.core.precision import Precision

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "tokenpace.backends"
BUILT_IN: tuple[Provider, ...] = (PyTorchProvider(), OpenVINOProvider(), LlamaCppProvider())
DEFAULT_CONVERTER = OpenVINOProvider.name
"""`models convert` converts for this backend. It also made every conversion whose manifest names no backend."""
_NAME = re.compile(r"(?!auto$)[a-z][a-z0-9_-]{0,39}")


def providers() -> Iterator[Provider]:
    yield from BUILT_IN
    yield from plugins()


def provider_of(device: str) -> Provider:
    for provider in providers():
        if provider.traits(device):
            return provider
    raise ModelError(f"No installed backend has the device {device!r}.")


def provider_named(name: str) -> Provider | None:
    return next((provider for provider in providers() if provider.name == name), None)


@cache
def plugins() -> tuple[Provider, ...]:
    loaded: dict[str, Provider] = {}
    for entry in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            provider = entry.load()()
            _check(provider, entry.name, (*BUILT_IN, *loaded.values()))
        except (Exception, SystemExit) as error:
            log.info("The backend %s, from %s, did not load", entry.name, entry.value, exc_info=True)
            provider = BrokenPlugin(entry.name, f"its plug-in, {entry.value}, did not load ({brief(error)})")
        loaded[entry.value] = provider
    return tuple(loaded.values())


def _check(provider: Provider, name: str, others: tuple[Provider, ...]) -> None:
    """Refuses a plug-in that would fail when a target is parsed, since that would break every request."""
    if not isinstance(provider, Provider):
        raise TypeError("it is not a subclass of tokenpace.plugins.Provider")
    if provider.name != name or not _NAME.fullmatch(name):
        raise ValueError("its name should be the entry point's, in lower-case letters, digits, - or _")
    if any(other.name == name or other.traits(name) for other in others):
        raise ValueError("another backend has that name")
    if not provider.precisions or not all(
        isinstance(precision, Precision) and _NAME.fullmatch(precision.name) for precision in provider.precisions
    ):
        raise ValueError("it needs Precision records, with names in lower case")
    re.compile(provider.reserved_names)
    if not provider.label or provider.traits("no such device") or not provider.device_names:
        raise ValueError("it needs a label and device names, and must answer only for its own devices")


class BrokenPlugin(Provider):
    """Stands in for a plug-in that did not load, so that a request for its device gets the reason."""

    precisions = ()

    def __init__(self, name: str, reason: str) -> None:
        self.name = self.label = name
        self._reason = reason

    def find_devices(self) -> list[Device]:
        taken = any(provider.traits(self.name) for provider in BUILT_IN)
        return [] if taken else [Device(self.name, self.name, self._reason)]

    def problems(self) -> list[str]:
        return [f"The backend {self.name} cannot be used: {self._reason}. Update or uninstall that package."]

    def open(self, files: ModelFiles) -> NoReturn:
        raise ModelError(self.problems()[0])


def find_devices() -> list[Device]:
    """Returns every backend's devices, in the order that `auto` prefers them."""
    devices = [device for provider in providers() for device in _devices_of(provider)]
    return sorted(devices, key=lambda device: math.inf if (rank := device.traits.auto_rank) is None else rank)


def _devices_of(provider: Provider) -> list[Device]:
    try:
        devices = provider.find_devices()
        if strays := [device.name for device in devices if not provider.traits(device.name)]:
            raise ValueError(f"it has no traits for its device {strays[0]!r}")
    except Exception as error:
        log.info("%s could not look for its devices", provider.label, exc_info=True)
        reason = f"{provider.label} did not start ({brief(error)})"
        return [Device(provider.device_names[0], provider.label, reason)]
    return devices


def as_installed(device: Device) -> Device:
    """Marks a device as unavailable if its backend is not installed. Another process may install it at any time."""
    provider = provider_of(device.name)
    if provider.installation() is None:
        return device
    return replace(device, unavailable=f"{provider.label} is not installed yet", installable=True)


def hosted_gpu() -> str:
    """Returns the name of the device under which a Space's GPU appears."""
    names = ((provider, name) for provider in providers() for name in provider.device_names)
    return next(name for provider, name in names if (traits := provider.traits(name)) and traits.hosted_gpu)


def free_memory(pool: str) -> int:
    return available_memory() if pool == SYSTEM_MEMORY else provider_of(pool).free_memory(pool)


def release_memory(pool: str) -> None:
    release_freed_memory()
    if pool != SYSTEM_MEMORY:
        provider_of(pool).release_memory(pool)
