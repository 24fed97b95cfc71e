"""Describes GGUF files as models: a file, a folder, a Hub repository, or what Ollama or LM Studio has stored."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.llamacpp import precisions
from tokenpace.engine.backends.llamacpp.header import SPLIT, GgufHeader, parts_of, read_header, run_it_in_ollama
from tokenpace.engine.backends.source import Source, revision_of
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.files import read_json

log = logging.getLogger(__name__)

PATTERN = "*.gguf"
OLLAMA, LM_STUDIO = "ollama:", "lmstudio:"
CONVERTED_FILE = "model.gguf"
_COMPANION = re.compile(r"mmproj|(^|[-_.])imatrix\.gguf$|^(mtp|dflash|eagle3)-", re.IGNORECASE)
_OTHER_WEIGHTS = ("*.safetensors", "*.bin")
_CONFIG_KEYS = {
    "max_position_embeddings": "context_length",
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_experts": "expert_count",
}
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


def first_parts(names: Iterable[str]) -> list[str]:
    """Returns each model's first file, the shortest name first. Vision projectors and the like are left out."""
    models = {parts_of(n)[0] for n in names if n.endswith(".gguf") and not _COMPANION.search(n.rpartition("/")[2])}
    return sorted(models, key=lambda name: (len(name), name))


def exports_by_name(files: Collection[str]) -> dict[str, str]:
    """Maps each precision to its first file, by the names alone, so that nothing is downloaded."""
    whole = [name for name in first_parts(files) if all(part in files for part in parts_of(name))]
    named = [(precision, name) for name in reversed(whole) if (precision := precisions.in_file_name(name))]
    return dict(sorted(named, key=lambda pair: pair[0] in pair[1].lower()))  # Q4_K_M wins over its short form, Q4_K


def describe_repository(
    name: str, files: Collection[str], summary: Mapping[str, Any]
) -> tuple[dict[str, Any], int | None] | None:
    """Returns a config and the parameter count, from the Hub's own summary of one of the files."""
    if not (models := first_parts(files)):
        return None
    if not exports_by_name(files):
        raise InputError(
            f"{name} has no whole GGUF model whose name gives its precision. "
            f"Fetch one with `hf download {name} {models[0]}`, and name that file."
        )
    config = {
        "model_type": summary.get("architecture"),
        "max_position_embeddings": summary.get("context_length"),
        "chat_template": summary.get("chat_template"),
    }
    return {key: value for key, value in config.items() if value}, summary.get("total")


def _at_path(name: str) -> Source | None:
    """Describes a GGUF file, or a folder whose only weights are such files. Any other name gives None."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's can raise, as can its tests of a path)
    if path.suffix.lower() == ".gguf" and os.path.isfile(path):  # noqa: PTH113
        # Symlinks are not resolved: in the Hub's cache, only the link has the file's name and its other parts nearby.
        first = path.parent.resolve() / parts_of(path.name)[0]
        return _of_files(str(first), first.parent, [first.name])
    if os.path.isdir(path):  # noqa: PTH112
        has_others = any(any(path.glob(pattern)) for pattern in _OTHER_WEIGHTS)
        return None if has_others else _of_folder(str(path.resolve()), path.resolve())
    if name.endswith(".gguf") and (path.is_absolute() or name.startswith(".") or "/" not in name):
        raise InputError(f"There is no file {name}. Check the path.")
    return None


def _of_folder(name: str, folder: Path) -> Source | None:
    models = first_parts(path.name for path in folder.glob(PATTERN))
    return _of_files(name, folder, models) if models else None


def _of_files(name: str, folder: Path, models: list[str]) -> Source:
    """Describes files that hold the same model, in one or more precisions."""
    headers = {model: _language_model(folder / model) for model in models}
    if any(header.is_ollama_only for header in headers.values()):
        model = name.removeprefix(OLLAMA) if name.startswith(OLLAMA) else "MODEL"
        raise run_it_in_ollama(name, "its tensors are laid out differently", model)
    exports = {_precision_of(folder / model, header): model for model, header in headers.items()}
    if len(exports) < len(models) or len({(h.architecture, h.parameters) for h in headers.values()}) > 1:
        raise InputError(f"{name} holds several models. Name one file, such as {folder / models[0]}.")
    files: dict[str, int | None] = {part: (folder / part).stat().st_size for one in models for part in parts_of(one)}
    header, revision = headers[models[0]], revision_of(folder, files)
    config: dict[str, Any] = {ours: header.size(theirs) for ours, theirs in _CONFIG_KEYS.items()}
    config |= {"model_type": header.architecture, "chat_template": header.values.get("tokenizer.chat_template")}
    config = {key: value for key, value in config.items() if value}
    return Source(name, revision, False, files, config, header.parameters, exports, folder=str(folder))


def _language_model(path: Path) -> GgufHeader:
    """Returns a file's header, or refuses a file that is not a whole causal language model."""
    header = read_header(path)
    values, architecture = header.values, header.architecture
    if values.get("split.count", 1) not in (0, 1) and not SPLIT.search(path.name):
        raise InputError(f"{path} is one part of a split model. Give the parts their names back: …-00001-of-….gguf.")
    kind = values.get("general.type", "model")
    if kind != "model" or architecture == "clip" or values.get(f"{architecture}.attention.causal") is False:
        what = f"a {architecture} model" if kind == "model" else f"of the type {kind!r}"
        raise InputError(f"{path} is {what}, not a causal language model. Choose a text-generation model.")
    if not header.parameters:
        raise InputError(f"{path} holds no weights. Choose a text-generation model.")
    return header


