"""One line of a batch's output."""

from dataclasses import dataclass
from typing import Any

from tokenpace.engine.core.run import Run

OWN_FIELDS = ("index", "line", "context", "text", "length", "finished", "message", "duration_seconds", "seed", "job")
FIELDS = (*OWN_FIELDS, *(name for name in Run.model_fields if name not in OWN_FIELDS))


@dataclass(frozen=True)
class BatchRecord:
    index: int
    line: int | None
    context: str
    seed: int
    job: str
    """A fingerprint of the target and settings, so that a resumed batch cannot mix two."""
    run: Run | None
    problem: str | None = None

    @property
    def text(self) -> str:
        return self.run.text if self.run else ""

    @property
    def length(self) -> int:
        return self.run.completion_tokens if self.run else 0

    @property
    def finished(self) -> bool:
        return self.run is not None and self.run.finish_reason in ("eos", "stop")

    @property
    def failed(self) -> bool:
        return self.run is None or self.run.finish_reason == "error"

    @property
    def duration_seconds(self) -> float | None:
        return self.run.total_s if self.run else None

    @property
    def message(self) -> str | None:
        if self.run is None:
            return f"Line {self.line}: {self.problem}" if self.line else self.problem
        return " ".join(filter(None, [self.run.error, *self.run.warnings])) or None

    def to_dict(self) -> dict[str, Any]:
        refused: dict[str, Any] = {
            "finish_reason": "error",
            "error": self.problem,
            "completion_tokens": 0,
            "token_ids": [],
        }
        of_run = self.run.model_dump(mode="json") if self.run else refused
        return {name: getattr(self, name) if name in OWN_FIELDS else of_run.get(name) for name in FIELDS}
