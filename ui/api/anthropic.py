"""Anthropic's Messages protocol, translated to and from the same requests and events as OpenAI's."""

import base64
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Delta
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import MAX_TOOLS, Tool, ToolCall
from tokenpace.engine.core.validation import Text
from tokenpace.ui.api import content
from tokenpace.ui.api.answer import Output, TextAnswer, blocks_of
from tokenpace.ui.api.bodies import Body, Effort, Fields, FunctionName, Json, Length, Stops, thinking_at, tool_fields
from tokenpace.ui.api.content import MAX_MESSAGES, TextPart, UnreadMessage, Uploads, only_types, text_as_part
from tokenpace.ui.api.errors import ApiError, invalid, refused_as


class BlockSource(BaseModel):
    type: Literal["base64", "text"] = Field(description="Nothing is fetched or kept, so there are no URLs or file ids.")
    media_type: str = Field(max_length=100)
    data: Text


InlineSource = Annotated[BlockSource, only_types("sources", "base64", "text")]


class TextBlock(BaseModel):
    type: Literal["text"]
    text: Text


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: InlineSource


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: InlineSource
    title: Text | None = None
    context: Text | None = None


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: Json


_SHOWN = ("text", "image", "document")
_BY_TYPE, _FAIL_FAST = Field(discriminator="type"), Field(fail_fast=True)
ShownBlock = TextBlock | ImageBlock | DocumentBlock
SystemBlocks = list[Annotated[TextBlock, only_types("system blocks", "text")]]
ResultBlocks = list[Annotated[ShownBlock, _BY_TYPE, only_types("content blocks", *_SHOWN)]]
SystemContent = Annotated[SystemBlocks, _FAIL_FAST, BeforeValidator(text_as_part, str | SystemBlocks)]
ResultContent = Annotated[ResultBlocks, _FAIL_FAST, BeforeValidator(text_as_part, str | ResultBlocks)]


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: ResultContent = Field(default=[])
    is_error: bool | None = None


_KNOWN = only_types("content blocks", *_SHOWN, "thinking", "redacted_thinking", "tool_use", "tool_result")
MessageBlocks = list[Annotated[ShownBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, _BY_TYPE, _KNOWN]]
MessageContent = Annotated[MessageBlocks, _FAIL_FAST, BeforeValidator(text_as_part, str | MessageBlocks)]


class MessageParam(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: MessageContent


class CustomTool(BaseModel):
    name: Text
    description: Text | None = None
    input_schema: Json

    def tool(self) -> Tool:
        return Tool(name=self.name, description=self.description or "", parameters=self.input_schema)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Text | None = None
    disable_parallel_tool_use: bool = False


class Thinking(BaseModel):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    budget_tokens: int | None = Field(default=None, ge=0, le=10_000_000)


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Body):
    """The body of /v1/messages/count_tokens: the same as for /v1/messages, but `max_tokens` is optional."""

    messages: list[MessageParam] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: SystemContent = Field(default=[])
    max_tokens: Length | None = None
    stop_sequences: Stops = Field(default=[])
    tools: list[Annotated[CustomTool, only_types("tools", "custom")]] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    def requests(self, target: str, uploads: Uploads) -> list[Request]:
        with refused_as("messages"):
            messages = uploads.read([each for message in self.messages for each in _unread(message)])
        if system := "\n\n".join(block.text for block in self.system):
            messages.insert(0, Message(role="system", content=system))
        choice, thinking = self.tool_choice, self.thinking
        if (choice.type == "tool") != (choice.name is not None):
            raise invalid("tool_choice", "`tool_choice` has a `name` if its type is tool.")
        chosen = FunctionName(name=choice.name) if choice.name is not None else {"any": "required"}.get(choice.type)
        settings: Json = {"max_tokens": self.max_tokens, **thinking_at(self.output_config.effort)}
        switches = {}
        if thinking.type == "disabled" or (thinking.type == "enabled" and Target.parse(target).remote):
            settings["think"] = thinking.type == "enabled"
        elif thinking.type == "enabled":
            # Clients enable thinking for any model, so it is allowed here, and a model that cannot think is accepted.
            settings["thinking_tokens"], switches = thinking.budget_tokens, {"enable_thinking": True, "thinking": True}
        request = self.model_copy(update={"stop": [*self.stop, *self.stop_sequences]})._request(
            settings,
            target=target,
            messages=messages,
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            template_arguments=switches,
            **tool_fields(self.tools, chosen or choice.type, not choice.disable_parallel_tool_use),
        )
        return [request]

    def schema_asked(self) -> tuple[str, Json | None]:
        return "output_config.format", self.output_config.format.definition if self.output_config.format else None


