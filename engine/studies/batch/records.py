"""The record that a batch writes for each result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenpace.engine.core.run import Run

OWN_FIELDS = ("index", "line", "context", "text", "length", "finished", "message", "duration_seconds", "seed", "job")
ROW_FIELDS = ("row_id", "expected", "turns")
FIELDS = (*OWN_FIELDS, *(name for name in Run.model_fields if name not in (*OWN_FIELDS, "images")), *ROW_FIELDS)


@dataclass(frozen=True)
class BatchRecord:
    """One result of a batch. `run` is None if the row was refused, and `problem` then says why."""

    index: int
    line: int | None
    context: str
    seed: int
    job: str
    """A fingerprint of the target and settings, so that a resumed batch cannot mix two."""
    run: Run | None
    problem: str | None = None
    row_id: Any = None
    expected: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The input row's own columns, apart from its messages."""
    earlier: tuple[tuple[str, Run], ...] = ()
    """The prompt and the run of each earlier turn, if the row has several."""

    @property
    def text(self) -> str:
        return self.run.text if self.run else ""

    @property
    def length(self) -> int:
        return sum(run.completion_tokens for _, run in self._exchanges)

    @property
    def confidence(self) -> float | None:
        return self.run.confidence if self.run else None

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
        warnings = (warning for _, run in self._exchanges for warning in run.warnings)
        return " ".join(dict.fromkeys(filter(None, [self.run.error, *warnings]))) or None

    @property
    def turns(self) -> list[dict[str, str]] | None:
        turns = [{"prompt": asked, "text": run.text, "id": run.id} for asked, run in self._exchanges]
        return turns if self.earlier else None

    @property
    def _exchanges(self) -> list[tuple[str, Run]]:
        return [*self.earlier, *([(self.context, self.run)] if self.run else [])]

    def to_dict(self) -> dict[str, Any]:
        refused: dict[str, Any] = {
            "finish_reason": "error",
            "error": self.problem,
            "completion_tokens": 0,
            "token_ids": [],
        }
        of_run = self.run.model_dump(mode="json") if self.run else refused
        own = {name: getattr(self, name) for name in (*OWN_FIELDS, *ROW_FIELDS)}
        return {name: own.get(name, of_run.get(name)) for name in FIELDS} | {"columns": dict(self.columns)}
