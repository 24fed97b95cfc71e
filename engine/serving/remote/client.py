"""Speaks HTTP to one endpoint. It is asynchronous, because only then can a wait on a silent server be cancelled."""

import asyncio
import logging
import re
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx

from tokenpace.engine.core.errors import TokenpaceError, brief
from tokenpace.engine.serving.remote.call import Dialect, RemoteCall
from tokenpace.engine.serving.remote.chunks import (
    MAX_EVENT_CHARACTERS,
    Chunk,
    EventReader,
    error_message,
    read_chunk,
    read_models,
)
from tokenpace.engine.serving.remote.endpoints import Endpoint
from tokenpace.engine.serving.remote.failures import Transient, Unavailable, error_for_status, retry_after_s
from tokenpace.engine.serving.remote.redaction import KeyRedactor

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 10.0
KEPT_OPEN_S = 4.0  # under the 5 s after which most servers hang up, so that no request meets a closing connection
LISTING_TIMEOUT_S = 5.0
BACK_OFF_S = (1.0, 2.0, 4.0, 8.0)
"""The pauses before each further try, unless the server asks for others."""
QUOTED_CHARACTERS = 400
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class Client:
    """The connections to one endpoint, and what its answers have shown about it."""

    def __init__(self, endpoint: Endpoint, redactor: KeyRedactor, tls: ssl.SSLContext | None) -> None:
        self.endpoint = endpoint
        self.renamings: set[tuple[str, str]] = set()
        """Pairs of the model that answered and the one that was asked for, which have been reported once."""
        self.dialects: dict[str, Dialect] = {}
        """For each model, the spellings that the server accepted, so that only the first request is rejected."""
        self.open_thinkers: set[str] = set()
        """The models whose prompt opens a thought on the server, as a reply with only a closing marker has shown."""
        self._url = endpoint.url
        self._redactor = redactor
        self.http = httpx.AsyncClient(
            headers={"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}),
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=256, keepalive_expiry=KEPT_OPEN_S),
            follow_redirects=False,
            verify=tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=not _LOOPBACK.fullmatch(urlsplit(endpoint.url).hostname or ""),  # a proxy cannot reach loopback
        )

    async def models(self) -> dict[str, str]:
        """Lists the server's models. If /v1 was only a guess it also tries /v3, as OpenVINO Model Server has it."""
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
                raise error_for_status(self.endpoint, "/models", response.status_code, self.quote(error_message(body)))
            return {self._redactor.hide(name): owner for name, owner in read_models(body).items()}

    async def open(self, call: RemoteCall, sending: Callable[[], None]) -> httpx.Response:
        """Sends a call until the server accepts its fields, and returns the response before its body is read."""
        endpoint = self.endpoint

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
                        self.dialects.setdefault(call.target.model, {}).update(call.dialect)
                        return response
                    complaint = self.quote(error_message(await _read(response)))
            status = response.status_code
            if status in (400, 422) and call.respell(complaint):
                continue
            error = error_for_status(endpoint, call.path, status, complaint, call.rejected_setting(complaint))
            if isinstance(error, Transient):
                error.retry_after_s = retry_after_s(response.headers.get("Retry-After", ""))
            raise error

    async def chunks(self, response: httpx.Response) -> AsyncIterator[list[Chunk]]:
        """Yields the reply's chunks, in one list for all that arrived at the same moment."""
        kind = response.headers.get("Content-Type", "").lower()
        if kind.startswith(("application/json", "text/html")):
            yield [read_chunk(await _read(response)), Chunk(done=True)]
            return
        reader = EventReader()
        async for data in response.aiter_bytes():
            yield [read_chunk(event) for event in reader.push(data)]
        yield [read_chunk(event) for event in reader.flush()]

    def quote(self, text: str) -> str:
        """Makes a server's text fit to show. Keys are hidden before it is shortened, which could cut one in two."""
        text = " ".join(self._redactor.hide(text).encode(errors="replace").decode().split())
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
