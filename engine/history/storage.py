"""The interface that SQLite and PostgreSQL implement for the database."""

import contextlib
import logging
import traceback
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

MIGRATING = "tokenpace_migrating"
"""The execution option that marks a migration's statements, which may take long."""


@dataclass(frozen=True)
class StorageStatus:
    location: str
    """The file's path or the server's address, without its password. Only the operator is shown this."""
    temporary: bool
    """A restart wipes the history, as on a Space that has no bucket."""
    notice: str | None
    """What has gone wrong, if anything, in words that any visitor may see."""


@dataclass(frozen=True)
class StorageFailure:
    cause: str
    """Why the database failed. It names no path or host, since visitors see it."""
    way_out: str
    set_aside: str | None = None
    """The name under which a damaged file is now kept."""


class Storage(ABC):
    engine: sa.Engine
    location: str
    path: Path | None = None
    temporary = False

    def turn(self, wait_s: float) -> contextlib.AbstractContextManager[object]:
        """Returns a context to hold around a transaction, for storage that allows only one at a time."""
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
    """Logs an error's type and traceback, but not its message, which could quote a prompt or a password."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.info("%s\nTraceback (most recent call last):\n%s%s", what, frames, type(error).__name__)
