"""Writes the answer of /v1/responses: a list of output items, which a stream builds up event by event."""

import itertools
import json
import uuid
from collections.abc import Sequence
from typing import Any

from tokenpace.engine.core.events import Choice, Delta, Finished
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.ui.api import logprobs
from tokenpace.ui.api.answer import Answer, ServerEvent
from tokenpace.ui.api.errors import ApiError
from tokenpace.ui.api.responses.body import ResponsesBody

Json = dict[str, Any]

_ECHOED = {"temperature", "top_p", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "reasoning"}


class ResponseAnswer(Answer):
    _asked: ResponsesBody

    def __init__(self, asked: ResponsesBody, requests: Sequence[Request], served: ServedTargets) -> None:
        super().__init__(asked, requests, served)
        self._id = f"resp_{uuid.uuid4().hex}"
        self._output: list[Json] = []
        self._open_part: Json | None = None
        self._shown = logprobs.ShownTokens()
        self._numbers = itertools.count()
        self._unsent: list[ServerEvent] = []
        self._has_begun = False

    def add(self, event: Delta | Finished) -> list[ServerEvent]:
        if not self._has_begun:
            self._has_begun = True
            self._send("created", response=self._response("in_progress"))
            self._send("in_progress", response=self._response("in_progress"))
        if isinstance(event, Delta):
            self._write("reasoning_text", event.reasoning, [])
            self._write("output_text", event.text, self._shown.push(event))
            for call in event.tool_calls:
                self._call(call)
        else:
            self._write("output_text", "", self._shown.finish())
            if not self._output:
                self._open("output_text")
            self._close(_status(event.run))
        return self._take_unsent()

    def whole(self) -> str:
        return json.dumps(self._response(_status(self._runs[0])), ensure_ascii=False)

    def ending(self, failure: ApiError | None) -> list[ServerEvent]:
        status = "failed" if failure else _status(self._runs[0])
        error = {"code": "server_error", "message": str(failure)} if failure else None
        self._send(status, response=self._response(status) | {"error": error})
        return self._take_unsent()

    def _write(self, kind: str, text: str, tokens: Sequence[Choice]) -> None:
        if not (text or tokens):
            return
        part = self._open_part if self._open_part and self._open_part["type"] == kind else self._open(kind)
        part["text"] += text
        extra: Json = {}
        if kind == "output_text":
            extra["logprobs"] = logprobs.for_chat(tokens).model_dump()["content"]
            part["logprobs"] += extra["logprobs"]
        self._send(f"{kind}.delta", **self._place(), content_index=0, delta=text, **extra)

    def _open(self, kind: str) -> Json:
        part: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            part |= {"annotations": [], "logprobs": []}
            self._add_item("msg", type="message", role="assistant", content=[])
        else:
            self._add_item("rs", type="reasoning", summary=[], content=[])
        self._send("content_part.added", **self._place(), content_index=0, part=part)
        self._output[-1]["content"].append(part)
        self._open_part = part
        return part

    def _close(self, status: str = "completed") -> None:
        if part := self._open_part:
            self._open_part = None
            extra = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            self._send(f"{part['type']}.done", **self._place(), content_index=0, text=part["text"], **extra)
            self._send("content_part.done", **self._place(), content_index=0, part=part)
            self._end_item(status)

    def _call(self, call: ToolCall) -> None:
        self._add_item("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
        self._send("function_call_arguments.delta", **self._place(), delta=call.arguments)
        self._send("function_call_arguments.done", **self._place(), name=call.name, arguments=call.arguments)
        self._output[-1]["arguments"] = call.arguments
        self._end_item("completed")

    def _add_item(self, prefix: str, **item: Any) -> None:
        self._close()
        self._output.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item})
        self._send("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, status: str) -> None:
        self._output[-1]["status"] = status
        self._send("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _send(self, kind: str, **fields: Any) -> None:
        if self._asked.stream:
            event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
            self._unsent.append(ServerEvent(json.dumps(event, ensure_ascii=False), event["type"]))

    def _take_unsent(self) -> list[ServerEvent]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def _response(self, status: str) -> Json:
        asked, run = self._asked, self._runs.get(0) if status != "in_progress" else None
        response = {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "instructions": asked.instructions or None,
            "output": self._output,
            "store": False,
            "text": asked.text.model_dump(by_alias=True, exclude_unset=True) or {"format": {"type": "text"}},
            "usage": run and _usage(run),
            **asked.model_dump(include=_ECHOED),
        }
        return response | ({"warnings": warnings} if (warnings := self._warnings([run] if run else [])) else {})


def _status(run: Run) -> str:
    return "incomplete" if run.finish_reason == "length" else "completed"


def _usage(run: Run) -> Json:
    return {
        "input_tokens": run.prompt_tokens,
        "input_tokens_details": {"cached_tokens": run.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": run.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": run.reasoning_tokens},
        "total_tokens": run.prompt_tokens + run.completion_tokens,
    }
