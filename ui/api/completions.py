"""Serves /v1/chat/completions and /v1/completions, which both answer with a list of choices."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from tokenpace.engine.core.events import Choice, Delta, Finished
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import MAX_TOOLS, ToolCall
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api import bodies, logprobs
from tokenpace.ui.api.answer import Output, TextAnswer
from tokenpace.ui.api.bodies import Body, EchoedFields, Effort, Fields, FunctionName, Json, Length
from tokenpace.ui.api.content import MAX_MESSAGES, Content, UnreadMessage, Uploads, only_types
from tokenpace.ui.api.errors import ApiError, invalid, refused_as

MAX_CHOICES = 64
COMPLETION_MAX_TOKENS = 16
TokenIds = Annotated[list[bodies.TokenNumber], Field(min_length=1, fail_fast=True)]
Prompts = Annotated[list[Text | TokenIds], Field(min_length=1, max_length=MAX_CHOICES)]


class ToolDefinition(EchoedFields):
    type: Literal["function"] = "function"
    function: bodies.FunctionDefinition


class NamedToolChoice(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class FunctionCalled(FunctionName):
    arguments: Text


class ToolCallBody(BaseModel):
    """An earlier call. Fields that a client has added to it are ignored."""

    id: Text
    function: FunctionCalled


class MessageBody(EchoedFields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field(default=[])
    name: str | None = Field(default=None, description="Not shown to the model.")
    reasoning_content: Text = ""
    reasoning: Text = Field(default="", description="The same as `reasoning_content`.")
    tool_calls: list[ToolCallBody] = Field(default=[], max_length=MAX_TOOLS)
    tool_call_id: Text | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "MessageBody":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("Only the assistant's message can be without `content`")
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("A tool's message needs the `tool_call_id` of the call that it answers")
        return self

    def unread(self) -> UnreadMessage:
        calls = [ToolCall(id=call.id, **dict(call.function)) for call in self.tool_calls]
        reasoning = self.reasoning_content or self.reasoning
        return UnreadMessage(self.role, self.content, reasoning, calls, self.tool_call_id)


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: bodies.JsonSchema | None = None


class ChoicesBody(Body):
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = Field(default=None, description="Wins over `max_tokens`.")
    response_format: ResponseFormat = ResponseFormat(type="text")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_bounds(cls, given: Any) -> Any:
        """Drops fields with no effect: `best_of` equal to `n`, and `min_tokens` for a reply that cannot end early."""
        if not isinstance(given, dict):
            return given
        length = given.get("max_completion_tokens") or given.get("max_tokens")
        idle = {"best_of": given.get("n"), "min_tokens": length if given.get("ignore_eos") else None}
        return {name: value for name, value in given.items() if name not in idle or value != idle[name]}

    def schema_asked(self) -> tuple[str, Json | None]:
        kind, schema = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != (schema is not None):
            raise invalid("response_format", "`response_format`: `json_schema` and the type json_schema go together.")
        return "response_format", schema.definition if schema else bodies.SCHEMAS[kind]

    def _samples(self, first: Request) -> list[Request]:
        """Returns `n` copies of a request. Seeds are hashed: with seed + i, seeds 1 and 2 would share replies."""
        requests = [first]
        for sample in range(1, self.n):
            hashed = int.from_bytes(hashlib.sha256(f"{self.seed} {sample}".encode()).digest()[:4]) // 2
            settings = first.settings.model_copy(update={"seed": None if self.seed is None else hashed})
            requests.append(first.model_copy(update={"settings": settings}))
        return requests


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
    chat_template_kwargs: Json = Field(default={}, max_length=64)

    def requests(self, target: str, uploads: Uploads) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true.")
        if self.add_generation_prompt == self.continue_final_message:
            message = "`add_generation_prompt` must be the opposite of `continue_final_message`. Leave it out."
            raise invalid("add_generation_prompt", message)
        with refused_as("messages"):
            messages = uploads.read([message.unread() for message in self.messages])
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.function
        settings = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "thinking_tokens": self.thinking_token_budget,
            **bodies.thinking_at(self.reasoning_effort),
        }
        request = self._request(
            settings,
            target=target,
            messages=messages,
            logprobs=self.top_logprobs if self.logprobs else None,
            continue_final_message=self.continue_final_message,
            template_arguments=self.chat_template_kwargs,
            **bodies.tool_fields((tool.function for tool in self.tools), choice, self.parallel_tool_calls),
        )
        return self._samples(request)


def _prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else bodies.listed(value)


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
            raise invalid("n", message)
        length = self.max_completion_tokens or self.max_tokens
        if length == 0 and not self.echo:
            raise invalid("max_tokens", "`max_tokens` can be 0 only with `echo`.")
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


@dataclass
class ChoicesAnswer(TextAnswer):
    """Writes an answer that is a list of choices. A stream has a chunk for each event, with what is new in it."""

    asked: ChoicesBody
    _shown: dict[int, logprobs.ShownTokens] = field(default_factory=lambda: defaultdict(logprobs.ShownTokens))

    def write(self, output: Iterator[Output]) -> Json | None:
        if not self.asked.stream:
            by_choice = itertools.groupby(sorted(output, key=attrgetter("index")), attrgetter("index"))
            choices = [self._choice(index, list(events)) for index, events in by_choice]
            return self._envelope(choices, self._usage()) | self.warnings(self.runs.values())
        for event in output:
            warnings = self.warnings([event.run]) if isinstance(event, Finished) else {}
            self.send(self._envelope([self._choice(event.index, [event])]) | warnings)
        if self.asked.stream_options.include_usage:
            self.send(self._envelope([], self._usage()))
        self.send("[DONE]")
        return None

    def fail(self, failure: ApiError) -> None:
        self.send(failure.json())
        self.send("[DONE]")

    def _identity(self) -> Json:
        """Returns the answer's `id` and `object`."""
        raise NotImplementedError

    def _content(self, index: int, events: Sequence[Output], tokens: list[Choice]) -> Json:
        """Returns the fields that hold what a choice wrote in some events."""
        raise NotImplementedError

    def _envelope(self, choices: list[Json], usage: Json | None = None) -> Json:
        return self._identity() | {"created": self.created, "model": self.model, "choices": choices, "usage": usage}

    def _choice(self, index: int, events: Sequence[Output]) -> Json:
        choice: Json = {"index": index, "finish_reason": None}
        if isinstance(events[-1], Finished):
            run = events[-1].run
            reason = "tool_calls" if run.tool_calls else "stop"
            choice["finish_reason"] = "length" if run.finish_reason == "length" else reason
            choice["completion_tokens"] = run.completion_tokens
            if run.confidence is not None:
                choice["confidence"] = run.confidence
        tokens = [token for event in events for token in self._shown[index].push(event)]
        return choice | self._content(index, events, tokens)

    def _has_logprobs(self, tokens: list[Choice]) -> bool:
        return self.requests[0].logprobs is not None and (bool(tokens) or not self.asked.stream)

    def _usage(self) -> Json:
        """Adds up the tokens of all choices. A prompt counts once, however many replies it gets."""
        runs = self.runs.values()
        firsts = [run for index, run in self.runs.items() if index % self.asked.n == 0]
        read, written = sum(run.prompt_tokens for run in firsts), sum(run.completion_tokens for run in runs)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(run.cached_tokens for run in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(run.reasoning_tokens for run in runs)},
        }


