"""Fields that Tokenpace lacks are refused by name, unless they would leave the reply as it is."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

# These leave the reply as it is, whatever their value.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id", "priority"),
    *("prompt_cache_options", "prompt_cache_retention", "parsed", "cache_prompt", "cache_control", "keep_alive"),
}
# Where a route lacks one of these: clients send them unasked, with a value that means "off".
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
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
    "truncation": ["disabled"],
}


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None
            and name not in _IGNORED
            and (name in cls.model_fields or value not in _NEUTRAL.get(name, ()))
        }
