"""Runs requests on a remote endpoint as on a local model: requests go in, and the same events come out.

The HTTP is asynchronous, because only then can a wait on a silent server be cancelled.
"""

import asyncio
import logging
import re
import ssl
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError, brief
from tokenpace.engine.core.events import Delta, Finished, Progress, Refused, Started
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import FinishReason, Run, Runtime
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.remote import chunks
from tokenpace.engine.serving.remote.call import Dialect, RemoteCall
from tokenpace.engine.serving.remote.endpoints import Endpoint, KeyRedactor
from tokenpace.engine.serving.remote.failures import Transient, Unavailable, error_for_status, retry_after_s
from tokenpace.engine.serving.remote.reply import RemoteReply, estimate_tokens

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 10.0
KEPT_OPEN_S = 4.0  # under the 5 s after which most servers hang up, so that no request meets a closing connection
LISTING_TIMEOUT_S = 5.0
LISTING_KEPT_S = 30.0
BACK_OFF_S = (1.0, 2.0, 4.0, 8.0)
"""The pauses before each retry, unless the server sends Retry-After."""
QUOTED_CHARACTERS = 400
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_LAST_BYTES_S = 0.1
_RETRIES_WHILE_SOMEONE_WAITS = 2  # for a failing server; a busy server gets all of BACK_OFF_S
_FAILED_ENDINGS = ("error", "abort", "insufficient_system_resource")

Result = TypeVar("Result")


