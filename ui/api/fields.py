"""Decides what happens to a field that Tokenpace lacks: it is refused by name, unless it cannot change the reply."""

import re
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

# Whatever their value, these are about billing, routing, storage, caching or tracing.
_IGNORED = {
    *("user", "store", "service_tier", "prediction", "priority", "parsed", "keep_alive", "inference_geo", "speed"),
    *("provider", "provider_specific_fields", "usage", "tags", "diagnostics", "billing_policy", "betas", "trace"),
    *("max_tool_calls", "truncation", "context_management"),  # we have no built-in tools, and refuse an overlong prompt
}
_IGNORED_KINDS = re.compile(r"(^|_)(metadata|cache|timeout|headers|identifier)(_|$)|(?<!token)_id$|^(litellm|x)[_-]")
# Clients send these unasked, with a value that means "off", to routes that lack them.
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


def only_types(what: str, *supported: str) -> BeforeValidator:
    """Returns a validator that names a `type` which Tokenpace lacks, before any other field is found missing."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type")) not in (None, *supported):
            raise ValueError(f"This server has no {what} of the type {kind!r:.60}, only {', '.join(supported)}")
        return given

    return BeforeValidator(check)
