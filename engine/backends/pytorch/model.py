"""Runs a transformers model: with its KV cache in a paged pool where it can, and otherwise with its own cache."""

import contextlib
import inspect
import itertools
import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tokenpace.engine.backends.architectures import attention_windows
from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.backends.image_feeds import bidirectional_tokens
from tokenpace.engine.backends.openmp import SpinGuard
from tokenpace.engine.backends.paged import (
    BLOCK_TOKENS,
    SMALLEST_POOL_BLOCKS,
    NotPageable,
    PagedBackend,
    flatten,
    unpaged_warning,
)
from tokenpace.engine.backends.provider import ModelFiles
from tokenpace.engine.backends.pytorch import AMPERE, attention, private, vision
from tokenpace.engine.backends.pytorch.attention import AttentionPlan, PackedFeeds, PaddedFeeds, Places
from tokenpace.engine.backends.pytorch.compiled import RECORDING_STEPS, SMALLEST_WIDTH, CompiledStep, width_for
from tokenpace.engine.backends.pytorch.vision import token_inputs
from tokenpace.engine.backends.pytorch.weights import load_model
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import brief
from tokenpace.engine.core.machine import cpu_name
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.run import Runtime
from tokenpace.engine.text.image_tokens import Features, Tile

log = logging.getLogger(__name__)

_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_DEFAULT_THREADS = torch.get_num_threads()
# The names under which a model's `forward` may take its cache. They vary with the architecture and its age.
_KV_CACHE_ARGUMENTS = ("cache", "past_key_values")
_CACHE_ARGUMENTS = (*_KV_CACHE_ARGUMENTS, "cache_params", "state")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv"}
_PROBE = (3, 1, 4, 2, 5)
_PROBE_TOLERANCE = 0.1  # above the rounding of 16 bits, and far below attending to the wrong tokens
_OWN_SLOT = 0


class TorchBackend(Backend):
    """The base class of the paged and the unpaged PyTorch backend."""

    takes_images = True

    def __init__(self, model: Any, files: ModelFiles, has_kv_cache: bool) -> None:
        super().__init__()
        self._model = model
        self._device, self._on_cuda = model.device, files.target.traits.own_memory
        self._threads = files.threads or _DEFAULT_THREADS
        self._spin_guard = SpinGuard(1 if self._on_cuda else self._threads)
        self.vocab_size = model.get_input_embeddings().weight.shape[0]
        self.runtime = self._describe(has_kv_cache)
        self.warnings = tuple(_notices(model, files.precision))
        if self._on_cuda:
            self.device_memory_bytes = model.get_memory_footprint()
            self.chunk_tokens, self.proposal_cost = 512, 0.05

    def encode_tile(self, tile: Tile) -> Features:
        self._use_own_threads()
        with self._explaining_memory():
            return vision.encode_tile(self._model, tile)

    def peak_device_memory(self) -> int | None:
        if not self._on_cuda:
            return None
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        """Turns torch's out-of-memory error into ours, after freeing the tensors of the step that failed."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)
            torch.cuda.empty_cache()
            raise OutOfMemory from error

    def _use_own_threads(self) -> None:
        self._spin_guard.adapt()
        if torch.get_num_threads() != self._threads:  # torch has one setting for all models
            torch.set_num_threads(self._threads)

    def _tensor(self, values: Any) -> Any:
        return torch.as_tensor(values, dtype=torch.int64).to(self._device)

    def _describe(self, has_kv_cache: bool) -> Runtime:
        model = self._model
        compute = _DTYPE_NAMES.get(model.dtype, str(model.dtype))
        weights, details = compute, {"attention": private.attention_of(model.config), "paged": self.rewinds}
        if getattr(model, "is_loaded_in_8bit", False):
            weights, details["quantization"] = "int8", "bitsandbytes LLM.int8"
        elif getattr(model, "is_loaded_in_4bit", False):
            weights, details["quantization"] = "int4", "bitsandbytes NF4"
        elif getattr(model, "is_quantized", False):
            weights = "quantized"
            details["quantization"] = type(model.config.quantization_config).__name__
        return Runtime(
            backend="pytorch",
            device_name=torch.cuda.get_device_name(self._device) if self._on_cuda else cpu_name(),
            weights=weights,
            compute=compute,
            kv_cache=compute if has_kv_cache else None,
            threads=None if self._on_cuda else self._threads,
            details=details,
        )


def to_host(logits: Any) -> Logits:
    """Copies the logits to the host. That waits for the GPU, so a clock that is read afterwards is accurate."""
    return logits.float().cpu().numpy()


def has_flash_kernel(model: Any, files: ModelFiles) -> bool:
    """Says whether torch's flash attention can run on this model's device and in its type."""
    if not files.target.traits.own_memory or model.dtype not in (torch.float16, torch.bfloat16):
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(files.target.device)[0] >= AMPERE


def _notices(model: Any, precision: Precision) -> Iterator[str]:
    stacked = (weights for weights in model.parameters() if weights.ndim == 3 and weights.is_floating_point())
    if precision.quantised and (share := sum(weights.numel() for weights in stacked) / model.num_parameters()) > 0.1:
        kept = f"bitsandbytes does not quantise a mixture's experts, so {share:.0%} of the weights stay in 16 bits."
        yield Notice(kept, "experts_not_quantised")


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
    """Runs any transformers model, with the model's own kind of cache for each sequence."""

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