class Client:
    """Holds the connections to one endpoint, and what its answers have shown about it. It has a thread of its own."""

    def __init__(self, endpoint: Endpoint, redactor: KeyRedactor, recorder: Recorder) -> None:
        self.endpoint, self.redactor, self.recorder = endpoint, redactor, recorder
        self.renamings: set[tuple[str, str]] = set()
        """Pairs of (model that answered, model asked for) that have been reported, so that each is reported once."""
        self._dialects: dict[str, Dialect] = {}
        """For each model, the spellings that the server accepted, so that only the first request is rejected."""
        self.open_thinkers: set[str] = set()
        """Models whose server-side template opens `<think>`, as shown by a reply that has only the closing marker."""
        self._url = endpoint.url
        self._owners: dict[str, str] | None = None  # model name → its `owned_by`
        self._listed_at: float | None = None
        self._running: set[_Exchange] = set()
        self._http = _connect(endpoint)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="tokenpace-remote", daemon=True)
        self._thread.start()

    def models(self) -> list[str]:
        """Returns the endpoint's models, from a recent answer if there is one."""
        if self._listed_at is None or time.monotonic() - self._listed_at > LISTING_KEPT_S:
            self._wait_for(self._list())
        return list(self._owners or ())

    def generate(self, job: Job, requests: Sequence[Request], policy: RunPolicy) -> None:
        """Sends all the requests at once. Each ends with Finished or Refused, unless it is cancelled first."""
        job.check_cancelled()
        job.report("resolve", f"Waiting for {self.endpoint.name}")
        exchanges = [_Exchange(self, job, request, index, policy) for index, request in enumerate(requests)]
        self._wait_for(self._run_all(job, exchanges))

    def close(self) -> None:
        self._wait_for(self._http.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait_for(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _run_all(self, job: Job, exchanges: list["_Exchange"]) -> None:
        if self._owners is None:
            await _cancellable(job, self._identify())
            job.check_cancelled()
        for error in await asyncio.gather(*map(self._run, exchanges), return_exceptions=True):
            if error:
                raise error

    async def _run(self, exchange: "_Exchange") -> None:
        owners, model = self._owners or {}, exchange.call.target.model
        exchange.call.adapt_to(owners.get(model) or next(iter(owners.values()), ""), self._dialects.get(model, {}))
        self._running.add(exchange)
        for each in self._running:
            each.contended |= len(self._running) > 1
        try:
            event = await _cancellable(exchange.job, exchange.outcome())
        finally:
            self._running.remove(exchange)
        # Storing a run can wait for the disk, which must not delay the replies that this loop is timing.
        await asyncio.to_thread(self.recorder.emit, exchange.job, exchange.policy, event)

    async def _identify(self) -> None:
        try:
            await self._list()
        except TokenpaceError as error:  # a server need not list its models, but one that is down is asked again
            log.info("%s did not list its models", self.endpoint.name, exc_info=True)
            self._owners = None if error.code in ("endpoint_unreachable", "endpoint_busy") else {}

    async def _list(self) -> None:
        """Lists the server's models. If /v1 was a guess and fails, it tries /v3, which OpenVINO Model Server uses."""
        try:
            await self._list_at(self._url)
        except TokenpaceError as error:
            if not self.endpoint.path_is_guessed:
                raise
            log.info("%s lists no models under /v1", self.endpoint.name, exc_info=True)
            try:
                await self._list_at(self.endpoint.url.removesuffix("/v1") + "/v3")
            except TokenpaceError:
                raise error from None

    async def _list_at(self, url: str) -> None:
        seconds = min(LISTING_TIMEOUT_S, self.endpoint.timeout_s)
        with self.explained(seconds):
            async with asyncio.timeout(seconds), self._http.stream("GET", url + "/models") as response:
                body = await _read(response)
            if not response.is_success:
                complaint = self.quote(chunks.error_message(body))
                raise error_for_status(self.endpoint, "/models", response.status_code, complaint)
            self._owners = {self.redactor.hide(name): owner for name, owner in chunks.read_models(body).items()}
        self._url, self._listed_at = url, time.monotonic()

    async def open(self, call: RemoteCall, sending: Callable[[], None]) -> httpx.Response:
        """Sends a call until the server accepts its fields, and returns the response before its body is read."""
        endpoint = self.endpoint

        async def trace(step: str, _: dict[str, Any]) -> None:
            if step.endswith("send_request_headers.started"):
                sending()

        while True:
            with self.explained(endpoint.timeout_s):
                url = self._url + call.path
                request = self._http.build_request("POST", url, json=call.body(), extensions={"trace": trace})
                async with asyncio.timeout(endpoint.timeout_s):
                    response = await self._http.send(request, stream=True)
                    if response.is_success:
                        self._dialects.setdefault(call.target.model, {}).update(call.dialect)
                        return response
                    complaint = self.quote(chunks.error_message(await _read(response)))
            status = response.status_code
            if status in (400, 422) and call.respell(complaint):
                continue
            error = error_for_status(endpoint, call.path, status, complaint, call.rejected_setting(complaint))
            if isinstance(error, Transient):
                error.retry_after_s = retry_after_s(response.headers.get("Retry-After", ""))
            raise error

    def quote(self, text: str) -> str:
        """Redacts keys from a server's text and then shortens it. The other order could leave part of a key visible."""
        text = " ".join(self.redactor.hide(text).encode(errors="replace").decode().split())
        return text if len(text) <= QUOTED_CHARACTERS else text[:QUOTED_CHARACTERS] + "…"

    @contextmanager
    def explained(self, timeout_s: float) -> Iterator[None]:
        """Turns the HTTP library's errors in this block into ours, with no key in them."""
        who = f"The endpoint {self.endpoint.name}"
        try:
            yield
        except TimeoutError:
            message = (
                f"{who} timed out: it wrote nothing for {timeout_s:g} s. Check the server, or raise its timeout_s."
            )
            failure = Unavailable(message, "endpoint_timeout")
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.InvalidURL) as error:
            message = f"{who} cannot be reached ({self._cause(error)}). Check its URL, and that it runs."
            failure = Unavailable(message, "endpoint_unreachable")
        except (httpx.HTTPError, OSError) as error:
            message = f"{who} broke the connection ({self._cause(error)}), so its answer was cut short."
            failure = Transient(message, "endpoint_cut")
        except ValueError as error:
            if type(error) is not ValueError:  # an InputError is explained already
                raise
            message = f"{who} sent {self.quote(str(error))}. Check that its URL is an OpenAI API's."
            failure = Unavailable(message, "endpoint_protocol")
        else:
            return
        raise failure from None  # a chained traceback could show a key that the server repeated

    def _cause(self, error: Exception) -> str:
        return self.quote(brief(error, limit=chunks.MAX_EVENT_CHARACTERS))


class _Exchange:
    """One request to a server, with its retries and its clock."""

    def __init__(self, client: Client, job: Job, request: Request, index: int, policy: RunPolicy) -> None:
        self.job, self.policy = job, policy
        self.call = RemoteCall(request, policy)
        self.contended = False
        self._client, self._index, self._clock = client, index, client.recorder.clock
        self._make_run = client.recorder.run_maker(policy)
        self._who = f"The endpoint {client.endpoint.name}"
        self._created_at = datetime.now(UTC)
        self._queued = self._sent = 0.0
        self._has_started = False

    async def outcome(self) -> Finished | Refused:
        """Retries until there is a run or an error. A failure gives a run only if some of its text was streamed."""
        self._queued = self._sent = self._clock()
        tries = 0
        try:
            while True:
                try:
                    return Finished(await self._attempt(), self._index)
                except Transient as error:
                    await self._pause_after(error, tries)
                    tries += 1
        except TokenpaceError as error:
            log.info("A request to %s failed", self.call.target.device, exc_info=True)
            return Refused(error, self._index)

    async def _pause_after(self, error: Transient, tries: int) -> None:
        """Waits until the next try, or raises if there is to be none."""
        is_busy, endpoint = error.code == "endpoint_busy", self._client.endpoint
        pauses = BACK_OFF_S[: _RETRIES_WHILE_SOMEONE_WAITS if self.policy.live and not is_busy else None]
        if tries >= len(pauses):
            raise error
        if (error.retry_after_s or 0) > endpoint.timeout_s:
            message = f"{self._who} is busy. Try again in {error.retry_after_s:,.0f} s."
            raise Unavailable(message, "endpoint_busy") from None
        pause_s = pauses[tries] if error.retry_after_s is None else error.retry_after_s
        message = f"{endpoint.name} {'is busy' if is_busy else 'failed'}: trying again in {pause_s:.0f} s"
        self.job.emit(Progress("wait", message, None, self._index))
        await asyncio.sleep(pause_s)

    async def _attempt(self) -> Run:
        client, call, held = self._client, self.call, list[Delta]()
        response = await client.open(call, self._start_clock)
        if not self._has_started:
            self._has_started, guess = True, estimate_tokens(call.plain_prompt)
            self.job.emit(Started(str(call.target), call.prompt, guess, False, tuple(call.warnings()), self._index))
        # Without streaming, deltas are buffered, so that a reply which breaks off can be retried.
        show = self.job.emit if self.policy.streamed else held.append
        in_thought = self.policy.streamed and call.target.model in client.open_thinkers
        reply = RemoteReply(call, client.redactor, lambda delta: show(replace(delta, index=self._index)), in_thought)
        interruption: FinishReason | None = None
        error = None
        try:
            await self._receive(response, reply)
        except asyncio.CancelledError:
            interruption = None if reply.complete else "cancelled"
        except TokenpaceError as failure:
            log.info("A reply from %s broke off", call.target.device, exc_info=True)
            if not reply.complete:
                if not (self.policy.streamed and reply.has_shown_text):
                    raise
                interruption, error = "error", failure.notice
        finally:
            with suppress(asyncio.CancelledError):  # a cancellation must not lose a whole reply
                await response.aclose()
        if not interruption and reply.is_missing:
            if reply.was_filtered:
                raise InputError(f"{self._who} withheld its reply, because of its content filter.", "endpoint_refused")
            raise Transient(f"{self._who} answered with no reply in it. Check the server.", "endpoint_no_reply")
        run = self._record(reply, interruption, error)
        if reply.closed_unopened:
            client.open_thinkers.add(call.target.model)
        elif in_thought and not run.reasoning and not interruption:
            client.open_thinkers.discard(call.target.model)
        for delta in held:
            self.job.emit(delta)
        return run

    async def _receive(self, response: httpx.Response, reply: RemoteReply) -> None:
        client, arriving, timeout_s = self._client, _arrivals(response), self._client.endpoint.timeout_s
        with client.explained(timeout_s):
            async with asyncio.timeout(timeout_s) as patience:
                async for together in arriving:
                    time_s = self._clock() - self._sent
                    for chunk in together:
                        if chunk.error is not None or chunk.finish_reason in _FAILED_ENDINGS:
                            said = client.quote(chunk.error or "it gave no reason")
                            raise Transient(f"{self._who} failed in mid-reply: {said}", "endpoint_failed")
                        if not reply.over:
                            reply.accept(chunk, time_s)
                        if chunk.written:  # empty chunks could go on for ever
                            patience.reschedule(asyncio.get_running_loop().time() + timeout_s)
                    if reply.over:
                        break
        if reply.was_closed:  # drain the response so that the connection can be reused; errors here do not matter
            with suppress(TimeoutError, httpx.HTTPError, ValueError):
                async with asyncio.timeout(_LAST_BYTES_S):
                    async for _ in arriving:
                        pass
        if not reply.complete:
            raise Transient(f"{self._who} closed the stream early: the reply is cut short.", "endpoint_cut")

    def _start_clock(self) -> None:
        self._sent = self._clock()

    def _record(self, reply: RemoteReply, interruption: FinishReason | None, error: str | None) -> Run:
        client, call, fields = self._client, self.call, reply.finish(interruption)
        served = client.quote(reply.model)
        warnings = [*call.warnings(), *(each.reworded(client.quote(each)) for each in fields.pop("warnings"))]
        # Servers often add a version to the name. Another name is reported once, and not on every row of a batch.
        if served and not served.startswith(call.target.model) and (served, call.target.model) not in client.renamings:
            client.renamings.add((served, call.target.model))
            message = f"The server answered as the model {served}, not {call.target.model}."
            warnings.append(Notice(message, "other_model_answered", field="target", severity="serious"))
        details = {"path": call.path, "served_model": served or None}
        return self._make_run(
            call.request,
            Runtime(backend="remote", device_name=f"Remote endpoint {call.target.device}", details=details),
            created_at=self._created_at,
            target=str(call.target),
            prompt=call.prompt,
            error=error,
            queue_s=self._sent - self._queued,
            contended=self.contended,
            warnings=warnings,
            remote=True,
            images=tuple(call.request.all_images),
            **fields,
        )


def _connect(endpoint: Endpoint) -> httpx.AsyncClient:
    if endpoint.problem:
        raise Unavailable(endpoint.problem, "endpoint_key")
    key = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
    is_secure = endpoint.url.startswith("https")  # plain HTTP is spared the slow reading of certificates
    try:
        return httpx.AsyncClient(
            headers={"Accept-Encoding": "identity", **key},
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=256, keepalive_expiry=KEPT_OPEN_S),
            follow_redirects=False,
            verify=httpx.create_ssl_context() if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=not _LOOPBACK.fullmatch(urlsplit(endpoint.url).hostname or ""),  # a proxy cannot reach loopback
        )
    except (ImportError, ValueError):  # not quoted, as a proxy's URL can hold a password
        raise Unavailable(
            f"The proxy in the environment cannot be used for {endpoint.name}. Give an http:// one in "
            "HTTPS_PROXY and unset ALL_PROXY, or add the endpoint's host to NO_PROXY.",
            "endpoint_unreachable",
        ) from None