class MessagesBody(CountBody):
    max_tokens: Length


def _parts(blocks: Sequence[BaseModel]) -> content.Content:
    """Returns the texts, pictures and documents among some blocks, as the content parts of OpenAI's protocol."""
    parts: content.Content = []
    for block in blocks:
        if isinstance(block, TextBlock):
            parts.append(TextPart(type="text", text=block.text))
        elif isinstance(block, ImageBlock):
            url = f"data:{block.source.media_type};base64,{block.source.data}"
            parts.append(content.ImagePart(type="image_url", image_url=url))
        elif isinstance(block, DocumentBlock):
            data = block.source.data
            data = base64.b64encode(data.encode()).decode() if block.source.type == "text" else data
            parts.append(content.FilePart(type="file", filename=block.title, file_data=data))
            parts += [TextPart(type="text", text=block.context)] if block.context else []
    return parts


def _unread(message: MessageParam) -> Iterator[UnreadMessage]:
    """Splits a message: Anthropic puts tool results inside a user message, and chat templates need separate ones."""
    blocks = message.content
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    if results and message.role != "user":
        raise InputError("only the user's messages hold a tool_result.")
    for each in results:
        yield UnreadMessage("tool", _parts(each.content), tool_call_id=each.tool_use_id, is_error=bool(each.is_error))
    if len(results) < len(blocks) or not results:
        reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
        calls = [ToolCall(id=b.id, name=b.name, arguments=b.input) for b in blocks if isinstance(b, ToolUseBlock)]
        yield UnreadMessage(message.role, _parts(blocks), reasoning, calls)


@dataclass
class MessageAnswer(TextAnswer):
    """Writes the answer of /v1/messages: a list of content blocks, which a stream builds up event by event."""

    asked: MessagesBody
    _blocks: list[Json] = field(default_factory=list)

    def write(self, output: Iterator[Output]) -> Json:
        message: Json = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        message |= {"content": self._blocks, "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": self.started[0].prompt_tokens, "output_tokens": 0}
        self._event("message_start", message=message | {"usage": usage})
        output, past = itertools.tee(output)
        for kind, pieces in blocks_of(output):
            if kind == "call":
                for call in filter(None, (piece.call for piece in pieces)):
                    with self._block(type="tool_use", id=call.id, name=call.name, input={}) as block:
                        block["input"] = json.loads(call.arguments)
                        self._delta(type="input_json_delta", partial_json=call.arguments)
                continue
            # Clients require a signature on a thought, which only Anthropic's own servers check.
            signature = {"signature": ""} if kind == "thinking" else {}
            with self._block(type=kind, **{kind: ""}, **signature) as block:
                for piece in pieces:
                    block[kind] += piece.text
                    self._delta(type=f"{kind}_delta", **{kind: piece.text})
        ending = self._ending("".join(event.written or "" for event in past if isinstance(event, Delta)))
        figures = self._figures()
        self._event("message_delta", delta=ending, **figures)
        self._event("message_stop")
        return message | ending | figures

    def fail(self, failure: ApiError) -> None:
        self.send(failure.json(anthropic=True), "error")

    @contextmanager
    def _block(self, **block: Any) -> Iterator[Json]:
        self._event("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        yield block
        self._event("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, **delta: str) -> None:
        self._event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _event(self, kind: str, **fields: Any) -> None:
        self.send({"type": kind, **fields}, kind)

    def _ending(self, written: str) -> Json:
        """Returns the stop reason. A remote server does not name the stop sequence, so the first is assumed."""
        run, stop = self.runs[0], None
        if run.finish_reason == "stop" and (stops := list(filter(None, self.asked.stop_sequences))):
            found = [(written.find(stop) + len(stop), -len(stop), stop) for stop in stops if stop in written]
            stop = min(found)[2] if found else stops[0] if run.remote else None
        reason = "tool_use" if run.tool_calls else "stop_sequence" if stop else "end_turn"
        return {"stop_reason": "max_tokens" if run.finish_reason == "length" else reason, "stop_sequence": stop}

    def _figures(self) -> Json:
        run = self.runs[0]
        usage = {
            "input_tokens": run.prompt_tokens - run.cached_tokens,  # Anthropic's input_tokens excludes cached tokens
            "cache_read_input_tokens": run.cached_tokens,
            "output_tokens": run.completion_tokens,
        }
        confidence = {} if run.confidence is None else {"confidence": run.confidence}
        return {"usage": usage, **confidence, **self.warnings([run])}
