"""Describes the answers for /v1/openapi.json. `warnings`, `confidence` and a choice's `completion_tokens` are ours."""

from typing import Any, Literal

from pydantic import BaseModel


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ToolCallObject(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCallObject] = []


class ReplyChoice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    completion_tokens: int | None = None
    confidence: float | None = None


class TextChoice(ReplyChoice):
    text: str
    logprobs: TextLogprobs | None


class ChatChoice(ReplyChoice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class PromptDetails(BaseModel):
    cached_tokens: int | None


class ReplyDetails(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: ReplyDetails


class Envelope(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage | None
    warnings: list[str] = []


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ResponseObject(BaseModel):
    """The main fields of a response. The rest repeat those of the request."""

    id: str
    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: dict[str, Any]


class MessageObject(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class TokenCount(BaseModel):
    input_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: dict[str, int]


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenpace"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class Failure(BaseModel):
    error: ErrorDetail
