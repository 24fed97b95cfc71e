"""Reads from a model's config how far back each of its layers attends."""

from collections.abc import Mapping
from typing import Any

_OTHER_LIMITS = ("window_size", "sliding_window_size", "attention_chunk_size")
_EVERY_LAYER_SLIDES = ("mistral", "mixtral", "phi3", "starcoder2")


def attention_windows(config: Mapping[str, Any]) -> list[int | None] | None:
    """Returns each layer's sliding window in tokens, or None for no window. The list is None if it is unknown."""
    config = config.get("text_config") or config
    layers = config.get("num_hidden_layers") or config.get("n_layer")
    if not isinstance(layers, int) or any(config.get(name) for name in _OTHER_LIMITS):
        return None
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if kinds := config.get("layer_types"):
        known = {"full_attention": None, "sliding_attention": window}
        return [known[kind] for kind in kinds] if set(kinds) <= set(known) else None
    return [window or None] * layers if not window or config.get("model_type") in _EVERY_LAYER_SLIDES else None
