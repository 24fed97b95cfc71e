"""Pictures in a prompt: the tokens that stand for each, and where its features go."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.units import count

Features = NDArray[np.float32]
"""[layers, tokens, hidden size]. The first are embeddings; any others are added after the first layers (DeepStack)."""


@dataclass(eq=False)
class Tile:
    """As much of a picture as is encoded at once."""

    tokens: int
    inputs: dict[str, np.ndarray]
    """As transformers names them. Emptied once it is encoded."""
    grid: tuple[int, int] | None = None
    """Rows and columns of tokens, if their positions have both (M-RoPE)."""
    bidirectional: bool = False
    """Each of its tokens attends to all the others, so they are read in one feed."""
    features: Features | None = None


@dataclass(frozen=True)
class PreparedImage:
    text: str
    """What takes the place of the template's marker."""
    tiles: list[Tile]
    warning: str | None = None

    @property
    def tokens(self) -> int:
        return sum(tile.tokens for tile in self.tiles)

    @property
    def size_bytes(self) -> int:
        held = (tile.inputs.values() if tile.features is None else [tile.features] for tile in self.tiles)
        return sum(array.nbytes for arrays in held for array in arrays)


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """A tile in a sequence."""

    digest: str
    places: NDArray[np.intp]
    """Of its tokens. A family may put others between them."""
    tile: Tile

    @property
    def start(self) -> int:
        return int(self.places[0])

    @property
    def end(self) -> int:
        return int(self.places[-1]) + 1


class ImageTokens:
    """For one request. Each picture is prepared once, and only if the prompt has room for it."""

    def __init__(self, marker: str, token_id: int, prepare: Callable[[Image], PreparedImage]) -> None:
        self.preparing_s = 0.0
        self._marker, self._token_id, self._prepare = marker, token_id, prepare
        self._prepared: dict[Image, PreparedImage] = {}

    def expand(self, text: str, images: Sequence[Image], most_tokens: int | None) -> tuple[str, bool]:
        """The text with its pictures written out, and whether all are: past `most_tokens` the earlier ones are not."""
        pieces, tokens = text.split(self._marker), 0
        if len(pieces) - 1 != len(images):
            raise InputError(
                f"The prompt has {count(len(images), 'picture')} and {count(len(pieces) - 1, 'place')} for one. This "
                f"model's own template writes {self._marker} for each: leave that out of the messages, and write it "
                "only in raw mode or in another template."
            )
        for number in reversed(range(len(images))):
            if most_tokens and tokens >= most_tokens:
                return "".join(pieces), False
            prepared = self._get(images[number])
            pieces[number] += prepared.text
            tokens += prepared.tokens
        return "".join(pieces), True

    def locate(self, ids: Sequence[int], images: Sequence[Image]) -> tuple[ImageSpan, ...]:
        places = np.flatnonzero(np.array(ids) == self._token_id)
        tiles = [(image.digest, tile) for image in images for tile in self._get(image).tiles]
        ends = np.cumsum([tile.tokens for _, tile in tiles])
        if ends[-1] != len(places):
            raise InputError(
                f"The prompt has {len(places):,} picture tokens, and its pictures fill {ends[-1]:,}. Leave the model's "
                "control tokens out of the messages, and check that the tokenizer belongs to this model."
            )
        parts = np.split(places, ends[:-1])
        return tuple(ImageSpan(digest, own, tile) for (digest, tile), own in zip(tiles, parts, strict=True))

    def warnings(self, images: Sequence[Image]) -> list[str]:
        return list(dict.fromkeys(filter(None, (self._get(image).warning for image in images))))

    def _get(self, image: Image) -> PreparedImage:
        if image not in self._prepared:
            began = time.perf_counter()
            self._prepared[image] = self._prepare(image)
            self.preparing_s += time.perf_counter() - began
        return self._prepared[image]
