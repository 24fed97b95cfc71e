"""A sentence encoder on OpenVINO. It gives the vectors that sentence-transformers gives, without torch."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openvino as ov
import tokenizers

from tokenpace.engine.backends.encoder_config import EncoderConfig
from tokenpace.engine.backends.openvino.exports import EXACT_CONFIG, MODEL_XML
from tokenpace.engine.core.run import Runtime
from tokenpace.engine.text.tokenizer import PIPELINE

# Every length of text is a shape of its own, whose kernels OpenVINO would otherwise keep.
_CONFIG = {"PERFORMANCE_HINT": "LATENCY", "NUM_STREAMS": "1", "CPU_RUNTIME_CACHE_CAPACITY": "500", **EXACT_CONFIG}


class Encoder:
    """Threads may share one. Each text is encoded by itself, so its vector does not depend on the others."""

    def __init__(self, folder: Path, config: EncoderConfig, revision: str) -> None:
        self.config, self.revision = config, revision
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / PIPELINE))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        core = ov.Core()
        compiled = core.compile_model(folder / MODEL_XML, "CPU", _CONFIG)
        self._inputs = [port.get_any_name() for port in compiled.inputs]
        self._request, self._lock = compiled.create_infer_request(), threading.Lock()
        self.runtime = Runtime(
            backend="openvino",
            device_name=core.get_property("CPU", "FULL_DEVICE_NAME").strip(),
            weights="fp32",
            compute="fp32",
            threads=compiled.get_property("INFERENCE_NUM_THREADS"),
        )

    def windows(self, text: str) -> list[list[int]]:
        """Returns the text's tokens, in as many parts as the encoder's length limit makes necessary."""
        text = text.strip().lower() if self.config.lower_case else text.strip()
        whole = self._tokenizer.encode(text, add_special_tokens=False)
        whole.truncate(self.config.max_tokens - self._tokenizer.num_special_tokens_to_add(False))
        first = self._tokenizer.post_process(whole)
        return [part.ids for part in (first, *first.overflowing)]

    def encode(self, windows: Sequence[Sequence[int]]) -> np.ndarray:
        """Returns one text's vector. That of a long text is the mean over its windows, weighted by their lengths."""
        vector = np.average([self._pooled(ids) for ids in windows], axis=0, weights=[len(ids) for ids in windows])
        return (vector / max(np.linalg.norm(vector), 1e-12) if self.config.normalise else vector).astype(np.float32)

    def _pooled(self, ids: Sequence[int]) -> np.ndarray:
        row = np.array([ids], np.int64)
        offered = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
        offered["position_ids"] = np.arange(len(ids))[None]
        with self._lock:
            states = self._request.infer({name: offered[name] for name in self._inputs})[0][0]  # tokens × width
        pooled = {"mean": states.mean(axis=0), "max": states.max(axis=0), "cls": states[0], "lasttoken": states[-1]}
        return pooled[self.config.pooling]
