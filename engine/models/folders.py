"""Describes a model from its list of files, its config and its card, and refuses one that no backend can run."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.architectures import causal_types, known_types, vision_types
from tokenpace.engine.backends.failures import untrusted_code
from tokenpace.engine.backends.provider import Fetch
from tokenpace.engine.backends.registry import providers
from tokenpace.engine.backends.source import (
    ADAPTER_CONFIG,
    MXFP4,
    NF4_BYTES,
    SMALL_SUFFIXES,
    Source,
    is_adapter,
    revision_of,
    weight_files,
)
from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.machine import installed_version

log = logging.getLogger(__name__)

_NEEDED_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")
_SIZES = (*_NEEDED_SIZES, "num_key_value_heads", "head_dim", "vocab_size")
# Bytes per weight, including its share of the scales.
_MXFP4_BYTES, _NESTED_NF4_BYTES = 17 / 32, 0.516


def export_patterns() -> list[str]:
    return [pattern for provider in providers() for pattern in provider.export_patterns]


def is_export_file(name: str, patterns: Sequence[str] | None = None) -> bool:
    """Says whether a file belongs to an export for any backend, or for the one with these patterns."""
    return any(fnmatch(name.rpartition("/")[2], each) for each in (export_patterns() if patterns is None else patterns))


def completed(source: Source, fetch: Fetch) -> Source:
    """Returns the source with its exports found, its config's missing sizes filled in, and its parameters counted."""
    source = replace(source, config=_with_defaults(source.config))
    files, parameters = source.files, _packed_parameters(source) or source.parameters
    exports: dict[str, str] = {}
    for provider in providers():
        if any(is_export_file(name, provider.export_patterns) for name in files):
            found = provider.find_exports(files, fetch)
            exports = found | exports
            if found and not parameters:
                parameters = provider.count_export_parameters(files, min(found.values(), key=bool), fetch)
    return replace(source, exports=exports, parameters=parameters)


def only_export(source: Source, subfolder: str, fetch: Fetch) -> Source:
    """Narrows a repository to the exported model in one of its subfolders."""
    files = {name: size for name, size in source.files.items() if f"{name}/".startswith(f"{subfolder}/")}
    if not (exports := completed(replace(source, files=files), fetch).exports):
        raise InputError(f"{source.name} has no exported model in a precision's subfolder named {subfolder!r}.")
    return replace(source, name=f"{source.name}/{subfolder}", exports=exports)


def config_file(name: str, files: Collection[str]) -> str:
    """Returns the path of the file that describes a model or an adapter, or refuses a model that has none."""
    if is_adapter(files):
        return ADAPTER_CONFIG
    beside_exports = sorted(f"{file.rpartition('/')[0]}/config.json" for file in files if is_export_file(file))
    found = next((candidate for candidate in ("config.json", *beside_exports) if candidate in files), None)
    if found is None:
        raise InputError(
            f"{name} has no config.json, so it is not a model that Tokenpace can run. "
            "Name one saved by transformers or optimum-intel, a GGUF file or a LoRA adapter; ONNX files are not read."
        )
    return found


def read_folder(folder: Path) -> Source:
    patterns = ("*", "*/config.json", *(f"*/{pattern}" for pattern in export_patterns()))
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    files: dict[str, int | None] = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
    # An export may be one precision's subfolder, with the model's config and card above it.
    above = [folder.parent] if any("/" not in name and is_export_file(name) for name in files) else []
    if above and "config.json" not in files and (folder.parent / "config.json").is_file():
        config = read_json(folder.parent / "config.json")
    else:
        config = read_json(folder / config_file(str(folder), files))
    suffixes = (*SMALL_SUFFIXES, ".py", ".safetensors", ".bin", ".xml")
    revision = revision_of(folder, sorted(name for name in files if name.endswith(suffixes) or is_export_file(name)))
    parameters, base_model = count_parameters(folder, files, config), _base_model([folder, *above])
    source = Source(str(folder), revision, False, files, config, parameters, base_model=base_model)
    return completed(source, folder.joinpath)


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
            raise InputError(f"{folder / name} is damaged ({brief(error)}). Download or save it again.") from error
    return total


def parameters_from_sizes(files: dict[str, int | None], config: dict[str, Any]) -> int | None:
    sizes = [files[name] for name in weight_files(files)]
    if not sizes or None in sizes:
        return None
    half = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
    return sum(size or 0 for size in sizes) // (2 if half else 4)


