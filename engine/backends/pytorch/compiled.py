"""Compiles the decode step for a batch of one on a GPU, with torch.compile and CUDA graphs.

It is compiled once for each model, with the pool's size and the context's width left symbolic. Contexts are padded to
a power of two, since a CUDA graph is recorded for each shape that the step meets.
"""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from tokenpace.engine.backends.pytorch import private
from tokenpace.engine.backends.pytorch.attention import AttentionPlan, PaddedFeeds

SMALLEST_WIDTH = 16
RECORDING_STEPS = 2  # torch runs a new shape once to warm up, and records it the second time


def width_for(tokens: int) -> int | None:
    """Returns the width to which a context is padded, or None if it is too short for that to be worth it."""
    return 1 << (tokens - 1).bit_length() if 2 * tokens > SMALLEST_WIDTH else None


class CompiledStep:
    def __init__(self, forward: Callable[..., Any], **options: Any) -> None:
        # torch caches compiled code on the function's code object, with a limit on the entries. A copy of the function
        # for each model keeps one model's entries from using up another's limit, or outliving their model.
        self._function = types.FunctionType(forward.__code__.replace(), dict(forward.__globals__))
        self._compiled = torch.compile(self._function, fullgraph=True, dynamic=False, **options)
        self._shapes: set[tuple[int, int]] = set()
        private.allow_cuda_graphs_on_this_thread()

    def __call__(self, model: Any, inputs: dict[str, Any], kept: Any, plan: AttentionPlan) -> Any:
        ((_, group),) = plan.groups
        for cache in itertools.chain.from_iterable(plan.pool.values()):
            private.mark_pool(cache)
        for tensor in (group.places, *(group.masks.values() if isinstance(group, PaddedFeeds) else ())):
            private.mark_dynamic(tensor, tensor.ndim - 1)
        return self._compiled(model, inputs, kept, plan)

    def is_new(self, pool_tokens: int, width: int) -> bool:
        """Says whether this is the first step of this shape, which must record a CUDA graph."""
        is_new = (pool_tokens, width) not in self._shapes
        self._shapes.add((pool_tokens, width))
        return is_new

    def close(self) -> None:
        private.forget_compiled(self._function)
