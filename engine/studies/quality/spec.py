"""What a quality measurement asks for."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from tokenpace.engine.core.request import Message, TargetText
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.datasets.items import Prompts

DEFAULT_REPLY_TOKENS = 128


def _local(text: str) -> str:
    Target.parse_local(text)
    return text


LocalTarget = Annotated[TargetText, AfterValidator(_local)]


class QualityRequest(Validated):
    """Asks how far a target drifts. With no prompts, file or conversation, the built-in texts are scored."""

    target: LocalTarget
    reference: LocalTarget | None = None
    """The target to measure against, by default the same model at the highest precision that fits."""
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