def _base_model(folders: list[Path]) -> str | None:
    from huggingface_hub.repocard import metadata_load

    for card in filter(Path.is_file, (folder / "README.md" for folder in folders)):
        try:
            return first_name((metadata_load(card) or {}).get("base_model"))
        except Exception:  # a card is optional, and may hold anything
            log.info("%s could not be read", card, exc_info=True)
    return None


def first_name(value: object) -> str | None:
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) and value else None


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Fills in a vision model's text_config, which may hold only what differs from its class's defaults."""
    text: Any = config.get("text_config")
    is_partial = isinstance(text, dict) and not all(map(text.get, _NEEDED_SIZES))
    if not is_partial or str(text.get("model_type")) not in known_types():
        return config
    from transformers import AutoConfig

    whole = AutoConfig.for_model(text["model_type"], **{key: text[key] for key in _SIZES if text.get(key)})
    return config | {"text_config": text | {key: getattr(whole, key, None) for key in _SIZES}}


def _packed_parameters(source: Source) -> int | None:
    """Estimates the parameter count of 4-bit weights from the files' size. Whatever is not packed has 16 bits."""
    packed, size = source.quantisation, sum(source.files[name] or 0 for name in source.weight_files)
    if not packed or not size:
        return None
    if packed.method == MXFP4:
        return source.expert_parameters + max(0, int(size - source.expert_parameters * _MXFP4_BYTES) // 2)
    if packed.precision != "int4":
        return None
    embeddings = min(size // 2, source.embedding_parameters)
    nested = source.config.get("quantization_config", {}).get("bnb_4bit_use_double_quant")
    return embeddings + int((size - 2 * embeddings) / (_NESTED_NF4_BYTES if nested else NF4_BYTES))


def check_runnable(source: Source, trust_remote_code: bool) -> None:
    """Refuses a model that no backend can run. It reads only the config, so no weights are downloaded first."""
    if source.is_encoder and source.weight_files:
        return
    _check_causal(source)
    if not source.weight_files and not source.exports:
        names = " or ".join(("pytorch_model.bin", *export_patterns()))
        raise InputError(f"{source.name} has no weights that Tokenpace reads: model.safetensors, {names}.")
    if source.weight_files and _needs_own_code(source) and not trust_remote_code:
        raise untrusted_code(source.name)
    if source.exports:  # an export may run even if the original weights beside it cannot
        return
    if unknown := why_unknown(source):
        raise InputError(f"{source.name} cannot run: {unknown}. A GGUF repository of it may run on llama.cpp.")
    if (packed := source.quantisation) and not any(packed.method in each.reads_quantised for each in providers()):
        raise InputError(
            f"{source.name} is quantised with {packed.label}, which Tokenpace cannot read. "
            f"Name {original_of(source)}, with @openvino/int4 for a like size, or a GGUF repository of it."
        )


def why_unknown(source: Source) -> str | None:
    """Returns why transformers cannot load the model, as a clause for a message, or None if it can."""
    kind = source.config.get("model_type")
    if _is_built_in(source) or _needs_own_code(source):
        return None
    if not kind:
        return "its config.json has no model_type"
    if str(kind) in known_types():
        return f"a {kind} model is not a causal language model, of text or of text and pictures"
    return f"transformers {installed_version('transformers')} does not know its architecture, {str(kind)[:60]!r}"


def original_of(source: Source) -> str:
    """Returns a phrase for the model that a quantised checkpoint was made from."""
    return "the model that it was made from" + (f" (its card says {source.base_model})" if source.base_model else "")


def _check_causal(source: Source) -> None:
    config, kind = source.config, source.model_type
    architectures = [str(name) for name in config.get("architectures") or []]
    has_vision = "text_config" in config or kind in vision_types()
    causal = (
        not architectures
        or "AutoModelForCausalLM" in (config.get("auto_map") or {})
        or any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
        or (has_vision and architectures[0].endswith(("ForConditionalGeneration", "ForVisionText2Text")))
        or (source.weight_files and kind not in known_types())  # `why_unknown` gives a better message
    )
    if config.get("is_encoder_decoder") or not causal:
        what = first_name(architectures) or "sequence-to-sequence model"
        raise InputError(f"{source.name} is a {what}, not a causal language model. Choose a text-generation model.")


def _is_built_in(source: Source) -> bool:
    return source.model_type in causal_types() | vision_types()


def _needs_own_code(source: Source) -> bool:
    return "AutoModelForCausalLM" in (source.config.get("auto_map") or {}) and not _is_built_in(source)
