"""Reads the bodies of /v1/chat/completions and /v1/completions, and turns them into the engine's requests."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.schemas import without_unique_items
from tokenpace.engine.core.settings import SEED_LIMIT, Settings
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import MAX_TOOLS
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api.errors import ApiError
from tokenpace.ui.api.fields import Fields, only_types
from tokenpace.ui.api.messages import MAX_MESSAGES, MessageBody, NamedToolChoice, ToolDefinition, Uploads

MAX_CHOICES = 64
COMPLETION_MAX_TOKENS = 16
ANY_OBJECT = {"type": "object"}
_PASSED_ON = {"temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos"}
_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # no open model has these levels
_REPEATS_ALLOWED = Notice("`uniqueItems` cannot be enforced, so an array may hold an item twice.", "repeats_allowed")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Length = Annotated[int, Field(ge=1, le=10_000_000)]
Stops = Annotated[list[Annotated[Text, Field(max_length=1000)]], Field(max_length=64)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1, fail_fast=True)]
Prompts = Annotated[list[Text | TokenIds], Field(min_length=1, max_length=MAX_CHOICES)]
Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _listed(value)


@contextmanager
def refused_as(param: str) -> Iterator[None]:
    """Blames one field of the body for any InputError raised in this block."""
    try:
        yield
    except InputError as error:
        raise ApiError(400, f"`{param}`: {error}", param, "invalid_value") from None


def thinking_at(effort: Effort | None) -> dict[str, Any]:
    """Returns the settings for a reasoning effort."""
    return {"think": False} if effort == "none" else {"reasoning_effort": _EFFORTS.get(effort or "", effort)}


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(default=ANY_OBJECT, alias="schema")
    strict: bool | None = Field(default=None, description="The schema is always enforced.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InputError("`json_schema` and the type json_schema go together.")
        if self.json_schema:
            return self.json_schema.definition
        return ANY_OBJECT if self.type == "json_object" else None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(Fields):
    """The fields that every route which generates text takes."""

    model: Text = Field(max_length=1000, description="MODEL[@DEVICE[/PRECISION]]; /v1/models lists them.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(default=1, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31, description="0 and -1 are off.")
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: Biases = Field(default={}, max_length=1000)
    seed: int | None = None
    stop: Annotated[Stops, BeforeValidator(_listed, json_schema_input_type=str | Stops)] = Field(default=[])
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(default=[], max_length=64)
    ignore_eos: bool = False
    prompt_cache_key: Text = Field(default="", max_length=200, description="Prompts are reused within one key.")

    def requests(self, target: str, uploads: Uploads) -> list[Request]:
        """Returns one request for each choice, in their order."""
        raise NotImplementedError

    def schema_asked(self) -> tuple[str, dict[str, Any] | None]:
        """Returns the name of the field that holds the reply's schema, and the schema."""
        raise NotImplementedError

    def warnings(self) -> list[Notice]:
        _, schema = self.schema_asked()
        return [] if schema == without_unique_items(schema) else [_REPEATS_ALLOWED]

    def _request(self, settings: dict[str, Any], **fields: Any) -> Request:
        is_task = Target.parse(fields["target"]).task is not None  # its own settings replace the protocol's defaults
        sampling = Settings(
            **self.model_dump(include=_PASSED_ON, exclude_unset=is_task),
            # In the protocol, top-p 0 keeps the likeliest token; in Settings it is off.
            top_p=1e-9 if self.top_p == 0 else self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            stop=tuple(filter(None, self.stop)),
            stop_tokens=tuple((token,) for token in self.stop_token_ids),
            seed=None if self.seed is None else self.seed % SEED_LIMIT,
            **settings,
        )
        param, schema = self.schema_asked()
        with refused_as(param):
            sampling = sampling.replace(json_schema=without_unique_items(schema))
        # A key of its own keeps `cached_tokens` from telling a caller what was typed in the page.
        return Request(settings=sampling, reuse_key=f"api:{self.prompt_cache_key}", **fields)


