"""The user's requirements, and by how much a measured figure misses one."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tokenpace.engine.core.units import format_size

_UNKNOWN_FACTOR = 10.0
"""A figure that could not be measured counts as this many times over its limit."""


@dataclass(frozen=True)
class Miss:
    """A requirement that is not met."""

    name: str
    text: str
    """A clause for a sentence, such as "memory 1.06 GB is over the limit of 1.00 GB"."""
    factor: float
    """How many times too large or too small the figure is."""
    advice: str = ""


def at_most(
    name: str, label: str, value: float | None, limit: float | None, show: Callable[[float], str], advice: str = ""
) -> list[Miss]:
    """Returns the miss if a figure is over its limit or unknown, and nothing if it is within or has no limit."""
    if limit is None or (value is not None and value <= limit):
        return []
    if value is None:
        return [Miss(name, f"{label} could not be measured against the limit of {show(limit)}", _UNKNOWN_FACTOR)]
    text = f"{label} {show(value)} is over the limit of {show(limit)}"
    return [Miss(name, text, value / limit if limit else _UNKNOWN_FACTOR, advice and advice.format(show(value)))]


def within_memory(value: int | None, limit: float | None) -> list[Miss]:
    return at_most("memory", "memory", value, limit, format_size, "Allow {} of memory, or try a lower precision.")


def at_least_accurate(accuracy: float, least: float | None) -> list[Miss]:
    if not least or accuracy >= least:
        return []
    text = f"accuracy {accuracy:.1%} is under the minimum of {least:.1%}"
    return [Miss("accuracy", text, least / max(accuracy, 0.01))]


def shortfall(misses: Iterable[Miss]) -> float:
    """Returns how far these misses are from meeting everything: twice over a limit weighs as much as half under one."""
    return sum(math.log(max(miss.factor, 1)) for miss in misses)
