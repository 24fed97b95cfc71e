"""Encodes a picture's tile with the graphs that optimum-intel exports, and the steps between them that it omits."""

from functools import cached_property
from typing import Any

import numpy as np

from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.openvino.architectures import vision_graphs
from tokenpace.engine.backends.openvino.compile import compile_part
from tokenpace.engine.backends.vision import family_of
from tokenpace.engine.text.image_tokens import Features, Tile

_QWEN_ROPE_THETA = 10_000.0


class VisionEncoder:
    def __init__(self, files: ModelFiles, config: dict[str, Any]) -> None:
        self._files, self._config = files, config
        self.is_whole = bool(graphs := vision_graphs(config)) and all((files.folder / xml).is_file() for xml in graphs)

    def encode(self, tile: Tile) -> Features:
        families = {"idefics3": self._idefics3, "gemma3": self._gemma3, "mistral3": self._mistral3, "qwen": self._qwen}
        found = families[family_of(self._config) or ""](tile.inputs)
        return np.concatenate([layers.reshape(-1, tile.tokens, layers.shape[-1]) for layers in found.to_tuple()])

    @cached_property
    def _graphs(self) -> list[Any]:
        """The encoder's graphs. They are compiled with the first picture, so that a text chat never pays for them."""
        return [compile_part(self._files, xml) for xml in vision_graphs(self._config)]

    def _idefics3(self, inputs: dict[str, np.ndarray]) -> Any:
        pixels = inputs["pixel_values"][0]
        rows, columns = (side // self._config["vision_config"]["patch_size"] for side in pixels.shape[2:])
        return self._graphs[0]([pixels, np.ones((1, rows, columns), bool), np.arange(rows * columns)[None]])

    def _gemma3(self, inputs: dict[str, np.ndarray]) -> Any:
        return self._graphs[0](inputs["pixel_values"])

    def _mistral3(self, inputs: dict[str, np.ndarray]) -> Any:
        (encoder, projector), merge = self._graphs, self._config["spatial_merge_size"]
        side = self._config["vision_config"]["patch_size"] * merge
        rows, columns = inputs["image_sizes"][0] // side
        patches = encoder(inputs["pixel_values"])[0].reshape(rows, merge, columns, merge, -1)
        return projector(patches.transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1))

    def _qwen(self, inputs: dict[str, np.ndarray]) -> Any:
        (embedder, table, merger), vision = self._graphs, self._config["vision_config"]
        size, merge = inputs["image_grid_thw"][0, 1:], vision["spatial_merge_size"]
        # Each patch's row and column, with those that will be merged next to each other.
        places = np.indices(tuple(size)).reshape(2, size[0] // merge, merge, -1, merge).swapaxes(2, 3).reshape(2, -1)
        corners, weights = _bilinear(places, size, int(vision["num_position_embeddings"] ** 0.5))
        hidden = embedder(inputs["pixel_values"])[0] + (table(corners)[0] * weights[..., None]).sum(0, np.float32)
        width = vision["hidden_size"] // vision["num_heads"] // 2
        angles = places.T[..., None] * _QWEN_ROPE_THETA ** -(np.arange(0, width, 2) / width)
        mask = np.zeros((1, len(hidden), len(hidden)), np.float32)
        return merger([hidden, mask, angles.reshape(len(hidden), -1).astype(np.float32)])


def _bilinear(places: np.ndarray, size: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Stretches a square table over the picture, and returns each place's four nearest entries and their weights."""
    exact = places * ((side - 1) / np.maximum(size - 1, 1))[:, None]
    low = exact.astype(np.int64)
    rows, columns = np.stack([low, np.minimum(low + 1, side - 1)], axis=1)
    by_row, by_column = np.stack([1 - (exact - low), exact - low], axis=1)
    return (rows[:, None] * side + columns).reshape(4, -1), (by_row[:, None] * by_column).reshape(4, -1)
