"""What a caller asks for."""

import operator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenpace.engine.core.images import MAX_IMAGES, Image
from tokenpace.engine.core.settings import Settings, TokenId
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.core.tools import MAX_TOOLS, Tool, ToolCall
from tokenpace.engine.core.validation import Text, Validated

MAX_PROMPT_CHARACTERS = 4_000_000


def _well_formed(value: Any) -> Any:
    if isinstance(value, str):
        Target.parse(value)
    return str(value) if isinstance(value, Target) else value


TargetText = Annotated[str, BeforeValidator(_well_formed)]


class Message(Validated):
    """The fields after `content` are left out of its JSON unless they are set, so that stored keys stay the same."""

    role: Literal["system", "user", "assistant", "tool"]
    content: Text
    reasoning: Text = Field(default="", exclude_if=operator.not_)
    """An assistant's thoughts before it."""
    tool_calls: tuple[ToolCall, ...] = Field(default=(), max_length=MAX_TOOLS, exclude_if=operator.not_)
    tool_call_id: Text | None = Field(default=None, max_length=200, exclude_if=operator.not_)
    """The call that a tool's message answers."""
    images: tuple[Image, ...] = Field(default=(), max_length=MAX_IMAGES, exclude_if=operator.not_)
    """They stand before the text."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if (self.reasoning or self.tool_calls) and self.role != "assistant":
            raise ValueError("Only the assistant's messages have reasoning or tool calls")
        if self.tool_call_id and self.role != "tool":
            raise ValueError("Only a tool's message answers a tool call")
        if self.images and self.role not in ("user", "tool"):
            raise ValueError("Only the user's messages and a tool's results have pictures")
        return self

    def openai_content(self) -> str | list[dict[str, Any]]:
        pictures = [{"type": "image_url", "image_url": {"url": image.data_url()}} for image in self.images]
        return [*pictures, {"type": "text", "text": self.content}] if pictures else self.content

    @property
    def characters(self) -> int:
        return len(self.content) + len(self.reasoning) + sum(len(c.name + c.arguments) for c in self.tool_calls)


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
    tools: tuple[Tool, ...] = Field(default=(), max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: Text | None = None
    """The name of the one tool that must be called."""
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    """The reply goes on from the last message, which is the assistant's."""
    template_arguments: dict[str, Any] = Field(default_factory=dict)
    """Further variables for the chat template."""
    prompt_ids: tuple[TokenId, ...] = Field(default=(), max_length=MAX_PROMPT_CHARACTERS)
    """In place of a raw prompt, which is then empty: the very tokens to read."""
    score_prompt: Literal[False, "and reply", "only"] = False
    """Asks for the probability of each of the prompt's tokens, with `logprobs` alternatives."""
    images: tuple[Image, ...] = Field(default=(), max_length=MAX_IMAGES, exclude_if=operator.not_)
    """Those of the `prompt`. Messages hold their own."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("Give either a prompt or messages")
        if self.raw and (self.system or self.template):
            raise ValueError("Raw mode sends the text as it is: leave out the system prompt and the template")
        if self.system and self.messages and self.messages[0].role == "system":
            raise ValueError("There are two system prompts: keep the one in the messages or the separate one")
        if self.prompt is not None and not self.prompt.strip() and not self.raw and not self.images:
            raise ValueError("The prompt is empty. Type one, or use raw mode to sample from no prompt")
        self._check_tools()
        self._check_raw()
        self._check_images()
        if self.continue_final_message and self.conversation()[-1].role != "assistant":
            raise ValueError("Only a last message of the assistant's can be continued")
        size = sum(message.characters for message in self.conversation())
        if size > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"The prompt has {size:,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}")
        return self

    def _check_tools(self) -> None:
        names = [tool.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("Two tools have the same name. Rename one")
        if self.must_call and (not names or self.forced_tool not in (None, *names) or self.tool_choice == "none"):
            raise ValueError("A tool that must be called has to be among the tools")
        if self.must_call and (self.continue_final_message or self.settings.ignore_eos):
            raise ValueError("A call that is forced is the whole reply: it continues nothing, and ends with its JSON")

    def _check_raw(self) -> None:
        settings = self.settings
        thinks = (settings.think, settings.reasoning_effort, settings.thinking_tokens) != (None, None, None)
        if self.raw and (thinks or self.tools or self.template_arguments or self.continue_final_message):
            raise ValueError("Thinking, tools and a template's options need the chat template. Leave raw mode out")
        if self.prompt_ids and not (self.raw and self.prompt == ""):
            raise ValueError("Token ids take the place of a raw prompt. Set raw, and leave the prompt empty")
        if reserved := sorted(self.template_arguments.keys() & {"messages", "tools", "add_generation_prompt"}):
            raise ValueError(f"The template's {reserved[0]} cannot be set as one of its arguments")

    def _check_images(self) -> None:
        if self.images and self.messages:
            raise ValueError("With messages, a picture belongs in the message that it goes with")
        if self.raw and self.all_images:
            raise ValueError("Pictures need the chat template. Leave raw mode out")
        if self.score_prompt and self.all_images:
            raise ValueError("A picture's tokens have no probabilities, so a prompt with one cannot be scored")
        if (count := len(self.all_images)) > MAX_IMAGES:
            raise ValueError(f"The conversation has {count} pictures; the limit is {MAX_IMAGES}. Start a new one")

    @property
    def all_images(self) -> list[Image]:
        """In the order of the conversation."""
        return [*self.images, *(image for message in self.messages for image in message.images)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.forced_tool is not None

    def conversation(self) -> list[Message]:
        system = [Message(role="system", content=self.system)] if self.system else []
        turns = (
            self.messages if self.prompt is None else [Message(role="user", content=self.prompt, images=self.images)]
        )
        return [*system, *turns]