async def _cancellable(job: Job, coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Runs a coroutine, and cancels it when the job is cancelled. If it still returns a result, that is kept."""
    task = asyncio.create_task(coroutine)
    while not task.done():
        await asyncio.wait([task], timeout=POLL_S)
        if job.cancelled.is_set():
            task.cancel()
    if task.cancelled():
        raise Cancelled
    return task.result()


async def _arrivals(response: httpx.Response) -> AsyncIterator[list[chunks.Chunk]]:
    """Yields a reply's chunks, in one list for all that arrived at the same moment."""
    if response.headers.get("Content-Type", "").lower().startswith(("application/json", "text/html")):
        yield [chunks.read_chunk(await _read(response)), chunks.Chunk(done=True)]
        return
    reader = chunks.EventReader()
    async for data in response.aiter_bytes():
        yield list(map(chunks.read_chunk, reader.push(data)))
    yield list(map(chunks.read_chunk, reader.flush()))


async def _read(response: httpx.Response) -> str:
    body = bytearray()
    try:
        async for data in response.aiter_bytes():
            body += data
            if len(body) > chunks.MAX_EVENT_CHARACTERS:
                raise ValueError(f"an answer of over {chunks.MAX_EVENT_CHARACTERS:,} bytes")
    finally:
        await response.aclose()
    return body.decode("utf-8-sig", "replace")
