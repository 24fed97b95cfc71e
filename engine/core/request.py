"""What a caller asks for."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.core.validation import Text, Validated

MAX_PROMPT_CHARACTERS = 4_000_000


def _well_formed(value: Any) -> Any:
    if isinstance(value, str):
        Target.parse(value)
    return str(value) if isinstance(value, Target) else value


TargetText = Annotated[str, BeforeValidator(_well_formed)]


class Message(Validated):
    role: Literal["system", "user", "assistant"]
    content: Text


class Request(Validated):
    """One prompt or one conversation for one target. An empty raw prompt samples unconditionally."""

    target: TargetText = DEFAULT_MODEL
    prompt: Text | None = None
    messages: tuple[Message, ...] = ()
    system: Text | None = None
    raw: bool = False
    template: Text | None = None
    tokenizer: Text | None = None
    settings: Settings = Field(default_factory=Settings)
    threads: int | None = Field(default=None, ge=1, le=1024)
    """On the CPU. None is the backend's own choice."""
    reuse_key: Text | None = ""
    """A prompt's start is reused only among requests with the same key; None reuses nothing."""
    logprobs: int | None = Field(default=None, ge=0, le=20)
    """Asks for each token's probability, with this many alternatives."""
    workload: Text | None = Field(default=None, max_length=200)
    """A name under which the history groups runs of the same work."""
    owner: Text | None = Field(default=None, max_length=64)
    """The visitor of a public server to whom the run belongs."""
    think: bool | None = None
    """Sets the chat template's thinking switch. None leaves it as the model has it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("Give either a prompt or messages")
        if self.raw and (self.system or self.template):
            raise ValueError("Raw mode sends the text as it is: leave out the system prompt and the template")
        if self.raw and self.think is not None:
            raise ValueError("Raw mode has no template, and so no thinking switch. Leave one of them out")
        if self.system and self.messages and self.messages[0].role == "system":
            raise ValueError("There are two system prompts: keep the one in the messages or the separate one")
        if self.prompt is not None and not self.prompt.strip() and not self.raw:
            raise ValueError("The prompt is empty. Type one, or use raw mode to sample from no prompt")
        size = sum(len(message.content) for message in self.conversation())
        if size > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"The prompt has {size:,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}")
        return self

    def conversation(self) -> list[Message]:
        system = [Message(role="system", content=self.system)] if self.system else []
        turns = self.messages if self.prompt is None else [Message(role="user", content=self.prompt)]
        return [*system, *turns]
