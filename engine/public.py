"""Every name that is imported here is public: `tokenpace` exports it, and lists it in `__all__`."""
# ruff: noqa: F401

from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.attachments import Attachment
from tokenpace.engine.core.errors import (
    Cancelled,
    ContextLengthError,
    InputError,
    ModelError,
    StorageError,
    TokenpaceError,
)
from tokenpace.engine.core.events import (
    Candidate,
    Choice,
    Delta,
    Embedded,
    Event,
    Finished,
    Parted,
    Progress,
    Refused,
    Started,
)
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run, Runtime, Speculation
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import Tool, ToolCall
from tokenpace.engine.engine import Engine
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.history.votes import Vote
from tokenpace.engine.measures.memory import Footprint
from tokenpace.engine.serving.remote.endpoints import FoundServer
from tokenpace.engine.studies.advice.records import Advice, AdviceCandidate, AdviceRequest
from tokenpace.engine.studies.batch.records import Batch, BatchRecord, BatchResult
from tokenpace.engine.studies.bench.records import Benchmark, BenchReport, BenchResult
from tokenpace.engine.studies.compare.ranking import Standing
from tokenpace.engine.studies.compare.records import ComparisonRequest, ComparisonResult
from tokenpace.engine.studies.evaluate.records import EvalCase, EvalReport, EvalRequest, EvalRow
from tokenpace.engine.studies.quality import QualityReport, QualityRequest
from tokenpace.engine.studies.study import Study
from tokenpace.engine.studies.tune.records import TuneReport, TuneRequest
from tokenpace.engine.tasks.encoders import EmbeddingRequest
