"""Writes the answers of /v1/chat/completions and /v1/completions: a list of choices, whole or in chunks."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenpace.engine.core.events import Choice, Delta, Finished
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.ui.api import logprobs, shapes
from tokenpace.ui.api.answer import Answer, ServerEvent
from tokenpace.ui.api.bodies import ChoicesBody, CompletionBody
from tokenpace.ui.api.errors import ApiError


@dataclass
class _Unsent:
    """The text, thoughts, calls and tokens that a choice has written since its last chunk."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Choice] = field(default_factory=list)


class ChoicesAnswer(Answer):
    _asked: ChoicesBody

    def __init__(self, asked: ChoicesBody, requests: Sequence[Request], served: ServedTargets) -> None:
        super().__init__(asked, requests, served)
        self._chat = not isinstance(asked, CompletionBody)
        self._echo = isinstance(asked, CompletionBody) and asked.echo
        self._id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._unsent = [_Unsent() for _ in requests]
        self._shown = [logprobs.ShownTokens() for _ in requests]
        self._positions: dict[int, logprobs.TextPosition] = {}
        self._calls_sent = [0] * len(requests)
        self._opened: set[int] = set()

    def add(self, event: Delta | Finished) -> list[ServerEvent]:
        index, unsent = event.index, self._unsent[event.index]
        if index not in self._positions:
            self._begin(event, unsent)
        if isinstance(event, Delta):
            unsent.text += event.text
            unsent.reasoning += event.reasoning
            unsent.calls += event.tool_calls
            unsent.tokens += self._shown[index].push(event)
        else:
            unsent.tokens += self._shown[index].finish()
            # Scoring tools take the last token of an echo to be the model's, even if that is its end token.
            unsent.tokens += [logprobs.cut(event.end_choice, "")] if self._echo and event.end_choice else []
        if not self._asked.stream:
            return []
        run = event.run if isinstance(event, Finished) else None
        return [*self._openings(), ServerEvent(self._envelope([self._choice(index, run)], [run] if run else []))]

    def whole(self) -> str:
        choices = [self._choice(index, run) for index, run in sorted(self._runs.items())]
        return self._envelope(choices, list(self._runs.values()), self._usage())

    def ending(self, failure: ApiError | None) -> list[ServerEvent]:
        last = [failure.json()] if failure else []
        last += (
            [self._envelope([], usage=self._usage())] if self._asked.stream_options.include_usage and not last else []
        )
        return [ServerEvent(data) for data in (*last, "[DONE]")]

    def _begin(self, event: Delta | Finished, unsent: _Unsent) -> None:
        request = self.requests[event.index]
        prompt = self._started[event.index].prompt if request.prompt_ids else request.prompt or ""
        self._positions[event.index] = logprobs.TextPosition(0 if self._echo else len(prompt))
        if self._echo:
            unsent.text = prompt
            unsent.tokens = logprobs.spelling(prompt, event.prompt_choices if isinstance(event, Delta) else ())

    def _openings(self) -> list[ServerEvent]:
        """Opens every choice in an empty chunk. The official client needs them in order, and counts the first twice."""
        if not self._chat or self._opened or (len(self.requests) == 1 and self.requests[0].logprobs is None):
            return []
        self._opened.update(range(len(self.requests)))
        empty = {"finish_reason": None, "logprobs": None, "delta": {"role": "assistant", "content": ""}}
        return [ServerEvent(self._envelope([{"index": index, **empty}])) for index in range(len(self.requests))]

    def _choice(self, index: int, run: Run | None) -> dict[str, Any]:
        unsent, self._unsent[index] = self._unsent[index], _Unsent()
        choice: dict[str, Any] = {"index": index, "finish_reason": None, "logprobs": None}
        if run:
            choice["finish_reason"] = _finish_reason(run)
            choice["completion_tokens"] = run.completion_tokens
            choice |= {} if run.confidence is None else {"confidence": run.confidence}
        if self.requests[index].logprobs is not None and (unsent.tokens or not self._asked.stream):
            describe = logprobs.for_chat if self._chat else self._positions[index].logprobs
            choice["logprobs"] = describe(unsent.tokens)
        if not self._chat:
            return choice | {"text": unsent.text}
        return choice | {"delta" if self._asked.stream else "message": self._said(index, unsent, run)}

    def _said(self, index: int, unsent: _Unsent, run: Run | None) -> dict[str, Any]:
        said: dict[str, Any] = {} if index in self._opened else {"role": "assistant", "content": ""}
        self._opened.add(index)
        if unsent.text or not (run or unsent.reasoning or unsent.calls):
            said["content"] = unsent.text
        if unsent.reasoning:
            said["reasoning_content"] = unsent.reasoning
        if unsent.calls:
            said["tool_calls"] = [
                call.as_function() | ({"index": place} if self._asked.stream else {})
                for place, call in enumerate(unsent.calls, self._calls_sent[index])
            ]
            self._calls_sent[index] += len(unsent.calls)
            said["content"] = unsent.text or None
        return said

    def _envelope(
        self, choices: list[dict[str, Any]], ended: Sequence[Run] = (), usage: shapes.Usage | None = None
    ) -> str:
        fields = {"id": self._id, "created": self._created, "model": self._model, "choices": choices, "usage": usage}
        if warnings := self._warnings(ended):
            fields["warnings"] = warnings
        shape: type[shapes.Envelope]
        if not self._chat:
            shape, fields["object"] = shapes.Completion, "text_completion"
        elif self._asked.stream:
            shape, fields["object"] = shapes.ChatChunk, "chat.completion.chunk"
        else:
            shape, fields["object"] = shapes.ChatCompletion, "chat.completion"
        return shape.model_validate(fields).model_dump_json(exclude_unset=True)

    def _usage(self) -> shapes.Usage:
        """Adds up the tokens of all choices. A prompt counts once, however many replies it gets."""
        runs = self._runs.values()
        firsts = [run for index, run in self._runs.items() if index % self._asked.n == 0]
        read, written = sum(run.prompt_tokens for run in firsts), sum(run.completion_tokens for run in runs)
        return shapes.Usage(
            prompt_tokens=read,
            completion_tokens=written,
            total_tokens=read + written,
            prompt_tokens_details=shapes.PromptDetails(cached_tokens=sum(run.cached_tokens for run in firsts)),
            completion_tokens_details=shapes.ReplyDetails(reasoning_tokens=sum(run.reasoning_tokens for run in runs)),
        )


def _finish_reason(run: Run) -> shapes.FinishReason:
    if run.finish_reason == "length":
        return "length"
    return "tool_calls" if run.tool_calls else "stop"
