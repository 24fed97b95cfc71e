"""Lists, removes and exports the models that are stored on this machine."""

import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenpace.engine.backends.provider import RECIPE_FILE, Provider, ReadyModel
from tokenpace.engine.backends.registry import providers
from tokenpace.engine.backends.source import Source, is_adapter
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import folder_size, read_json
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.models.adapters import MERGED
from tokenpace.engine.models.hub import delete_download, folder_of
from tokenpace.engine.models.library import ModelLibrary
from tokenpace.engine.text.tokenizer import PIPELINE, save_tokenizer


@dataclass(frozen=True)
class StoredModel:
    """Describes a conversion, a merged adapter or a download that takes room on this machine."""

    kind: Literal["converted", "merged", "download"]
    model: str
    revision: str
    folder: Path
    size_bytes: int
    compile_cache_bytes: int = 0
    precision: str | None = None
    backend: str | None = None
    """A conversion names the backend that it was made for."""
    recipe: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.model}@{self.backend}/{self.precision}" if self.precision else self.model


def list_stored(library: ModelLibrary) -> list[StoredModel]:
    found = []
    for conversion, folder in library.store.entries():
        model, precision, backend = conversion.model, conversion.precision, conversion.backend
        place = (model, conversion.revision, folder, folder_size(folder))
        if precision == MERGED:
            found.append(StoredModel("merged", *place))
        else:
            cache = folder_size(library.store.compile_cache(model, precision, backend))
            found.append(StoredModel("converted", *place, cache, precision, backend, read_json(folder / RECIPE_FILE)))
    for source in library.catalog.known(with_pinned=True):
        folder = folder_of(source)
        if any((folder / name).is_file() for name in _weights(source)):
            cache = sum(map(folder_size, _export_caches(library, source)))
            found.append(StoredModel("download", source.name, source.revision, folder, folder_size(folder), cache))
    return sorted(found, key=lambda stored: stored.name)


def remove_stored(library: ModelLibrary, stored: StoredModel) -> None:
    try:
        if stored.kind != "download":
            library.store.remove(stored.folder)
            caches = [library.store.compile_cache(stored.model, str(stored.precision), str(stored.backend))]
        else:
            source = next(s for s in library.catalog.known(with_pinned=True) if s.name == stored.model)
            if not is_adapter(source.files):
                library.tokenizers.repair_stored(source.name)
            delete_download(source)
            caches = _export_caches(library, source)
    except OSError as error:
        raise StorageError(f"Cannot remove {stored.folder}: {error.strerror}.") from error
    for cache in caches:
        shutil.rmtree(cache, ignore_errors=True)


def _exports(source: Source) -> list[tuple[Provider, Precision]]:
    return [(one, p) for one in providers() for p in one.precisions if one.has_export(source, p.name)]


def _weights(source: Source) -> list[str]:
    """Returns the files that prove a download. Only an export's last file counts, as a lookup may fetch others."""
    exported = [provider.preparation(source, precision).downloads[-1] for provider, precision in _exports(source)]
    return source.weight_files + source.adapter_files + exported


def _export_caches(library: ModelLibrary, source: Source) -> list[Path]:
    return [library.store.compile_cache(source.name, p.name, provider.name) for provider, p in _exports(source)]


def check_destination(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Name a new one.")


def copy_out(ready: ReadyModel, destination: Path) -> None:
    """Copies a converted model with its tokenizer to a new folder, atomically."""
    check_destination(destination)
    destination = destination.resolve()
    partial = destination.with_name(f".{destination.name}.{uuid.uuid4().hex}")
    try:
        shutil.copytree(ready.files.folder, partial, copy_function=shutil.copyfile)
        partial.chmod(0o755)  # the original may be read-only
        if ready.tokenizer_folder != ready.files.folder and (ready.tokenizer_folder / PIPELINE).is_file():
            save_tokenizer(ready.tokenizer_folder, partial)
        if destination.exists():
            destination.rmdir()
        partial.rename(destination)
    except OSError as error:
        raise StorageError(f"Cannot write {destination}: {error.strerror or 'the disk may be full'}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
