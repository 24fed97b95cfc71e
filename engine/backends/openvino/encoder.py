"""Runs a sentence encoder on OpenVINO. It gives the vectors that sentence-transformers gives, without torch."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from tokenpace.engine.backends.openvino.exports import EXACT_CONFIG, MODEL_XML
from tokenpace.engine.backends.source import ENCODER_MODULES, ENCODER_POOLING
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.run import Runtime
from tokenpace.engine.text.tokenizer import PIPELINE

_POOLING, _OWN = f"{ENCODER_POOLING}/config.json", "sentence_bert_config.json"
_SHARED = "config_sentence_transformers.json"
ENCODER_FILES = (ENCODER_MODULES, _POOLING, _OWN, _SHARED)
_POOLINGS = {"mean_tokens": "mean", "max_tokens": "max", "cls_token": "cls", "lasttoken": "lasttoken"}
# OpenVINO caches kernels for every input shape, and each length of text is a new shape, so that cache is capped.
_CONFIG = {"PERFORMANCE_HINT": "LATENCY", "NUM_STREAMS": "1", "CPU_RUNTIME_CACHE_CAPACITY": "500", **EXACT_CONFIG}


@dataclass(frozen=True)
class EncoderConfig:
    """Says how an encoder turns its tokens' states into one vector, as its sentence-transformers files do."""

    pooling: str
    normalise: bool
    max_tokens: int
    lower_case: bool
    prompts: dict[str, str]
    """The prefixes that the encoder was trained with, by name, such as "query"."""
    default_prompt: str


def read_encoder_config(name: str, folder: Path) -> EncoderConfig:
    """Reads the files of a sentence-transformers model, and refuses one whose vectors would come out differently."""
    way_out = "Choose an encoder such as sentence-transformers/all-MiniLM-L6-v2."
    try:
        listed = TypeAdapter(list[dict[str, object]]).validate_json((folder / ENCODER_MODULES).read_bytes())
    except ValidationError as error:
        raise InputError(f"The {ENCODER_MODULES} of {name} is damaged. Download or save the model again.") from error
    layers = {str(module.get("type")).rpartition(".")[2] for module in listed}
    if other := sorted(layers - {"Transformer", "Pooling", "Normalize"}):
        raise InputError(f"{name} has a {other[0][:40]} layer after its transformer, which is not run here. {way_out}")
    pooling = read_json(folder / _POOLING)
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "pooling_mode_" in key and on]
    mode = pooling.get("pooling_mode") or (_POOLINGS.get(modes[0]) if len(modes) == 1 else None)
    if mode not in _POOLINGS.values() or not pooling.get("include_prompt", True):
        raise InputError(f"{name} pools its tokens in a way that is not run here. {way_out}")
    own, shared = read_json(folder / _OWN), read_json(folder / _SHARED)
    limits = (
        read_json(folder / "config.json").get("max_position_embeddings"),
        read_json(folder / "tokenizer_config.json").get("model_max_length"),
    )
    prompts = shared.get("prompts") or {}
    return EncoderConfig(
        pooling=str(mode),
        normalise="Normalize" in layers,
        max_tokens=int(own.get("max_seq_length") or min(filter(None, limits), default=512)),
        lower_case=bool(own.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(shared.get("default_prompt_name"), ""),
    )


class Encoder:
    """Encodes texts one at a time, so that a vector does not depend on its batch. It is thread-safe."""

    def __init__(self, folder: Path, config: EncoderConfig, revision: str) -> None:
        import openvino as ov
        import tokenizers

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
        """Returns one text's embedding. For a long text it is the mean over the windows, weighted by their lengths."""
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
