"""Finds the models that Ollama and LM Studio have stored on this machine. Their folders are only read."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.llamacpp import sources
from tokenpace.engine.backends.llamacpp.header import read_header, run_it_in_ollama
from tokenpace.engine.backends.llamacpp.sources import OLLAMA
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.files import read_json

log = logging.getLogger(__name__)

LM_STUDIO = "lmstudio:"
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


def names() -> list[str]:
    """Lists the models that llama.cpp can run. The rest of Ollama's are reached through Ollama itself."""
    return [*(name for name, manifest in _ollama_models().items() if not _needs_ollama(manifest)), *_lm_studio_models()]


def _needs_ollama(manifest: Path) -> bool:
    try:
        return bool(_layers(manifest, "adapter")) or read_header(_layers(manifest, "model")[0]).is_ollama_only
    except InputError:  # it stays listed, so that choosing it says what is wrong
        return False


def find(name: str) -> Source | None:
    """Describes a stored model. The name is looked up among those found, and never joined to a path."""
    if name.startswith(OLLAMA):
        tagged = name if ":" in name.removeprefix(OLLAMA) else f"{name}:latest"
        return _from_manifest(tagged, _listed(tagged, _ollama_models(), "Ollama"))
    if name.startswith(LM_STUDIO):
        return sources.of_folder(name, _listed(name, _lm_studio_models(), "LM Studio"))
    return None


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
            if _layers(manifest, "model"):  # one that runs in Ollama's cloud has none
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
    return sources.of_files(name, blob.parent, [blob.name])


def _lm_studio_models() -> dict[str, Path]:
    """Maps each name to its folder, which lies at models/PUBLISHER/REPOSITORY."""
    found: dict[str, Path] = {}
    for home in (Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"):
        store = Path(str(_settings(home / "settings.json").get("downloadsFolder") or home / "models"))
        for file in _below(store, f"*/*/{sources.PATTERN}"):
            if sources.first_parts([file.name]):
                found.setdefault(f"{LM_STUDIO}{file.parent.relative_to(store).as_posix()}", file.parent)
    return found


def _below(folder: Path, pattern: str) -> Iterator[Path]:
    if os.access(folder, os.R_OK | os.X_OK):  # a service's store may be closed to us
        yield from sorted(folder.glob(pattern))


def _settings(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except (OSError, TokenpaceError):
        log.info("%s could not be read, and is passed over", path, exc_info=True)
        return {}
