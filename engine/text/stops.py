"""Finds stop texts and stop token sequences in a stream, wherever its pieces are cut."""

from collections.abc import Iterable
from typing import Generic, TypeVar

Piece = TypeVar("Piece", str, tuple[int, ...])


class StopFilter(Generic[Piece]):
    """Passes on everything before the first stop, and holds back only what may still become one."""

    def __init__(self, stops: Iterable[Piece], empty: Piece) -> None:
        self._stops: list[Piece] = list(stops)
        self._empty: Piece = empty
        self._held: Piece = empty
        self.stopped = False

    def push(self, piece: Piece) -> Piece:
        if self.stopped:
            return self._empty
        if not self._stops:
            return piece
        # Item by item, so that the stop that is complete first wins however the text was tokenized.
        seen = self._held + piece
        for end in range(len(self._held) + 1, len(seen) + 1):
            lengths = [len(stop) for stop in self._stops if seen[max(0, end - len(stop)) : end] == stop]
            if lengths:
                self.stopped, self._held = True, self._empty
                return seen[: end - max(lengths)]
        start = next((i for i in range(len(seen)) if self._begins_a_stop(seen[i:])), len(seen))
        self._held = seen[start:]
        return seen[:start]

    def flush(self) -> Piece:
        held, self._held = self._held, self._empty
        return held

    def _begins_a_stop(self, tail: Piece) -> bool:
        return any(stop[: len(tail)] == tail for stop in self._stops)
