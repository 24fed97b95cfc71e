"""Many rows, a transaction or a statement's worth at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

CHUNK = 500  # runs in one transaction, so that a reply that ends meanwhile can still be stored
HEAVY_CHUNK = 50  # rows that are in memory whole, as each can hold pictures
T = TypeVar("T")


def chunked(items: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk
