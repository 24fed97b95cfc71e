"""Anthropic's Messages protocol, translated to and from the same requests and events as OpenAI's."""

import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Delta, Finished
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import MAX_TOOLS, Tool, ToolCall
from tokenpace.engine.core.validation import Text
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.ui.api.answer import Answer, ServerEvent
from tokenpace.ui.api.bodies import Body, Effort, Length, Stops, refused_as, thinking_at
from tokenpace.ui.api.errors import ApiError
from tokenpace.ui.api.fields import Fields, only_types
from tokenpace.ui.api.messages import MAX_MESSAGES, Content, FilePart, ImagePart, TextPart, Uploads, text_as_part

Json = dict[str, Any]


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
    """The body of /v1/messages/count_tokens, which is that of /v1/messages without the need for a length."""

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
            blocks = [block for message in self.messages for block in message.content]
            in_results = [inner for block in blocks if isinstance(block, ToolResultBlock) for inner in block.content]
            uploads.check_counts([_parts(blocks), _parts(in_results)])
            messages = [each for message in self.messages for each in _messages(message, uploads)]
        with refused_as("tools"):
            tools = [Tool(name=t.name, description=t.description or "", parameters=t.input_schema) for t in self.tools]
        if system := "\n\n".join(block.text for block in self.system):
            messages.insert(0, Message(role="system", content=system))
        choice, thinking = self.tool_choice, self.thinking
        if (choice.type == "tool") != (choice.name is not None):
            raise ApiError(400, "`tool_choice` has a `name` if its type is tool.", "tool_choice", "invalid_value")
        settings: Json = {"max_tokens": self.max_tokens, **thinking_at(self.output_config.effort)}
        switches = {}
        if thinking.type == "disabled" or (thinking.type == "enabled" and Target.parse(target).remote):
            settings["think"] = thinking.type == "enabled"
        elif thinking.type == "enabled":
            # Clients enable it for any model, so it allows thinking and does not demand a model that thinks.
            settings["thinking_tokens"], switches = thinking.budget_tokens, {"enable_thinking": True, "thinking": True}
        request = self.model_copy(update={"stop": [*self.stop, *self.stop_sequences]})._request(
            settings,
            target=target,
            messages=messages,
            tools=tools,
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            forced_tool=choice.name,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            template_arguments=switches,
        )
        return [request]

    def schema_asked(self) -> tuple[str, Json | None]:
        return "output_config.format", self.output_config.format.definition if self.output_config.format else None


class MessagesBody(CountBody):
    max_tokens: Length


def _parts(blocks: Sequence[BaseModel]) -> Content:
    """Returns the texts, pictures and documents among some blocks, as the content parts of OpenAI's protocol."""
    parts: Content = []
    for block in blocks:
        if isinstance(block, TextBlock):
            parts.append(TextPart(type="text", text=block.text))
        elif isinstance(block, ImageBlock):
            url = f"data:{block.source.media_type};base64,{block.source.data}"
            parts.append(ImagePart(type="image_url", image_url=url))
        elif isinstance(block, DocumentBlock):
            parts.append(FilePart.holding(block.title, block.source.data, block.source.type == "text"))
            parts += [TextPart(type="text", text=block.context)] if block.context else []
    return parts


def _messages(message: MessageParam, uploads: Uploads) -> Iterator[Message]:
    """Tools' results lie inside the user's message here, and are messages of their own for a chat template."""
    blocks = message.content
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    if results and message.role != "user":
        raise InputError("only the user's messages hold a tool_result.")
    for result in results:
        said = uploads.read(_parts(result.content))
        said["content"] = f"Error: {said['content']}" if result.is_error else said["content"]
        yield Message(role="tool", tool_call_id=result.tool_use_id, **said)
    if len(results) < len(blocks) or not results:
        yield Message(
            role=message.role,
            reasoning="\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
            tool_calls=[
                ToolCall(id=b.id, name=b.name, arguments=b.input) for b in blocks if isinstance(b, ToolUseBlock)
            ],
            **uploads.read(_parts(blocks)),
        )