class ChoicesBody(Body):
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = Field(default=None, description="Wins over `max_tokens`.")
    response_format: ResponseFormat = ResponseFormat(type="text")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_bounds(cls, given: Any) -> Any:
        """Drops fields that change nothing: the best n of n, or a least length for a reply that cannot end early."""
        if not isinstance(given, dict):
            return given
        length = given.get("max_completion_tokens") or given.get("max_tokens")
        idle = {"best_of": given.get("n"), "min_tokens": length if given.get("ignore_eos") else None}
        return {name: value for name, value in given.items() if name not in idle or value != idle[name]}

    def schema_asked(self) -> tuple[str, dict[str, Any] | None]:
        with refused_as("response_format"):
            return "response_format", self.response_format.definition()

    def _samples(self, first: Request) -> list[Request]:
        seeded = (first.settings.model_copy(update={"seed": self._seed(sample)}) for sample in range(1, self.n))
        return [first, *(first.model_copy(update={"settings": each}) for each in seeded)]

    def _seed(self, sample: int) -> int | None:
        if self.seed is None:
            return None
        # Adding the index would give neighbouring seeds the same replies.
        return int.from_bytes(hashlib.sha256(f"{self.seed} {sample}".encode()).digest()[:4]) // 2


class ChatBody(ChoicesBody):
    messages: list[MessageBody] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    tools: list[Annotated[ToolDefinition, only_types("tools", "function")]] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = Field(default=None, description="`none` switches a model's thinking off.")
    thinking_token_budget: int | None = Field(default=None, ge=0, le=10_000_000)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = Field(default=None, description="The opposite of `continue_final_message`.")
    chat_template_kwargs: dict[str, Any] = Field(default={}, max_length=64)

    def requests(self, target: str, uploads: Uploads) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs", "invalid_value")
        if self.add_generation_prompt == self.continue_final_message:
            message = "`add_generation_prompt` must be the opposite of `continue_final_message`. Leave it out."
            raise ApiError(400, message, "add_generation_prompt", "invalid_value")
        with refused_as("messages"):
            uploads.check_counts(message.content for message in self.messages)
            messages = tuple(message.message(uploads) for message in self.messages)
        with refused_as("tools"):
            tools = tuple(tool.function.tool() for tool in self.tools)
        choice = self.tool_choice
        forced = None if isinstance(choice, str) else choice.function.name
        if choice not in ("none", "auto") and not any(forced in (None, tool.name) for tool in tools):
            raise ApiError(400, "`tool_choice` asks for a tool that is not in `tools`.", "tool_choice", "invalid_value")
        settings = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "thinking_tokens": self.thinking_token_budget,
            **thinking_at(self.reasoning_effort),
        }
        request = self._request(
            settings,
            target=target,
            messages=messages,
            logprobs=self.top_logprobs if self.logprobs else None,
            tools=tools,
            tool_choice="required" if forced else choice,
            forced_tool=forced,
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            template_arguments=self.chat_template_kwargs,
        )
        return self._samples(request)


class CompletionBody(ChoicesBody):
    prompt: Annotated[Prompts, BeforeValidator(_prompts, json_schema_input_type=str | TokenIds | Prompts)] = Field(
        description="Text or token ids. An empty or null prompt samples from the start of a document."
    )
    max_tokens: Annotated[int, Field(ge=0, le=10_000_000)] | None = Field(default=None, description="0 needs `echo`.")
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: bool = False

    @model_validator(mode="before")
    @classmethod
    def _null_prompt_is_empty(cls, given: Any) -> Any:
        return {**given, "prompt": ""} if isinstance(given, dict) and given.get("prompt", "") is None else given

    def requests(self, target: str, uploads: Uploads) -> list[Request]:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            message = f"`n` times the number of prompts is {choices}; the limit is {MAX_CHOICES}. Send fewer at once."
            raise ApiError(400, message, "n", "invalid_value")
        length = self.max_completion_tokens or self.max_tokens
        if length == 0 and not self.echo:
            raise ApiError(400, "`max_tokens` can be 0 only with `echo`.", "max_tokens", "invalid_value")
        scoring = "only" if length == 0 else self.echo and self.logprobs is not None and "and reply"
        fields = {"target": target, "raw": True, "logprobs": self.logprobs, "score_prompt": scoring}
        if Target.parse(target).task is None:
            length = length or COMPLETION_MAX_TOKENS
        else:  # a task takes the text as its input, and has its own prompt and length
            fields["raw"] = False
        given = (
            {"prompt": each} if isinstance(each, str) else {"prompt": "", "prompt_ids": each} for each in self.prompt
        )
        firsts = (self._request({"max_tokens": length or None}, **each, **fields) for each in given)
        return [request for first in firsts for request in self._samples(first)]
