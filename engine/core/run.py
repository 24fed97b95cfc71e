"""The record of one reply. docs/metrics.md defines every field."""

import operator
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tokenpace.engine.core.images import Image
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.request import Message
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.tools import ToolCall

FinishReason = Literal["eos", "stop", "length", "cancelled", "error"]


class Runtime(BaseModel):
    """How the model really ran, as its backend reports it."""

    model_config = ConfigDict(frozen=True)

    backend: str
    device_name: str | None = None
    weights: str | None = None
    compute: str | None = None
    kv_cache: str | None = None
    threads: int | None = None
    kernel: str | None = None
    """The matrix multiplication kernel for quantised weights, if there is a choice: `openvino` or `tokenpace-…`."""
    details: dict[str, Any] = {}

    def summary(self) -> str:
        parts = {
            "weights": self.weights,
            "compute": self.compute,
            "KV cache": self.kv_cache,
            "threads": self.threads,
            "kernel": self.kernel,
        }
        return ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)


class Speculation(BaseModel):
    """Counts the tokens that speculative decoding proposed, and those of them that the model accepted."""

    model_config = ConfigDict(frozen=True)

    source: str
    guessed: int
    accepted: int

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.guessed if self.guessed else None


class Run(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    created_at: datetime
    session: str
    kind: str
    target: str
    revision: str | None
    tokenizer: str | None
    runtime: Runtime
    prompt: str
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    settings: Settings
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    forced_tokens: int
    finish_reason: FinishReason
    error: str | None
    load_s: float | None
    queue_s: float
    ttft_s: float | None
    total_s: float | None
    decode_tps: float | None
    prefill_tps: float | None
    token_times_s: list[float]
    cold: bool
    contended: bool
    batch_size: int
    peak_memory_bytes: int | None
    model_memory_bytes: int | None
    model_disk_bytes: int | None
    machine: dict[str, Any]
    versions: dict[str, str]
    warnings: list[Notice]
    workload: str | None = None
    speculation: Speculation | None = None
    remote: bool = False
    counts_estimated: bool = False
    owner: str | None = Field(default=None, exclude=True)
    """The visitor to whom the run belongs. It is stored beside the run, and left out of its JSON."""
    reasoning: str = ""
    reasoning_tokens: int = 0
    answer_ttft_s: float | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    reply_format: ReplyFormat | None = None
    chosen_because: str | None = None
    images: tuple[Image, ...] = Field(default=(), exclude_if=operator.not_)
    image_s: float | None = None
    confidence: float | None = None
    """For a task's answer: the chance that it is right, from 0 to 1."""

    def as_message(self) -> Message:
        """Returns the reply as the assistant's message, to send back in the next turn."""
        return Message(role="assistant", content=self.text, reasoning=self.reasoning, tool_calls=self.tool_calls)


def decode_rate(tokens: int, first_s: float, last_s: float) -> float | None:
    """Returns tokens per second. The first token belongs to the prefill, so it starts the clock and is not counted."""
    return (tokens - 1) / (last_s - first_s) if tokens > 1 and last_s > first_s else None
