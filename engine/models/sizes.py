"""The sizes that a model's config and its count of tensors leave out or get wrong."""

from dataclasses import replace
from typing import Any

from tokenpace.engine.backends.model_types import known_types
from tokenpace.engine.backends.quantised import MXFP4
from tokenpace.engine.backends.source import Source

_NEEDED = ("num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")
_SIZES = (*_NEEDED, "num_key_value_heads", "head_dim", "vocab_size")
# With their scales.
_MXFP4_BYTES, _NF4_BYTES, _NESTED_NF4_BYTES = 17 / 32, 9 / 16, 0.516


def completed(source: Source) -> Source:
    source = replace(source, config=_with_defaults(source.config))
    return replace(source, parameters=_packed_parameters(source) or source.parameters)


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A vision model's text_config, such as Gemma 3's, may hold only what differs from its class's defaults."""
    text = config.get("text_config")
    if not isinstance(text, dict) or all(map(text.get, _NEEDED)) or str(text.get("model_type")) not in known_types():
        return config
    from transformers import AutoConfig

    whole = AutoConfig.for_model(text["model_type"], **{key: text[key] for key in _SIZES if text.get(key)})
    return config | {"text_config": text | {key: getattr(whole, key, None) for key in _SIZES}}


def _packed_parameters(source: Source) -> int | None:
    """From the files' size, where a byte holds two weights. All that is not packed has 16 bits."""
    packed, size = source.quantisation, sum(source.files[name] or 0 for name in source.weight_files)
    if not packed or not size:
        return None
    if packed.method == MXFP4:
        return source.expert_parameters + max(0, int(size - source.expert_parameters * _MXFP4_BYTES) // 2)
    if packed.precision != "int4":
        return None
    tables = 1 if source.config.get("tie_word_embeddings", True) else 2
    embeddings = min(size // 2, tables * source.size("vocab_size") * source.size("hidden_size", "n_embd"))
    nested = source.config.get("quantization_config", {}).get("bnb_4bit_use_double_quant")
    return embeddings + int((size - 2 * embeddings) / (_NESTED_NF4_BYTES if nested else _NF4_BYTES))
