"""What the advisor answers. `tokenpace advise --json` prints an Advice."""

from dataclasses import dataclass, field

from tokenpace.engine.analysis.verdict import INCOMPLETE, NO_VERDICT, REQUIREMENT_MISSED, SUCCESS, Verdict
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.studies.evaluate.results import EvalReport


@dataclass(frozen=True)
class AdviceCandidate:
    """One way to run one model, with what has been measured of it."""

    target: str
    reference: str | None = None
    todo: list[str] = field(default_factory=list)
    reused: bool = False
    decode_tps: float | None = None
    decode_ci95: Interval | None = None
    ttft_s: float | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    kl_mean: float | None = None
    kl_ci95: Interval | None = None
    top1_agreement: float | None = None
    unbeaten: bool = False
    """Whether it is Pareto-optimal among its model's candidates, in speed, drift and memory."""
    excluded_by: dict[str, str] = field(default_factory=dict)
    """The reasons that rule it out, under the keys memory, ttft, kl, speed and error."""
    warnings: list[Notice] = field(default_factory=list)
    reply_s: float | None = None
    reply_ci95: Interval | None = None
    threads: int | None = None
    """A thread count that is clearly faster than the backend's own. The speeds are then those with it."""
    accuracy: float | None = None

    @property
    def measured(self) -> bool:
        return self.decode_tps is not None and self.kl_mean is not None


@dataclass(frozen=True)
class Advice:
    recommended: str | None
    reason: str
    """The conclusion as one text."""
    candidates: list[AdviceCandidate]
    unavailable: list[str]
    """The devices and precisions that this machine lacks, each with the reason."""
    needs_s: float | None
    needs_disk_bytes: int | None
    needs_download_bytes: int | None
    """These three are estimates for the work that is still to do."""
    warnings: list[Notice]
    script: str | None = None
    """A program that runs the recommended target without Tokenpace."""
    best_of_each: dict[str, str] = field(default_factory=dict)
    """Each model's best option within the limits."""
    evaluation: EvalReport | None = None
    automatic: dict[str, str] = field(default_factory=dict)
    """The option that `auto` takes from here on, for each model."""
    conclusion: Verdict = NO_VERDICT

    def __post_init__(self) -> None:
        object.__setattr__(self, "conclusion", self.conclusion.or_stored(self.reason))

    @property
    def complete(self) -> bool:
        waiting = any(candidate.todo for candidate in self.candidates)
        return not waiting and (self.evaluation is None or self.evaluation.complete)

    @property
    def exit_status(self) -> int:
        if not self.complete or self.conclusion.outcome == "incomplete":
            return INCOMPLETE
        missed = self.conclusion.outcome == "reject" or (self.evaluation and self.evaluation.missed)
        return REQUIREMENT_MISSED if missed else SUCCESS
