"""Runs a transformers model with its KV state in a paged pool, so that replies can share steps and be rewound."""

import contextlib
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.paged import BLOCK_TOKENS, SMALLEST_POOL_BLOCKS, NotPageable, PagedBackend, flatten
from tokenpace.engine.backends.pytorch import attention, private
from tokenpace.engine.backends.pytorch.attention import AttentionPlan, PackedFeeds, PaddedFeeds, Places
from tokenpace.engine.backends.pytorch.compiled import RECORDING_STEPS, SMALLEST_WIDTH, CompiledStep, width_for
from tokenpace.engine.backends.pytorch.model import TorchBackend, has_flash_kernel, to_host
from tokenpace.engine.backends.pytorch.plain import has_plain_attention
from tokenpace.engine.backends.pytorch.vision import token_inputs
from tokenpace.engine.backends.windows import attention_windows
from tokenpace.engine.core.errors import brief
from tokenpace.engine.core.notices import Notice

log = logging.getLogger(__name__)

_PROBE = (3, 1, 4, 2, 5)
_PROBE_TOLERANCE = 0.1  # above the rounding of 16 bits, and far below attending to the wrong tokens
_OWN_SLOT = 0


class PagedPyTorch(TorchBackend, PagedBackend):
    def __init__(self, model: Any, files: ModelFiles, windows: list[int | None], flash: bool) -> None:
        super().__init__(model, files, has_kv_cache=True)
        self._windows, self._flash = windows, flash
        self._pool: dict[int, list[Any]] = {}
        self._compile_options: dict[str, Any] | None = None
        self._compiled: CompiledStep | None = None
        self._delays: list[str] = []
        if flash:
            self._set_detail(attention="flash")

    @property
    def needs_preparing(self) -> bool:
        return self._compile_options is not None

    def compile(self, **options: Any) -> None:
        """Asks `prepare` to compile the step of a lone reply, with these options for torch.compile."""
        self._compile_options = options

    @torch.inference_mode()
    def prepare(self) -> None:
        options, self._compile_options = self._compile_options or {}, None
        feed, width = Feed(_OWN_SLOT, 0, _PROBE[:1]), SMALLEST_WIDTH
        self.step([feed])  # makes the pool, and gives the slot a block
        try:
            self._compiled = CompiledStep(_forward, **options)
            self.proposal_cost = 0.5  # a step with proposed tokens is not compiled
            self._set_detail(compiled=True)
            while self._compiled and width <= SMALLEST_POOL_BLOCKS * BLOCK_TOKENS:
                for _ in range(RECORDING_STEPS):
                    self._run([feed], [self._blocks[_OWN_SLOT]], width)
                width *= 2
        finally:
            self._delays.clear()
            self.release(_OWN_SLOT)

    def take_delays(self) -> list[str]:
        delays, self._delays = self._delays, []
        return delays

    def close(self) -> None:
        self._stop_compiling()
        self._model, self._pool = None, {}

    @torch.inference_mode()
    def _step(self, feeds: Sequence[Feed], blocks: list[list[int]]) -> Logits:
        # A picture's grid gives positions another shape, which would have to be compiled too.
        is_plain = len(feeds) == len(feeds[0].ids) == 1 and not any(span.tile.grid for span in feeds[0].spans)
        return self._run(feeds, blocks, width_for(feeds[0].end) if self._compiled and is_plain else None)

    def _run(self, feeds: Sequence[Feed], blocks: list[list[int]], width: int | None) -> Logits:
        """Runs the compiled step if it is given a `width`, and else the eager one."""
        self._use_own_threads()
        places = [_token_places(row)[: feed.end] for feed, row in zip(feeds, blocks, strict=True)]
        written = np.concatenate([row[feed.start :] for feed, row in zip(feeds, places, strict=True)])
        with self._explaining_memory(), token_inputs(self._model, feeds) as inputs:
            pool_tokens, groups = self._capacity * BLOCK_TOKENS, self._groups(feeds, places, width)
            plan = AttentionPlan(self._pool, pool_tokens, self._windows, self._tensor(written), groups)
            arguments = (self._model, inputs, self._tensor(flatten(feeds)[2]), plan)
            if width and self._compiled and "input_ids" in inputs:
                if self._compiled.is_new(pool_tokens, width):
                    recorded = f"A CUDA graph for {width:,} tokens was recorded during this run."
                    self._delays.append(Notice(recorded, "graph_recorded", severity="info"))
                try:
                    return to_host(self._compiled(*arguments))
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    log.info("The decode step could not be compiled", exc_info=True)
                    self._stop_compiling()
                    failed = f"The decode step could not be compiled, so it runs eagerly ({brief(error)})."
                    self.warnings += (Notice(failed, "not_compiled"),)
            return to_host(_forward(*arguments))

    def _groups(
        self, feeds: Sequence[Feed], places: list[Places], width: int | None
    ) -> list[tuple[int, PackedFeeds | PaddedFeeds]]:
        # The flash kernel knows only causal attention, and the tokens of some pictures also see those after them.
        looks_ahead = any(span.tile.bidirectional and feed.start < span.end for feed in feeds for span in feed.spans)
        if self._flash and not looks_ahead:
            return [(sum(len(feed.ids) for feed in feeds), attention.pack(feeds, places, width, self._device))]
        shape = width, set(self._windows), self._model.dtype, self._device
        return [
            (sum(len(feed.ids) for feed in feeds[run]), attention.pad(feeds[run], places[run], *shape))
            for run in attention.similar_feeds(feeds)
        ]

    def _stop_compiling(self) -> None:
        if self._compiled:
            self._compiled.close()
            self._compiled = None
            self._set_detail(compiled=False)

    @torch.inference_mode()
    def _copy_blocks(self, sources: list[int], destinations: list[int]) -> None:
        with self._explaining_memory():
            source, destination = (self._tensor(_token_places(blocks)) for blocks in (sources, destinations))
            for cache in itertools.chain.from_iterable(self._pool.values()):
                cache[destination] = cache[source]

    @torch.inference_mode()
    def _rebuild_pool(self, kept: list[int], capacity: int) -> None:
        try:
            with self._explaining_memory():
                self._replace_caches(kept, capacity)
        except OutOfMemory:
            if capacity > self._capacity:  # no block has moved, so the tensors that grew can give their memory back
                with contextlib.suppress(torch.OutOfMemoryError):
                    self._replace_caches(kept, self._capacity)
            raise

    def _replace_caches(self, kept: list[int], capacity: int) -> None:
        places, tokens = self._tensor(_token_places(kept)), capacity * BLOCK_TOKENS

        def resized(old: Any) -> Any:
            cache = old.new_empty((tokens, *old.shape[1:]))
            torch.index_select(old, 0, places, out=cache[: len(places)])
            return cache

        wanted = itertools.product(self._pool.values(), range(2))
        changes = ((pair, index, resized(pair[index])) for pair, index in wanted if len(pair[index]) != tokens)
        # Growing goes one tensor at a time, so that two pools are never in memory. Shrinking moves blocks, so nothing
        # is replaced until every small tensor exists.
        for pair, index, cache in list(changes) if capacity < self._capacity else changes:
            pair[index] = cache

    def _set_detail(self, **details: Any) -> None:
        self.runtime = self.runtime.model_copy(update={"details": {**self.runtime.details, **details}})


