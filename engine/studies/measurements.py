"""Measurements that are kept, each in a file named after everything that it depends on."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.target import Target
from tokenpace.engine.serving.local import LocalServer

log = logging.getLogger(__name__)

FORMAT = 1
Record = TypeVar("Record", bound=BaseModel)


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def conditions(local: LocalServer, source: Source) -> dict[str, Any]:
    """What every measurement of a model depends on."""
    machine, versions = local.recorder.provenance
    versions = {name: version for name, version in versions.items() if name != "gradio"}
    return {"machine": machine, "versions": versions, "revision": source.revision}


def identity(local: LocalServer, source: Source, target: Target) -> dict[str, Any]:
    return {
        "name": str(target),
        "device": next(device.label for device in local.placer.devices() if device.name == target.device),
        "recipe": local.placer.library.preparation_of(source, target).recipe,
    }


class KeptMeasurements:
    def __init__(self, home: Path) -> None:
        self._folder = home / "advice"

    def find(self, kind: type[Record], key: dict[str, Any]) -> Record | None:
        """A damaged file, or one of another format, only means measuring again."""
        path = self._path(kind, key)
        try:
            stored = read_json(path)
            return kind.model_validate(stored.get("measurement")) if stored.get("format") == FORMAT else None
        except (TokenpaceError, ValueError, OSError, RecursionError):
            log.info("%s cannot be read", path, exc_info=True)
            return None

    def save(self, record: BaseModel, key: dict[str, Any]) -> list[str]:
        """A warning, if it could not be kept."""
        stored = {"format": FORMAT, "valid_for": key, "measurement": record.model_dump(mode="json")}
        try:
            write_atomically(self._path(type(record), key), json.dumps(stored, indent=2))
        except OSError as error:
            log.info("A measurement could not be kept", exc_info=True)
            return [f"This measurement could not be kept in {self._folder}: {error.strerror}."]
        return []

    def _path(self, kind: type[BaseModel], key: dict[str, Any]) -> Path:
        return self._folder / f"{kind.__name__.lower()}-{fingerprint(key)}.json"
