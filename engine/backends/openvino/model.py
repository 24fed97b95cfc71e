"""Runs a model exported by optimum-intel: with paged attention on the CPU, and otherwise as it was exported."""

import itertools
import logging
import math
import mmap
import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov

from tokenpace.engine.backends.architectures import attention_windows
from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.openvino.exports import device_of
from tokenpace.engine.backends.openvino.graph import (
    KEPT,
    Graph,
    has_plain_attention,
    input_names,
    page_attention,
    project_kept_positions_only,
)
from tokenpace.engine.backends.openvino.inputs import TOKEN_INPUTS, TYPES, TokenInputs, VisionEncoder
from tokenpace.engine.backends.openvino.private import as_paged, is_cache
from tokenpace.engine.backends.paged import NotPageable, PagedBackend, flatten, unpaged_warning
from tokenpace.engine.backends.provider import ModelFiles
from tokenpace.engine.core.errors import brief
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.text.image_tokens import Features, Tile

log = logging.getLogger(__name__)

_KERNEL_PROPOSAL_COST = 0.17


class OpenVINOBackend(Backend):
    """The base class of the paged and the unpaged OpenVINO backend."""

    _compiled: Any

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, width = graph, graph.model.output("logits").get_partial_shape()[-1]
        self.vocab_size = width.get_length() if width.is_static else None
        self._tokens = TokenInputs(graph.model, graph.config, graph.compile_part)
        self._vision = VisionEncoder(graph.files.folder, graph.config, graph.compile_part)
        if graph.files.kernel:
            self.proposal_cost = _KERNEL_PROPOSAL_COST
        self.takes_images = self._vision.is_whole

    def encode_tile(self, tile: Tile) -> Features:
        return self._vision.encode(tile)

    def close(self) -> None:
        # OpenVINO's kernel cache outlives the model, and would keep its working buffers alive too.
        self._compiled.release_memory()
        del self._compiled, self._tokens, self._vision, self._graph


class PagedOpenVINO(OpenVINOBackend, PagedBackend):
    def __init__(self, graph: Graph, int8_cache: bool = False) -> None:
        super().__init__(graph)
        self._projects_kept = project_kept_positions_only(graph.model, axis=0)
        self._compiled, self.runtime = graph.compile("paged", int8_cache)
        self._request = self._compiled.create_infer_request()
        self._ports = {name: port for port in self._compiled.inputs for name in port.get_names()}
        self._logits = self._compiled.output("logits")
        self._pool: dict[str, np.ndarray] = {}
        self.step([Feed(0, 0, [0])])  # an unsupported processor or head size fails only in a real step
        self.release(0)

    def close(self) -> None:
        self._request, self._pool, self._ports, self._logits = None, {}, {}, None
        super().close()

    def _step(self, feeds: Sequence[Feed], blocks: list[list[int]]) -> Logits:
        kept = flatten(feeds)[2]
        inputs = {
            **{name: as_paged(name, array) for name, array in self._tokens.of(feeds).items()},
            "past_lens": np.array([feed.start for feed in feeds], np.int32),
            "subsequence_begins": np.array([0, *itertools.accumulate(len(feed.ids) for feed in feeds)], np.int32),
            "block_indices": np.array([block for row in blocks for block in row], np.int32),
            "block_indices_begins": np.array([0, *itertools.accumulate(map(len, blocks))], np.int32),
            "max_context_len": np.array(max(feed.end for feed in feeds), np.int32),
        }
        if self._projects_kept:
            inputs[KEPT] = np.array(kept, np.int64)
        for name, array in inputs.items():
            self._request.set_tensor(self._ports[name], ov.Tensor(array))
        self._request.infer(share_outputs=True)
        logits = self._request.get_tensor(self._logits).data[:, 0]  # [tokens, 1, vocabulary]
        return (logits if self._projects_kept else logits[kept]).astype(np.float32, copy=False)

    def _copy_blocks(self, sources: list[int], destinations: list[int]) -> None:
        for cache in self._pool.values():
            cache[destinations] = cache[sources]

    def _rebuild_pool(self, kept: list[int], capacity: int) -> None:
        pool = {name: _empty_cache(port, capacity) for name, port in self._ports.items() if is_cache(name)}
        for name, old in self._pool.items():
            pool[name][: len(kept)] = old[kept]
        for name, cache in pool.items():
            port = self._ports[name]
            self._request.set_tensor(port, ov.Tensor(cache, list(cache.shape), port.get_element_type()))
        self._pool = pool  # the tensors share this memory


def _empty_cache(port: Any, blocks: int) -> np.ndarray:
    """Returns a layer's KV cache as an anonymous mmap, which takes memory only once written and is freed if dropped."""
    shape = [blocks, *(size.get_length() for size in list(port.get_partial_shape())[1:])]
    size = port.get_element_type().size
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * size, access=mmap.ACCESS_COPY), f"u{size}").reshape(shape)


