"""Inserts each picture's placeholder tokens into a prompt, and finds the positions that its features fill."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.notices import Notice, as_notice
from tokenpace.engine.core.units import count

Features = NDArray[np.float32]
"""Its shape is [layers, tokens, hidden size]. Layer 0 holds embeddings, and any others are DeepStack's additions."""


@dataclass(eq=False)
class Tile:
    """A part of a picture that the vision encoder reads at once."""

    tokens: int
    inputs: dict[str, np.ndarray]
    """The encoder's inputs, under transformers' names. They are dropped once the tile is encoded."""
    grid: tuple[int, int] | None = None
    """The rows and columns of its tokens, for a model whose positions have both (M-RoPE)."""
    bidirectional: bool = False
    """Whether the tile's tokens all attend to each other. If so, they must be read in one forward pass."""
    features: Features | None = None


@dataclass(frozen=True)
class PreparedImage:
    text: str
    """The text that replaces the template's marker for this picture."""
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
    """The place of one tile in a prompt."""

    digest: str
    places: NDArray[np.intp]
    """The positions of the tile's tokens. Some families put other tokens between them."""
    tile: Tile

    @property
    def start(self) -> int:
        return int(self.places[0])

    @property
    def end(self) -> int:
        return int(self.places[-1]) + 1


class ImageTokens:
    """Prepares the pictures of one request, each once, and only if the prompt has room for it."""

    def __init__(self, marker: str, token_id: int, prepare: Callable[[Image], PreparedImage]) -> None:
        self.preparing_s = 0.0
        self._marker, self._token_id, self._prepare = marker, token_id, prepare
        self._prepared: dict[Image, PreparedImage] = {}

    def expand(self, text: str, images: Sequence[Image], most_tokens: int | None) -> tuple[str, bool]:
        """Writes out each picture's tokens, and says whether all fitted within `most_tokens`."""
        pieces, tokens = text.split(self._marker), 0
        if len(pieces) - 1 != len(images):
            raise InputError(
                f"The prompt has {count(len(images), 'picture')} and {count(len(pieces) - 1, 'place')} for one. The "
                f"chat template must write {self._marker} once for each picture. Use the model's own template.",
                field="template",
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
                f"The prompt has {len(places):,} picture tokens, and its pictures fill {ends[-1]:,}. Check that "
                "the tokenizer belongs to this model.",
                field="tokenizer",
            )
        parts = np.split(places, ends[:-1])
        return tuple(ImageSpan(digest, own, tile) for (digest, tile), own in zip(tiles, parts, strict=True))

    def warnings(self, images: Sequence[Image]) -> list[Notice]:
        return list(map(as_notice, dict.fromkeys(filter(None, (self._get(image).warning for image in images)))))

    def _get(self, image: Image) -> PreparedImage:
        if image not in self._prepared:
            began = time.perf_counter()
            self._prepared[image] = self._prepare(image)
            self.preparing_s += time.perf_counter() - began
        return self._prepared[image]
