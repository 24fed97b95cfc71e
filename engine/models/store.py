"""Stores converted models. Each folder is published by an atomic rename, with a manifest of its files."""

import hashlib
import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.registry import DEFAULT_CONVERTER
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.files import flush_to_disk, read_json
from tokenpace.engine.core.machine import library_versions
from tokenpace.engine.models.folders import is_export_file

log = logging.getLogger(__name__)

MANIFEST = "tokenpace.json"
FORMAT = 1
SUPPLIED_VARIABLE = "TOKENPACE_SUPPLIED"


def with_supplied(own: Path) -> list[Path]:
    """Returns `own`, a subfolder of the data folder, and the same subfolder of TOKENPACE_SUPPLIED if that is set."""
    supplied = environment().supplied
    return [own, supplied.resolve() / own.name] if supplied else [own]


@dataclass(frozen=True)
class Conversion:
    """These fields decide a conversion's result, and so the name of its folder."""

    model: str
    revision: str
    precision: str
    options: dict[str, Any]
    backend: str = DEFAULT_CONVERTER

    @property
    def folder_name(self) -> str:
        backend = [] if self.backend == DEFAULT_CONVERTER else [self.backend]  # OpenVINO's keys name no backend
        key = json.dumps([self.model, self.revision, self.precision, self.options, *backend], sort_keys=True)
        label = re.sub(r"[^A-Za-z0-9.-]+", "-", Path(self.model).name)[:60].lstrip(".")
        return f"{label}-{self.precision}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


class ModelStore:
    """Holds the conversions in the data folder, and those in the read-only folder that TOKENPACE_SUPPLIED names."""

    def __init__(self, home: Path) -> None:
        self.folder = home / "models"
        self._places = with_supplied(self.folder)
        self._compiled = home / "compiled"

    def find(self, conversion: Conversion) -> Path | None:
        return next(filter(_read_manifest, (place / conversion.folder_name for place in self._places)), None)

    def entries(self) -> list[tuple[Conversion, Path]]:
        found: dict[str, tuple[Conversion, Path]] = {}
        for folder in (folder for place in self._places for folder in sorted(place.glob("[!.]*"))):
            if conversion := _read_manifest(folder):
                found.setdefault(folder.name, (conversion, folder))
        return list(found.values())

    def folders_of(self, model: str, revision: str) -> list[Path]:
        return [folder for one, folder in self.entries() if (one.model, one.revision) == (model, revision)]

    def compile_cache(self, model: str, precision: str, backend: str) -> Path:
        return self._compiled / Conversion(model, "", precision, {}, backend).folder_name

    def tokenizer_copy(self, model: str, revision: str) -> Path:
        """Returns where a repaired tokenizer is kept, for a conversion whose folder Tokenpace may not write."""
        return self.folder / ".tokenizers" / Conversion(model, revision, "tokenizer", {}).folder_name

    def failure_record(self, conversion: Conversion) -> Path:
        return self.folder / ".failed" / f"{conversion.folder_name}.json"

    def publish(self, conversion: Conversion, built: Path, weights: list[str]) -> Path:
        if not all((built / name).is_file() and (built / name).stat().st_size for name in weights):
            raise ModelError("The exporter wrote no model. Run `tokenpace doctor` to check the libraries' versions.")
        sizes = {path.name: path.stat().st_size for path in built.iterdir() if path.name != MANIFEST}
        manifest = {"format": FORMAT, **vars(conversion), "files": sizes, "weights": weights}
        manifest["versions"] = library_versions()
        (built / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        for path in built.iterdir():
            if path.is_file():
                flush_to_disk(path)
        folder = self.folder / conversion.folder_name
        shutil.rmtree(folder, ignore_errors=True)  # only a damaged copy can be here
        return built.rename(folder)

    def remove(self, folder: Path) -> None:
        if folder.parent != self.folder:
            raise InputError(f"{folder} is supplied through {SUPPLIED_VARIABLE}, which is only read. Delete it there.")
        (folder / MANIFEST).unlink()  # first, so that a half-removed folder is no model
        shutil.rmtree(folder)


def _read_manifest(folder: Path) -> Conversion | None:
    """Returns the conversion in a folder, or None unless all its weights are there."""
    try:
        if not (manifest := read_json(folder / MANIFEST)):
            return None
        backend, sizes = manifest.get("backend", DEFAULT_CONVERTER), manifest["files"]
        weights = manifest.get("weights") or list(filter(is_export_file, sizes))
        if not weights or any((folder / name).stat().st_size != sizes[name] for name in weights):
            log.info("%s is not whole, and is passed over", folder)
            return None
        return Conversion(manifest["model"], manifest["revision"], manifest["precision"], manifest["options"], backend)
    except (OSError, KeyError, TypeError, TokenpaceError):
        log.info("%s is damaged, and is passed over", folder, exc_info=True)
        return None
