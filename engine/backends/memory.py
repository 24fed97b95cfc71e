"""Estimates of the memory that a model needs, made before it is downloaded."""

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.precision import Precision

TYPICAL_CONTEXT_TOKENS = 2048
_WORKING_SHARE = 0.1


def weight_bytes(source: Source, precision: Precision) -> int | None:
    return None if source.parameters is None else int(source.parameters * precision.bytes_per_parameter)


def typical_memory(source: Source, precision: Precision, weights: int | None, copies: float = 1.0) -> int | None:
    """Estimates the memory for `copies` of the weights, room to work, and the KV cache of a typical chat."""
    if weights is None:
        return None
    return int(weights * (copies + _WORKING_SHARE)) + kv_cache_bytes(source, precision, TYPICAL_CONTEXT_TOKENS)


def kv_cache_bytes(source: Source, precision: Precision, tokens: int) -> int:
    return source.kv_values_per_token * (4 if precision.exact else 2) * min(tokens, source.context_length or tokens)
