"""The cache of earlier measurements. Each is keyed by a hash of everything that it depends on."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.notices import WITH_CODES, Notice
from tokenpace.engine.history.study_items import StudyItems

log = logging.getLogger(__name__)

FORMAT = 1
Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class Cache:
    """Finds earlier replies among the studies' items, and other measurements in the files of `advice/`."""

    home: Path
    items: StudyItems | None = None
    resumed: bool = False
    fresh: bool = False
    """Whether to ignore all that other studies have measured."""

    def replies(self, keys: Sequence[str], remote: bool) -> dict[str, dict[str, Any]]:
        """Returns the stored cells that can be reused in place of sending their requests again.

        The model behind an endpoint can change unseen, and times from a busy machine say little. So a remote or busy
        cell is reused only by the study that measured it.
        """
        if self.items is None or (remote and not self.resumed):
            return {}
        others = {} if self.fresh or remote else self.items.find(keys, own=False)
        return {key: cell for key, cell in others.items() if not cell["busy"]} | self.items.find(keys, own=True)

    def find(self, kind: type[Record], key: dict[str, Any]) -> Record | None:
        """Returns a stored measurement. A damaged file, or one of another format, only means measuring again."""
        path = self._path(kind, key)
        try:
            stored = {} if self.fresh else read_json(path)
            return kind.model_validate(stored.get("measurement")) if stored.get("format") == FORMAT else None
        except (TokenpaceError, ValueError, OSError, RecursionError):
            log.info("%s cannot be read", path, exc_info=True)
            return None

    def save(self, record: BaseModel, key: dict[str, Any]) -> list[Notice]:
        """Stores a measurement under its class's name, and returns a notice if that failed."""
        path, measurement = self._path(type(record), key), record.model_dump(mode="json", context=WITH_CODES)
        try:
            write_atomically(path, json.dumps({"format": FORMAT, "valid_for": key, "measurement": measurement}))
        except OSError as error:
            log.info("A measurement could not be kept", exc_info=True)
            return [Notice(f"This measurement could not be kept in {path.parent}: {error.strerror}.", "not_cached")]
        return []

    def _path(self, kind: type[BaseModel], key: dict[str, Any]) -> Path:
        return self.home / "advice" / f"{kind.__name__.lower()}-{fingerprint(key)}.json"


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
