"""What the advisor is asked."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from tokenpace.engine.core.validation import Text, Validated, one_as_tuple, size_in_bytes
from tokenpace.engine.datasets.items import Prompts
from tokenpace.engine.studies.bench.spec import check_own_prompts
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.quality.spec import LocalTarget

DEFAULT_REPEATS = 5
PROMPT_TOKENS, REPLY_TOKENS = 128, 64


class AdviceRequest(Validated):
    """Asks for the best way to run some models. MODEL@DEVICE or MODEL@DEVICE/PRECISION narrows a model's options."""

    models: tuple[LocalTarget, ...] = Field(max_length=16)
    prompts: Prompts | None = None
    file: Path | None = None
    column: Text | None = None
    raw: bool = False
    max_memory: int | None = Field(default=None, gt=0)
    """The limit in bytes, or as text such as 4GB."""
    max_ttft_s: float | None = Field(default=None, gt=0)
    max_kl: float | None = Field(default=None, ge=0)
    repeats: int = Field(default=DEFAULT_REPEATS, ge=2, le=1000)
    fresh: bool = False
    """Measures again what is already known."""
    pause_s: float = Field(default=0.0, ge=0, le=3600)
    """The rest before each timed step, in seconds."""
    prompt_tokens: int | None = Field(default=None, ge=1, le=500_000)
    """The length of a prompt, which is 128 unless there are prompts of your own."""
    reply_tokens: int = Field(default=REPLY_TOKENS, ge=2, le=100_000)
    users: int = Field(default=1, ge=1, le=256)
    """Options are ranked by the wait for a whole reply, with these lengths and so many asking at once."""
    threads: tuple[Annotated[int, Field(ge=1, le=1024)], ...] | None = Field(default=None, max_length=16)
    """Thread counts to try beside the backend's own: by default half the cores, all cores, and all threads."""
    every_option: bool = False
    """Measures in full even the options that a first run shows to be far too slow."""
    evaluation: EvalRequest | None = None
    """The cases on which the options within the limits are tried. Their verdict then is the advisor's."""

    _several = field_validator("models", "threads", mode="before")(one_as_tuple)
    _size = field_validator("max_memory", mode="before")(size_in_bytes)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.models:
            raise ValueError("Name at least one model")
        check_own_prompts(self.prompts, self.file, self.raw)
        if self.prompt_tokens and (self.prompts is not None or self.file is not None):
            raise ValueError("Your own prompts have their own lengths. Leave the prompt length out")
        if self.evaluation and self.evaluation.targets != EvalRequest.model_fields["targets"].default:
            raise ValueError("The advisor chooses what to evaluate. Leave the evaluation's targets out")
        return self
