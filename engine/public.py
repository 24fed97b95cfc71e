"""The names that `tokenpace` exports."""

from tokenpace.engine.advice.spec import Advice, AdviceCandidate, AdviceRequest
from tokenpace.engine.batch.records import BatchRecord
from tokenpace.engine.batch.runner import BatchResult
from tokenpace.engine.batch.spec import Batch
from tokenpace.engine.bench.results import BenchReport, BenchResult
from tokenpace.engine.bench.spec import Benchmark
from tokenpace.engine.choices import Candidate, Choice
from tokenpace.engine.compare.ranking import Standing
from tokenpace.engine.engine import Engine
from tokenpace.engine.errors import Cancelled, InputError, ModelError, StorageError, TokenpaceError
from tokenpace.engine.events import Delta, Event, Finished, Measured, Parted, Progress, Refused, Started
from tokenpace.engine.quality.report import QualityReport, QualityRequest
from tokenpace.engine.request import Message, Request
from tokenpace.engine.run import Run, Runtime, Speculation
from tokenpace.engine.settings import Settings
from tokenpace.engine.storage.votes import Vote
from tokenpace.engine.stream import Stream
from tokenpace.engine.target import Target
from tokenpace.engine.task import Task

__all__ = [
    "Advice",
    "AdviceCandidate",
    "AdviceRequest",
    "Batch",
    "BatchRecord",
    "BatchResult",
    "BenchReport",
    "BenchResult",
    "Benchmark",
    "Cancelled",
    "Candidate",
    "Choice",
    "Delta",
    "Engine",
    "Event",
    "Finished",
    "InputError",
    "Measured",
    "Message",
    "ModelError",
    "Parted",
    "Progress",
    "QualityReport",
    "QualityRequest",
    "Refused",
    "Request",
    "Run",
    "Runtime",
    "Settings",
    "Speculation",
    "Standing",
    "Started",
    "StorageError",
    "Stream",
    "Target",
    "Task",
    "TokenpaceError",
    "Vote",
]
