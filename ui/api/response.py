"""Answers one request for text, and cancels its work if the caller hangs up."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Delta, Finished
from tokenpace.engine.core.policy import API
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.front import Front
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.ui.api.answer import Answer, ServerEvent
from tokenpace.ui.api.async_stream import AsyncStream
from tokenpace.ui.api.bodies import Body
from tokenpace.ui.api.errors import ApiError, from_engine
from tokenpace.ui.api.messages import Uploads

AnswerClass = Callable[[Any, Any, ServedTargets], Answer]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # else nginx holds tokens back
]


class GenerationResponse(Response):
    """Sends nothing before the first token, so that whatever fails until then has a status of its own."""

    def __init__(
        self, engine: Front, served: ServedTargets, asked: Body, answer: AnswerClass, uploads: Uploads
    ) -> None:
        super().__init__()
        self._engine, self._served, self._asked = engine, served, asked
        self._answer_class, self._uploads = answer, uploads
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(_disconnection(receive))
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = None
        try:
            answer, stream = await asyncio.to_thread(self._start)
            with AsyncStream(stream) as events:
                output = _output(events, answer)
                async for event in output if self._asked.stream else _settled(output):
                    await self._send_events(send, answer.add(event))
            if not self._asked.stream:
                whole = Response(await asyncio.to_thread(answer.whole), media_type="application/json")
                return await whole(scope, receive, send)
        except Exception as error:
            failure = from_engine(error, self._served.folders())
            if not self._streaming:
                return await failure.response()(scope, receive, send)
        await self._send_events(send, answer.ending(failure))
        await send({"type": "http.response.body", "body": b""})

    def _start(self) -> tuple[Answer, Stream]:
        target = self._served.spelling(self._asked.model)
        requests = self._asked.requests(str(target), self._uploads)
        if target.remote and requests[0].logprobs is not None:
            raise ApiError(
                400, "A remote target gives no `logprobs`. Leave it out.", "logprobs", "unsupported_parameter"
            )
        answer = self._answer_class(self._asked, requests, self._served)
        return answer, self._engine.stream_batch(requests, policy=API)

    async def _send_events(self, send: Send, events: list[ServerEvent]) -> None:
        for data, name in events:
            if not self._streaming:
                self._streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            lines = (f"event: {name}\n" if name else "") + f"data: {_on_one_line(data)}\n\n"
            await send({"type": "http.response.body", "body": lines.encode(), "more_body": True})


async def _output(events: AsyncStream, answer: Answer) -> AsyncIterator[Delta | Finished]:
    async for event in events:
        answer.note(event)
        if isinstance(event, Delta | Finished):
            yield event
    if not answer.complete:
        raise Cancelled


async def _settled(events: AsyncIterator[Delta | Finished]) -> AsyncIterator[Delta | Finished]:
    """Holds each reply's deltas until it ends, because a lone `</think>` can turn its first text into a thought."""
    held: dict[int, list[Delta]] = {}
    async for event in events:
        deltas = held.setdefault(event.index, [])
        if isinstance(event, Delta):
            deltas.append(event)
            continue
        run = event.run
        if "".join(delta.text for delta in deltas) != run.text:
            deltas = [Delta(run.text, (), (), event.index, reasoning=run.reasoning, tool_calls=run.tool_calls)]
        for delta in deltas:
            yield delta
        yield event


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _on_one_line(data: str) -> str:
    """Escapes the line separators that JSON leaves as they are, at which some clients would cut an event."""
    return data.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
