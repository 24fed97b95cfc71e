"""Builds a graph's inputs from a step's tokens: their ids, or for a multimodal model their embeddings and pictures."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.image_feeds import bidirectional_tokens, grid_positions, image_rows
from tokenpace.engine.backends.openvino.exports import EMBEDDINGS_XML, LAYER_EMBEDDINGS_XML
from tokenpace.engine.backends.paged import flatten

TYPES, DEEPSTACK, PICTURED = "token_type_ids", "deepstack_visual_embeds", "visual_pos_masks"
_LOOKED_UP = {"inputs_embeds": EMBEDDINGS_XML, "per_layer_inputs": LAYER_EMBEDDINGS_XML}
TOKEN_INPUTS = {"input_ids", "position_ids", TYPES, DEEPSTACK, PICTURED, *_LOOKED_UP}


class TokenInputs:
    def __init__(self, model: Any, config: dict[str, Any], compile_part: Callable[[str], Any]) -> None:
        shapes = {name: port.get_partial_shape() for port in model.inputs for name in port.get_names()}
        self._names = TOKEN_INPUTS & set(shapes)
        self._tables = {name: compile_part(xml) for name, xml in _LOOKED_UP.items() if name in shapes}
        axes = shapes["position_ids"][0] if "position_ids" in shapes and self._tables else None
        self._position_axes = axes.get_length() if axes is not None and axes.is_static else 0
        self._deepstack_layers = len(config.get("vision_config", {}).get("deepstack_visual_indexes") or ())

    def of(self, feeds: Sequence[Feed]) -> dict[str, np.ndarray]:
        """Returns the graph's token inputs for these feeds, laid end to end as a batch of one row."""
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
        if self._position_axes:  # where there are four, the first is the place in the text
            every = np.concatenate([inputs["position_ids"], grid_positions(feeds)])
            inputs["position_ids"] = every[-self._position_axes :, None]

    def batch_of_one(self, feed: Feed) -> dict[str, np.ndarray]:
        """Returns one feed's inputs, with the mask and the beam index that a graph without paged attention may need."""
        return {
            **self.of([feed]),
            "attention_mask": np.ones((1, feed.end), np.int64),
            "beam_idx": np.zeros(1, np.int32),
        }
