"""How a reply is sampled and when it ends."""

import json
import re
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.schemas import read_schema
from tokenpace.engine.core.validation import Text, Validated, one_as_tuple

DEFAULT_MAX_TOKENS = 512
DEFAULT_THINKING_TOKENS = 4096
SEED_LIMIT = 2**63
ENDS_WITH_ITS_JSON = "With a JSON schema, the reply ends where its JSON does. Leave out stops and end tokens"
_SPECIAL_TOKEN = re.compile(r"<\S+>")

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 0.0, "min_p": 0.0, "repetition_penalty": 1.0}
SAMPLING_FIELDS = tuple(_NEUTRAL)

TokenId = Annotated[int, Field(ge=0)]
StopText = Annotated[Text, Field(min_length=1, max_length=1000)]
StopTokens = Annotated[tuple[TokenId, ...], Field(min_length=1, max_length=100)]


class Settings(Validated):
    """A sampling value left as None is the model's own, from its generation_config.json."""

    max_tokens: int | None = Field(default=None, ge=1, le=10_000_000)
    """The longest reply, in tokens. The model's context can end a reply sooner."""
    temperature: float | None = Field(default=None, ge=0, le=100)
    """How random sampling is. 0 always takes the likeliest token."""
    top_k: int | None = Field(default=None, ge=0)
    """Only this many of the likeliest tokens are kept. 0 is off."""
    top_p: float | None = Field(default=None, ge=0, le=1)
    """Only the likeliest tokens that add up to this probability are kept. 0 is off."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    """Tokens under this share of the likeliest one's probability are dropped. 0 is off."""
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    """Above 1, tokens already in the prompt or the reply become less likely."""
    seed: int | None = Field(default=None, ge=0, lt=SEED_LIMIT)
    """Makes the reply repeatable. By default it is random, and recorded in the run."""
    stop: Annotated[tuple[StopText, ...], BeforeValidator(one_as_tuple)] = Field(default=(), max_length=100)
    """The reply ends before any of these texts, each of up to 1,000 characters."""
    stop_tokens: tuple[StopTokens, ...] = Field(default=(), max_length=100)
    """The reply ends before any of these token ids, or sequences of up to 100 ids."""
    eos_token: TokenId | None = None
    """This token id replaces the model's own end tokens."""
    ignore_eos: bool = False
    """The reply has exactly `max_tokens` tokens, unless a stop that you set matches."""
    kv_cache: bool = True
    """If false, every step reads the whole sequence again."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """This is subtracted once from the logit of each token that the reply has used."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """This is subtracted from a token's logit for each time that the reply has used it."""
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(default=None, max_length=1000)
    """Maps token ids to a number from -100 to 100 that is added to their logits."""
    json_schema: dict[str, Any] | None = None
    """The model can write only JSON that is valid under this schema."""
    draft: Text | None = Field(default=None, min_length=1)
    """A smaller target with the same tokenizer proposes tokens. Naming one turns speculative decoding on."""
    speculate: bool | None = None
    """Turns speculative decoding on or off. By default it is on in chat, `generate` and the API, and off in studies."""
    think: bool | None = None
    """Whether the model thinks before it answers. By default that is left to the model."""
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    """How long a model that has such levels thinks."""
    thinking_tokens: int | None = Field(default=None, ge=0, le=10_000_000)
    """The model's thought is ended after this many tokens. They count towards `max_tokens`."""

    @field_validator("stop_tokens", mode="before")
    @classmethod
    def _lone_ids_are_sequences(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        return [(item,) if isinstance(item, int) else item for item in value]

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bias_from_json(cls, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise ValueError('Write token ids and their bias as JSON, such as {"13": -5}') from None

    @field_validator("json_schema", mode="before")
    @classmethod
    def _enforceable(cls, value: Any) -> Any:
        return None if value is None else read_schema(value)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        # A stop such as <|im_end|> may be the model's own end token, which cannot be checked without the model.
        stops = [stop for stop in self.stop if not _SPECIAL_TOKEN.fullmatch(stop)]
        ends_otherwise = stops or self.stop_tokens or self.ignore_eos or self.eos_token is not None
        if self.json_schema is not None and ends_otherwise:
            raise ValueError(ENDS_WITH_ITS_JSON)
        return self

    def replace(self, **changes: Any) -> "Settings":
        return Settings(**{**self.model_dump(), **changes})

    def resolve(self, generation_config: Mapping[str, Any]) -> "Settings":
        """Returns these settings with every default filled in, so that a run records what it really used."""
        own = {name: value for name in _NEUTRAL if (value := generation_config.get(name)) is not None}
        # Asking for top-k, top-p or min-p is asking to sample: under greedy they would do nothing.
        if not (generation_config.get("do_sample") or self.top_k or self.top_p or self.min_p):
            own["temperature"] = 0.0
        gaps = {"max_tokens": DEFAULT_MAX_TOKENS, "seed": new_seed(), **_NEUTRAL, **own}
        try:
            return Settings(**{**gaps, **self.model_dump(exclude_none=True)})
        except InputError as error:
            raise InputError(f"The model's own default is unusable; set it yourself. {error}") from None


def new_seed() -> int:
    return secrets.randbelow(2**31)


def parse_token_sequence(text: str) -> tuple[int, ...]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and len(part) < 19 for part in parts):
        raise InputError(f"{text[:80]!r} is not a token id. Write a number, or a sequence such as 13,13.")
    return tuple(int(part) for part in parts)
