"""HTTP to one endpoint. It is asynchronous because only then can a wait on a silent server be cut short."""

import asyncio
import logging
import re
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx

from tokenpace.engine.core.errors import ModelError, TokenpaceError, brief
from tokenpace.engine.serving.remote.call import RemoteCall
from tokenpace.engine.serving.remote.chunks import Chunk, error_message, read_chunk, read_models
from tokenpace.engine.serving.remote.endpoints import Endpoint
from tokenpace.engine.serving.remote.failures import BUSY_STATUSES, Unavailable, refusal, retry_after_s
from tokenpace.engine.serving.remote.redaction import Redactor
from tokenpace.engine.serving.remote.sse import MAX_EVENT_CHARACTERS, EventReader

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 10.0
KEPT_OPEN_S = 4.0  # under the 5 s after which most servers hang up, so that no request meets a closing connection
LISTING_TIMEOUT_S = 5.0
BACK_OFF_S = (1.0, 2.0, 4.0, 8.0)
QUOTED_CHARACTERS = 400
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class Client:
    def __init__(self, endpoint: Endpoint, redactor: Redactor, tls: ssl.SSLContext | None) -> None:
        self.endpoint = endpoint
        self.renamings: set[tuple[str, str]] = set()
        """The names under which the server has answered for other names, once that has been said."""
        self._url = endpoint.url
        self._redactor = redactor
        self.http = httpx.AsyncClient(
            headers={"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}),
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=256, keepalive_expiry=KEPT_OPEN_S),
            follow_redirects=False,
            verify=tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=not _LOOPBACK.fullmatch(urlsplit(endpoint.url).hostname or ""),  # no proxy leads here
        )

    async def models(self) -> dict[str, str]:
        """OpenVINO Model Server speaks the protocol under /v3, which is tried if /v1 was only a guess."""
        try:
            return await self._models_at(self._url)
        except TokenpaceError as error:
            if not self.endpoint.path_is_guessed:
                raise
            log.info("%s lists no models under /v1", self.endpoint.name, exc_info=True)
            elsewhere = self.endpoint.url.removesuffix("/v1") + "/v3"
            try:
                models = await self._models_at(elsewhere)
            except TokenpaceError:
                raise error from None
            self._url = elsewhere
            return models

    async def _models_at(self, url: str) -> dict[str, str]:
        seconds = min(LISTING_TIMEOUT_S, self.endpoint.timeout_s)
        with self.explained(seconds):
            async with asyncio.timeout(seconds), self.http.stream("GET", url + "/models") as response:
                body = await _read(response)
            if not response.is_success:
                raise refusal(self.endpoint, "/models", response.status_code, self.quote(error_message(body)))
            return {self._redactor.hide(name): owner for name, owner in read_models(body).items()}

    async def open(
        self, call: RemoteCall, sending: Callable[[], None], report: Callable[[str], None]
    ) -> httpx.Response:
        """The only place that tries again, and no text has been read by then."""
        endpoint, pauses = self.endpoint, iter(BACK_OFF_S)

        async def trace(step: str, _: dict[str, Any]) -> None:
            if step.endswith("send_request_headers.started"):
                sending()

        while True:
            with self.explained(endpoint.timeout_s):
                url = self._url + call.path
                request = self.http.build_request("POST", url, json=call.body(), extensions={"trace": trace})
                async with asyncio.timeout(endpoint.timeout_s):
                    response = await self.http.send(request, stream=True)
                    if response.is_success:
                        return response
                    complaint = self.quote(error_message(await _read(response)))
            status = response.status_code
            if status in (400, 422) and call.give_way(complaint):
                continue
            error = refusal(endpoint, call.path, status, complaint)
            if status not in BUSY_STATUSES or (pause_s := next(pauses, None)) is None:
                raise error
            asked_s = retry_after_s(response.headers.get("Retry-After", ""))
            if asked_s is not None and asked_s > endpoint.timeout_s:
                raise Unavailable(f"The endpoint {endpoint.name} is busy ({status}). Try again in {asked_s:,.0f} s.")
            pause_s = pause_s if asked_s is None else asked_s
            report(f"{endpoint.name} is busy ({status}): trying again in {pause_s:.0f} s")
            await asyncio.sleep(pause_s)

    async def chunks(self, response: httpx.Response) -> AsyncIterator[list[Chunk]]:
        """Those that arrived together come together."""
        kind = response.headers.get("Content-Type", "").lower()
        if kind.startswith(("application/json", "text/html")):
            yield [read_chunk(await _read(response)), Chunk(done=True)]
            return
        reader = EventReader()
        async for data in response.aiter_bytes():
            yield [read_chunk(event) for event in reader.push(data)]
        yield [read_chunk(event) for event in reader.flush()]

    def quote(self, text: str) -> str:
        """Keys go first: one that had been cut in two would no longer be found."""
        text = " ".join(self._redactor.hide(text).encode(errors="replace").decode().split())
        return text if len(text) <= QUOTED_CHARACTERS else text[:QUOTED_CHARACTERS] + "…"

    @contextmanager
    def explained(self, timeout_s: float) -> Iterator[None]:
        who = f"The endpoint {self.endpoint.name}"
        try:
            yield
        except TimeoutError:
            failure: ModelError = Unavailable(
                f"{who} timed out: it wrote nothing for {timeout_s:g} s. Check the server, or raise its timeout_s."
            )
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.InvalidURL) as error:
            failure = Unavailable(f"{who} cannot be reached ({self._cause(error)}). Check its URL, and that it runs.")
        except (httpx.HTTPError, OSError) as error:
            failure = Unavailable(f"{who} broke the connection ({self._cause(error)}), so its answer was cut short.")
        except ValueError as error:
            if type(error) is not ValueError:  # an InputError, already explained
                raise
            failure = ModelError(f"{who} sent {self.quote(str(error))}. Check that its URL is an OpenAI API's.")
        else:
            return
        raise failure from None  # a traceback would show the server's own words

    def _cause(self, error: Exception) -> str:
        return self.quote(brief(error, limit=MAX_EVENT_CHARACTERS))


async def _read(response: httpx.Response) -> str:
    body = bytearray()
    try:
        async for data in response.aiter_bytes():
            body += data
            if len(body) > MAX_EVENT_CHARACTERS:
                raise ValueError(f"an answer of over {MAX_EVENT_CHARACTERS:,} bytes")
    finally:
        await response.aclose()
    return body.decode("utf-8-sig", "replace")
