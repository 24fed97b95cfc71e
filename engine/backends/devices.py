"""Finds the devices of all backends on this machine, and how much of their memory is free."""

import logging
import math
from dataclasses import replace

from tokenpace.engine.backends.provider import Provider
from tokenpace.engine.backends.registry import provider_of, providers
from tokenpace.engine.core.devices import SYSTEM_MEMORY, Device
from tokenpace.engine.core.errors import brief
from tokenpace.engine.core.machine import available_memory, release_freed_memory

log = logging.getLogger(__name__)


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
