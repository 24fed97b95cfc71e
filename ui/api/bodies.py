"""What callers send, and the engine's requests that it means."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.settings import SEED_LIMIT, Settings
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api.errors import ApiError
from tokenpace.ui.api.fields import Fields

MAX_CHOICES = 64
MAX_MESSAGES = 2048
COMPLETION_MAX_TOKENS = 16
_ANY_OBJECT = {"type": "object"}
_PASSED_ON = {"temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos"}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError("Tokenpace does not support token ids as a prompt; send text")
    return _listed(value)


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


def _parts(value: Any) -> Any:
    if isinstance(value, list):
        for kind in (part.get("type", "text") for part in value if isinstance(part, dict)):
            if kind != "text":
                raise ValueError(f"Tokenpace supports only parts of type 'text', not {kind!r:.40}")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class MessageBody(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart], Field(fail_fast=True), BeforeValidator(_parts, json_schema_input_type=str | list[TextPart])
    ]
    name: str | None = Field(default=None, description="Not shown to the model.")

    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return Message(role=role, content="\n".join(part.text for part in self.content))


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(default=_ANY_OBJECT, alias="schema")
    strict: bool | None = Field(default=None, description="The schema is always enforced.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InputError("`json_schema` and the type json_schema go together.")
        if self.json_schema:
            return self.json_schema.definition
        return _ANY_OBJECT if self.type == "json_object" else None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


Length = Annotated[int, Field(ge=1, le=10_000_000)]
Stops = Annotated[list[Annotated[Text, Field(max_length=1000)]], Field(max_length=64)]
Prompts = Annotated[list[Text], Field(min_length=1, max_length=MAX_CHOICES)]
Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class Body(Fields):
    model: Text = Field(max_length=1000, description="MODEL[@DEVICE[/PRECISION]]; /v1/models lists them.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = Field(default=None, description="Wins over `max_tokens`.")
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
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    prompt_cache_key: Text = Field(default="", max_length=200, description="Prompts are reused within one key.")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_bounds(cls, given: Any) -> Any:
        """Choosing the best n of n changes nothing, and nor does a least length for a reply that cannot end early."""
        if not isinstance(given, dict):
            return given
        length = given.get("max_completion_tokens") or given.get("max_tokens")
        idle = {"best_of": given.get("n"), "min_tokens": length if given.get("ignore_eos") else None}
        return {name: value for name, value in given.items() if name not in idle or value != idle[name]}

    def requests(self, target: str) -> list[Request]:
        """One for each choice, in their order."""
        raise NotImplementedError

    def _samples(self, default_length: int | None, think: bool | None = None, **fields: Any) -> list[Request]:
        settings = Settings(
            **self.model_dump(include=_PASSED_ON),
            max_tokens=self.max_completion_tokens or self.max_tokens or default_length,
            # In the protocol, top-p 0 keeps the likeliest token; in Settings it is off.
            top_p=1e-9 if self.top_p == 0 else self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            think=think,
            stop=tuple(filter(None, self.stop)),
        )
        try:
            settings = settings.replace(json_schema=self.response_format.definition())
        except InputError as error:
            raise ApiError(400, f"`response_format`: {error}", "response_format", "invalid_value") from None
        # A key of its own keeps `cached_tokens` from telling a caller what was typed in the page.
        first = Request(settings=settings, reuse_key=f"api:{self.prompt_cache_key}", **fields)
        seeded = (settings.model_copy(update={"seed": self._seed(sample)}) for sample in range(self.n))
        return [first.model_copy(update={"settings": each}) for each in seeded]

    def _seed(self, sample: int) -> int | None:
        if self.seed is None:
            return None
        if sample == 0:
            return self.seed % SEED_LIMIT
        # Adding the index would give neighbouring seeds the same replies.
        return int.from_bytes(hashlib.sha256(f"{self.seed} {sample}".encode()).digest()[:4]) // 2


class ChatBody(Body):
    messages: list[MessageBody] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    reasoning_effort: Literal["none"] | None = Field(default=None, description="Switches a model's thinking off.")

    def requests(self, target: str) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs", "invalid_value")
        messages = tuple(message.message() for message in self.messages)
        logprobs, think = self.top_logprobs if self.logprobs else None, False if self.reasoning_effort else None
        return self._samples(None, target=target, messages=messages, logprobs=logprobs, think=think)


class CompletionBody(Body):
    prompt: Annotated[Prompts, BeforeValidator(_prompts, json_schema_input_type=str | Prompts)] = Field(
        description="An empty or null prompt samples from the start of a document."
    )
    logprobs: int | None = Field(default=None, ge=0, le=20)

    @model_validator(mode="before")
    @classmethod
    def _null_prompt_is_empty(cls, given: Any) -> Any:
        return {**given, "prompt": ""} if isinstance(given, dict) and given.get("prompt", "") is None else given

    def requests(self, target: str) -> list[Request]:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            message = f"`n` times the number of prompts is {choices}; the limit is {MAX_CHOICES}. Send fewer at once."
            raise ApiError(400, message, "n", "invalid_value")
        fields = {"target": target, "raw": True, "logprobs": self.logprobs}
        return [each for text in self.prompt for each in self._samples(COMPLETION_MAX_TOKENS, prompt=text, **fields)]
