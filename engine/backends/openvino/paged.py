"""Runs a model with OpenVINO's paged attention, on the CPU."""

import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.openvino.compile import Graph
from tokenpace.engine.backends.openvino.graph import KEPT, project_kept_positions_only
from tokenpace.engine.backends.openvino.model import OpenVINOBackend
from tokenpace.engine.backends.openvino.private import as_paged, is_cache
from tokenpace.engine.backends.paged import PagedBackend, flatten


class PagedOpenVINO(OpenVINOBackend, PagedBackend):
    def __init__(self, graph: Graph, int8_cache: bool = False) -> None:
        super().__init__(graph)
        self._projects_kept = project_kept_positions_only(graph.model, axis=0)
        self._compiled, self.runtime = graph.compile("paged", int8_cache)
        self._request = self._compiled.create_infer_request()
        self._ports = {name: port for port in self._compiled.inputs for name in port.get_names()}
        self._logits = self._compiled.output("logits")
        self._pool: dict[str, np.ndarray] = {}
        self.step([Feed(0, 0, [0])])  # a processor or a head size that the kernel lacks shows only now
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
    """Returns a layer's cache as mapped memory, which counts only once it is written and is freed when dropped."""
    shape = [blocks, *(size.get_length() for size in list(port.get_partial_shape())[1:])]
    size = port.get_element_type().size
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * size, access=mmap.ACCESS_COPY), f"u{size}").reshape(shape)
