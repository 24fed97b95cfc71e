"""A target keeps one colour, and one shape, wherever it appears."""

import threading
from collections.abc import Iterable

# Readable on light and dark, and by people who confuse red and green.
COLOURS = ("#0f9d8f", "#e07b00", "#4f7fe8", "#cc5fa5", "#8a9a00", "#d9483b", "#8d6be0", "#7d8896")
SHAPES = ("circle", "square", "diamond", "triangle-up", "star", "triangle-down", "pentagon")


class Palette:
    def __init__(self, targets: Iterable[str] = ()) -> None:
        self._places = {target: place for place, target in enumerate(targets)}
        self._lock = threading.Lock()

    def colour(self, target: str) -> str:
        return COLOURS[self._place(target) % len(COLOURS)]

    def shape(self, target: str) -> str:
        return SHAPES[self._place(target) % len(SHAPES)]

    def _place(self, target: str) -> int:
        with self._lock:
            return self._places.setdefault(target, len(self._places))
