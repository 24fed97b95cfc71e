"""Works out what pictures change in a step: their tokens' embeddings and, in some models, positions and masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenpace.engine.backends.base import Feed
from tokenpace.engine.text.image_tokens import Features


class ImageRows(NamedTuple):
    rows: np.ndarray
    """The indices of the picture tokens among all the step's tokens, with its feeds concatenated."""
    features: Features


def image_rows(feeds: Sequence[Feed]) -> ImageRows | None:
    """Returns the picture tokens of a step with their embeddings, or None if the step reads none."""
    rows, features, first = [], [], 0
    for feed in feeds:
        for span in feed.spans:
            if span.start < feed.end and feed.start < span.end:
                assert span.tile.features is not None
                low, high = np.searchsorted(span.places, (feed.start, feed.end))
                rows.append(span.places[low:high] - feed.start + first)
                features.append(span.tile.features[:, low:high])
        first += len(feed.ids)
    return ImageRows(np.concatenate(rows), np.concatenate(features, axis=1)) if rows else None


def has_grids(feeds: Sequence[Feed]) -> bool:
    return any(feed.spans and feed.spans[0].tile.grid for feed in feeds)


def grid_positions(feeds: Sequence[Feed]) -> np.ndarray:
    """Returns M-RoPE positions (time, row, column) as [3, tokens]. For a text token the three are equal."""
    return np.concatenate([_grid_positions(feed) for feed in feeds], axis=1)


def _grid_positions(feed: Feed) -> np.ndarray:
    places = np.arange(feed.start, feed.end, dtype=np.int64)
    positions = np.tile(places, (3, 1))
    for span in feed.spans:
        if grid := span.tile.grid:
            within = (span.start <= places) & (places < span.end)
            number = places[within] - span.start
            positions[:, within] += np.stack([0 * number, *np.divmod(number, grid[1])]) - number
            positions[:, places >= span.end] -= span.tile.tokens - max(grid)
    return positions


def last_visible(feed: Feed) -> np.ndarray:
    """Returns for each token the last position that it attends to, which in a bidirectional tile is the tile's end."""
    last = np.arange(feed.start, feed.end)
    for span in feed.spans:
        if span.tile.bidirectional:
            last[(span.start <= last) & (last < span.end)] = span.end - 1
    return last


def bidirectional_tokens(feed: Feed) -> np.ndarray:
    """Returns 1 for each token up to the feed's end that attends to its whole tile, and 0 for the others."""
    types = np.zeros(feed.end, np.int64)
    for span in feed.spans:
        types[span.start : span.end] = span.tile.bidirectional
    return types
