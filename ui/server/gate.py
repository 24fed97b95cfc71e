"""The server's only middleware. It checks where each request comes from, who sends it, and how large it is."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gradio as gr
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenpace.engine.hosting.limits import Busy, Caller, Rate
from tokenpace.ui.api.errors import ApiError, from_engine
from tokenpace.ui.api.metrics import Metrics
from tokenpace.ui.server import callers, checks
from tokenpace.ui.server.login import FAILURES_PER_MINUTE, KEY_HOLDER, Login
from tokenpace.ui.web.gradio_compat import leftovers
from tokenpace.ui.web.gradio_compat import routes as gradio_routes
from tokenpace.ui.web.site import Site

log = logging.getLogger(__name__)

CALLS_PER_REQUEST = 20  # opening a tab takes several calls that run no model
MIN_CALLS_PER_MINUTE = 600
MAX_CONNECTIONS = 256  # of one client of a public server
MAX_API_CONNECTIONS = 64  # of one client of a public server
MAX_OPEN_API_REQUESTS = 256  # of everyone, in either mode
MAX_API_BODY_BYTES = 4 * 2**20
_FORM_BYTES = 2**16
_ERROR_CODES = {401: "invalid_api_key", 403: "foreign_origin", 429: "rate_limit_exceeded"}


@dataclass(frozen=True)
class Access:
    """The operator's rules for who may use the server."""

    api_key: str | None = None
    hosts: Collection[str] | None = None
    """The only names that the server answers to. Without them, a website could point its own name here."""
    login: Login | None = None