@dataclass
class ChatAnswer(ChoicesAnswer):
    _calls_sent: dict[int, int] = field(default_factory=dict)
    """How many tool calls have been sent, for each choice that has had a chunk."""

    def write(self, output: Iterator[Output]) -> Json | None:
        # The official client needs the choices' first chunks in order, and counts the very first one's logprobs twice.
        if self.asked.stream and (len(self.requests) > 1 or self.requests[0].logprobs is not None):
            for index in range(len(self.requests)):
                self.send(self._envelope([self._choice(index, [Delta("", (), (), index)])]))
        return super().write(output)

    def _identity(self) -> Json:
        kind = "chat.completion.chunk" if self.asked.stream else "chat.completion"
        return {"id": f"chatcmpl-{self.id}", "object": kind}

    def _content(self, index: int, events: Sequence[Output], tokens: list[Choice]) -> Json:
        deltas = [event for event in events if isinstance(event, Delta)]
        text, reasoning = "".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas)
        calls = [call.as_function() for delta in deltas for call in delta.tool_calls]
        message: Json = {} if index in self._calls_sent else {"role": "assistant", "content": ""}
        sent = self._calls_sent.get(index, 0)
        self._calls_sent[index] = sent + len(calls)
        if text or (deltas and not reasoning):
            message["content"] = text
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            numbered = [call | {"index": place} for place, call in enumerate(calls, sent)]
            message |= {"content": text or None, "tool_calls": numbered if self.asked.stream else calls}
        scores = {"content": logprobs.for_chat(tokens), "refusal": None} if self._has_logprobs(tokens) else None
        return {"delta" if self.asked.stream else "message": message, "logprobs": scores}


@dataclass
class CompletionAnswer(ChoicesAnswer):
    asked: CompletionBody
    _positions: dict[int, logprobs.TextPosition] = field(default_factory=dict)

    def _identity(self) -> Json:
        return {"id": f"cmpl-{self.id}", "object": "text_completion"}

    def _content(self, index: int, events: Sequence[Output], tokens: list[Choice]) -> Json:
        first, last, echo = events[0], events[-1], self.asked.echo
        text = "".join(event.text for event in events if isinstance(event, Delta))
        if index not in self._positions:
            request = self.requests[index]
            prompt = self.started[index].prompt if request.prompt_ids else request.prompt or ""
            self._positions[index] = logprobs.TextPosition(0 if echo else len(prompt))
            if echo:
                text = prompt + text
                tokens = logprobs.spelling(prompt, first.prompt_choices if isinstance(first, Delta) else ()) + tokens
        # Scoring tools assume that an echo's last token is a generated one, so the end token is included.
        if echo and isinstance(last, Finished) and last.end_choice:
            tokens.append(logprobs.cut(last.end_choice, ""))
        scores = self._positions[index].logprobs(tokens) if self._has_logprobs(tokens) else None
        return {"text": text, "logprobs": scores}
