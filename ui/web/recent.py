"""What the page remembers of its visitors, within a bound."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Kept = TypeVar("Kept")
MAX_SESSIONS = 256


class Recent(Generic[Kept]):
    """Forgets the least recently used of those that are not busy. The engine's queue bounds the busy ones."""

    def __init__(self, busy: Callable[[Kept], bool], forget: Callable[[Kept], None] = lambda kept: None) -> None:
        self._busy, self._forget = busy, forget
        self._kept: OrderedDict[str, Kept] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> Kept | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: str, kept: Kept) -> Kept:
        with self._lock:
            self._kept[key] = kept
            self._kept.move_to_end(key)
            idle = [other for other, value in self._kept.items() if not self._busy(value)]
            forgotten = [self._kept.pop(other) for other in idle[:-MAX_SESSIONS]]
        for value in forgotten:
            self._forget(value)
        return kept

    def pop(self, key: str) -> Kept | None:
        with self._lock:
            return self._kept.pop(key, None)

    def values(self) -> list[Kept]:
        with self._lock:
            return list(self._kept.values())