class PagedPyTorch(TorchBackend, PagedBackend):
    def __init__(self, model: Any, files: ModelFiles, windows: list[int | None], flash: bool) -> None:
        super().__init__(model, files, has_kv_cache=True)
        self._windows, self._flash = windows, flash
        self._pool: dict[int, list[Any]] = {}
        self._compile_options: dict[str, Any] = {}
        self._compiled: CompiledStep | None = None
        self._delays: list[str] = []
        if flash:
            self._set_detail(attention="flash")

    def compile(self, **options: Any) -> None:
        """Makes `prepare` compile the decode step for a batch of one, with these options for torch.compile."""
        self._compile_options, self.needs_preparing = options, True
        self.proposal_cost = 0.5  # A step with proposed tokens is not compiled. This is read once, before `prepare`.

    @torch.inference_mode()
    def prepare(self) -> None:
        self.needs_preparing = False
        feed, width = Feed(_OWN_SLOT, 0, _PROBE[:1]), SMALLEST_WIDTH
        self.step([feed])  # makes the pool, and gives the slot a block
        try:
            self._compiled = CompiledStep(_forward, **self._compile_options)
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
        # M-RoPE gives the position ids another shape, which would have to be compiled too.
        is_plain = len(feeds) == len(feeds[0].ids) == 1 and not any(span.tile.grid for span in feeds[0].spans)
        return self._run(feeds, blocks, width_for(feeds[0].end) if self._compiled and is_plain else None)

    def _run(self, feeds: Sequence[Feed], blocks: list[list[int]], width: int | None) -> Logits:
        """Runs the compiled step if `width` is given, and otherwise the eager step."""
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
        # The flash kernel is causal only, and some pictures' tokens attend in both directions.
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
    """Switches the model to paged attention. If its logits would change, this undoes that and raises NotPageable."""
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
    """Checks that chunked prefill and batched steps give the model's own logits, and raises NotPageable if not."""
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
    except Exception as error:  # the model does not pass `plan` on, or its attention has features that ours lacks
        private.set_attention(config, "sdpa")
        raise NotPageable(f"it failed a trial ({brief(error, 160)})") from error
    return backend


def _forward(model: Any, inputs: dict[str, Any], kept: Any, plan: AttentionPlan) -> Any:
    return model(**inputs, logits_to_keep=kept, use_cache=False, plan=plan).logits[0]


def _token_places(blocks: list[int]) -> Places:
    return (np.array(blocks, np.int64)[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()


def open_backend(files: ModelFiles) -> Backend:
    model = load_model(files)
    try:
        backend = open_paged(model, files)
    except NotPageable as reason:
        log.info("%s is neither paged nor compiled: %s", files.target, reason, exc_info=reason.__cause__)
        plain = PlainPyTorch(model, files)
        plain.warnings += (unpaged_warning(reason),)
        return plain
    if why_not := _why_not_compiled(model, files):
        log.info("%s is paged, and not compiled: %s", files.target, why_not)
    else:
        log.info("%s is paged, and its decode step will be compiled", files.target)
        backend.compile(mode="reduce-overhead")
    return backend


def _why_not_compiled(model: Any, files: ModelFiles) -> str | None:
    if not files.target.traits.own_memory:
        return "only CUDA's steps are"
    if not environment().compile:
        return "TOKENPACE_COMPILE is 0"
    if getattr(model, "is_quantized", False):
        return "it is quantised"
    return None if private.compiles_whole(model) else "transformers does not compile this architecture"
