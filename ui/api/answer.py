"""Answers one request, whole or as a stream of server-sent events, and cancels its work if the caller hangs up."""

import asyncio
import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Choice, Delta, Event, Finished, Refused, Started
from tokenpace.engine.core.notices import by_severity
from tokenpace.engine.core.policy import API
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.front import Front
from tokenpace.engine.hosting.redaction import redact_paths
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.ui.api.bodies import Body, Json
from tokenpace.ui.api.content import Uploads
from tokenpace.ui.api.errors import ApiError, from_engine, unsupported
from tokenpace.ui.api.logprobs import ShownTokens

Output = Delta | Finished
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # else nginx holds tokens back
]


@dataclass
class Answer(Response):
    """The response to a request that runs a model. A subclass starts the work, and writes its protocol's JSON."""

    asked: Any
    served: ServedTargets
    front: Front
    uploads: Uploads

    def __post_init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[bytes | Response | None] = asyncio.Queue()
        """Holds the events of a stream, or one whole response, and then None."""
        self._is_streaming = False

    def start(self) -> Stream:
        raise NotImplementedError

    def read(self, stream: Stream) -> Json | None:
        """Reads the work's events, and returns the whole answer or sends it in parts."""
        raise NotImplementedError

    def fail(self, failure: ApiError) -> None:
        """Sends the last events of a stream that has begun and cannot go on."""

    def send(self, data: Json | str, name: str | None = None) -> None:
        """Sends one event, if the caller asked for a stream."""
        if self.asked.stream:
            text = data if isinstance(data, str) else _json(data).decode()
            # JSON leaves these line separators as they are, and some clients would cut an event at them.
            text = text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
            self._post((f"event: {name}\ndata: {text}\n\n" if name else f"data: {text}\n\n").encode())
            self._is_streaming = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            hung_up = tasks.create_task(_disconnection(receive))
            answering.add_done_callback(lambda _: hung_up.cancel())
            hung_up.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            stream = await asyncio.to_thread(self.start)
        except Exception as error:
            return await from_engine(error, self.served.folders()).response(scope)(scope, receive, send)
        # Each answer has a thread of its own, since long replies would use up a pool.
        threading.Thread(target=self._work, args=(stream, scope), name="tokenpace-api-stream", daemon=True).start()
        with stream:
            if isinstance(item := await self._outbox.get(), Response):
                return await item(scope, receive, send)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            while item:
                await send({"type": "http.response.body", "body": item, "more_body": True})
                item = await self._outbox.get()
            await send({"type": "http.response.body", "body": b""})

    def _work(self, stream: Stream, scope: Scope) -> None:
        try:
            whole = self.read(stream)
            if not self._is_streaming:
                self._post(Response(_json(whole), media_type="application/json"))
        except BaseException as error:  # whatever ends this thread, the caller must get an answer
            failure = from_engine(error, self.served.folders())
            if self._is_streaming:
                self.fail(failure)
            else:
                self._post(failure.response(scope))
        finally:
            self._post(None)

    def _post(self, item: bytes | Response | None) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, item)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@dataclass
class TextAnswer(Answer):
    """The answer of a route that generates text, which has a request and a run for each of its choices."""

    asked: Body
    requests: Sequence[Request] = ()
    started: dict[int, Started] = field(default_factory=dict)
    runs: dict[int, Run] = field(default_factory=dict)
    model: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    def start(self) -> Stream:
        target = self.served.spelling(self.asked.model)
        self.requests = self.asked.requests(str(target), self.uploads)
        if target.remote and self.requests[0].logprobs is not None:
            raise unsupported("logprobs", "A remote target gives no `logprobs`. Leave it out.")
        self.model = self.served.public_name(self.requests[0].target)
        return self.front.stream_batch(self.requests, policy=API)

    def read(self, stream: Stream) -> Json | None:
        output = self._output(stream if self.asked.stream else _settled(stream))
        first = next(output)  # awaited before anything is sent, so that an early failure gets its own HTTP status
        return self.write(itertools.chain([first], output))

    def write(self, output: Iterator[Output]) -> Json | None:
        """Sends the protocol's events for the model's output, and returns the whole answer if there is no stream."""
        raise NotImplementedError

    def warnings(self, runs: Iterable[Run]) -> Json:
        """Returns the field `warnings` for some runs that have ended, or no field if there is nothing to say."""
        of_files = (w for message in self.requests[0].messages for file in message.files for w in file.warnings)
        warnings = by_severity([*self.asked.warnings(), *of_files, *(w for run in runs for w in run.warnings)])
        return {"warnings": [redact_paths(each, self.served.folders()) for each in warnings]} if warnings else {}

    def _output(self, events: Iterable[Event]) -> Iterator[Output]:
        """Yields what the model writes. It raises if any choice fails, since no protocol can fail only one."""
        for event in events:
            match event:
                case Refused():
                    raise event.error
                case Started():
                    self.model = self.served.public_name(event.target)
                    self.started[event.index] = event
                case Delta():
                    yield event
                case Finished(run) if run.finish_reason == "error":
                    message = redact_paths(run.error or "The model failed.", self.served.folders())
                    raise ApiError(502 if run.remote else 500, message)
                case Finished(run) if run.finish_reason == "cancelled":
                    break
                case Finished(run):
                    self.runs[event.index] = run
                    yield event
        if len(self.runs) < len(self.requests):
            raise Cancelled


def _settled(events: Iterable[Event]) -> Iterator[Event]:
    """Holds each reply's deltas until it ends, because a lone `</think>` can turn its first text into a thought."""
    held: dict[int, list[Delta]] = {}
    for event in events:
        deltas = held.setdefault(event.index, [])
        if isinstance(event, Delta):
            deltas.append(event)
            continue
        if isinstance(event, Finished):
            run = event.run
            if "".join(delta.text for delta in deltas) != run.text:
                deltas = [Delta(run.text, (), (), event.index, reasoning=run.reasoning, tool_calls=run.tool_calls)]
            yield from deltas
        yield event


class ReplyPiece(NamedTuple):
    """A piece of a reply that is of one kind: some reasoning, some text with its tokens, or one tool call."""

    kind: Literal["thinking", "text", "call"]
    text: str = ""
    tokens: Sequence[Choice] = ()
    call: ToolCall | None = None


def blocks_of(output: Iterable[Output]) -> Iterator[tuple[str, Iterator[ReplyPiece]]]:
    """Groups a reply's pieces by kind as they come. A reply with nothing in it has one empty text."""

    def pieces() -> Iterator[ReplyPiece]:
        shown, is_empty = ShownTokens(), True
        for event in output:
            delta = event if isinstance(event, Delta) else Delta("", (), ())
            found = [ReplyPiece("thinking", delta.reasoning), ReplyPiece("text", delta.text, shown.push(event))]
            for piece in [*found, *(ReplyPiece("call", call=call) for call in delta.tool_calls)]:
                if piece.text or piece.tokens or piece.call:
                    is_empty = False
                    yield piece
        if is_empty:
            yield ReplyPiece("text")

    return itertools.groupby(pieces(), key=lambda piece: piece.kind)


def _json(data: Json | None) -> bytes:
    return to_json(data, inf_nan_mode="null")  # JSON has no NaN, which a broken model can give
