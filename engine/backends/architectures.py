"""Reads from a model's config which class loads it, whether it takes pictures, and its sliding windows."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

FAMILIES = {
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "gemma3": "gemma3",
    "mistral3": "mistral3",
    "qwen3_vl": "qwen",
    "qwen3_5": "qwen",
    "qwen3_5_moe": "qwen",
}
"""Maps a config's `model_type` to the family whose way of laying out and encoding pictures it follows.

A type is listed only if a test shows that Tokenpace generates the same tokens for it as transformers does.
"""
IMAGE_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_NAMES = "SmolVLM, Idefics3, Gemma 3, Mistral 3, Qwen3-VL or Qwen3.5"
NOT_ON_THIS_RUNTIME = "reads only text on this runtime. For pictures, choose PyTorch or OpenVINO."
_OTHER_LIMITS = ("window_size", "sliding_window_size", "attention_chunk_size")
_EVERY_LAYER_SLIDES = ("mistral", "mixtral", "phi3", "starcoder2")


def loader_name(config: Mapping[str, Any]) -> str:
    """Names the class of transformers that loads the model, with its vision encoder if Tokenpace can use that."""
    kind = str(config.get("model_type"))
    as_vision = kind in FAMILIES or (kind not in causal_types() and kind in vision_types())
    return "AutoModelForImageTextToText" if as_vision else "AutoModelForCausalLM"


def causal_types() -> frozenset[str]:
    return _table("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")


def vision_types() -> frozenset[str]:
    return _table("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")


def known_types() -> frozenset[str]:
    """Returns every `model_type` that transformers can load, for any task."""
    return _table(r"MODEL_\w*MAPPING_NAMES")


@cache
def _table(name: str) -> frozenset[str]:
    """Reads one of transformers' tables from its source, since importing it takes seconds and brings in torch."""
    file = distribution("transformers").locate_file("transformers/models/auto/modeling_auto.py")
    text = Path(str(file)).read_text(encoding="utf-8")
    tables = re.findall(rf"^{name} = OrderedDict\(.*?^\)", text, re.MULTILINE | re.DOTALL)
    return frozenset(re.findall(r'^ {8}\(\s*"([^"]+)",', "\n".join(tables), re.MULTILINE))


def family_of(config: Mapping[str, Any]) -> str | None:
    return FAMILIES.get(str(config.get("model_type")))


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Says whether the model has a vision encoder, even one that Tokenpace cannot use."""
    return config.get("vision_config") is not None


def why_no_images(config: Mapping[str, Any]) -> str | None:
    """Returns why no runtime can give this model pictures, or None. The text follows the model's name in a message."""
    if family_of(config):
        return None
    if not is_multimodal(config):
        return "reads only text, and cannot see pictures. Leave them out, or choose a vision model such as SmolVLM."
    kind = str(config.get("model_type"))[:60]
    return f"runs here for text only: pictures are not built for {kind}. Leave them out, or choose {_NAMES}."


def attention_windows(config: Mapping[str, Any]) -> list[int | None] | None:
    """Returns each layer's sliding window in tokens (None for full attention), or None if the windows are unknown."""
    config = config.get("text_config") or config
    layers = config.get("num_hidden_layers") or config.get("n_layer")
    if not isinstance(layers, int) or any(config.get(name) for name in _OTHER_LIMITS):
        return None
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if kinds := config.get("layer_types"):
        known = {"full_attention": None, "sliding_attention": window}
        return [known[kind] for kind in kinds] if set(kinds) <= set(known) else None
    return [window or None] * layers if not window or config.get("model_type") in _EVERY_LAYER_SLIDES else None