def open_paged(model: Any, files: ModelFiles) -> PagedPyTorch:
    """Raises NotPageable, and leaves the model unchanged, unless it gives the same logits with our attention."""
    config = model.config.get_text_config()
    windows = attention_windows({**config.to_dict(), "num_hidden_layers": getattr(config, "num_hidden_layers", None)})
    if files.rope_switch:
        raise NotPageable("LongRoPE encodes every position anew past a certain length")
    if windows is None or not has_plain_attention(model):
        raise NotPageable("its layers keep more than a plain KV cache")
    if private.attention_of(config) != "sdpa" or not private.takes_other_attention(model):
        raise NotPageable("its attention cannot be replaced")
    if has_flash_kernel(model, files):
        try:
            return _probed(PagedPyTorch(model, files, windows, flash=True), model)
        except NotPageable:  # the kernel takes only some head sizes
            log.info("%s cannot use the flash kernel", files.target, exc_info=True)
    return _probed(PagedPyTorch(model, files, windows, flash=False), model)


def _probed(backend: PagedPyTorch, model: Any) -> PagedPyTorch:
    """Checks a prompt that is read in two parts, and a step that two sequences share, against the model's logits."""
    config = model.config.get_text_config()
    try:
        with torch.inference_mode():
            expected = to_host(model(torch.tensor([_PROBE], device=model.device), use_cache=True).logits[0, 1:])
        private.set_attention(config, attention.NAME)
        backend.step([Feed(0, 0, _PROBE[:2]), Feed(1, 0, _PROBE[:1])])
        middle = backend.step([Feed(0, 2, _PROBE[2:4], keep=2)])
        last, second = backend.step([Feed(0, 4, _PROBE[4:]), Feed(1, 1, _PROBE[1:2])])
        for slot in range(2):
            backend.release(slot)
        found = np.vstack([second, middle, last])
        if not np.linalg.norm(found - expected) <= _PROBE_TOLERANCE * np.linalg.norm(expected - expected.mean()):
            raise ValueError("the logits differ from its own")
    except Exception as error:  # it does not pass the plan on, or its attention has parts that ours lacks
        private.set_attention(config, "sdpa")
        raise NotPageable(f"it failed a trial ({brief(error, 160)})") from error
    return backend


def _forward(model: Any, inputs: dict[str, Any], kept: Any, plan: AttentionPlan) -> Any:
    return model(**inputs, logits_to_keep=kept, use_cache=False, plan=plan).logits[0]


def _token_places(blocks: list[int]) -> Places:
    return (np.array(blocks, np.int64)[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()
