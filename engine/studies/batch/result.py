"""How far a batch has come, and how fast."""

from dataclasses import dataclass, field
from pathlib import Path

from tokenpace.engine.studies.batch.records import BatchRecord
from tokenpace.engine.studies.batch.window import ConcurrencyPoint


@dataclass
class BatchResult:
    """The counts cover the whole output. The speed covers this call only, without loading and waiting."""

    total: int
    output: Path | None
    seed: int
    done: int = 0
    resumed: int = 0
    failed: int = 0
    completion_tokens: int = 0
    duration_seconds: float = 0.0
    tokens_per_second: float | None = None
    cancelled: bool = False
    warnings: list[str] = field(default_factory=list)
    records: list[BatchRecord] = field(default_factory=list)
    """Filled by `Engine.batch` when there is no output file."""
    by_concurrency: list[ConcurrencyPoint] = field(default_factory=list)
    """On a remote target, what each concurrency gave in this call."""
