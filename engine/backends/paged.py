"""KV state in blocks of one pool, which lets sequences of any length share a step, rewind and be copied."""

import heapq
from abc import abstractmethod
from collections.abc import Sequence

from tokenpace.engine.backends.base import Backend, Feed, Logits

BLOCK_TOKENS = 32  # OpenVINO's, on the CPU
SMALLEST_POOL_BLOCKS = 64
KEPT_POOL_BLOCKS = 256  # a larger pool shrinks when most of it is free


class NotPageable(Exception):
    """Why a model must keep its KV cache in its own way, in words that follow a colon."""


def unpaged_warning(reason: NotPageable) -> str:
    return f"This model runs without paged attention, so replies take turns and every prompt is read whole: {reason}."


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class PagedBackend(Backend):
    shares_steps = rewinds = True

    def __init__(self) -> None:
        self._blocks: dict[int, list[int]] = {}
        self._free: list[int] = []  # a heap: the lowest go first, so the pool's end stays untouched
        self._capacity = 0

    def step(self, feeds: Sequence[Feed]) -> Logits:
        for feed in feeds:
            self._reserve(feed.slot, blocks_for(feed.end))
        return self._step(feeds, [self._blocks[feed.slot][: blocks_for(feed.end)] for feed in feeds])

    def copy(self, source: int, slot: int, length: int) -> None:
        count = blocks_for(length)
        self._reserve(slot, count)
        self._copy_blocks(self._blocks[source][:count], self._blocks[slot][:count])

    def release(self, slot: int) -> None:
        for block in self._blocks.pop(slot, ()):
            heapq.heappush(self._free, block)
        if self._capacity > max(KEPT_POOL_BLOCKS, 4 * (self._capacity - len(self._free))):
            self._resize(self._capacity - len(self._free))

    def _reserve(self, slot: int, count: int) -> None:
        missing = count - len(self._blocks.setdefault(slot, []))
        if missing <= 0:
            return
        if missing > len(self._free):
            self._resize(self._capacity - len(self._free) + missing)
        self._blocks[slot] += [heapq.heappop(self._free) for _ in range(missing)]

    def _resize(self, needed: int) -> None:
        """Also closes the gaps, so that a pool can shrink."""
        capacity = max(SMALLEST_POOL_BLOCKS, 1 << (needed - 1).bit_length())
        kept = [block for blocks in self._blocks.values() for block in blocks]
        self._rebuild_pool(kept, capacity)
        numbers = iter(range(capacity))
        self._blocks = {slot: [next(numbers) for _ in blocks] for slot, blocks in self._blocks.items()}
        self._free, self._capacity = list(numbers), capacity

    @abstractmethod
    def _step(self, feeds: Sequence[Feed], blocks: list[list[int]]) -> Logits: ...

    @abstractmethod
    def _copy_blocks(self, sources: list[int], destinations: list[int]) -> None: ...

    @abstractmethod
    def _rebuild_pool(self, kept: list[int], capacity: int) -> None:
        """A pool of this many blocks, which begins with the kept ones. If it fails, the old pool must stand."""


def flatten(feeds: Sequence[Feed]) -> tuple[list[int], list[int], list[int]]:
    """The feeds as one row: its tokens, their positions, and the places that need logits."""
    ids: list[int] = []
    positions: list[int] = []
    kept: list[int] = []
    for feed in feeds:
        ids += feed.ids
        positions += range(feed.start, feed.end)
        kept += range(len(ids) - feed.keep, len(ids))
    return ids, positions, kept
