"""Measurements that are kept, each in a file named after everything that it depends on."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, PositiveFloat

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.statistics import Interval

FORMAT = 1


class Speed(BaseModel, allow_inf_nan=False):
    decode_tps: list[PositiveFloat] = Field(min_length=1)
    """Repeat by repeat."""
    ttft_s: float
    memory_bytes: int | None
    disk_bytes: int
    warnings: list[str]


class Loss(BaseModel, allow_inf_nan=False):
    kl_mean: float
    kl_ci95: Interval | None = None
    top1_agreement: float
    warnings: list[str] = []


Record = TypeVar("Record", Speed, Loss)


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Records:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find(self, kind: type[Record], key: dict[str, Any]) -> Record | None:
        """A damaged file, or one of another format, only means measuring again."""
        with contextlib.suppress(TokenpaceError, ValueError, OSError, RecursionError):
            stored = read_json(self._path(kind, key))
            if stored.get("format") == FORMAT:
                return kind.model_validate(stored.get("measurement"))
        return None

    def save(self, record: Record, key: dict[str, Any]) -> None:
        stored = {"format": FORMAT, "valid_for": key, "measurement": record.model_dump(mode="json")}
        try:
            write_atomically(self._path(type(record), key), json.dumps(stored, indent=2))
        except OSError as error:
            record.warnings.append(f"This measurement could not be kept in {self._folder}: {error.strerror}.")

    def _path(self, kind: type[BaseModel], key: dict[str, Any]) -> Path:
        return self._folder / f"{kind.__name__.lower()}-{fingerprint(key)}.json"
