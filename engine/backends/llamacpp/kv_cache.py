"""Tracks the sequences in llama.cpp's KV cache, which is kept as a log that grows and is compacted.

Attention adds up a sequence's cells in the order in which they lie. If new tokens filled the holes that others left,
its rounding would depend on those others, and a seed would not repeat its reply. So a cell is freed at once only at the
log's end. Elsewhere it is parked under a sequence of its own until the next compaction.
"""

import itertools
import logging
from collections.abc import Callable, Sequence

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.llamacpp.context import MAX_STEP_TOKENS, Context, ContextSize
from tokenpace.engine.core.errors import ModelError

log = logging.getLogger(__name__)

SMALLEST_SIZE = ContextSize(MAX_STEP_TOKENS, 32)
SMALLEST_RECURRENT_SIZE = ContextSize(MAX_STEP_TOKENS, 1)  # each sequence has a large state, used or not
KEPT_TOKENS = 8192  # a larger cache shrinks when most of it is free
MAX_SEQUENCES = 255  # llama.cpp's limit, less the parked one
_PARKED = 0
_SPARE_SHARE = 0.25  # left after a compaction, so that the next is far off


class KvCache:
    def __init__(self, make_context: Callable[[ContextSize], Context], rewinds: bool) -> None:
        """If the model does not rewind, as a recurrent one does not, its freed cells cannot be parked either."""
        self._make_context, self._parks = make_context, rewinds
        self._smallest = SMALLEST_SIZE if rewinds else SMALLEST_RECURRENT_SIZE
        self.context = make_context(self._smallest)
        self._numbers: dict[int, int] = {}  # slot → llama.cpp's number for it
        self._lengths: dict[int, int] = {}
        self._cells = 0  # in the log, at most
        self._tail: tuple[int, int] | None = None  # the slot that alone has the last cells, and from which position

    def step(self, feeds: Sequence[Feed]) -> Logits:
        for feed in feeds:
            self.rewind(feed.slot, feed.start)
        tokens, last = sum(len(feed.ids) for feed in feeds), feeds[-1]
        self._make_room(tokens)
        if len(feeds) > 1 or not self._tail or self._tail[0] != last.slot:
            self._tail = last.slot, last.start
        # Noted first: a step that fails may have written some, which the next rewinding then removes.
        self._cells += tokens
        self._lengths.update((feed.slot, feed.end) for feed in feeds)
        return self.context.decode(feeds, [self._numbers[feed.slot] for feed in feeds])

    def rewind(self, slot: int, length: int) -> None:
        """Cuts a slot back to this many tokens, after opening it if it is new."""
        if slot not in self._numbers:
            self._open(slot)
        number, end = self._numbers[slot], self._lengths[slot]
        if length >= end:
            return
        if self._tail and self._tail[0] == slot:
            freed_from = max(length, self._tail[1])
            self._tail = self._tail if length > self._tail[1] else None
        else:
            freed_from = end
        if self._parks and length < freed_from:
            self.context.share(number, _PARKED, length, freed_from)
        if not self.context.forget(number, length):
            raise ValueError("this model's state cannot be rewound")
        self._cells -= end - (freed_from if self._parks else length)
        self._lengths[slot] = length

    def copy(self, source: int, slot: int, length: int) -> None:
        self.rewind(slot, 0)
        self._make_room(0)
        self.context.share(self._numbers[source], self._numbers[slot], 0, length)
        self._lengths[slot] = length
        if self._tail and self._tail[0] == source:
            self._tail = source, max(length, self._tail[1])

    def release(self, slot: int) -> None:
        if slot not in self._numbers:
            return
        if self._lengths[slot]:
            self.rewind(slot, 0)
        del self._numbers[slot], self._lengths[slot]
        used, room = sum(self._lengths.values()), self.context.room
        if not used:
            self._drop_parked()
        if room.tokens > max(KEPT_TOKENS, 4 * used) or (room.sequences > self._smallest.sequences and not used):
            try:
                self._compact(self._room_for(used))
            except ModelError:
                log.info("The KV cache keeps its size", exc_info=True)

    def _open(self, slot: int) -> None:
        if len(self._numbers) == MAX_SEQUENCES:
            raise ModelError(f"llama.cpp holds at most {MAX_SEQUENCES} sequences. Send fewer at once.")
        taken = {*self._numbers.values(), *([_PARKED] if self._parks else [])}
        self._numbers[slot] = next(number for number in itertools.count() if number not in taken)
        self._lengths[slot] = 0

    def _make_room(self, more_tokens: int) -> None:
        room = self.context.room
        if self._cells + more_tokens > room.tokens or max(self._numbers.values()) >= room.sequences:
            used = min(self._cells, sum(self._lengths.values()))
            self._compact(ContextSize(*map(max, room, self._room_for(used + more_tokens))))

    def _room_for(self, tokens: int) -> ContextSize:
        needed = ContextSize(int(tokens * (1 + _SPARE_SHARE)), max(self._numbers.values(), default=0) + 1)
        return ContextSize(
            *(max(least, 1 << (n - 1).bit_length()) for n, least in zip(needed, self._smallest, strict=True))
        )

    def _drop_parked(self) -> None:
        if self._parks:
            self.context.forget(_PARKED)
        self._cells = min(self._cells, sum(self._lengths.values()))

    def _compact(self, room: ContextSize) -> None:
        """Closes the holes in the log, in a context of this size. If that cannot be made, the old context stays."""
        old = self.context
        new = old if room == old.room else self._make_context(room)
        try:
            self._drop_parked()
            if self._cells:
                old.move_to(new)
            self.context = new
        finally:
            if new is not old:
                (old if self.context is new else new).close()
