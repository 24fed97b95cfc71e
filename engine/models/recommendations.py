"""Stores the target that `auto` takes for a model which has been measured on this machine."""

import hashlib
import logging
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.core.machine import describe_machine

log = logging.getLogger(__name__)


class Recommendation(BaseModel):
    format: Literal[1] = 1
    target: str
    revision: str
    recipe: dict[str, Any] | None
    """The recipe as it was when measured, since a preset can be edited."""
    threads: int | None = Field(ge=1)
    reason: str


class Recommendations:
    """Keeps one file for each model and machine, since machines can share a data folder."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "auto"

    def find(self, source: Source) -> Recommendation | None:
        if not self._folder.is_dir() or not (path := self._path(source)).is_file():
            return None
        try:
            found = Recommendation.model_validate_json(path.read_bytes())
        except (ValueError, OSError):
            log.info("%s cannot be read, so auto chooses by its own order", path, exc_info=True)
            return None
        return found if found.revision == source.revision else None

    def save(self, source: Source, recommendation: Recommendation | None) -> None:
        """Saves the recommendation for a model, or deletes it if given None."""
        try:
            if recommendation:
                write_atomically(self._path(source), recommendation.model_dump_json(indent=2))
            else:
                self._path(source).unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot write to {self._folder}: {error.strerror}.") from error

    def _path(self, source: Source) -> Path:
        return self._folder / f"{describe_machine()['id']}-{hashlib.sha256(source.name.encode()).hexdigest()[:16]}.json"
