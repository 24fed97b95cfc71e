"""Lets the router use a remote endpoint as it does a local model: requests go in, and the same events come out."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, TypeVar

import httpx

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.events import Finished, Refused
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.remote.call import RemoteCall
from tokenpace.engine.serving.remote.client import Client
from tokenpace.engine.serving.remote.endpoints import Endpoint
from tokenpace.engine.serving.remote.exchange import RemoteExchange
from tokenpace.engine.serving.remote.failures import Unavailable
from tokenpace.engine.serving.remote.redaction import KeyRedactor

log = logging.getLogger(__name__)

LISTING_KEPT_S = 30.0

Result = TypeVar("Result")


class RemoteServer:
    """Runs the requests for one endpoint, on an event loop in a thread of its own."""

    def __init__(self, endpoint: Endpoint, redactor: KeyRedactor, recorder: Recorder) -> None:
        self._endpoint = endpoint
        self._redactor = redactor
        self._recorder = recorder
        self._lock = threading.Lock()
        self._running: set[RemoteExchange] = set()
        self._owners: dict[str, str] | None = None
        self._listed_at: float | None = None
        self._connection: tuple[Client, asyncio.AbstractEventLoop, threading.Thread] | None = None

    def models(self) -> list[str]:
        if self._listed_at is None or time.monotonic() - self._listed_at > LISTING_KEPT_S:
            self._call(self._list(self._client()))
        return list(self._owners or ())

    def generate(self, job: Job, requests: Sequence[Request], policy: RunPolicy) -> None:
        """Sends all the requests at once. Each ends with Finished or Refused, unless it is cancelled first."""
        job.check_cancelled()
        job.report("resolve", f"Waiting for {self._endpoint.name}")
        exchanges = [
            RemoteExchange(RemoteCall(request, policy), index, policy, self._recorder, job.emit)
            for index, request in enumerate(requests)
        ]
        if not self._call(self._run_all(self._client(), job, exchanges)):
            job.check_cancelled()

    def close(self) -> None:
        if self._connection:
            client, loop, thread = self._connection
            self._call(client.http.aclose())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    def _call(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        assert self._connection
        return asyncio.run_coroutine_threadsafe(coroutine, self._connection[1]).result()

    async def _run_all(self, client: Client, job: Job, exchanges: list[RemoteExchange]) -> bool:
        """Runs the exchanges side by side, and returns whether each of them came to an end."""
        if self._owners is None:
            await _until_cancelled(job, [asyncio.create_task(self._identify(client))])
            job.check_cancelled()
        tasks = [asyncio.create_task(self._run(client, exchange)) for exchange in exchanges]
        reports = [asyncio.create_task(self._report(job, task, exchanges[0].policy)) for task in tasks]
        await _until_cancelled(job, tasks)
        return all(await asyncio.gather(*reports))

    async def _run(self, client: Client, exchange: RemoteExchange) -> Finished | Refused:
        owners, model = self._owners or {}, exchange.call.target.model
        exchange.call.adapt_to(owners.get(model) or next(iter(owners.values()), ""), client.dialects.get(model, {}))
        try:
            with self._under_way(exchange):
                return Finished(await exchange.run(client, self._redactor), exchange.index)
        except TokenpaceError as error:
            log.info("A request to %s failed", self._endpoint.name, exc_info=True)
            return Refused(error, exchange.index)

    async def _report(self, job: Job, task: "asyncio.Task[Finished | Refused]", policy: RunPolicy) -> bool:
        """Stores and emits an outcome. It is a task of its own, so that a cancellation cannot lose a finished run."""
        await asyncio.wait([task])
        if task.cancelled():
            return False
        if isinstance(event := task.result(), Finished):
            await asyncio.to_thread(self._recorder.store, event.run, policy)  # other replies are still being timed
        job.emit(event)
        return True

    async def _list(self, client: Client) -> None:
        self._owners = await client.models()
        self._listed_at = time.monotonic()

    async def _identify(self, client: Client) -> None:
        try:
            await self._list(client)
        except TokenpaceError as error:  # a server need not list its models, but one that is down is asked again
            log.info("%s did not list its models", self._endpoint.name, exc_info=True)
            self._owners = None if error.code in ("endpoint_unreachable", "endpoint_busy") else {}

    @contextlib.contextmanager
    def _under_way(self, exchange: RemoteExchange) -> Iterator[None]:
        with self._lock:
            self._running.add(exchange)
            for other in self._running if len(self._running) > 1 else ():
                other.contended = True
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(exchange)

    def _client(self) -> Client:
        """Returns the client that all requests share, so that they reuse its connections."""
        with self._lock:
            if self._connection is None:
                client, loop = self._new_client(), asyncio.new_event_loop()
                thread = threading.Thread(target=loop.run_forever, name="tokenpace-remote", daemon=True)
                thread.start()
                self._connection = client, loop, thread
            return self._connection[0]

    def _new_client(self) -> Client:
        if self._endpoint.problem:
            raise Unavailable(self._endpoint.problem, "endpoint_key")
        try:
            tls = httpx.create_ssl_context() if self._endpoint.url.startswith("https") else None
            return Client(self._endpoint, self._redactor, tls)
        except (ImportError, ValueError):  # not quoted, as a proxy's URL can hold a password
            raise Unavailable(
                f"The proxy in the environment cannot be used for {self._endpoint.name}. Give an http:// one in "
                "HTTPS_PROXY and unset ALL_PROXY, or add the endpoint's host to NO_PROXY.",
                "endpoint_unreachable",
            ) from None


async def _until_cancelled(job: Job, tasks: Sequence[asyncio.Task]) -> None:
    pending = set(tasks)
    while pending:
        _, pending = await asyncio.wait(pending, timeout=POLL_S)
        for task in pending if job.cancelled.is_set() else ():
            task.cancel()
