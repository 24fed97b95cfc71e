"""Runs any transformers model, with the model's own kind of cache for each sequence."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.image_feeds import bidirectional_tokens
from tokenpace.engine.backends.pytorch.model import TorchBackend, to_host
from tokenpace.engine.backends.pytorch.vision import token_inputs

# transformers renamed the second and third to the first, and a model's own code may use any.
_KV_CACHE_ARGUMENTS = ("cache", "past_key_values")
_CACHE_ARGUMENTS = (*_KV_CACHE_ARGUMENTS, "cache_params", "state")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv"}


def _cache_argument(model: Any) -> str | None:
    arguments = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in arguments), None)


def _layer_types(model: Any) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ["full_attention"])


def _has_kv_cache(model: Any) -> bool:
    return _cache_argument(model) in _KV_CACHE_ARGUMENTS and not _layer_types(model) <= _RECURRENT_LAYERS


def has_plain_attention(model: Any) -> bool:
    """Says whether the state is a KV cache alone, so that a prompt can be read in chunks."""
    return _has_kv_cache(model) and _layer_types(model) <= _ATTENTION_LAYERS


class PlainPyTorch(TorchBackend):
    def __init__(self, model: Any, files: ModelFiles) -> None:
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = _cache_argument(model)
        super().__init__(model, files, has_kv_cache=_has_kv_cache(model))
        self._caches: dict[int, Any] = {}
        self.has_cache = self._cache_name is not None
        self.rope_switch = files.rope_switch
        if self.rope_switch or not has_plain_attention(model):
            self.chunk_tokens = None

    @torch.inference_mode()
    def step(self, feeds: Sequence[Feed]) -> Logits:
        (feed,) = feeds
        self._use_own_threads()
        offered: dict[str, Any] = {"logits_to_keep": feed.keep, "use_cache": self.has_cache}
        if self.runtime.kv_cache:
            offered["attention_mask"] = torch.ones((1, feed.end), dtype=torch.int64, device=self._device)
        if self._cache_name:
            offered[self._cache_name] = self._caches[feed.slot] if feed.start else None
        if any(span.tile.bidirectional and feed.start < span.end for span in feed.spans):
            offered["token_type_ids"] = self._tensor(bidirectional_tokens(feed)[None])
        with self._explaining_memory(), token_inputs(self._model, feeds) as inputs:
            output = self._model(
                **{name: value for name, value in (inputs | offered).items() if name in self._arguments}
            )
        if self._cache_name:
            self._caches[feed.slot] = output[self._cache_name]
        return to_host(output.logits[0, -feed.keep :])

    def release(self, slot: int) -> None:
        self._caches.pop(slot, None)

    def close(self) -> None:
        self._model, self._caches = None, {}
