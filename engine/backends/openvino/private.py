"""Holds every use of OpenVINO's undocumented names. Tests fail if a new version moves one."""

from typing import Any

import numpy as np
import openvino.opset13 as ops

CHECKED_VERSION = "2026.4"
# By default a block's keys share quantisation scales, so a rejected speculative token would change the other keys.
KEYS_SCALED_BY_TOKEN = {"KEY_CACHE_QUANT_MODE": "BY_TOKEN"}
# OpenVINO caches code and buffers for each input shape that it meets, by default up to 5,000 entries.
BOUNDED_RUNTIME_CACHE = {"CPU_RUNTIME_CACHE_CAPACITY": "64"}
PAGED_INPUTS = {
    "past_lens",
    "subsequence_begins",
    "block_indices",
    "block_indices_begins",
    "max_context_len",
}
_KEY_CACHE_PORT, _WINDOW_PORT = 3, 10


def to_paged_attention(model: Any) -> list[Any]:
    """Rewrites the model, and returns its attention nodes."""
    from openvino._offline_transformations import paged_attention_transformation

    paged_attention_transformation(model)
    return [node for node in model.get_ops() if node.get_type_name() == "PagedAttentionExtension"]


def as_paged(name: str, array: np.ndarray) -> np.ndarray:
    """Reshapes an input from a batch of one row to what the paged graph takes, in which each token is a row."""
    if name in ("input_ids", "inputs_embeds", "position_ids"):
        return array[..., 0, :] if name == "position_ids" else array[0]
    return array.swapaxes(0, 1) if name in ("visual_pos_masks", "per_layer_inputs", "token_type_ids") else array


def is_cache(name: str) -> bool:
    return name.startswith(("key_cache.", "value_cache."))


def layer_of(attention: Any) -> int:
    return int(attention.input_value(_KEY_CACHE_PORT).get_any_name().removeprefix("key_cache."))


def set_window(attention: Any, tokens: int | None) -> None:
    attention.input(_WINDOW_PORT).replace_source_output(ops.constant(np.int32(tokens or 0)).output(0))
