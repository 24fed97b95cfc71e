"""The names that `tokenpace` exports."""

from tokenpace.engine.batch.records import BatchRecord
from tokenpace.engine.batch.runner import BatchResult
from tokenpace.engine.batch.spec import Batch
from tokenpace.engine.engine import Engine
from tokenpace.engine.errors import Cancelled, InputError, ModelError, StorageError, TokenpaceError
from tokenpace.engine.events import Delta, Event, Finished, Progress, Refused, Started
from tokenpace.engine.request import Message, Request
from tokenpace.engine.run import Run, Runtime
from tokenpace.engine.settings import Settings
from tokenpace.engine.stream import Stream
from tokenpace.engine.target import Target

__all__ = [
    "Batch",
    "BatchRecord",
    "BatchResult",
    "Cancelled",
    "Delta",
    "Engine",
    "Event",
    "Finished",
    "InputError",
    "Message",
    "ModelError",
    "Progress",
    "Refused",
    "Request",
    "Run",
    "Runtime",
    "Settings",
    "Started",
    "StorageError",
    "Stream",
    "Target",
    "TokenpaceError",
]