class Gate:
    def __init__(self, app: ASGIApp, site: Site, access: Access, metrics: Metrics, page: gr.Blocks | None) -> None:
        self._app, self._site, self._access = app, site, access
        self._metrics, self._page = metrics, page
        hosting = site.hosting
        self._framable = hosting.proxy or (site.public and access.hosts is None)
        self._calls = Rate(max(MIN_CALLS_PER_MINUTE, CALLS_PER_REQUEST * hosting.limits.requests_per_minute), "calls")
        self._wrong_keys = Rate(FAILURES_PER_MINUTE, "wrong keys")
        self._connections: Counter[tuple[str, bool]] = Counter()
        self._open_api_requests = 0
        self._next_sweep = 0.0
        self._salt = callers.new_token()  # a bare hash of an address is easily reversed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request = HTTPConnection(scope)
        with contextlib.ExitStack() as stack:
            app = self._app
            if _is_api(scope):
                send = stack.enter_context(self._measured(send))
            try:
                self._check_origin(request)
                if not _is_open_to_all(scope):
                    caller, logged_in = await self._identify(request)
                    if self._site.public:
                        stack.enter_context(self._counted(caller.client, _is_api(scope)))
                    app, scope, receive = await self._admit(request, receive, caller, logged_in)
                    if self._site.public and scope["path"] == gradio_routes.UPLOAD:
                        send = self._noting_uploads(send, caller.owner)
            except (HTTPException, Busy) as error:
                log.info("Refused %s %r", scope["method"], scope["path"][:80], exc_info=True)
                app = _refusal(scope, error)
            except ClientDisconnect:
                return log.info("A client left before its request had arrived", exc_info=True)
            await app(scope, receive, self._with_headers(request, send) if scope["path"] == "/" else send)

    @contextlib.contextmanager
    def _measured(self, send: Send) -> Iterator[Send]:
        status = 499  # nginx's code for a caller who left before the answer

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self._open_api_requests += 1
        try:
            with self._metrics.open_requests.track_inprogress():
                yield noted
        finally:
            self._open_api_requests -= 1
            self._metrics.responses.labels(status).inc()

    @contextlib.contextmanager
    def _counted(self, client: str, is_api: bool) -> Iterator[None]:
        self._calls.charge(client)
        if self._connections[client, is_api] >= (limit := MAX_API_CONNECTIONS if is_api else MAX_CONNECTIONS):
            raise Busy(f"You have {limit} connections open, which is the limit.", 5)
        if time.monotonic() > self._next_sweep:
            self._next_sweep = time.monotonic() + leftovers.SWEEP_EVERY_S
            asyncio.get_running_loop().run_in_executor(None, leftovers.sweep, self._site.cache)
        self._connections[client, is_api] += 1
        try:
            yield
        finally:
            self._connections -= Counter([(client, is_api)])

    def _check_origin(self, request: HTTPConnection) -> None:
        checks.check_host(request, self._access.hosts)
        # No website can send a key, as no preflight is granted; a browser's extension can.
        keyed = _is_api(request.scope) and bool(callers.key_of(request))
        if not keyed and checks.is_from_another_site(request, self._framable):
            raise HTTPException(403, checks.FOREIGN)

    async def _identify(self, request: HTTPConnection) -> tuple[Caller, bool]:
        """Returns the caller, and whether they are logged in. A browser that keeps no cookie has an empty owner."""
        address, login = callers.address_of(request, self._site.hosting.proxy), self._access.login
        name = login and (login.by_key(request, address) or await login.by_cookie(request))
        if name and name != KEY_HOLDER:
            return callers.user(name), True
        if _is_api(request.scope):
            return Caller(callers.digest(self._salt, address, callers.key_of(request)), address), bool(name)
        token = callers.token_of(request)
        return Caller(callers.digest("cookie", token) if token else "", address), bool(name)

    async def _admit(
        self, request: HTTPConnection, receive: Receive, caller: Caller, logged_in: bool
    ) -> tuple[ASGIApp, Scope, Receive]:
        scope = request.scope
        if answer := await self._ask_for_login(request, receive, caller.client, logged_in):
            return answer, scope, receive
        if _is_api(scope):
            receive = self._admit_to_api(request, receive, caller)
        else:
            scope, receive, caller = await self._admit_to_page(request, receive, caller)
        if scope["method"] == "POST" or _is_api(scope):
            self._site.served.start()
        return self._app, {**scope, "state": {**scope.get("state", {}), "caller": caller}}, receive

    async def _ask_for_login(
        self, request: HTTPConnection, receive: Receive, address: str, logged_in: bool
    ) -> Response | None:
        login, route = self._access.login, (request.scope["method"], request.scope["path"])
        if login is None:
            return None
        if route == ("POST", "/login"):
            body = await Request(request.scope, checks.limit_body(request, receive, _FORM_BYTES)).body()
            return await login.enter(request, body, address)
        if route == ("POST", "/logout"):
            return await login.leave(request)
        if logged_in or (self._access.api_key and _is_api(request.scope)):  # the key is checked next
            return None
        if route in (("GET", "/"), ("HEAD", "/"), ("GET", "/login")):
            return login.form()
        key = "KEY" if login.is_by_key else "NAME:PASSWORD"
        raise HTTPException(401, f"Log in on the page. A program sends `Authorization: Bearer {key}`.")

    def _admit_to_api(self, request: HTTPConnection, receive: Receive, caller: Caller) -> Receive:
        if self._access.api_key and not caller.name:
            if self._site.public:
                self._wrong_keys.check(caller.client)
            if not secrets.compare_digest(callers.key_of(request).encode(), self._access.api_key.encode()):
                if self._site.public:
                    self._wrong_keys.charge(caller.client)
                raise HTTPException(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        elif checks.may_be_from_another_site(request):
            raise HTTPException(403, checks.FOREIGN)
        if self._open_api_requests > MAX_OPEN_API_REQUESTS:
            raise HTTPException(429, f"{MAX_OPEN_API_REQUESTS} requests are open, which is the limit. Try again soon.")
        if request.scope["method"] != "POST":
            return receive
        # A form or a plain fetch on another website cannot send this type, and no preflight is ever granted.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send the body as JSON, with the header `Content-Type: application/json`.")
        pictures = 0 if request.scope["path"] == "/v1/completions" else self._site.image_limits.data_url_bytes
        return checks.limit_body(request, receive, MAX_API_BODY_BYTES + pictures)

    async def _admit_to_page(
        self, request: HTTPConnection, receive: Receive, caller: Caller
    ) -> tuple[Scope, Receive, Caller]:
        scope, policy = request.scope, self._site.policy
        if policy and scope["method"] == "POST":
            if scope["path"] == gradio_routes.UPLOAD:
                policy.admission.rate.charge(caller.client)
                receive = checks.limit_body(request, receive, policy.limits.upload_bytes, _FORM_BYTES)
            else:
                typed = 8 * policy.limits.prompt_characters + 4 * _FORM_BYTES
                receive = checks.limit_body(request, receive, typed + self._site.image_limits.data_url_bytes)
        may_open = partial(self._site.may_open, owner=caller.owner)
        if not scope["path"].startswith("/api/"):  # Ollama's routes, which only say where our API is
            gradio_routes.check_route(scope, may_open)

        def own_session(named: str) -> str:
            """Hashes the browser's name for its session with the owner, so that no name opens another's session."""
            nonlocal caller
            caller = replace(caller, owner=caller.owner or callers.digest("session", named))
            return callers.digest(caller.owner, named)[:32]

        scope, receive = await gradio_routes.rename_session(
            scope, receive, own_session, may_open, self._page if policy else None
        )
        return scope, receive, caller

    def _noting_uploads(self, send: Send, owner: str) -> Send:
        """Gives the owner the files whose paths Gradio lists in its answer to an upload."""
        succeeded = False

        async def noted(message: Message) -> None:
            nonlocal succeeded
            if message["type"] == "http.response.start":
                succeeded = message["status"] == 200
            elif succeeded and message.get("body"):
                for path in json.loads(message["body"]):
                    self._site.file_owners.add(Path(path), owner)
            await send(message)

        return noted

    def _with_headers(self, request: HTTPConnection, send: Send) -> Send:
        async def amended(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if not self._framable:
                    headers.append("Content-Security-Policy", "frame-ancestors 'self'")
                if message["status"] == 200:
                    token = callers.token_of(request) or callers.new_token()
                    cookie = callers.cookie_header(request, callers.COOKIE, token, callers.COOKIE_DAYS)
                    headers.append("Set-Cookie", cookie)
                headers["Cache-Control"] = "no-store"
            await send(message)

        return amended


def _is_api(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/")


def _is_open_to_all(scope: Scope) -> bool:
    is_static = scope["path"] == "/health" or gradio_routes.STATIC.match(scope["path"])
    return bool(is_static) and scope["method"] in ("GET", "HEAD")


def _refusal(scope: Scope, error: HTTPException | Busy) -> Response:
    if isinstance(error, Busy):
        refusal = from_engine(error, {})
    else:
        refusal = ApiError(error.status_code, error.detail, code=_ERROR_CODES.get(error.status_code))
    if _is_api(scope):
        return refusal.response(scope)
    return JSONResponse({"error": str(refusal), "detail": str(refusal)}, refusal.status, refusal.headers)
