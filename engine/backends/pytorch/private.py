"""Every reach into what torch, transformers and bitsandbytes do not promise to keep."""

import logging
from contextlib import AbstractContextManager
from typing import Any

import torch


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def mark_static(tensor: Any) -> None:
    """So that a CUDA graph writes into it, and not into a copy."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def recompile_limit(limit: int) -> AbstractContextManager[None]:
    return torch._dynamo.config.patch(recompile_limit=limit)


def attention_of(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def takes_other_attention(model: Any) -> bool:
    return getattr(model, "_supports_attention_backend", False)


def compiles_whole(model: Any) -> bool:
    return getattr(model, "_can_compile_fullgraph", False)


INT8_LOGGER = "bitsandbytes.autograd._functions"


def quieten_int8_casts() -> None:
    """With bf16 it warns of a cast at every product: hundreds of lines for each token."""
    logging.getLogger(INT8_LOGGER).setLevel(logging.ERROR)
