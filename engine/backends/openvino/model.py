"""The part of an OpenVINO backend that does not depend on how its graph keeps the KV cache."""

from functools import partial
from typing import Any

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.openvino.compile import Graph, compile_part
from tokenpace.engine.backends.openvino.graph import vocabulary_size
from tokenpace.engine.backends.openvino.inputs import TokenInputs
from tokenpace.engine.backends.openvino.vision import VisionEncoder
from tokenpace.engine.core.files import read_json
from tokenpace.engine.text.image_tokens import Features, Tile

_KERNEL_PROPOSAL_COST = 0.17


class OpenVINOBackend(Backend):
    _compiled: Any

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, model, files = graph, graph.model, graph.files
        config = read_json(files.folder / "config.json") or read_json(files.folder.parent / "config.json")
        self.vocab_size = vocabulary_size(model)
        self._tokens = TokenInputs(model, config, partial(compile_part, files))
        self._vision = VisionEncoder(files, config)
        if files.kernel:
            self.proposal_cost = _KERNEL_PROPOSAL_COST
        self.takes_images = self._vision.is_whole

    def encode_tile(self, tile: Tile) -> Features:
        return self._vision.encode(tile)

    def close(self) -> None:
        # OpenVINO's kernel cache outlives the model, and would keep its working buffers alive too.
        self._compiled.release_memory()
        del self._compiled, self._tokens, self._vision, self._graph
