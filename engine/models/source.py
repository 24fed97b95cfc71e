"""What is known about a model before any of its weights are read."""

import hashlib
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.openvino.exports import MODEL_BIN, MODEL_XML, describe_weights, precision_folders
from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.files import read_json

_WEIGHTS = (re.compile(r"model([-.]\w+)*\.safetensors"), re.compile(r"pytorch_model([-.]\w+)*\.bin"))
_VARIANT = re.compile(r"\.(fp16|bf16|fp32)\b")
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


@dataclass(frozen=True)
class Source:
    name: str
    """The Hub id, or the folder's absolute path."""
    revision: str
    on_hub: bool
    files: dict[str, int | None]
    """Path within the model → size, if known."""
    config: dict[str, Any]
    parameters: int | None
    exports: dict[str, str] = field(default_factory=dict)
    """Precision → the subfolder with an OpenVINO export; "" is the top."""
    base_model: str | None = None

    @property
    def weight_files(self) -> list[str]:
        return weight_files(self.files)

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    @property
    def context_length(self) -> int | None:
        lengths = (self.text_config.get(key) for key in _CONTEXT_KEYS)
        return next((length for length in lengths if isinstance(length, int) and length > 1), None)

    @property
    def rope_switch(self) -> int | None:
        config = self.text_config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (rope.get("rope_type") or rope.get("type")) not in ("longrope", "su"):
            return None
        return config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")

    @property
    def repository(self) -> str:
        """The Hub id, without a subfolder."""
        return "/".join(self.name.split("/")[:2])

    def only_export(self, subfolder: str) -> "Source":
        exports = precision_folders(name for name in self.files if name.startswith(f"{subfolder}/"))
        if not exports:
            raise InputError(f"{self.name} has no OpenVINO model in a precision's subfolder named {subfolder!r}.")
        return replace(self, name=f"{self.name}/{subfolder}", exports=exports)

    def small_files(self, subfolder: str = "", with_code: bool = False) -> list[str]:
        suffixes = (*_SMALL_SUFFIXES, ".py") if with_code else _SMALL_SUFFIXES
        return [n for n in self.files if n.endswith(suffixes) and n.rpartition("/")[0] in ("", subfolder)]

    def export_files(self, precision: str) -> list[str]:
        subfolder = self.exports[precision]
        return [f"{subfolder}/{name}".lstrip("/") for name in (MODEL_XML, MODEL_BIN)]


def weight_files(files: dict[str, int | None]) -> list[str]:
    """Safetensors if there are any: repositories often hold the same weights in several formats."""
    for pattern in _WEIGHTS:
        if names := [name for name in files if pattern.fullmatch(name) and not _VARIANT.search(name)]:
            return sorted(names)
    return []


def config_file(name: str, files: dict[str, int | None]) -> str:
    candidates = ["config.json", *(f"{folder}/config.json" for folder in precision_folders(files).values())]
    found = next((candidate for candidate in candidates if candidate in files), None)
    if found is None:
        raise InputError(
            f"{name} has no config.json, so it is not a model that Tokenpace can run. "
            "Name one saved by transformers or optimum-intel; GGUF and ONNX files and adapters are not read."
        )
    return found


def read_folder(folder: Path) -> Source:
    stats = {
        path.relative_to(folder).as_posix(): path.stat()
        for path in (*folder.glob("*"), *folder.glob("*/openvino_model.*"), *folder.glob("*/config.json"))
        if path.is_file()
    }
    files: dict[str, int | None] = {name: stat.st_size for name, stat in stats.items()}
    if MODEL_XML in files and "config.json" not in files and (folder.parent / "config.json").is_file():
        config = read_json(folder.parent / "config.json")
    else:
        config = read_json(folder / config_file(str(folder), files))
    exports, parameters = precision_folders(files), count_parameters(folder, files, config)
    if MODEL_XML in files:
        weights = describe_weights(folder / MODEL_XML)
        exports, parameters = {**exports, weights.precision: ""}, parameters or weights.parameters
    elif exports and not parameters:
        parameters = describe_weights(folder / next(iter(exports.values())) / MODEL_XML).parameters
    # A folder has no revision, so one is made from what changes when the model is saved again.
    saved = sorted(
        (name, stat.st_size, stat.st_mtime_ns)
        for name, stat in stats.items()
        if name.endswith((*_SMALL_SUFFIXES, ".py", ".safetensors", ".bin", ".xml"))
    )
    revision = hashlib.sha256(repr(saved).encode()).hexdigest()[:40]
    return Source(str(folder), revision, False, files, config, parameters, exports, _base_model(folder))


def count_parameters(folder: Path, files: dict[str, int | None], config: dict[str, Any]) -> int | None:
    from safetensors import SafetensorError, safe_open

    names = weight_files(files)
    if not names or names[0].endswith(".bin"):
        return parameters_from_sizes(files, config)
    total = 0
    for name in names:
        try:
            with safe_open(folder / name, framework="numpy") as file:
                total += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise InputError(f"{folder / name} is damaged ({brief(error)}). Download or save it again.") from None
    return total


def parameters_from_sizes(files: dict[str, int | None], config: dict[str, Any]) -> int | None:
    sizes = [files[name] for name in weight_files(files)]
    if not sizes or None in sizes:
        return None
    half = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
    return sum(size or 0 for size in sizes) // (2 if half else 4)


def _base_model(folder: Path) -> str | None:
    from huggingface_hub.repocard import metadata_load

    for card in (folder / "README.md", folder.parent / "README.md")[: 2 if (folder / MODEL_XML).exists() else 1]:
        try:
            return first_name((metadata_load(card) or {}).get("base_model"))
        except Exception:  # a card is optional, and may hold anything
            continue
    return None


def first_name(value: object) -> str | None:
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) and value else None


def check_runnable(source: Source, trust_remote_code: bool) -> None:
    config = source.config
    architectures = [str(name) for name in config.get("architectures") or []]
    remote_classes = config.get("auto_map") or {}
    causal = (
        not architectures
        or "AutoModelForCausalLM" in remote_classes
        or any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
        or ("text_config" in config and architectures[0].endswith("ForConditionalGeneration"))
    )
    if config.get("is_encoder_decoder") or not causal:
        kind = first_name(architectures) or "sequence-to-sequence model"
        raise InputError(f"{source.name} is a {kind}, not a causal language model. Choose a text-generation model.")
    if not source.weight_files and not source.exports:
        raise InputError(
            f"{source.name} has no weights that Tokenpace reads: model.safetensors, pytorch_model.bin or {MODEL_XML}."
        )
    if remote_classes and source.weight_files and not trust_remote_code:
        from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

        if config.get("model_type") not in CONFIG_MAPPING_NAMES:
            raise InputError(
                f"{source.name} runs Python code of its own. Read that code, and if you trust it, "
                "start Tokenpace with --trust-remote-code."
            )
