"""Runs an OpenVINO graph without paged attention, with an infer request for each sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.openvino.compile import Graph
from tokenpace.engine.backends.openvino.graph import (
    KEPT,
    has_plain_attention,
    input_names,
    project_kept_positions_only,
)
from tokenpace.engine.backends.openvino.inputs import TOKEN_INPUTS, TYPES
from tokenpace.engine.backends.openvino.model import OpenVINOBackend


class PlainOpenVINO(OpenVINOBackend):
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
        # The mask that an export makes from token types is right only for a prompt that is read whole.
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
