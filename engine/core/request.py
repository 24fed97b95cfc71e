"""A request for one reply, and the messages in it."""

import json
import operator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenpace.engine.core.attachments import MAX_FILES, Attachment
from tokenpace.engine.core.images import IMAGE_LIMITS, Image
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
    """One turn of a conversation. Unset fields after `content` stay out of its JSON, so stored keys never change."""

    role: Literal["system", "user", "assistant", "tool"]
    content: Text
    reasoning: Text = Field(default="", exclude_if=operator.not_)
    """What the assistant thought before it answered."""
    tool_calls: tuple[ToolCall, ...] = Field(default=(), max_length=MAX_TOOLS, exclude_if=operator.not_)
    tool_call_id: Text | None = Field(default=None, max_length=200, exclude_if=operator.not_)
    """The call that a tool's message answers."""
    images: tuple[Image, ...] = Field(default=(), max_length=IMAGE_LIMITS.pictures, exclude_if=operator.not_)
    """The pictures, which the model sees before the text."""
    files: tuple[Attachment, ...] = Field(default=(), max_length=MAX_FILES, exclude_if=operator.not_)
    """The attached files, whose text the model reads before the message's own."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if (self.reasoning or self.tool_calls) and self.role != "assistant":
            raise ValueError("Only the assistant's messages have reasoning or tool calls")
        if self.tool_call_id and self.role != "tool":
            raise ValueError("Only a tool's message answers a tool call")
        if (self.images or self.files) and self.role not in ("user", "tool"):
            raise ValueError("Only the user's messages and a tool's results have pictures or files")
        return self

    def with_files_as_text(self) -> Self:
        """Returns the message as a model reads it, with its files written into its content."""
        if not self.files:
            return self
        content = "\n\n".join(filter(None, [*(file.for_prompt() for file in self.files), self.content]))
        return self.model_copy(update={"content": content, "files": ()})

    def openai_content(self) -> str | list[dict[str, Any]]:
        pictures = [{"type": "image_url", "image_url": {"url": image.data_url()}} for image in self.images]
        text = self.with_files_as_text().content
        return [*pictures, {"type": "text", "text": text}] if pictures else text

    @property
    def characters(self) -> int:
        calls = sum(len(call.name + call.arguments) for call in self.tool_calls)
        return len(self.content) + len(self.reasoning) + calls + sum(len(file.for_prompt()) for file in self.files)


class Request(Validated):
    """One prompt or one conversation for one target. An empty raw prompt samples unconditionally."""

    target: TargetText = DEFAULT_MODEL
    """What runs it: `MODEL[@DEVICE[/PRECISION]]`, `MODEL@ENDPOINT` or `task:NAME`."""
    prompt: Text | None = None
    """One message from the user. Give this or `messages`."""
    messages: tuple[Message, ...] = ()
    """A conversation, as `Message`s."""
    system: Text | None = None
    """The system prompt."""
    raw: bool = False
    """The model continues the text as it is, with no chat template."""
    template: Text | None = None
    """A chat template to use instead of the model's: a preset's name, or Jinja."""
    tokenizer: Text | None = None
    """The tokenizer comes from this model, for an export that has none."""
    settings: Settings = Field(default_factory=Settings)
    """How the reply is sampled and when it ends."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """The number of CPU threads. It is refused on other devices, and the requests of one batch must agree."""
    reuse_key: Text | None = ""
    """The prefix cache serves only requests with the same key. `None` reuses nothing."""
    likely_replies: tuple[Text, ...] = Field(default=(), exclude=True)
    """Texts that the reply may resemble, such as a task's examples. Speculative decoding copies from them."""
    logprobs: int | None = Field(default=None, ge=0, le=20)
    """Each `Delta` then has `choices`: every token's probability, with this many alternatives."""
    workload: Text | None = Field(default=None, max_length=200)
    """History groups runs of the same work under this name."""
    owner: Text | None = Field(default=None, max_length=64)
    """The visitor of a public server to whom the run belongs."""
    tools: tuple[Tool, ...] = Field(default=(), max_length=MAX_TOOLS)
    """The `Tool`s that the model may ask to have called."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    """Whether the model may, must not or must call a tool."""
    forced_tool: Text | None = None
    """The name of the one tool that must be called."""
    parallel_tool_calls: bool = True
    """Whether one reply may make several calls."""
    continue_final_message: bool = False
    """The reply goes on from the last message, which is the assistant's."""
    template_arguments: dict[str, Any] = Field(default_factory=dict)
    """Further variables for the chat template."""
    prompt_ids: tuple[TokenId, ...] = Field(default=(), max_length=MAX_PROMPT_CHARACTERS)
    """The model reads exactly these token ids. The request must be raw, with an empty prompt."""
    score_prompt: Literal[False, "and reply", "only"] = False
    """The first `Delta` then has `prompt_choices`: the probability of each of the prompt's tokens."""
    images: tuple[Image, ...] = Field(default=(), max_length=IMAGE_LIMITS.pictures, exclude_if=operator.not_)
    """The pictures that go with `prompt`. Messages hold their own."""
    files: tuple[Attachment, ...] = Field(default=(), max_length=MAX_FILES, exclude_if=operator.not_)
    """The files that go with `prompt`, such as `Attachment.from_path("report.pdf")`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("Give either a prompt or messages")
        if self.raw and (self.system or self.template):
            raise ValueError("Raw mode sends the text as it is: leave out the system prompt and the template")
        if self.system and self.messages and self.messages[0].role == "system":
            raise ValueError("There are two system prompts: keep the one in the messages or the separate one")
        if self.prompt is not None and not self.prompt.strip() and not (self.raw or self.images or self.files):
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
        if (self.images or self.files) and self.messages:
            raise ValueError("With messages, a picture or a file belongs in the message that it goes with")
        if self.raw and self.all_images:
            raise ValueError("Pictures need the chat template. Leave raw mode out")
        if self.score_prompt and self.all_images:
            raise ValueError("A picture's tokens have no probabilities, so a prompt with one cannot be scored")
        IMAGE_LIMITS.check_count(len(self.all_images))

    @property
    def all_images(self) -> list[Image]:
        """Every picture of the request, in the order of the conversation."""
        return [*self.images, *(image for message in self.messages for image in message.images)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.forced_tool is not None

    def turns(self) -> list[Message]:
        """Returns the messages, or the prompt as one, each with its files still apart from its text."""
        if self.prompt is None:
            return list(self.messages)
        return [Message(role="user", content=self.prompt, images=self.images, files=self.files)]

    def conversation(self) -> list[Message]:
        """Returns what the model reads: the system prompt, then the turns with their files as text."""
        system = [Message(role="system", content=self.system)] if self.system else []
        return [*system, *(turn.with_files_as_text() for turn in self.turns())]


@dataclass(frozen=True)
class PromptSize:
    """How many tokens a request's prompt has, and how many the model's context holds, if that is known."""

    CHARACTERS_PER_TOKEN: ClassVar[int] = 4
    PICTURE_TOKENS: ClassVar[int] = 1_000

    tokens: int
    context_length: int | None
    estimated: bool
    """The count is a guess, because the tokenizer is not on this machine or the prompt has pictures."""

    @classmethod
    def guess(cls, request: Request, context_length: int | None = None) -> Self:
        characters = sum(message.characters for message in request.conversation())
        characters += sum(len(json.dumps(tool.as_function())) for tool in request.tools)
        tokens = -(-characters // cls.CHARACTERS_PER_TOKEN) + len(request.prompt_ids)
        return cls(tokens + len(request.all_images) * cls.PICTURE_TOKENS, context_length, True)
