"""How far a batch has come, and how fast."""

from dataclasses import dataclass, field
from pathlib import Path

from tokenpace.engine.analysis.verdict import INCOMPLETE, SUCCESS
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.studies.batch.records import BatchRecord


@dataclass(frozen=True)
class ConcurrencyPoint:
    """What a remote target gave with this many requests under way at once."""

    concurrency: int
    requests: int
    failed: int
    tokens_per_second: float | None
    latency_s: float | None
    """The median time from sending a request, waits included, to its last text."""
    ttft_s: float | None


@dataclass
class BatchResult:
    """The counts cover the whole output. The times cover only what was written since the last start or resume."""

    total: int
    output: Path | None
    seed: int
    done: int = 0
    resumed: int = 0
    """How many results were kept from before a resume."""
    failed: int = 0
    completion_tokens: int = 0
    duration_seconds: float = 0.0
    """The time spent writing `timed_tokens`, without loading and waiting."""
    tokens_per_second: float | None = None
    cancelled: bool = False
    warnings: list[Notice] = field(default_factory=list)
    records: list[BatchRecord] = field(default_factory=list)
    """The results themselves, if there is no output file."""
    by_concurrency: list[ConcurrencyPoint] = field(default_factory=list)
    timed_tokens: int = 0

    @property
    def exit_status(self) -> int:
        return INCOMPLETE if self.failed or self.done < self.total else SUCCESS
