"""A `Source` holds what is known about a model before any of its weights are read."""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenpace.engine.core.precision import Precision

BITSANDBYTES, FP8, MXFP4 = "bitsandbytes", "fp8", "mxfp4"
NF4_BYTES = 9 / 16  # bytes per weight: 4 bits, and a 32-bit scale for every 64 weights
_LABELS = {
    BITSANDBYTES: "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "modelopt": "ModelOpt",
    "auto-round": "AutoRound",
    "bitnet": "BitNet",
    "quanto": "Quanto",
    "quark": "Quark",
    "torchao": "torchao",
    "": "an unnamed method",
}
_WEIGHTS = (re.compile(r"model([-.]\w+)*\.safetensors"), re.compile(r"pytorch_model([-.]\w+)*\.bin"))
_VARIANT = re.compile(r"\.(fp16|bf16|fp32)\b")
SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
ADAPTER_CONFIG = "adapter_config.json"
ENCODER_MODULES, ENCODER_POOLING = "modules.json", "1_Pooling"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TYPICAL_CONTEXT_TOKENS = 2048
_WORKING_SHARE = 0.1
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


@dataclass(frozen=True)
class Quantisation:
    method: str
    """The quantisation method, as transformers names it."""
    precision: str | None = None
    """The only precision that the checkpoint runs in. If this is None, its weights are dequantised as they load."""

    @property
    def label(self) -> str:
        return _LABELS.get(self.method, self.method.upper())


def quantisation_of(config: dict[str, Any], files: Collection[str] = ()) -> Quantisation | None:
    places = (config, config.get("text_config"))
    found = (place.get("quantization_config") for place in places if isinstance(place, dict))
    settings = next((each for each in found if each and isinstance(each, dict)), {})
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        return Quantisation("mlx")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return Quantisation(BITSANDBYTES, "int4" if settings.get("load_in_4bit") else "int8")
    if method := settings.get("quant_method"):
        return Quantisation(str(method).lower()[:40])
    if "hf_quant_config.json" in files:
        return Quantisation("modelopt")
    return Quantisation("") if settings else None


@dataclass(frozen=True)
class Source:
    name: str
    """The Hub id, or the folder's absolute path."""
    revision: str
    on_hub: bool
    files: dict[str, int | None]
    """Maps each path within the model to the file's size, if that is known."""
    config: dict[str, Any]
    parameters: int | None
    exports: dict[str, str] = field(default_factory=dict)
    """Maps each precision that the model has in a backend's own format to its path there. "" is the top folder."""
    base_model: str | None = None
    folder: str | None = None
    """The folder of the model's files, if its name is neither a Hub id nor that folder."""
    merged_from: "tuple[Source, Source] | None" = None
    """The base model and the adapter, if this model is the two merged."""

    @property
    def weight_files(self) -> list[str]:
        return weight_files(self.files)

    @property
    def adapter_files(self) -> list[str]:
        return [name for name in _ADAPTER_WEIGHTS if name in self.files][:1]

    @property
    def is_encoder(self) -> bool:
        """Says whether this is a sentence-transformers model, which gives vectors and writes no text."""
        return ENCODER_MODULES in self.files

    @property
    def origins(self) -> tuple["Source", ...]:
        """The published models that have to be downloaded: the model itself, or an adapter's base and the adapter."""
        return self.merged_from or (self,)

    @property
    def quantisation(self) -> Quantisation | None:
        """How the model's own weights were quantised before they were published. Its exports do not count."""
        return quantisation_of(self.config, self.files) if self.weight_files else None

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    @property
    def context_length(self) -> int | None:
        lengths = (self.text_config.get(key) for key in _CONTEXT_KEYS)
        return next((length for length in lengths if isinstance(length, int) and length > 1), None)

    @property
    def kv_values_per_token(self) -> int:
        heads = self.size("num_attention_heads", "n_head")
        head_size = self.size("head_dim") or self.size("hidden_size", "n_embd") // max(heads, 1)
        return 2 * self._layers_with_keys * (self.size("num_key_value_heads") or heads) * head_size

    @property
    def _layers_with_keys(self) -> int:
        """The number of layers with a KV cache, without recurrent layers and those that read another layer's keys."""
        layers = self.size("num_hidden_layers", "n_layer") - self.size("num_kv_shared_layers")
        if isinstance(kinds := self.text_config.get("layer_types"), list):
            return layers - sum(kind in ("linear_attention", "mamba", "conv") for kind in kinds[:layers])
        return len(self.text_config.get("full_attn_idxs") or ()) or layers

    @property
    def experts(self) -> int:
        """The number of experts in each layer of a mixture of experts, or 0 for any other model."""
        count = self.size("num_experts", "num_local_experts", "n_routed_experts")
        return count if count > 1 else 0

    @property
    def expert_parameters(self) -> int:
        width = self.size("moe_intermediate_size", "intermediate_size") * self.size("hidden_size")
        return 3 * width * self.experts * self.size("num_hidden_layers")

    @property
    def embedding_parameters(self) -> int:
        """The parameters of the embeddings, and of the output layer if it does not share them."""
        tied = self.text_config.get("tie_word_embeddings", self.config.get("tie_word_embeddings", True))
        return (1 if tied else 2) * self.size("vocab_size") * self.size("hidden_size", "n_embd")

    @property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE changes its frequencies, or None for a model without LongRoPE."""
        config = self.text_config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (rope.get("rope_type") or rope.get("type")) not in ("longrope", "su"):
            return None
        return config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")

    @property
    def repository(self) -> str:
        """The Hub id, without a subfolder."""
        return "/".join(self.name.split("/")[:2])

    def size(self, *keys: str) -> int:
        """Returns the config's value for the first of these keys that it has, or 0. Key names vary by architecture."""
        values = (self.text_config.get(key) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    def weight_bytes(self, precision: Precision) -> int | None:
        return None if self.parameters is None else int(self.parameters * precision.bytes_per_parameter)

    def kv_cache_bytes(self, precision: Precision, tokens: int) -> int:
        return self.kv_values_per_token * (4 if precision.exact else 2) * min(tokens, self.context_length or tokens)

    def typical_memory(self, precision: Precision, weights: int | None, copies: float = 1.0) -> int | None:
        """Estimates the memory for `copies` of the weights, room to work, and the KV cache of a typical chat."""
        if weights is None:
            return None
        return int(weights * (copies + _WORKING_SHARE)) + self.kv_cache_bytes(precision, TYPICAL_CONTEXT_TOKENS)

    def small_files(self, subfolder: str = "", with_code: bool = False) -> list[str]:
        suffixes = (*SMALL_SUFFIXES, ".py") if with_code else SMALL_SUFFIXES
        folders = ("", subfolder, ENCODER_POOLING)
        return [name for name in self.files if name.endswith(suffixes) and name.rpartition("/")[0] in folders]


def revision_of(folder: Path, names: Iterable[str]) -> str:
    """Makes a revision for local files by hashing their names, sizes and modification times."""
    stats = {name: (folder / name).stat() for name in names}
    saved = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(repr(saved).encode()).hexdigest()[:40]


def is_adapter(files: Collection[str]) -> bool:
    """Says whether the files are only an adapter. Some repositories hold the merged model beside it."""
    return ADAPTER_CONFIG in files and not ("config.json" in files and weight_files(files))


def weight_files(files: Collection[str]) -> list[str]:
    """Returns the weight files of one format, preferring safetensors, since many repositories have several formats."""
    for pattern in _WEIGHTS:
        if names := [name for name in files if pattern.fullmatch(name) and not _VARIANT.search(name)]:
            return sorted(names)
    return []
