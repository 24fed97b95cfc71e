"""What the request bodies of all protocols share: sampling fields, tools, and the rule for unknown fields.

A field that Tokenpace lacks is refused by name, unless it cannot change the reply.
"""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.schemas import without_unique_items
from tokenpace.engine.core.settings import SEED_LIMIT, Settings
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api.content import Uploads
from tokenpace.ui.api.errors import invalid, refused_as

# Whatever their value, these are about billing, routing, storage, caching or tracing.
_IGNORED = {
    *("user", "store", "service_tier", "prediction", "priority", "parsed", "keep_alive", "inference_geo", "speed"),
    *("provider", "provider_specific_fields", "usage", "tags", "diagnostics", "billing_policy", "betas", "trace"),
    *("max_tool_calls", "truncation", "context_management"),  # we have no built-in tools, and refuse an overlong prompt
}
_IGNORED_KINDS = re.compile(r"(^|_)(metadata|cache|timeout|headers|identifier)(_|$)|(?<!token)_id$|^(litellm|x)[_-]")
# Clients send these by default, with a value that means "off". With that value, a route that lacks one ignores it.
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "mcp_servers": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
    "min_tokens": [0],
    "typical_p": [1],
    "length_penalty": [1],
    "use_beam_search": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "add_generation_prompt": [True],
    "parallel_tool_calls": [True, False],
    "background": [False],
    "safe_prompt": [False],
    "prefix": [False],
}
SCHEMAS = {"text": None, "json_object": {"type": "object"}}
"""The JSON schema for each response format that comes without a schema."""
_PASSED_ON = {"temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos"}
_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # no open model has these levels
_REPEATS_ALLOWED = Notice("`uniqueItems` cannot be enforced, so an array may hold an item twice.", "repeats_allowed")

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Length = Annotated[int, Field(ge=1, le=10_000_000)]
Stops = Annotated[list[Annotated[Text, Field(max_length=1000)]], Field(max_length=64)]
TokenNumber = Annotated[int, Field(ge=0, lt=2**31)]
Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class Fields(BaseModel):
    """A part of a request's body. A null counts as left out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = ((name, value) for name, value in given.items() if value is not None)
        return {name: value for name, value in kept if name in cls.model_fields or not cls._is_idle(name, value)}

    @classmethod
    def _is_idle(cls, name: str, value: Any) -> bool:
        return name in _IGNORED or bool(_IGNORED_KINDS.search(name)) or value in _NEUTRAL.get(name, ())


class EchoedFields(Fields):
    """A message or a tool, which clients send back with whatever they or another server have added to it."""

    @classmethod
    def _is_idle(cls, name: str, value: Any) -> bool:
        return name not in ("audio", "function_call", "prefix") or not value  # the model would have to see these


class FunctionDefinition(EchoedFields):
    name: Text
    description: Text = ""
    parameters: Json | None = None
    strict: bool | None = Field(default=None, description="A call is held to its schema when the call is forced.")

    def tool(self) -> Tool:
        return Tool(**self.model_dump(include={"name", "description", "parameters"}, exclude_none=True))


class FunctionName(BaseModel):
    name: Text


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    definition: Json = Field(default={"type": "object"}, alias="schema")
    strict: bool | None = Field(default=None, description="The schema is always enforced.")


class StreamOptions(BaseModel):
    include_usage: bool | None = None


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def thinking_at(effort: Effort | None) -> Json:
    """Returns the settings for a reasoning effort."""
    return {"think": False} if effort == "none" else {"reasoning_effort": _EFFORTS.get(effort or "", effort)}


def tool_fields(functions: Iterable[Any], choice: str | FunctionName, parallel: bool) -> Json:
    """Returns a Request's tool fields. `choice` is "none", "auto", "required", or the tool that must be called."""
    with refused_as("tools"):
        tools = [function.tool() for function in functions]
    choice, forced = (choice, None) if isinstance(choice, str) else ("required", choice.name)
    if choice == "required" and not any(forced in (None, tool.name) for tool in tools):
        raise invalid("tool_choice", "`tool_choice` asks for a tool that is not in `tools`.")
    return {"tools": tools, "tool_choice": choice, "forced_tool": forced, "parallel_tool_calls": parallel}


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
    stop: Annotated[Stops, BeforeValidator(listed, json_schema_input_type=str | Stops)] = Field(default=[])
    stop_token_ids: list[TokenNumber] = Field(default=[], max_length=64)
    ignore_eos: bool = False
    prompt_cache_key: Text = Field(default="", max_length=200, description="Prompts are reused within one key.")

    def requests(self, target: str, uploads: Uploads) -> list[Request]:
        """Returns one request for each choice, in their order."""
        raise NotImplementedError

    def schema_asked(self) -> tuple[str, Json | None]:
        """Returns the name of the field that holds the reply's schema, and the schema."""
        raise NotImplementedError

    def warnings(self) -> list[Notice]:
        _, schema = self.schema_asked()
        return [] if schema == without_unique_items(schema) else [_REPEATS_ALLOWED]

    def _request(self, settings: Json, **fields: Any) -> Request:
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
        # The "api:" prefix keeps the page's cache apart, or `cached_tokens` would reveal what was typed in the page.
        return Request(settings=sampling, reuse_key=f"api:{self.prompt_cache_key}", **fields)
