"""Estimates of the memory that a model needs, made before it is downloaded."""

from tokenpace.engine.models.source import Source

# int4 includes its groups' scales, and the embeddings and layers that stay in int8.
_BYTES_PER_PARAMETER = {"fp32": 4.0, "fp16": 2.0, "bf16": 2.0, "int8": 1.0, "int4": 0.7}
# Beside the mapped file, OpenVINO repacks the weights for its kernels. These factors are measured.
_OPENVINO_COPIES = {"fp32": 2.0, "fp16": 2.8, "bf16": 2.8, "int8": 2.8, "int4": 2.8}
_WORKING_SHARE = 0.1
TYPICAL_CONTEXT_TOKENS = 2048


def weight_bytes(source: Source, precision: str) -> int | None:
    return None if source.parameters is None else int(source.parameters * _BYTES_PER_PARAMETER[precision])


def memory_needed(source: Source, device_kind: str, precision: str) -> int | None:
    weights = weight_bytes(source, precision)
    if weights is None:
        return None
    copies = _OPENVINO_COPIES[precision] if device_kind == "openvino" else 1.0
    return int(weights * (copies + _WORKING_SHARE)) + kv_cache_bytes(source, precision, TYPICAL_CONTEXT_TOKENS)


def kv_cache_bytes(source: Source, precision: str, tokens: int) -> int:
    def first(*keys: str) -> int:
        values = (source.text_config.get(key) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    heads = first("num_attention_heads", "n_head")
    if not heads:
        return 0
    head_size = first("head_dim") or first("hidden_size", "n_embd") // heads
    per_token = 2 * first("num_hidden_layers", "n_layer") * (first("num_key_value_heads") or heads) * head_size
    return per_token * (4 if precision == "fp32" else 2) * min(tokens, source.context_length or tokens)
