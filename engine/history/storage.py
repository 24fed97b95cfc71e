"""What a database needs from the place where it is kept."""

import contextlib
import logging
import traceback
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

MIGRATING = "tokenpace_migrating"
"""An execution option: the statement may take long."""


@dataclass(frozen=True)
class StorageStatus:
    location: str
    """For the operator. It has no password."""
    temporary: bool
    """A restart wipes it."""
    notice: str | None
    """What went wrong, in words for any visitor."""


@dataclass(frozen=True)
class StorageFailure:
    cause: str
    """Fit for a visitor, so without a path or a host."""
    way_out: str
    set_aside: str | None = None
    """The name under which a damaged file is now kept."""


class Storage(ABC):
    engine: sa.Engine
    location: str
    path: Path | None = None
    temporary = False

    def turn(self, wait_s: float) -> contextlib.AbstractContextManager[object]:
        """Held around a transaction and the handling of its failure."""
        return contextlib.nullcontext()

    def exists(self) -> bool:
        return True

    @abstractmethod
    def connect(self, wait_s: float) -> sa.Connection: ...

    @abstractmethod
    def lock(self, connection: sa.Connection, wait_s: float) -> None:
        """Keeps out every other writer, in any process, until the transaction ends."""

    @abstractmethod
    def recover(self, error: BaseException) -> StorageFailure:
        """Explains the driver's error, and does what can be done about it."""

    def close(self) -> None:
        self.engine.dispose()


def log_without_message(logger: logging.Logger, what: str, error: BaseException) -> None:
    """The traceback of an error whose message can quote a prompt or a password."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.info("%s\nTraceback (most recent call last):\n%s%s", what, frames, type(error).__name__)
