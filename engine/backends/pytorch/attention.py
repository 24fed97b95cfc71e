"""Paged attention for PyTorch. transformers calls it for each layer, in place of its own attention.

Where the flash kernel runs, a step's sequences are packed end to end, with no padding and no mask. Elsewhere,
sequences of similar length are padded into groups. Either way, attention reads at most twice the live KV state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.image_feeds import last_visible
from tokenpace.engine.backends.pytorch import private

NAME = "tokenpace"
MAX_PADDING = 2  # padding may make a group at most this many times as large

Places = np.ndarray
"""The position in the pool of each token of one sequence."""


@dataclass
class PackedFeeds:
    """Holds a step's feeds, concatenated for variable-length flash attention."""

    places: Any
    query_starts: Any
    key_starts: Any
    """[feeds + 1]: where each feed's keys begin in `places`, and where the last one's end."""
    longest_query: int
    longest_key: int | None
    """This is None in a compiled step, which must not depend on the length of the sequence."""

    def attend(self, queries: Any, pool: list[Any], window: int | None, scale: float | None) -> Any:
        keys, values = (cache[self.places] for cache in pool)
        longest = self.longest_query, self.longest_key or keys.shape[0]
        return private.flash_attention(
            queries, keys, values, self.query_starts, self.key_starts, longest, window, scale
        )


@dataclass
class PaddedFeeds:
    """Holds neighbouring feeds with the same number of new tokens, padded to the longest of their sequences."""

    places: Any
    """[feeds, context]: the position in the pool of each token, with the padding."""
    new: int
    masks: dict[int | None, Any]
    """An additive mask of [feeds, 1, new, context] for each sliding window, or None if nothing is masked."""
    span: slice | None
    """`places` as a slice, if they are contiguous and so can be read without a copy."""

    def attend(self, queries: Any, pool: list[Any], window: int | None, scale: float | None) -> Any:
        keys, values = ((cache[self.span][None] if self.span else cache[self.places]).transpose(1, 2) for cache in pool)
        (feeds, kv_heads, *_), (_, heads, size), mask = keys.shape, queries.shape, self.masks[window]
        # Query heads that share a KV head are passed as extra query positions, so that keys need not be repeated.
        output = torch.nn.functional.scaled_dot_product_attention(
            queries.unflatten(0, (feeds, self.new)).transpose(1, 2).reshape(feeds, kv_heads, -1, size),
            keys,
            values,
            mask.repeat(1, 1, heads // kv_heads, 1) if self.new > 1 else mask,
            scale=scale,
        )
        return output.reshape(feeds, heads, self.new, -1).transpose(1, 2).flatten(0, 1)


@dataclass
class AttentionPlan:
    """Says where one step's tokens are written in the pool, and what each of them attends to."""

    pool: dict[int, list[Any]]
    """Each layer's keys and values, each [tokens, KV heads, head size]."""
    pool_tokens: int
    windows: list[int | None]
    written: Any
    """[new]: the positions in the pool to which the step's new tokens are written."""
    groups: Sequence[tuple[int, PackedFeeds | PaddedFeeds]]
    """Each pair is a group's number of new tokens, and the group of feeds."""


def attend(
    module: Any, query: Any, key: Any, value: Any, mask: Any, *, plan: AttentionPlan, **options: Any
) -> tuple[Any, None]:
    """Takes query [1, heads, new, size], and key and value [1, KV heads, new, size]. Returns [1, new, heads, size]."""
    if mask is not None:
        raise ValueError("this model makes a mask of its own")
    layer = module.layer_idx
    if layer not in plan.pool:  # the KV head count and head size are first known here
        plan.pool[layer] = [part.new_empty((plan.pool_tokens, part.shape[1], part.shape[3])) for part in (key, value)]
    for cache, part in zip(plan.pool[layer], (key, value), strict=True):
        cache.index_copy_(0, plan.written, part[0].transpose(0, 1))
    queries = query[0].transpose(0, 1).contiguous().split([tokens for tokens, _ in plan.groups])
    outputs = [
        group.attend(own, plan.pool[layer], plan.windows[layer], options.get("scaling"))
        for own, (_, group) in zip(queries, plan.groups, strict=True)
    ]
    return torch.cat(outputs)[None], None


transformers.AttentionInterface.register(NAME, attend)


def pack(feeds: Sequence[Feed], places: Sequence[Places], width: int | None, device: Any) -> PackedFeeds:
    """Concatenates the feeds. With a `width`, a single feed is padded to it, so that a compiled step has few shapes."""
    new, lengths = [len(feed.ids) for feed in feeds], [len(row) for row in places]
    starts = (torch.tensor(np.cumsum([0, *sizes]), dtype=torch.int32).to(device) for sizes in (new, lengths))
    packed = _padded(places[0], width) if width else np.concatenate(places)
    return PackedFeeds(
        torch.from_numpy(packed).to(device), next(starts), next(starts), max(new), None if width else max(lengths)
    )


def pad(
    feeds: Sequence[Feed],
    places: Sequence[Places],
    width: int | None,
    windows: set[int | None],
    dtype: Any,
    device: Any,
) -> PaddedFeeds:
    """Pads the feeds to one length, and masks the padding. A compiled step sets the `width`, to have few shapes."""
    new, is_fixed, width = len(feeds[0].ids), width is not None, width or max(map(len, places))
    padded = np.stack([_padded(row, width) for row in places])
    positions = np.array([range(feed.start, feed.end) for feed in feeds])[:, None, :, None]
    visible = np.stack([last_visible(feed) for feed in feeds])[:, None, :, None] if new > 1 else positions
    masks: dict[int | None, Any] = dict.fromkeys(windows)
    for window in windows:
        if is_fixed or new > 1 or min(map(len, places)) < width or (window or width) < width:
            context, (first, last) = torch.arange(width, device=device), (positions - (window or width), visible)
            hidden = (context <= torch.from_numpy(first).to(device)) | (context > torch.from_numpy(last).to(device))
            masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
    unbroken = not is_fixed and len(places) == 1 and (np.diff(padded) == 1).all()
    span = slice(padded[0, 0], padded[0, -1] + 1) if unbroken else None
    return PaddedFeeds(torch.from_numpy(padded).to(device), new, masks, span)


def similar_feeds(feeds: Sequence[Feed]) -> Iterator[slice]:
    """Splits the feeds into consecutive groups that have the same number of new tokens and need little padding."""
    first = 0
    for last in range(1, len(feeds)):
        lengths = [feed.end for feed in feeds[first : last + 1]]
        if len(feeds[last].ids) != len(feeds[first].ids) or max(lengths) * len(lengths) > MAX_PADDING * sum(lengths):
            yield slice(first, first := last)
    yield slice(first, len(feeds))


def _padded(places: Places, width: int) -> Places:
    """Pads with a token of the same sequence, since memory that was never written may hold NaN."""
    return np.pad(places, (0, width - len(places)), mode="edge")
