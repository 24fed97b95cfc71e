"""Translates transformers' configs and weights into llama.cpp's terms, for the architectures that can be converted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
"""Maps transformers' model type to llama.cpp's architecture."""
_ROPE_TYPES = ("default", "linear", "llama3")
_LENGTH = "max_position_embeddings"
_ADVICE = "Name a GGUF repository of this model, or a .gguf file"


def why_not_writable(config: dict[str, Any]) -> str | None:
    """Returns why a model cannot be converted. One with a setting that the file would lose would run and be wrong."""
    kind = config.get("model_type")
    if kind not in ARCHITECTURES:
        return f"Tokenpace writes GGUF only for {', '.join(ARCHITECTURES)} models, not {kind}. {_ADVICE}"
    window = config.get("sliding_window", 4096) if kind == "mistral" else None
    rope = _rope(config)
    unusual = {
        "quantised weights": config.get("quantization_config"),
        f"{rope['type']} RoPE scaling": rope["type"] not in _ROPE_TYPES
        or (rope["type"] == "llama3" and ARCHITECTURES[kind] != "llama"),
        "a sliding window": config.get("use_sliding_window") or 0 < (window or 0) < config.get(_LENGTH, math.inf),
        "another activation": config.get("hidden_act", "silu") != "silu"
        or config.get("activation_function", "gelu_new") not in ("gelu_new", "gelu_pytorch_tanh"),
        "another scale of attention": config.get("scale_attn_by_inverse_layer_idx")
        or config.get("scale_attn_weights") is False,
        "biases in attention": kind == "qwen3" and config.get("attention_bias"),
    }
    found = next((what for what, present in unusual.items() if present), None)
    return found and f"Tokenpace cannot write GGUF for a {kind} model with {found}. {_ADVICE}"


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    return {**rope, "type": rope.get("rope_type") or rope.get("type") or "default", "theta": float(theta)}


@dataclass(frozen=True)
class Architecture:
    config: Any
    """This is transformers' config object, which knows each default."""

    @property
    def name(self) -> str:
        return ARCHITECTURES[self.config.model_type]

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def describe(self, writer: Any) -> None:
        config = self.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_vocab_size(config.vocab_size)
        if self.name == "gpt2":
            writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
            writer.add_layer_norm_eps(config.layer_norm_epsilon)
            return
        rope = _rope(config.to_dict())
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(rope["theta"])
        if rope["type"] == "linear":
            writer.add_string(f"{self.name}.rope.scaling.type", "linear")
            writer.add_rope_scaling_factor(rope["factor"])

    def is_needed(self, name: str) -> bool:
        """Whether a tensor belongs in the file. Old checkpoints also hold masks, frequencies and tied copies."""
        if name.endswith((".attn.bias", ".attn.masked_bias", ".inv_freq")):
            return False
        return not (name == "lm_head.weight" and self.config.tie_word_embeddings)

    def arrange(self, name: str, tensor: Any) -> Any:
        if self.name == "gpt2" and name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            return tensor.T
        if self.name == "llama" and (".q_proj." in name or ".k_proj." in name):
            # transformers rotates a head's two halves against each other; llama.cpp rotates neighbours.
            halves = tensor.reshape(-1, 2, self.head_size // 2, *tensor.shape[1:])
            return halves.transpose(1, 2).reshape(tensor.shape)
        return tensor

    def extra_tensors(self) -> Iterator[tuple[str, Any]]:
        """Llama 3's RoPE scaling is stored as what each frequency is divided by."""
        rope = _rope(self.config.to_dict())
        if rope["type"] == "llama3":
            import torch
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config, "cpu")
            yield "rope_freqs.weight", rope["theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size) / scaled
