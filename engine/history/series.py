"""Groups runs into series (same target, machine, session and so on), and fingerprints the work that each did."""

import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple

from tokenpace.engine.core.policy import BATCH
from tokenpace.engine.core.run import Run

WARM = "warm"
# Each changes a run's figures for a reason other than its target.
_MARKS: dict[str, Callable[[Run], object]] = {
    "cold": lambda run: run.cold,
    "contended": lambda run: run.contended,
    "cached": lambda run: run.cached_tokens,
    "speculative": lambda run: run.speculation and run.speculation.guessed,
    "remote": lambda run: run.remote,
    "estimated": lambda run: run.counts_estimated,
    "branch": lambda run: run.forced_tokens,
    "no-kv-cache": lambda run: not run.settings.kv_cache,
    "cancelled": lambda run: run.finish_reason == "cancelled",
    "failed": lambda run: run.finish_reason == "error",
}
CONDITIONS = (WARM, *_MARKS)


class RunSeries(NamedTuple):
    """The circumstances that many runs share, kept in a small table that filters read. An unknown value is empty."""

    id: int
    target: str
    revision: str
    machine: str
    hardware: str
    session: str
    kind: str
    workload: str
    versions: str
    """The libraries' versions, as JSON."""
    condition: str

    @property
    def is_batch(self) -> bool:
        """Whether the series' runs are rows of a batch, or were concurrent requests to a remote server."""
        return self.kind == BATCH.kind or {"contended", "remote"} <= set(marks_in(self.condition))


def marks_in(condition: str) -> list[str]:
    return [] if condition == WARM else condition.split(", ")


def condition_of(run: Run) -> str:
    marks = [mark for mark, applies in _MARKS.items() if applies(run)]
    if isinstance(threads := run.runtime.details.get("threads_asked"), int):
        marks.append(f"threads={threads}")
    return ", ".join(marks) or WARM


def series_of(run: Run) -> RunSeries:
    machine, versions = (run.machine.get("id"), run.machine.get("cpu")), json.dumps(run.versions, sort_keys=True)
    facts = (run.target, run.revision, *machine, run.session, run.kind, run.workload, versions, condition_of(run))
    texts = [str(fact or "").replace("\0", "") for fact in facts]  # PostgreSQL's text cannot hold a NUL
    return RunSeries(_fingerprint(texts), *texts)


def work_of(run: Run) -> int:
    """Fingerprints a run's prompt, settings and threads. A workload's prompt counts only by name and length."""
    prompt = [run.workload, run.prompt_tokens] if run.workload else run.prompt
    settings = run.settings.model_dump(mode="json", exclude_defaults=True, exclude={"seed", "speculate"})
    return _fingerprint([prompt, settings, run.runtime.threads])


def _fingerprint(value: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:8], signed=True)
