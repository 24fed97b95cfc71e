"""A paged KV cache: one pool of fixed-size blocks, so that sequences can be batched, rewound and copied."""

import contextlib
import heapq
from abc import abstractmethod
from collections.abc import Sequence

from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.core.notices import Notice

BLOCK_TOKENS = 32  # OpenVINO's block size on the CPU
SMALLEST_POOL_BLOCKS = 64
KEPT_POOL_BLOCKS = 256  # a larger pool shrinks when most of it is free


class NotPageable(Exception):
    """The model cannot use paged attention. The message says why, as a clause that can follow a colon."""


def unpaged_warning(reason: NotPageable) -> str:
    said = f"This model runs without paged attention, so replies take turns and every prompt is read whole: {reason}."
    return Notice(said, "not_paged", severity="info")


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def _capacity_for(blocks: int) -> int:
    return max(SMALLEST_POOL_BLOCKS, 1 << (blocks - 1).bit_length())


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
            with contextlib.suppress(OutOfMemory):  # it is tried again at the next release
                self._shrink()

    def _reserve(self, slot: int, count: int) -> None:
        missing = count - len(self._blocks.setdefault(slot, []))
        if missing <= 0:
            return
        if missing > len(self._free):
            self._grow(self._capacity - len(self._free) + missing)
        self._blocks[slot] += [heapq.heappop(self._free) for _ in range(missing)]

    def _grow(self, needed: int) -> None:
        """Enlarges the pool without moving any block, so that block numbers stay valid if growing fails halfway."""
        capacity = _capacity_for(needed)
        self._rebuild_pool(list(range(self._capacity)), capacity)
        self._free += range(self._capacity, capacity)  # larger than every free block, so the list is still a heap
        self._capacity = capacity

    def _shrink(self) -> None:
        """Moves the blocks that are in use to the start of a smaller pool."""
        kept = [block for blocks in self._blocks.values() for block in blocks]
        capacity = _capacity_for(len(kept))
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
        """Makes a pool of `capacity` blocks that starts with the `kept` ones. A failure must not harm the old pool."""


def flatten(feeds: Sequence[Feed]) -> tuple[list[int], list[int], list[int]]:
    """Concatenates the feeds. Returns their tokens, their positions, and the indices of the tokens that need logits."""
    ids: list[int] = []
    positions: list[int] = []
    kept: list[int] = []
    for feed in feeds:
        ids += feed.ids
        positions += range(feed.start, feed.end)
        kept += range(len(ids) - feed.keep, len(ids))
    return ids, positions, kept
