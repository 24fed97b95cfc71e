"""What a quality measurement asks for, and what it finds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from tokenpace.engine.batch.items import Prompts
from tokenpace.engine.request import Message, TargetText
from tokenpace.engine.target import Target
from tokenpace.engine.validation import Text, Validated

DEFAULT_REPLY_TOKENS = 128
Interval = tuple[float, float]


def _local(text: str) -> str:
    Target.parse_local(text)
    return text


LocalTarget = Annotated[TargetText, AfterValidator(_local)]


class QualityRequest(Validated):
    """With no prompts, file or conversation, the built-in texts are scored."""

    target: LocalTarget
    reference: LocalTarget | None = None
    """By default, the same model at the highest precision that fits."""
    prompts: Prompts | None = None
    file: Path | None = None
    column: Text | None = None
    conversation: tuple[Message, ...] | None = None
    raw: bool = False
    system: Text | None = None
    template: Text | None = None
    tokenizer: Text | None = None
    owner: Text | None = None
    max_tokens: int = Field(default=DEFAULT_REPLY_TOKENS, ge=1, le=100_000)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = sum(source is not None for source in (self.prompts, self.file, self.conversation))
        if given > 1:
            raise ValueError("Give only one of prompts, a file and a conversation")
        if (self.system or self.template) and (self.raw or not given):
            raise ValueError("A system prompt or a template needs prompts of your own, and no raw mode")
        return self


@dataclass(frozen=True)
class WorstToken:
    kl: float
    source: str
    context: str
    """The text just before it."""
    reference_token: str
    target_token: str
    """Each side's likeliest token."""
    reference_probabilities: tuple[float, float]
    target_probabilities: tuple[float, float]
    """What that side gives the reference's token and the target's."""


@dataclass(frozen=True)
class QualityReport:
    target: str
    reference: str
    tokens: int
    texts: int
    kl_mean: float
    kl_p99: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    ci95: dict[str, Interval | None]
    """For each figure above but the percentile; None when there is too little text to tell."""
    worst_tokens: list[WorstToken]
    warnings: list[str]
