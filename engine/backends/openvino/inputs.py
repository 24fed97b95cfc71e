"""Builds a graph's inputs from a step's tokens: their ids, or for a multimodal model their embeddings and pictures."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tokenpace.engine.backends.architectures import family_of
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.image_feeds import bidirectional_tokens, grid_positions, image_rows
from tokenpace.engine.backends.openvino.exports import EMBEDDINGS_XML, LAYER_EMBEDDINGS_XML, vision_graphs
from tokenpace.engine.backends.paged import flatten
from tokenpace.engine.text.image_tokens import Features, Tile

TYPES, DEEPSTACK, PICTURED = "token_type_ids", "deepstack_visual_embeds", "visual_pos_masks"
_LOOKED_UP = {"inputs_embeds": EMBEDDINGS_XML, "per_layer_inputs": LAYER_EMBEDDINGS_XML}
TOKEN_INPUTS = {"input_ids", "position_ids", TYPES, DEEPSTACK, PICTURED, *_LOOKED_UP}
_QWEN_ROPE_THETA = 10_000.0


class TokenInputs:
    def __init__(self, model: Any, config: dict[str, Any], compile_part: Callable[[str], Any]) -> None:
        shapes = {name: port.get_partial_shape() for port in model.inputs for name in port.get_names()}
        self._names = TOKEN_INPUTS & set(shapes)
        self._tables = {name: compile_part(xml) for name, xml in _LOOKED_UP.items() if name in shapes}
        axes = shapes["position_ids"][0] if "position_ids" in shapes and self._tables else None
        self._position_axes = axes.get_length() if axes is not None and axes.is_static else 0
        self._deepstack_layers = len((config.get("vision_config") or {}).get("deepstack_visual_indexes") or ())

    def of(self, feeds: Sequence[Feed]) -> dict[str, np.ndarray]:
        """Returns the graph's token inputs for these feeds, concatenated into a batch of one row."""
        ids, positions, _ = flatten(feeds)
        inputs = {"input_ids": np.array([ids], np.int64), "position_ids": np.array([positions], np.int64)}
        if self._tables:
            inputs |= {name: table(inputs["input_ids"])[0] for name, table in self._tables.items()}
            self._add_pictures(inputs, feeds)
        return {name: inputs[name] for name in self._names}

    def _add_pictures(self, inputs: dict[str, np.ndarray], feeds: Sequence[Feed]) -> None:
        embeddings = inputs["inputs_embeds"]
        inputs[PICTURED] = np.zeros(embeddings.shape[:2], bool)
        inputs[DEEPSTACK] = np.zeros((self._deepstack_layers, 1, embeddings.shape[2]), np.float32)
        if images := image_rows(feeds):
            embeddings[0, images.rows], inputs[DEEPSTACK] = images.features[0], images.features[1:]
            inputs[PICTURED][0, images.rows] = True
        if TYPES in self._names:
            inputs[TYPES] = np.concatenate([bidirectional_tokens(feed)[feed.start :] for feed in feeds])[None]
        if self._position_axes:  # M-RoPE has three axes; with four, the first is the plain position in the text
            every = np.concatenate([inputs["position_ids"], grid_positions(feeds)])
            inputs["position_ids"] = every[-self._position_axes :, None]

    def batch_of_one(self, feed: Feed) -> dict[str, np.ndarray]:
        """Returns one feed's inputs, with the mask and the beam index that a graph without paged attention may need."""
        return {
            **self.of([feed]),
            "attention_mask": np.ones((1, feed.end), np.int64),
            "beam_idx": np.zeros(1, np.int32),
        }


class VisionEncoder:
    def __init__(self, folder: Path, config: dict[str, Any], compile_part: Callable[[str], Any]) -> None:
        self._config, self._compile_part = config, compile_part
        self.is_whole = bool(graphs := vision_graphs(config)) and all((folder / xml).is_file() for xml in graphs)

    def encode(self, tile: Tile) -> Features:
        families = {"idefics3": self._idefics3, "gemma3": self._gemma3, "mistral3": self._mistral3, "qwen": self._qwen}
        found = families[family_of(self._config) or ""](tile.inputs)
        return np.concatenate([layers.reshape(-1, tile.tokens, layers.shape[-1]) for layers in found.to_tuple()])

    @cached_property
    def _graphs(self) -> list[Any]:
        """The encoder's graphs. They are compiled with the first picture, so that a text chat never pays for them."""
        return [self._compile_part(xml) for xml in vision_graphs(self._config)]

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
        # Each patch's row and column, ordered so that patches which will be merged are adjacent.
        places = np.indices(tuple(size)).reshape(2, size[0] // merge, merge, -1, merge).swapaxes(2, 3).reshape(2, -1)
        corners, weights = _bilinear(places, size, int(vision["num_position_embeddings"] ** 0.5))
        hidden = embedder(inputs["pixel_values"])[0] + (table(corners)[0] * weights[..., None]).sum(0, np.float32)
        width = vision["hidden_size"] // vision["num_heads"] // 2
        angles = places.T[..., None] * _QWEN_ROPE_THETA ** -(np.arange(0, width, 2) / width)
        mask = np.zeros((1, len(hidden), len(hidden)), np.float32)
        return merger([hidden, mask, angles.reshape(len(hidden), -1).astype(np.float32)])


def _bilinear(places: np.ndarray, size: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the four indices and weights that interpolate each patch's position embedding from a square table."""
    exact = places * ((side - 1) / np.maximum(size - 1, 1))[:, None]
    low = exact.astype(np.int64)
    rows, columns = np.stack([low, np.minimum(low + 1, side - 1)], axis=1)
    by_row, by_column = np.stack([1 - (exact - low), exact - low], axis=1)
    return (rows[:, None] * side + columns).reshape(4, -1), (by_row[:, None] * by_column).reshape(4, -1)
