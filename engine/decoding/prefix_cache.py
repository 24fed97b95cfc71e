"""Prefix caching: keeps sequences' KV state, so that a prefix which prompts share is prefilled only once."""

import itertools
import logging
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.text.image_tokens import ImageSpan, Tile

log = logging.getLogger(__name__)

KEPT_SEQUENCES = 16
KEPT_TOKENS = 4096  # in all; the newest sequence is kept however long it is
WORTH_WAITING_TOKENS = 32  # a shorter shared prefix is prefilled again, rather than awaited from a running sequence


@dataclass(eq=False)
class Slot:
    """One sequence's tokens, of which the backend has read the first `read`."""

    backend: Backend
    number: int
    tokens: list[int]
    use_cache: bool = True
    read: int = 0
    exact: int = 0
    """How many leading tokens were prefilled unbatched and in whole chunks. A seeded run can reuse only these."""
    spans: tuple[ImageSpan, ...] = ()
    encoding_s: float = 0.0
    """The time spent encoding this sequence's pictures."""

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read

    def exact_within(self, length: int) -> int:
        return min(self.exact, length - length % (self.backend.chunk_tokens or 1))

    def next_feed(self, room: int | None = None) -> Feed:
        """Returns the next chunk of unread tokens, at most `room` of them, and encodes any picture in it."""
        switch, chunk = self.backend.rope_switch, self.backend.chunk_tokens
        if switch and self.read <= switch < len(self.tokens):
            self.read = 0
        end = self.read + min(chunk, room or chunk) if chunk else len(self.tokens)
        if tiles := [span for span in self.spans if self.read < span.end and span.start < end]:
            if chunk:  # one tile at a time, so that cancellation is noticed and other replies get their turn
                if len(tiles) > 1:
                    end = tiles[1].start
                elif tiles[0].tile.bidirectional:
                    end = max(end, tiles[0].end)
            self._encode([span.tile for span in tiles if span.start < end])
        return Feed(self.number, self.read, self.tokens[self.read : end], spans=self.spans)

    def _encode(self, tiles: list[Tile]) -> None:
        began = time.perf_counter()
        for tile in tiles:
            if tile.features is None:
                tile.features, tile.inputs = self.backend.encode_tile(tile), {}
        self.encoding_s += time.perf_counter() - began

    def fed(self, feed: Feed, alone: bool) -> None:
        """Records that the backend has read a feed. `alone` means that no other feed shared its step."""
        if alone and feed.start == self.exact and len(feed.ids) == self.backend.chunk_tokens:
            self.exact = feed.end
        self.read = min(feed.end, len(self.tokens))  # tokens past the end were speculative

    def append(self, token: int, proposed: bool = False) -> None:
        self.tokens.append(token)
        if not (self.use_cache and self.backend.has_cache):
            self.read = 0
        elif proposed:
            self.read += 1

    def rewind(self, length: int) -> None:
        del self.tokens[length:]
        self.read, self.exact = min(self.read, length), self.exact_within(length)

    def next_logits(self, cancelled: threading.Event) -> Logits:
        """Feeds the unread tokens in unbatched steps, and returns the logits for the next token."""
        while not cancelled.is_set():
            feed = self.next_feed()
            logits = self.backend.step([feed])
            self.fed(feed, alone=True)
            if not self.unread:
                return logits[-1]
        raise Cancelled


