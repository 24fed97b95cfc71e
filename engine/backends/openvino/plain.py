"""An OpenVINO graph as it was exported, with an infer request for each sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.openvino.compile import compile_graph
from tokenpace.engine.backends.openvino.graph import (
    KEPT,
    has_plain_attention,
    input_names,
    project_kept_positions_only,
    vocabulary_size,
)

_TOKEN_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}


class PlainOpenVINO(Backend):
    def __init__(self, model: Any, files: ModelFiles) -> None:
        self._past_ports = {
            name: (port.get_partial_shape(), port.get_element_type())
            for port in model.inputs
            for name in port.get_names()
            if name.startswith("past_key_values")
        }
        known = _TOKEN_INPUTS | set(self._past_ports)
        if unknown := [port.get_any_name() for port in model.inputs if not port.get_names() & known]:
            raise ValueError(f"it needs an input that is not a token or a KV cache: {unknown[0]}")
        stateful = bool(model.get_sinks())
        self.has_cache = stateful or bool(self._past_ports)
        self.rope_switch = files.rope_switch
        if self.rope_switch or not (self.has_cache and has_plain_attention(model)):
            self.chunk_tokens = None
        self.vocab_size = vocabulary_size(model)
        project_kept_positions_only(model, axis=1)
        self._inputs = input_names(model)
        self._compiled, self.runtime = compile_graph(model, files, "stateful" if stateful else "stateless")
        self._requests: dict[int, Any] = {}

    def step(self, feeds: Sequence[Feed]) -> Logits:
        (feed,) = feeds
        if not feed.start:
            self._requests[feed.slot] = self._compiled.create_infer_request()
        request = self._requests[feed.slot]
        offered = {
            "input_ids": np.array([feed.ids], np.int64),
            "attention_mask": np.ones((1, feed.end), np.int64),
            "position_ids": np.arange(feed.start, feed.end, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
            KEPT: np.arange(len(feed.ids) - feed.keep, len(feed.ids), dtype=np.int64),
        }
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
        # OpenVINO's kernel cache outlives the model, and would keep its working buffers alive too.
        self._requests = {}
        self._compiled.release_memory()
        self._compiled = None
