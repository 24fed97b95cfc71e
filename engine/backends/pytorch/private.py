"""Holds every use of the private APIs of torch, transformers and bitsandbytes."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def flash_attention(
    queries: Any,
    keys: Any,
    values: Any,
    query_starts: Any,
    key_starts: Any,
    longest: tuple[int, int],
    window: int | None,
    scale: float | None,
) -> Any:
    """Runs causal attention over sequences that are packed end to end, each tensor [tokens, heads, size].

    torch's public `varlen_attn` wraps this kernel, but it may choose cuDNN, and its arguments differ between versions.
    """
    sliding = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(
        queries, keys, values, query_starts, key_starts, *longest, 0.0, True, False, scale=scale, **sliding
    )[0]


def mark_pool(cache: Any) -> None:
    """Makes a CUDA graph write into this tensor and not into a copy, and lets compiled code take any length of it."""
    if not hasattr(cache, "_dynamo_static_input_type"):
        torch._dynamo.mark_static_address(cache, guard=False)
        mark_dynamic(cache, 0)


def mark_dynamic(tensor: Any, dimension: int) -> None:
    torch._dynamo.mark_dynamic(tensor, dimension)


def forget_compiled(function: Callable[..., Any]) -> None:
    """Frees the function's compiled code, and with it its CUDA graphs."""
    torch._dynamo.eval_frame.remove_from_cache(function)


def allow_cuda_graphs_on_this_thread() -> None:
    """Sets CUDA graphs up for this thread. torch 2.11 does that only for the thread that first imported them."""
    from torch._inductor import config, cudagraph_trees

    config.triton.cudagraph_dynamic_shape_warn_limit = None  # it warns of more than 8 shapes, and ours are bounded
    if not hasattr(cudagraph_trees, "_initialize_tls") and not hasattr(cudagraph_trees.local, "tree_manager_locks"):
        cudagraph_trees.local.tree_manager_containers = {}
        cudagraph_trees.local.tree_manager_locks = defaultdict(threading.Lock)


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Keeps transformers from downloading a kernel, which is executable code, inside this block."""
    from transformers.integrations import hub_kernels

    def refuse(name: str, *arguments: Any, **options: Any) -> None:
        raise PermissionError(f"the kernel {name} needs trust_remote_code")

    with mock.patch.object(hub_kernels, "get_kernel_hub", refuse, create=True):
        yield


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
    """Silences bitsandbytes, which in bf16 warns of a cast at every matmul: hundreds of lines for each token."""
    logging.getLogger(INT8_LOGGER).setLevel(logging.ERROR)
