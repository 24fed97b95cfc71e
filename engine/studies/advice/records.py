"""What the advisor is asked, and what it answers. `tokenpace advise --json` prints an Advice."""

from dataclasses import dataclass, field
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from tokenpace.engine.analysis.verdict import INCOMPLETE, NO_VERDICT, SUCCESS, Verdict
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.validation import one_as_tuple, size_in_bytes
from tokenpace.engine.studies.evaluate.records import EvalReport, EvalRequest
from tokenpace.engine.studies.prompts import OwnPrompts
from tokenpace.engine.studies.quality import LocalTarget

DEFAULT_REPEATS = 5
PROMPT_TOKENS, REPLY_TOKENS = 128, 64


class AdviceRequest(OwnPrompts):
    """Asks for the best way to run some models. MODEL@DEVICE or MODEL@DEVICE/PRECISION narrows a model's options."""

    models: tuple[LocalTarget, ...] = Field(max_length=16)
    max_memory: int | None = Field(default=None, gt=0)
    """The limit in bytes, or as text such as 4GB."""
    max_ttft_s: float | None = Field(default=None, gt=0)
    max_kl: float | None = Field(default=None, ge=0)
    repeats: int = Field(default=DEFAULT_REPEATS, ge=2, le=1000)
    fresh: bool = False
    """Whether to ignore cached measurements and measure everything again."""
    pause_s: float = Field(default=0.0, ge=0, le=3600)
    """The pause before each timed step, in seconds."""
    prompt_tokens: int | None = Field(default=None, ge=1, le=500_000)
    """The length of a prompt, which is 128 unless there are prompts of your own."""
    reply_tokens: int = Field(default=REPLY_TOKENS, ge=2, le=100_000)
    users: int = Field(default=1, ge=1, le=256)
    """The number of concurrent users. Options are ranked by the time to a whole reply under this load."""
    threads: tuple[Annotated[int, Field(ge=1, le=1024)], ...] | None = Field(default=None, max_length=16)
    """Thread counts to try beside the backend's own: by default half the cores, all cores, and all threads."""
    every_option: bool = False
    """Measures in full even the options that a first run shows to be far too slow."""
    evaluation: EvalRequest | None = None
    """An evaluation to run on the options that are within the limits. Its verdict becomes the advisor's."""

    _several = field_validator("models", "threads", mode="before")(one_as_tuple)
    _size = field_validator("max_memory", mode="before")(size_in_bytes)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.models:
            raise ValueError("Name at least one model")
        self.check_prompts()
        if self.prompt_tokens and self.has_prompts:
            raise ValueError("Your own prompts have their own lengths. Leave the prompt length out")
        if self.evaluation and self.evaluation.targets != EvalRequest.model_fields["targets"].default:
            raise ValueError("The advisor chooses what to evaluate. Leave the evaluation's targets out")
        return self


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
    """A thread count that is clearly faster than the backend's default. If set, the speeds were measured with it."""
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
    """The three `needs_` fields are estimates for the work that is still to do."""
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
        if not self.complete:
            return INCOMPLETE
        return self.conclusion.exit_status or (self.evaluation.exit_status if self.evaluation else SUCCESS)
