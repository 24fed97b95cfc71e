"""A transformers model whose attention can be replaced, with its KV state in a static pool."""

import itertools
import logging
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.image_feeds import last_visible
from tokenpace.engine.backends.paged import BLOCK_TOKENS, NotPageable, PagedBackend, flatten
from tokenpace.engine.backends.pytorch import attention as pytorch_attention
from tokenpace.engine.backends.pytorch import private
from tokenpace.engine.backends.pytorch.attention import AttentionGroup, AttentionPlan
from tokenpace.engine.backends.pytorch.model import TorchBackend, to_host
from tokenpace.engine.backends.pytorch.plain import has_plain_attention
from tokenpace.engine.backends.pytorch.vision import token_inputs
from tokenpace.engine.backends.windows import attention_windows
from tokenpace.engine.core.errors import brief

log = logging.getLogger(__name__)

SMALLEST_COMPILED_CONTEXT = 512  # then four times as long, and so on: each size is compiled once
_PROBE = (3, 1, 4, 2)
_PROBE_TOLERANCE = 0.1  # above the rounding of 16 bits, and far below attending to the wrong tokens


class PagedPyTorch(TorchBackend, PagedBackend):
    def __init__(self, model: Any, files: ModelFiles, windows: list[int | None]) -> None:
        super().__init__(model, files, has_kv_cache=True)
        self._windows = windows
        self._pool: dict[int, list[Any]] = {}
        self._pool_is_marked = False
        self._compiled: Any = None
        self._compiled_sizes: set[tuple[int, ...]] = set()
        self._thread = threading.get_ident()
        self._delays: list[str] = []

    def compile(self, **options: Any) -> None:
        """Steps of one token then have fixed shapes, and are compiled when first met."""
        self._compiled = torch.compile(_forward, fullgraph=True, dynamic=False, **options)
        self.proposal_cost = 0.5  # a step with proposed tokens is not compiled
        self._set_detail(compiled=True)

    def take_delays(self) -> list[str]:
        delays, self._delays = self._delays, []
        return delays

    def close(self) -> None:
        self._model, self._pool, self._compiled = None, {}, None

    @torch.inference_mode()
    def _step(self, feeds: Sequence[Feed], blocks: list[list[int]]) -> Logits:
        self._use_own_threads()
        # A CUDA graph belongs to the thread that recorded it.
        static = self._compiled and len(feeds) == len(feeds[0].ids) == 1 and threading.get_ident() == self._thread
        places = [_token_places(row)[: feed.end] for feed, row in zip(feeds, blocks, strict=True)]
        written = np.concatenate([row[feed.start :] for feed, row in zip(feeds, places, strict=True)])
        alike = itertools.groupby(zip(feeds, places, strict=True), lambda pair: len(pair[0].ids))
        groups = [self._group(list(pairs), new, bool(static)) for new, pairs in alike]
        plan = AttentionPlan(self._pool, self._capacity * BLOCK_TOKENS, self._windows, self._tensor(written), groups)
        with token_inputs(self._model, feeds) as inputs:
            arguments = (self._model, inputs, self._tensor(flatten(feeds)[2]), plan)
            return self._run(plan, arguments, bool(static) and "input_ids" in inputs)

    def _run(self, plan: AttentionPlan, arguments: tuple[Any, ...], compiled: bool) -> Logits:
        if compiled:
            try:
                return self._step_compiled(plan, arguments)
            except Exception as error:
                log.info("The decode step could not be compiled", exc_info=True)
                self._compiled = None
                self.warnings += (f"The decode step could not be compiled, so it runs eagerly ({brief(error)}).",)
                self._set_detail(compiled=False)
                self._delays.append("This run includes a failed attempt at compiling.")
        return to_host(_forward(*arguments))

    def _step_compiled(self, plan: AttentionPlan, arguments: tuple[Any, ...]) -> Logits:
        size = (plan.pool_tokens, plan.groups[0].places.shape[1], arguments[1]["position_ids"].ndim)
        if not self._pool_is_marked:
            for cache in itertools.chain.from_iterable(self._pool.values()):
                private.mark_static(cache)
            self._pool_is_marked = True
        with private.recompile_limit(64):
            logits = to_host(self._compiled(*arguments))
        if size not in self._compiled_sizes:
            self._compiled_sizes.add(size)
            self._delays.append(f"The decode step was compiled for {size[1]:,} tokens during this run.")
        return logits

    def _group(self, feeds: list[tuple[Feed, np.ndarray]], new: int, static: bool) -> AttentionGroup:
        places = [row for _, row in feeds]
        longest = max(map(len, places))
        width = SMALLEST_COMPILED_CONTEXT if static else longest
        while width < longest:
            width *= 4
        # Padded with a token of the same sequence: memory that was never written may hold NaN.
        padded = np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in places])
        positions = self._tensor([range(len(row) - new, len(row)) for row in places])
        context = torch.arange(width, device=self._device)
        distance = positions[:, None, :, None] - context
        unseen = distance < 0
        if new > 1 and any(feed.spans for feed, _ in feeds):
            unseen = self._tensor(np.stack([last_visible(feed) for feed, _ in feeds]))[:, None, :, None] < context
        masks = {
            window: torch.zeros_like(distance, dtype=self._model.dtype).masked_fill_(
                unseen | (distance >= (window or width)), -torch.inf
            )
            for window in set(self._windows)
        }
        unbroken = not static and len(places) == 1 and (np.diff(padded) == 1).all()
        return AttentionGroup(self._tensor(padded), masks, slice(padded[0, 0], padded[0, -1] + 1) if unbroken else None)

    @torch.inference_mode()
    def _copy_blocks(self, sources: list[int], destinations: list[int]) -> None:
        source, destination = (self._tensor(_token_places(blocks)) for blocks in (sources, destinations))
        for cache in itertools.chain.from_iterable(self._pool.values()):
            cache[destination] = cache[source]

    @torch.inference_mode()
    def _rebuild_pool(self, kept: list[int], capacity: int) -> None:
        places, tokens = self._tensor(_token_places(kept)), capacity * BLOCK_TOKENS
        pool = {n: [old.new_empty((tokens, *old.shape[1:])) for old in pair] for n, pair in self._pool.items()}
        for layer, pair in pool.items():
            for cache, old in zip(pair, self._pool[layer], strict=True):
                torch.index_select(old, 0, places, out=cache[: len(places)])
        self._pool, self._pool_is_marked = pool, False

    def _set_detail(self, **details: Any) -> None:
        self.runtime = self.runtime.model_copy(update={"details": {**self.runtime.details, **details}})


