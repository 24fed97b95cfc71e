"""How a target looks wherever it appears, on the page or in a report: one short name, one colour, one shape."""

import re
import threading
from collections.abc import Iterable

from tokenpace.engine.core.devices import traits_of
from tokenpace.engine.core.target import AUTO

# Readable on light and dark, and by people who confuse red and green.
COLOURS = ("#0f9d8f", "#e07b00", "#4f7fe8", "#cc5fa5", "#8a9a00", "#d9483b", "#8d6be0", "#7d8896")
SHAPES = ("circle", "square", "diamond", "triangle-up", "star", "triangle-down", "pentagon")


def placement_name(device: str, precision: str = AUTO) -> str:
    """Names a device and precision, such as `OpenVINO GPU int8`, leaving out whichever is `auto`."""
    return " ".join(word for word in (traits_of(device).label, precision) if word not in ("", AUTO))


def short_name(target: str) -> str:
    """Names a target for display, such as `SmolLM2-360M · OpenVINO int8`."""
    return _names(target)[0]


def _names(target: str) -> list[str]:
    """Lists a target's names, shortest first. The text is not checked, since History may hold unknown backends."""
    model, _, placement = target.rpartition("@") if "@" in target else (target, "", "")
    device, _, precision = placement.partition("/")
    # A remote Tokenpace server names its models by their whole targets, such as `model@cpu/fp32`.
    path = re.sub(r"@[\w:]+/[\w-]+$", "", model) if not precision else model
    last = re.split(r"[/\\]", path.rstrip("/\\"))[-1] or model
    models = [re.sub(r"(?i)(?<=.)-instruct$", "", last), last, model]
    return [*(" · ".join(filter(None, [name, placement_name(device, precision)])) for name in models), target]


class Palette:
    """Gives each target a colour, a shape and a name, in order of first appearance."""

    def __init__(self, targets: Iterable[str] = ()) -> None:
        self._names = {target: _names(target) for target in targets}
        self._lock = threading.Lock()

    def colour(self, target: str) -> str:
        return COLOURS[self._place(target) % len(COLOURS)]

    def shape(self, target: str) -> str:
        return SHAPES[self._place(target) % len(SHAPES)]

    def name(self, target: str) -> str:
        """Returns the short name, lengthened only if another target of this palette would read the same."""
        with self._lock:
            others = [names for other, names in self._names.items() if other != target]
        names = enumerate(_names(target))
        return next((name for length, name in names if all(other[length] != name for other in others)), target)

    def _place(self, target: str) -> int:
        with self._lock:
            if target not in self._names:
                self._names[target] = _names(target)
            return list(self._names).index(target)