def _precision_of(path: Path, header: GgufHeader) -> str:
    """Returns the header's precision, unless the name gives a publisher's own mix, which the header cannot state."""
    named = precisions.in_file_name(path.name)
    if named and named not in precisions.BY_FILE_TYPE.values():
        return named
    commonest = next(iter(header.type_shares()))
    stated = precisions.BY_FILE_TYPE.get(header.values.get("general.file_type"))
    if precision := stated or named or precisions.in_file_name(commonest) or precisions.in_file_name(f"{commonest}_m"):
        return precision
    raise InputError(f"{path} has weights of {commonest}, which Tokenpace does not know. Choose another precision.")


def stored_elsewhere() -> list[str]:
    """Lists the models that llama.cpp can run. The rest of Ollama's are reached through Ollama itself."""
    return [name for name, manifest in _ollama_models().items() if not _needs_ollama(manifest)] + [*_lm_studio_models()]


def _needs_ollama(manifest: Path) -> bool:
    try:
        return bool(_layers(manifest, "adapter")) or read_header(_layers(manifest, "model")[0]).is_ollama_only
    except InputError:  # it stays listed, so that choosing it says what is wrong
        return False


def find(name: str) -> Source | None:
    """Describes the GGUF model with this name, if any. `ollama:` and `lmstudio:` names are never used as paths."""
    if name.startswith(OLLAMA):
        tagged = name if ":" in name.removeprefix(OLLAMA) else f"{name}:latest"
        return _from_manifest(tagged, _listed(tagged, _ollama_models(), "Ollama"))
    if name.startswith(LM_STUDIO):
        return _of_folder(name, _listed(name, _lm_studio_models(), "LM Studio"))
    return _at_path(name)


def _listed(name: str, models: dict[str, Path], program: str) -> Path:
    if name not in models:
        others = f"It has {', '.join(list(models)[:8])}" if models else "Download one there first"
        raise InputError(f"{program} has not stored {name} on this machine. {others}.")
    return models[name]


def _ollama_models() -> dict[str, Path]:
    """Maps each name to its manifest, which lies at manifests/REGISTRY/OWNER/MODEL/TAG."""
    named = environment().ollama_models
    found: dict[str, Path] = {}
    for store in [named] if named else [Path.home() / ".ollama" / "models", _OLLAMA_SERVICE]:
        for manifest in _below(store / "manifests", "*/*/*/*"):
            path = "/".join(manifest.parts[-4:-1]).removeprefix("registry.ollama.ai/").removeprefix("library/")
            if _layers(manifest, "model"):  # a model that runs in Ollama's cloud has no weights here
                found.setdefault(f"{OLLAMA}{path}:{manifest.name}", manifest)
    return found


def _layers(manifest: Path, kind: str) -> list[Path]:
    layers = _settings(manifest).get("layers")
    return [
        manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
        for layer in (layers if isinstance(layers, list) else ())
        if isinstance(layer, dict) and layer.get("mediaType") == _OLLAMA_LAYER + kind
        if (digest := _DIGEST.fullmatch(str(layer.get("digest"))))
    ]


def _from_manifest(name: str, manifest: Path) -> Source:
    blob = _layers(manifest, "model")[0]
    if _layers(manifest, "adapter"):
        raise run_it_in_ollama(name, "it lays an adapter over its weights", name.removeprefix(OLLAMA))
    if not blob.is_file():
        raise InputError(f"{name} lacks its weights, {blob}. Pull it again with Ollama.")
    return _of_files(name, blob.parent, [blob.name])


def _lm_studio_models() -> dict[str, Path]:
    """Maps each name to its folder, which lies at models/PUBLISHER/REPOSITORY."""
    found: dict[str, Path] = {}
    for home in (Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"):
        store = Path(str(_settings(home / "settings.json").get("downloadsFolder") or home / "models"))
        for file in _below(store, f"*/*/{PATTERN}"):
            if first_parts([file.name]):
                found.setdefault(f"{LM_STUDIO}{file.parent.relative_to(store).as_posix()}", file.parent)
    return found


def _below(folder: Path, pattern: str) -> list[Path]:
    """Lists the matching paths, or none if the folder cannot be read, as when a system service owns it."""
    return sorted(folder.glob(pattern)) if os.access(folder, os.R_OK | os.X_OK) else []


def _settings(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except (OSError, TokenpaceError):
        log.info("%s could not be read, and is passed over", path, exc_info=True)
        return {}
