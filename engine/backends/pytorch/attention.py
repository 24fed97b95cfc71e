"""Attention over a static pool of KV state, through torch's fused kernel. transformers calls it for each layer."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

NAME = "tokenpace"


@dataclass
class AttentionGroup:
    """Neighbouring feeds of equal length, attended together."""

    places: Any
    """[feeds, context]: where each one's tokens are in the pool."""
    masks: dict[int | None, Any]
    """Sliding window → [feeds, 1, new, context], added to the scores."""
    span: slice | None
    """The same as `places`, if they are one unbroken stretch, which can be read without a copy."""


@dataclass
class AttentionPlan:
    pool: dict[int, list[Any]]
    """Layer → keys and values, each [tokens, KV heads, head size]."""
    pool_tokens: int
    windows: list[int | None]
    written: Any
    """[new]: where the step's tokens go."""
    groups: list[AttentionGroup]


def attend(
    module: Any, query: Any, key: Any, value: Any, mask: Any, *, plan: AttentionPlan, **options: Any
) -> tuple[Any, None]:
    """query [1, heads, new, size], key and value [1, KV heads, new, size] → [1, new, heads, size]."""
    if mask is not None:
        raise ValueError("this model makes a mask of its own")
    layer, kv_heads = module.layer_idx, key.shape[1]
    if layer not in plan.pool:  # only now are the sizes known
        plan.pool[layer] = [part.new_empty((plan.pool_tokens, kv_heads, part.shape[3])) for part in (key, value)]
    for cache, part in zip(plan.pool[layer], (key, value), strict=True):
        cache.index_copy_(0, plan.written, part[0].transpose(0, 1))
    outputs, first, heads = [], 0, query.shape[1]
    for group in plan.groups:
        mask = group.masks[plan.windows[layer]]
        feeds, _, new, _ = mask.shape
        keys, values = (
            (cache[group.span][None] if group.span else cache[group.places]).transpose(1, 2)
            for cache in plan.pool[layer]
        )
        queries = query[0, :, first : first + feeds * new].unflatten(1, (feeds, new)).transpose(0, 1)
        # The heads that share a KV head go in as further positions, so that its keys are not repeated.
        output = torch.nn.functional.scaled_dot_product_attention(
            queries.reshape(feeds, kv_heads, -1, query.shape[3]),
            keys,
            values,
            mask.repeat(1, 1, heads // kv_heads, 1) if new > 1 else mask,
            scale=options.get("scaling"),
        )
        outputs.append(output.reshape(feeds, heads, new, -1).transpose(1, 2).flatten(0, 1))
        first += feeds * new
    return torch.cat(outputs)[None], None


transformers.AttentionInterface.register(NAME, attend)
