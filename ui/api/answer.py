"""From the engine's events to one response, whole or in chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tokenpace.engine.core.choices import Choice
from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Delta, Event, Finished, Refused, Started
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.hosting.redaction import hide_paths
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.ui.api import logprobs, shapes
from tokenpace.ui.api.errors import ApiError


class Answer:
    def __init__(self, requests: Sequence[Request], samples: int, served: ServedTargets) -> None:
        self.requests = requests
        self._samples = samples
        self._served = served
        self._chat = bool(requests[0].messages)
        self._id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._model = served.public_name(requests[0].target)
        self._runs: dict[int, Run] = {}
        self._tokens: dict[int, list[Choice]] = defaultdict(list)
        self._positions = [logprobs.TextPosition(request.prompt or "") for request in requests]
        self._begun: set[int] = set()

    @property
    def complete(self) -> bool:
        return len(self._runs) == len(self.requests)

    def note(self, event: Event) -> None:
        """Raises if a choice has failed: the protocol has no way to fail only one."""
        if isinstance(event, Refused):
            raise event.error
        if isinstance(event, Started):
            self._model = self._served.public_name(event.target)
        elif isinstance(event, Delta):
            self._tokens[event.index] += event.choices
        elif isinstance(event, Finished):
            if event.run.finish_reason == "cancelled":
                raise Cancelled("The server is shutting down.")
            if event.run.finish_reason == "error":
                message = hide_paths(event.run.error or "The model failed.", self._served.folders())
                raise ApiError(502 if event.run.remote else 500, message)
            self._runs[event.index] = event.run

    def whole(self) -> str:
        choices = [
            self._choice(index, run.text, self._tokens[index], run, "message")
            for index, run in sorted(self._runs.items())
        ]
        return self._envelope(choices, list(self._runs.values()), self._usage(), streamed=False)

    def openings(self) -> list[str]:
        """The official client needs the choices opened in order, and counts a first chunk's logprobs twice."""
        needed = self._chat and not self._begun and (len(self.requests) > 1 or self.requests[0].logprobs is not None)
        indexes = range(len(self.requests)) if needed else ()
        return [self._envelope([self._choice(index, "", (), None, "delta")]) for index in indexes]

    def chunk(self, event: Delta | Finished) -> str:
        if isinstance(event, Finished):
            return self._envelope([self._choice(event.index, "", (), event.run, "delta")], [event.run])
        return self._envelope([self._choice(event.index, event.text, event.choices, None, "delta")])

    def usage_chunk(self) -> str:
        return self._envelope([], usage=self._usage())

    def _choice(self, index: int, text: str, tokens: Sequence[Choice], run: Run | None, field: str) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "finish_reason": None, "logprobs": None}
        if run:
            choice["finish_reason"] = "length" if run.finish_reason == "length" else "stop"
            choice["completion_tokens"] = run.completion_tokens
        if self.requests[index].logprobs is not None and (tokens or field == "message"):
            choice["logprobs"] = logprobs.for_chat(tokens) if self._chat else self._positions[index].logprobs(tokens)
        if not self._chat:
            return choice | {"text": text}
        if index not in self._begun:
            self._begun.add(index)
            return choice | {field: {"role": "assistant", "content": text}}
        return choice | {field: {} if run else {"content": text}}

    def _envelope(
        self,
        choices: list[dict[str, Any]],
        ended: Sequence[Run] = (),
        usage: shapes.Usage | None = None,
        streamed: bool = True,
    ) -> str:
        fields = {"id": self._id, "created": self._created, "model": self._model, "choices": choices, "usage": usage}
        if warnings := dict.fromkeys(warning for run in ended for warning in run.warnings):
            fields["warnings"] = [hide_paths(warning, self._served.folders()) for warning in warnings]
        shape: type[shapes.Envelope]
        if not self._chat:
            shape, fields["object"] = shapes.Completion, "text_completion"
        elif streamed:
            shape, fields["object"] = shapes.ChatChunk, "chat.completion.chunk"
        else:
            shape, fields["object"] = shapes.ChatCompletion, "chat.completion"
        return shape.model_validate(fields).model_dump_json(exclude_unset=True)

    def _usage(self) -> shapes.Usage:
        """A prompt counts once, however many replies it gets."""
        firsts = [run for index, run in self._runs.items() if index % self._samples == 0]
        read = sum(run.prompt_tokens for run in firsts)
        written = sum(run.completion_tokens for run in self._runs.values())
        cached = [run.cached_tokens for run in firsts]
        return shapes.Usage(
            prompt_tokens=read,
            completion_tokens=written,
            total_tokens=read + written,
            prompt_tokens_details=shapes.PromptDetails(cached_tokens=None if None in cached else sum(cached)),
        )