class PrefixCache:
    """Hands out a model's slots, and keeps those of ended sequences for later prompts that begin the same way."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._ended: dict[Slot, str] = {}  # with their reuse keys, oldest first
        self._running: dict[Slot, str] = {}
        self._leaders: dict[Slot, tuple[Slot, int]] = {}  # slot → (the slot whose prefix it awaits, its length)

    def open(
        self,
        tokens: Sequence[int],
        reuse_key: str | None = None,
        repeatable: bool = False,
        use_cache: bool = True,
        spans: tuple[ImageSpan, ...] = (),
    ) -> Slot:
        """Returns a slot for the tokens, which starts with the longest prefix kept under the same reuse key."""

        def usable(ended: Slot) -> int:
            length = _reusable_length(ended, slot)
            return ended.exact_within(length) if repeatable else length

        slot = Slot(self._backend, uuid.uuid4().int, list(tokens), use_cache, spans=spans)
        lengths = {ended: usable(ended) for ended, key in self._ended.items() if key == reuse_key and use_cache}
        best = max(lengths, key=lengths.__getitem__, default=None)
        if best is None or not (length := lengths[best]):
            return slot
        if 2 * length >= best.read:  # most of that sequence is reused, so its slot is taken over and not copied
            slot.number = best.number
            del self._ended[best]
        elif not self._copy(best, slot, length):
            return slot
        slot.read, slot.exact = length, best.exact_within(length)
        return slot

    @contextmanager
    def holding(
        self, tokens: Sequence[int], reuse_key: str | None = None, spans: tuple[ImageSpan, ...] = ()
    ) -> Iterator[Slot]:
        """Opens a slot for the duration of a `with` block."""
        slot = self.open(tokens, reuse_key, spans=spans)
        try:
            yield slot
        finally:
            self.close(slot, reuse_key)

    def share(self, slot: Slot, reuse_key: str, may_follow: bool) -> None:
        """Lets later slots with this key copy a prefix from the running `slot`. With `may_follow`, it may copy too."""
        if self._backend.rewinds and slot.use_cache:
            self._running[slot] = reuse_key
            if may_follow:
                self._choose_leader(slot)

    def catch_up(self, slot: Slot, may_wait: bool = True) -> bool:
        """Copies a shared prefix from an earlier slot. Returns False while the earlier slot is still prefilling it."""
        if slot in self._leaders and self._leaders[slot][0] not in self._running:  # the leader may have been stopped
            self._choose_leader(slot)
        if slot not in self._leaders:
            return True
        leader, length = self._leaders[slot]
        if leader.read < length and may_wait:
            return False
        del self._leaders[slot]
        if (length := min(length, leader.read)) <= slot.read:
            return True
        self._backend.release(slot.number)
        copied = self._copy(leader, slot, length)
        slot.read, slot.exact = (length, leader.exact_within(length)) if copied else (0, 0)
        return True

    @property
    def kept_tokens(self) -> int:
        """The number of tokens that are kept from ended sequences."""
        return sum(ended.read for ended in self._ended)

    def clear(self) -> None:
        """Frees the KV state of all ended sequences."""
        while self._ended:
            self._backend.release(self._ended.popitem()[0].number)

    def _copy(self, source: Slot, slot: Slot, length: int) -> bool:
        """Returns False if there is no memory for the copy, so that the prompt is read from its start."""
        try:
            self._backend.copy(source.number, slot.number, length)
        except OutOfMemory:
            log.info("There is no memory to copy a prefix", exc_info=True)
            return False
        return True

    def _choose_leader(self, slot: Slot) -> None:
        """Finds the slot to copy a prefix from. Only earlier slots count, so that no two wait for each other."""
        earlier = itertools.takewhile(lambda entry: entry[0] is not slot, self._running.items())
        others = [other for other, key in (*self._ended.items(), *earlier) if key == self._running[slot]]
        lengths = [_reusable_length(other, slot) for other in others]
        self._leaders.pop(slot, None)
        if (length := max(lengths, default=0)) - slot.read >= WORTH_WAITING_TOKENS:
            self._leaders[slot] = others[lengths.index(length)], length

    def close(self, slot: Slot, reuse_key: str | None = None) -> None:
        self._running.pop(slot, None)
        self._leaders.pop(slot, None)
        if reuse_key is None or not (self._backend.rewinds and slot.use_cache and slot.read):
            return self._backend.release(slot.number)
        slot.rewind(slot.read)
        self._ended[slot] = reuse_key
        while len(self._ended) > 1 and (len(self._ended) > KEPT_SEQUENCES or self.kept_tokens > KEPT_TOKENS):
            oldest = next(iter(self._ended))
            del self._ended[oldest]
            self._backend.release(oldest.number)


def _reusable_length(source: Slot, slot: Slot) -> int:
    """Returns how many tokens of `source` the slot can reuse: never the slot's last, nor any of a different picture."""
    length = min(shared_length(source.tokens, slot.tokens), len(slot.tokens) - 1)
    differing = {(s.start, s.digest) for s in source.spans} ^ {(s.start, s.digest) for s in slot.spans}
    split = (span.start for span in slot.spans if span.tile.bidirectional and length < span.end)
    return min([length, *(start for start, _ in differing), *split])


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Returns the length of the two sequences' common prefix."""
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
