"""Says which models take pictures. A family is listed once a test shows that it gives transformers' tokens."""

from collections.abc import Mapping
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
"""Maps a config's `model_type` to the family whose way of laying out and encoding pictures it follows."""
IMAGE_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_NAMES = "SmolVLM, Idefics3, Gemma 3, Mistral 3, Qwen3-VL or Qwen3.5"
NOT_ON_THIS_RUNTIME = "reads only text on this runtime. For pictures, choose PyTorch or OpenVINO."


def family_of(config: Mapping[str, Any]) -> str | None:
    return FAMILIES.get(str(config.get("model_type")))


def takes_images(config: Mapping[str, Any]) -> bool:
    return family_of(config) is not None


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Says whether the model has a vision encoder, even one that Tokenpace cannot use."""
    return "vision_config" in config


def why_no_images(config: Mapping[str, Any]) -> str | None:
    """Says why the model takes no pictures on any runtime, in words that follow its name, or None if it does."""
    if takes_images(config):
        return None
    if not is_multimodal(config):
        return "reads only text, and cannot see pictures. Leave them out, or choose a vision model such as SmolVLM."
    kind = str(config.get("model_type"))[:60]
    return f"runs here for text only: pictures are not built for {kind}. Leave them out, or choose {_NAMES}."
