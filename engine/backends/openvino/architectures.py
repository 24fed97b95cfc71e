"""Lists the architectures that optimum-intel can export, and the version of transformers that each needs."""

from typing import Any

from tokenpace.engine.backends.openvino.exporter.libraries import USUAL_TRANSFORMERS
from tokenpace.engine.backends.openvino.exports import EMBEDDINGS_XML, LANGUAGE_XML, MODEL_XML, part_xml
from tokenpace.engine.backends.vision import family_of

_TEXT = {
    USUAL_TRANSFORMERS: """
        afmoe arcee biogpt bloom codegen cohere cohere2 falcon glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese
        gpt_oss gptj granite granitemoe granitemoehybrid hunyuan_v1_dense llama mistral mixtral mpt olmo olmo2 opt
        persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2 xglm""",
    "5.2.0": "falcon_mamba lfm2 lfm2_moe mamba qwen3_5_moe_text qwen3_5_text",
    "5.0.0": "gemma gemma2 gemma3_text gemma3n_text glm",
    "4.57.6": """
        aquila baichuan dbrx deci exaone exaone4 internlm internlm2 jais llama4_text orion ouro qwen3_next xverse
        zamba2""",
}
_MULTI_PART = {
    USUAL_TRANSFORMERS: "gemma4 mistral3",
    "5.2.0": "qwen3_5 qwen3_5_moe",
    "5.0.0": "gemma3 qwen3_vl",
    "4.57.6": "idefics3 smolvlm",
}
_VISION_PARTS = {
    "idefics3": ("vision_embeddings",),
    "gemma3": ("vision_embeddings",),
    "mistral3": ("vision_embeddings", "multi_modal_projector"),
    "qwen": ("vision_embeddings", "vision_embeddings_pos", "vision_embeddings_merger"),
}


def _by_type(table: dict[str, str]) -> dict[str, str]:
    return {model_type: version for version, types in table.items() for model_type in types.split()}


MULTI_PART = _by_type(_MULTI_PART)
EXPORTED = _by_type(_TEXT) | MULTI_PART
"""Maps a config's `model_type` to the version of transformers that exports it."""


def why_not_exportable(config: dict[str, Any]) -> str | None:
    """Says why the model cannot be exported, in words that follow a colon, or None if it can."""
    if (model_type := str(config.get("model_type"))) not in EXPORTED:
        return f"OpenVINO's exporter does not take the {model_type[:60]} architecture"
    return None


def is_multi_part(config: dict[str, Any]) -> bool:
    """Says whether the model's export is a language model with separate graphs for embedding text and pictures."""
    return str(config.get("model_type")) in MULTI_PART


def vision_graphs(config: dict[str, Any]) -> list[str]:
    """Returns the file names of the graphs that encode a picture, in the order in which they run."""
    return [part_xml(part) for part in _VISION_PARTS.get(family_of(config) or "", ())]


def exported_graphs(config: dict[str, Any]) -> list[str]:
    return [LANGUAGE_XML, EMBEDDINGS_XML, *vision_graphs(config)] if is_multi_part(config) else [MODEL_XML]


def exporter_transformers(config: dict[str, Any]) -> str:
    return EXPORTED.get(str(config.get("model_type")), USUAL_TRANSFORMERS)