class PlainOpenVINO(OpenVINOBackend):
    """Runs a graph without paged attention, with an infer request for each sequence."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        model, files = graph.model, graph.files
        self._past_ports = {
            name: (port.get_partial_shape(), port.get_element_type())
            for port in model.inputs
            for name in port.get_names()
            if name.startswith("past_key_values")
        }
        known = {*TOKEN_INPUTS, "attention_mask", "beam_idx", *self._past_ports}
        if unknown := [port.get_any_name() for port in model.inputs if not port.get_names() & known]:
            raise ValueError(f"it needs an input that is not a token or a KV cache: {unknown[0]}")
        stateful = bool(model.get_sinks())
        self.has_cache = stateful or bool(self._past_ports)
        self.rope_switch = files.rope_switch
        # The attention mask that an export builds from token_type_ids is right only if prefill is not chunked.
        if self.rope_switch or TYPES in input_names(model) or not (self.has_cache and has_plain_attention(model)):
            self.chunk_tokens = None
        project_kept_positions_only(model, axis=1)
        self._inputs = input_names(model)
        self._compiled, self.runtime = graph.compile("stateful" if stateful else "stateless")
        self._requests: dict[int, Any] = {}

    def step(self, feeds: Sequence[Feed]) -> Logits:
        (feed,) = feeds
        if not feed.start:
            self._requests[feed.slot] = self._compiled.create_infer_request()
        request = self._requests[feed.slot]
        offered = self._tokens.batch_of_one(feed)
        offered[KEPT] = np.arange(len(feed.ids) - feed.keep, len(feed.ids), dtype=np.int64)
        for name, array in offered.items():
            if name in self._inputs:
                request.set_tensor(name, ov.Tensor(array))
        for name, (shape, element_type) in self._past_ports.items():
            if feed.start:
                present = request.get_tensor(name.replace("past_key_values", "present"))
                past = ov.Tensor(element_type, present.shape)
                present.copy_to(past)
            else:
                sizes = [size.get_length() if size.is_static else 0 for size in list(shape)[1:]]
                past = ov.Tensor(element_type, [1, *sizes])
            request.set_tensor(name, past)
        request.infer(share_outputs=True)
        return request.get_tensor("logits").data[0, -feed.keep :].astype(np.float32, copy=False)

    def release(self, slot: int) -> None:
        self._requests.pop(slot, None)

    def close(self) -> None:
        self._requests = {}
        super().close()


def open_backend(files: ModelFiles) -> Backend:
    """Opens the model with paged attention if it can have that, and otherwise as it was exported."""
    try:
        backend = _with_kernel_or_without(_open_paged, files)
    except NotPageable as reason:
        log.info("%s is not paged: %s", files.target, reason, exc_info=reason.__cause__)
        warning = unpaged_warning(reason)
    else:
        log.info("%s is paged, with its KV cache in %s", files.target, backend.runtime.kv_cache)
        return backend
    backend = _with_kernel_or_without(lambda files: PlainOpenVINO(Graph(files)), files)
    backend.warnings += (warning,)
    return backend


def _with_kernel_or_without(open_graph: Callable[[ModelFiles], Backend], files: ModelFiles) -> Backend:
    """Opens the model with Tokenpace's kernel, and falls back to OpenVINO's own MatMul if that fails in any way."""
    try:
        return open_graph(files)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, NotPageable) else error
        if not (files.kernel and cause):
            raise
        log.info("%s does not open with the kernel %s", files.target, files.kernel, exc_info=True)
        text = f"Tokenpace's kernel could not be used ({brief(cause, 160)}), so OpenVINO's slower products ran."
    backend = open_graph(replace(files, kernel=None))
    backend.warnings += (Notice(text, "kernel_failed"),)
    return backend


def _open_paged(files: ModelFiles) -> PagedOpenVINO:
    if device_of(files.target) != "CPU":
        raise NotPageable("on OpenVINO only the CPU has it")
    if files.rope_switch:
        raise NotPageable("LongRoPE encodes every position anew past a certain length")
    graph = Graph(files)
    if not graph.model.get_sinks():
        raise NotPageable("it was exported without state")
    windows = attention_windows(graph.config)
    if windows is None or not has_plain_attention(graph.model):
        raise NotPageable("its layers keep more than a plain KV cache")
    try:
        page_attention(graph.model, windows)
        # On ARM, OpenVINO computes in fp16, and its paged attention then takes only an int8 cache.
        return PagedOpenVINO(graph, int8_cache=is_arm() and not files.precision.exact)
    except NotPageable:
        raise
    except Exception as error:  # OpenVINO has no paged attention for this CPU or head size, or its API changed.
        raise NotPageable(f"OpenVINO failed to set it up ({brief(error, 160)})") from error


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")
