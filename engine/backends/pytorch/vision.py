"""Encodes a picture's tile with transformers, and puts its features in the place of its tokens' embeddings."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.image_feeds import grid_positions, has_grids, image_rows
from tokenpace.engine.backends.paged import flatten
from tokenpace.engine.text.image_tokens import Features, Tile


@torch.inference_mode()
def encode_tile(model: Any, tile: Tile) -> Features:
    inputs = {name: torch.as_tensor(array, device=model.device) for name, array in tile.inputs.items()}
    found = model.get_image_features(**inputs | {"pixel_values": inputs["pixel_values"].to(model.dtype)})
    layers = [found.pooler_output, *(found.get("deepstack_features") or ())]
    # Each layer's features are a tensor, or a list with a tensor for each picture.
    rows = [(layer if torch.is_tensor(layer) else layer[0]).reshape(tile.tokens, -1) for layer in layers]
    return torch.stack(rows).float().cpu().numpy()


@contextmanager
def token_inputs(model: Any, feeds: Sequence[Feed]) -> Iterator[dict[str, Any]]:
    """Yields the arguments of the model's `forward` for these feeds, which it reads as one row."""
    on_device = partial(torch.as_tensor, device=model.device)
    ids, positions, _ = flatten(feeds)
    inputs = {"position_ids": on_device(grid_positions(feeds)[:, None] if has_grids(feeds) else [positions])}
    if (images := image_rows(feeds)) is None:
        yield inputs | {"input_ids": on_device([ids])}
        return
    embeddings, rows = model.get_input_embeddings()(on_device([ids])), on_device(images.rows)
    embeddings[0, rows], *deeper = on_device(images.features, dtype=embeddings.dtype)
    with ExitStack() as hooks:
        for layer, features in zip(model.get_decoder().layers, deeper, strict=False):
            hooks.enter_context(layer.register_forward_hook(partial(_add, rows, features)))
        yield inputs | {"inputs_embeds": embeddings}


def _add(rows: Any, features: Any, layer: Any, arguments: Any, hidden: Any) -> Any:
    return hidden.index_add(1, rows, features[None])