def open_paged(model: Any, files: ModelFiles) -> PagedPyTorch:
    """Refuses, with the model unchanged, unless it gives the same logits with the attention replaced."""
    config = model.config.get_text_config()
    windows = attention_windows({**config.to_dict(), "num_hidden_layers": getattr(config, "num_hidden_layers", None)})
    if files.rope_switch:
        raise NotPageable("LongRoPE encodes every position anew past a certain length")
    if windows is None or not has_plain_attention(model):
        raise NotPageable("its layers keep more than a plain KV cache")
    if private.attention_of(config) != "sdpa" or not private.takes_other_attention(model):
        raise NotPageable("its attention cannot be replaced")
    backend = PagedPyTorch(model, files, windows)
    try:
        with torch.inference_mode():
            expected = to_host(model(torch.tensor([_PROBE], device=model.device), use_cache=True).logits[0, -2:])
        private.set_attention(config, pytorch_attention.NAME)
        backend.step([Feed(0, 0, _PROBE[:2])])
        found = backend.step([Feed(0, 2, _PROBE[2:], keep=2)])
        backend.release(0)
        if not np.linalg.norm(found - expected) <= _PROBE_TOLERANCE * np.linalg.norm(expected - expected.mean()):
            raise ValueError("the logits differ from its own")
    except Exception as error:  # it does not pass the plan on, or its attention has parts that ours lacks
        private.set_attention(config, "sdpa")
        raise NotPageable(f"it failed a trial ({brief(error, 160)})") from error
    return backend


def _forward(model: Any, inputs: dict[str, Any], kept: Any, plan: AttentionPlan) -> Any:
    return model(**inputs, logits_to_keep=kept, use_cache=False, plan=plan).logits[0]


def _token_places(blocks: list[int]) -> np.ndarray:
    return (np.array(blocks, np.int64)[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()
