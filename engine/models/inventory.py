"""Listing, removing and copying out what is stored."""

import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenpace.engine.backends.openvino.exports import MODEL_BIN
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import folder_size, read_json
from tokenpace.engine.core.target import PRECISIONS, Target
from tokenpace.engine.models.hub import delete_download, folder_of
from tokenpace.engine.models.library import ModelLibrary


@dataclass(frozen=True)
class StoredModel:
    kind: Literal["converted", "download"]
    model: str
    revision: str
    precision: str | None
    recipe: dict[str, Any]
    size_bytes: int
    compile_cache_bytes: int
    folder: Path

    @property
    def name(self) -> str:
        return str(Target(self.model, "openvino", self.precision)) if self.precision else self.model


def list_stored(library: ModelLibrary) -> list[StoredModel]:
    store = library.store
    converted = [
        StoredModel(
            "converted",
            conversion.model,
            conversion.revision,
            conversion.precision,
            read_json(folder / "recipe.json"),
            folder_size(folder),
            folder_size(store.compile_cache(conversion.model, conversion.precision)),
            folder,
        )
        for conversion, folder in store.entries()
    ]
    downloads = [
        StoredModel(
            "download",
            source.name,
            source.revision,
            None,
            {},
            folder_size(folder_of(source)),
            sum(folder_size(store.compile_cache(source.name, precision)) for precision in source.exports),
            folder_of(source),
        )
        for source in library.catalog.known()
        if any((folder_of(source) / name).is_file() for name in source.weight_files)
        or any(folder_of(source).rglob(MODEL_BIN))
    ]
    return sorted(converted + downloads, key=lambda stored: stored.name)


def remove_stored(library: ModelLibrary, stored: StoredModel) -> None:
    try:
        if stored.kind == "converted":
            library.store.remove(stored.folder)
            precisions = [p for p in PRECISIONS if p == stored.precision]
        else:
            source = library.catalog.find(stored.model)
            delete_download(source)
            precisions = list(source.exports)
    except OSError as error:
        raise StorageError(f"Cannot remove {stored.folder}: {error.strerror}.") from None
    for precision in precisions:
        shutil.rmtree(library.store.compile_cache(stored.model, precision), ignore_errors=True)


def check_destination(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Name a new one.")


def copy_out(folder: Path, destination: Path) -> None:
    check_destination(destination)
    destination = destination.resolve()
    partial = destination.with_name(f".{destination.name}.{uuid.uuid4().hex}")
    try:
        shutil.copytree(folder, partial)
        if destination.exists():
            destination.rmdir()
        partial.rename(destination)
    except OSError as error:
        raise StorageError(f"Cannot write {destination}: {error.strerror or 'the disk may be full'}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
