"""Lists the request fields that visitors may set. A new field is closed to them until it is listed here."""

from collections.abc import Iterator

from pydantic import BaseModel

from tokenpace.engine.core.attachments import Attachment
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.tools import Tool, ToolCall
from tokenpace.engine.studies.batch.records import Batch
from tokenpace.engine.studies.bench.records import Benchmark
from tokenpace.engine.studies.compare.records import ComparisonRequest
from tokenpace.engine.studies.evaluate.records import EvalRequest
from tokenpace.engine.studies.quality import QualityRequest

_PROMPTING = {"system", "raw", "template"}
_PROMPT_SET = {"prompts", "file", "column"}
OPEN_FIELDS: dict[type[BaseModel], set[str]] = {
    Message: {"role", "content", "reasoning", "tool_calls", "tool_call_id", "images", "files"},
    Attachment: {"name", "text", "pages_without_text"},
    Tool: {"name", "description", "parameters"},
    ToolCall: {"name", "arguments", "id"},
    Settings: {"max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"}
    | {"stop", "stop_tokens", "eos_token", "ignore_eos", "json_schema", "draft", "speculate"}
    | {"think", "reasoning_effort", "thinking_tokens"},
    Request: {"target", "prompt", "messages", "settings", "reuse_key", "logprobs", *_PROMPTING}
    | {"tools", "tool_choice", "forced_tool", "parallel_tool_calls"}
    | {"continue_final_message", "template_arguments", "prompt_ids", "score_prompt", "images", "files"},
    ComparisonRequest: {"requests", "together", "mark_partings", "blind", "turn", "only", "variants", "pause_s"},
    Batch: {"target", "output", "resume", "batch_size", "samples", "chat", "settings", "brief", "prompt_template"}
    | {*_PROMPT_SET, *_PROMPTING},
    QualityRequest: {"target", "reference", "conversation", "max_tokens", *_PROMPT_SET, *_PROMPTING},
    Benchmark: {"targets", "workloads", "repeats", "settings", "pause_s"},
    EvalRequest: {"targets", "cases", "expected", "check", "choices", "settings", *_PROMPT_SET, *_PROMPTING}
    | {"tools", "min_accuracy", "max_p95_s", "max_memory", "fresh"},
}
_WHY = {"kv_cache": "On this server the KV cache stays on, since a reply without it holds up the others."}


def refuse_closed_fields(*asked: BaseModel) -> None:
    """Raises an InputError if a field that is not listed, at any depth, differs from its default."""
    if closed := sorted(set(_closed(asked))):
        general = f"On this server, visitors cannot set {', '.join(closed)}. Leave that out."
        raise InputError(_WHY.get(closed[0], general), "closed_field", field=closed[0])


def _closed(value: object) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _closed(each)
    elif isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if name in OPEN_FIELDS.get(type(value), ()):
                yield from _closed(getattr(value, name))
            elif getattr(value, name) != field.get_default(call_default_factory=True):
                yield name