class MessageObject(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class TokenCount(BaseModel):
    input_tokens: int


class MessageAnswer(Answer):
    """The answer of /v1/messages: a list of content blocks, which a stream builds up event by event."""

    _asked: MessagesBody

    def __init__(self, asked: MessagesBody, requests: Sequence[Request], served: ServedTargets) -> None:
        super().__init__(asked, requests, served)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._blocks: list[Json] = []
        self._written: list[str] = []
        self._is_block_open = self._has_begun = False

    def add(self, event: Delta | Finished) -> list[ServerEvent]:
        events = [] if self._has_begun else [_event("message_start", message=self._message(None))]
        self._has_begun = True
        if isinstance(event, Finished):
            events += self._close() if self._blocks else [*self._open(type="text", text=""), *self._close()]
            return events if self._asked.stream else []
        self._written.append(event.written or "")
        events += self._write("thinking", event.reasoning) + self._write("text", event.text)
        for call in event.tool_calls:
            events += self._open(type="tool_use", id=call.id, name=call.name, input={})
            self._blocks[-1]["input"] = json.loads(call.arguments)
            events += [self._delta("input_json_delta", partial_json=call.arguments), *self._close()]
        return events if self._asked.stream else []

    def whole(self) -> str:
        return json.dumps(self._message(self._runs[0]), ensure_ascii=False)

    def ending(self, failure: ApiError | None) -> list[ServerEvent]:
        if failure:
            return [ServerEvent(failure.json(anthropic=True), "error")]
        message = self._message(self._runs[0])
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        rest = {name: message[name] for name in ("usage", "warnings", "confidence") if name in message}
        return [_event("message_delta", delta=delta, **rest), _event("message_stop")]

    def _write(self, kind: str, text: str) -> list[ServerEvent]:
        if not text:
            return []
        # Clients require a signature on a thought, which only Anthropic's own servers check.
        empty = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
        events = [] if self._is_block_open and self._blocks[-1]["type"] == kind else self._open(**empty)
        self._blocks[-1][kind] += text
        return [*events, self._delta(f"{kind}_delta", **{kind: text})]

    def _open(self, **block: Any) -> list[ServerEvent]:
        events = [*self._close(), _event("content_block_start", index=len(self._blocks), content_block=block)]
        self._blocks.append(block)
        self._is_block_open = True
        return events

    def _delta(self, kind: str, **fields: str) -> ServerEvent:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _close(self) -> list[ServerEvent]:
        was_open, self._is_block_open = self._is_block_open, False
        return [_event("content_block_stop", index=len(self._blocks) - 1)] if was_open else []

    def _message(self, run: Run | None) -> Json:
        message: Json = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        message |= {"content": self._blocks, "stop_reason": None, "stop_sequence": None}
        if run is None:
            return message | {"usage": {"input_tokens": self._started[0].prompt_tokens, "output_tokens": 0}}
        stop = self._stop_sequence() if run.finish_reason == "stop" else None
        reason = "tool_use" if run.tool_calls else "stop_sequence" if stop else "end_turn"
        message |= {"stop_reason": "max_tokens" if run.finish_reason == "length" else reason, "stop_sequence": stop}
        message["usage"] = {
            "input_tokens": run.prompt_tokens - run.cached_tokens,  # the protocol counts reused tokens apart
            "cache_read_input_tokens": run.cached_tokens,
            "output_tokens": run.completion_tokens,
        }
        extras = {"warnings": self._warnings([run]) or None, "confidence": run.confidence}
        return message | {name: value for name, value in extras.items() if value is not None}

    def _stop_sequence(self) -> str | None:
        """Returns the stop text that ended the reply. A remote server does not say which, so there it is the first."""
        written, stops = "".join(self._written), [stop for stop in self._asked.stop_sequences if stop]
        found = [(written.find(stop) + len(stop), -len(stop), stop) for stop in stops if stop in written]
        return min(found)[2] if found else next(iter(stops), None) if self._runs[0].remote else None


def _event(kind: str, **fields: Any) -> ServerEvent:
    return ServerEvent(json.dumps({"type": kind, **fields}, ensure_ascii=False), kind)
