"""The server's only middleware. It checks where each request comes from, who sends it, and how large it is."""

import asyncio
import contextlib
import ipaddress
import json
import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import gradio as gr
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenpace.engine.core.units import format_size
from tokenpace.engine.hosting.limits import Busy, Caller, Rate
from tokenpace.ui.api.errors import ApiError, from_engine
from tokenpace.ui.api.metrics import Metrics
from tokenpace.ui.server import callers
from tokenpace.ui.server.callers import FAILURES_PER_MINUTE, KEY_HOLDER, Login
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
BODY_WAIT_S = 60
_FORM_BYTES = 2**16
_FOREIGN = "Other websites cannot use this server. Open its page, or call it from a program."
_ERROR_CODES = {401: "invalid_api_key", 403: "foreign_origin", 429: "rate_limit_exceeded"}


@dataclass
class Gate:
    app: ASGIApp
    site: Site
    metrics: Metrics
    page: gr.Blocks | None
    api_key: str | None
    login: Login | None
    hosts: Collection[str] | None
    """The allowed Host headers, against DNS rebinding. None allows any."""

    def __post_init__(self) -> None:
        hosting = self.site.hosting
        self._framable = hosting.proxy or (self.site.public and self.hosts is None)
        self._calls = Rate(max(MIN_CALLS_PER_MINUTE, CALLS_PER_REQUEST * hosting.limits.requests_per_minute), "calls")
        self._wrong_keys = Rate(FAILURES_PER_MINUTE, "wrong keys")
        self._connections: Counter[tuple[str, bool]] = Counter()
        self._open_api_requests = 0
        self.metrics.open_requests.set_function(lambda: self._open_api_requests)
        self._next_sweep = 0.0
        self._salt = secrets.token_urlsafe(32)  # an unsalted hash of an IP address is easily reversed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request = HTTPConnection(scope)
        with contextlib.ExitStack() as stack:
            app = self.app
            if _is_api(scope):
                send = stack.enter_context(self._measured(send))
            try:
                self._check_origin(request)
                if not _is_open_to_all(scope):
                    caller, logged_in = await self._identify(request)
                    if self.site.public:
                        stack.enter_context(self._counted(caller.client, _is_api(scope)))
                    if form := await self._ask_for_login(request, receive, caller.client, logged_in):
                        app = form
                    else:
                        scope, receive = await self._admit(request, receive, caller)
                    if self.site.public and scope["path"] == gradio_routes.UPLOAD:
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
            yield noted
        finally:
            self._open_api_requests -= 1
            self.metrics.responses.labels(status).inc()

    @contextlib.contextmanager
    def _counted(self, client: str, is_api: bool) -> Iterator[None]:
        self._calls.charge(client)
        if self._connections[client, is_api] >= (limit := MAX_API_CONNECTIONS if is_api else MAX_CONNECTIONS):
            raise Busy(f"You have {limit} connections open, which is the limit.", 5)
        if time.monotonic() > self._next_sweep:
            self._next_sweep = time.monotonic() + leftovers.SWEEP_EVERY_S
            asyncio.get_running_loop().run_in_executor(None, leftovers.sweep, self.site.cache)
        self._connections[client, is_api] += 1
        try:
            yield
        finally:
            self._connections -= Counter([(client, is_api)])

    def _check_origin(self, request: HTTPConnection) -> None:
        if self.hosts is not None and re.sub(r":\d*$", "", request.headers.get("host", "")).lower() not in self.hosts:
            raise HTTPException(400, "This server does not go by that name. Behind a proxy, set TOKENPACE_PROXY=1.")
        # Another website cannot send a key, as no CORS preflight is granted. A browser extension can, and is allowed.
        keyed = _is_api(request.scope) and bool(callers.key_of(request))
        if not keyed and _is_from_another_site(request, self._framable):
            raise HTTPException(403, _FOREIGN)

    async def _identify(self, request: HTTPConnection) -> tuple[Caller, bool]:
        """Returns the caller, and whether they are logged in. A browser that keeps no cookie has an empty owner."""
        address, login = callers.address_of(request, self.site.hosting.proxy), self.login
        name = login and (login.by_key(request, address) or await login.by_cookie(request))
        if name and name != KEY_HOLDER:
            return Caller(callers.digest("user", name), f"user {name}", name), True
        if _is_api(request.scope):
            return Caller(callers.digest(self._salt, address, callers.key_of(request)), address), bool(name)
        token = callers.token_of(request)
        return Caller(callers.digest("cookie", token) if token else "", address), bool(name)

    async def _admit(self, request: HTTPConnection, receive: Receive, caller: Caller) -> tuple[Scope, Receive]:
        """Returns the request as the app gets it: with its caller, and with a limit on its body."""
        scope = request.scope
        if _is_api(scope):
            receive = self._admit_to_api(request, receive, caller)
        else:
            scope, receive, caller = await self._admit_to_page(request, receive, caller)
        if scope["method"] == "POST" or _is_api(scope):
            self.site.served.start()
        return {**scope, "state": {**scope.get("state", {}), "caller": caller}}, receive

    async def _ask_for_login(
        self, request: HTTPConnection, receive: Receive, address: str, logged_in: bool
    ) -> Response | None:
        login, route = self.login, (request.scope["method"], request.scope["path"])
        if login is None:
            return None
        if route == ("POST", "/login"):
            body = await Request(request.scope, _limit_body(request, receive, _FORM_BYTES)).body()
            return await login.enter(request, body, address)
        if route == ("POST", "/logout"):
            return await login.leave(request)
        if logged_in or (self.api_key and _is_api(request.scope)):  # the key is checked next
            return None
        if route in (("GET", "/"), ("HEAD", "/"), ("GET", "/login")):
            return login.form()
        key = "KEY" if login.is_by_key else "NAME:PASSWORD"
        raise HTTPException(401, f"Log in on the page. A program sends `Authorization: Bearer {key}`.")

    def _admit_to_api(self, request: HTTPConnection, receive: Receive, caller: Caller) -> Receive:
        if self.api_key and not caller.name:
            if self.site.public:
                self._wrong_keys.check(caller.client)
            if not secrets.compare_digest(callers.key_of(request).encode(), self.api_key.encode()):
                if self.site.public:
                    self._wrong_keys.charge(caller.client)
                raise HTTPException(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        elif _may_be_from_another_site(request):
            raise HTTPException(403, _FOREIGN)
        if self._open_api_requests > MAX_OPEN_API_REQUESTS:
            raise HTTPException(429, f"{MAX_OPEN_API_REQUESTS} requests are open, which is the limit. Try again soon.")
        if request.scope["method"] != "POST":
            return receive
        # Another website cannot send this content type without a CORS preflight, and none is ever granted.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send the body as JSON, with the header `Content-Type: application/json`.")
        pictures = 0 if request.scope["path"] == "/v1/completions" else self.site.image_limits.data_url_bytes
        return _limit_body(request, receive, MAX_API_BODY_BYTES + pictures)

    async def _admit_to_page(
        self, request: HTTPConnection, receive: Receive, caller: Caller
    ) -> tuple[Scope, Receive, Caller]:
        scope, policy = request.scope, self.site.policy
        if policy and scope["method"] == "POST":
            if scope["path"] == gradio_routes.UPLOAD:
                policy.admission.rate.charge(caller.client)
                receive = _limit_body(request, receive, policy.limits.upload_bytes, _FORM_BYTES)
            else:
                typed = 8 * policy.limits.prompt_characters + 4 * _FORM_BYTES
                receive = _limit_body(request, receive, typed + self.site.image_limits.data_url_bytes)
        may_open = partial(self.site.may_open, owner=caller.owner)
        if not scope["path"].startswith("/api/"):  # Ollama's routes, which only say where our API is
            gradio_routes.check_route(scope, may_open)

        def own_session(named: str) -> str:
            """Hashes the browser's session name with the owner, so that nobody can open another owner's session."""
            nonlocal caller
            caller = replace(caller, owner=caller.owner or callers.digest("session", named))
            return callers.digest(caller.owner, named)[:32]

        scope, receive = await gradio_routes.rename_session(
            scope, receive, own_session, may_open, self.page if policy else None
        )
        return scope, receive, caller

    def _noting_uploads(self, send: Send, owner: str) -> Send:
        """Records the owner of the files whose paths Gradio lists in its response to an upload."""
        succeeded = False

        async def noted(message: Message) -> None:
            nonlocal succeeded
            if message["type"] == "http.response.start":
                succeeded = message["status"] == 200
            elif succeeded and message.get("body"):
                for path in json.loads(message["body"]):
                    self.site.file_owners.add(Path(path), owner)
            await send(message)

        return noted

    def _with_headers(self, request: HTTPConnection, send: Send) -> Send:
        async def amended(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if not self._framable:
                    headers.append("Content-Security-Policy", "frame-ancestors 'self'")
                if message["status"] == 200:
                    token = callers.token_of(request) or secrets.token_urlsafe(32)
                    cookie = callers.cookie_header(request, callers.VISITOR_COOKIE, token, callers.VISITOR_DAYS)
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


def _is_from_another_site(request: HTTPConnection, framable: bool) -> bool:
    """Says whether this is a cross-site request. Another site may only link to the page or frame it."""
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is None:  # browsers send it only over https and to loopback
        own = (headers.get("host"), headers.get("x-forwarded-host"))
        return "origin" in headers and headers["origin"].partition("://")[2] not in own
    if site in ("same-origin", "none"):
        return False
    opens = request.scope["method"] == "GET" and not request.scope["path"].startswith(gradio_routes.PREFIX)
    return not (opens and headers.get("sec-fetch-dest") in ("document", "iframe" if framable else "document"))


def _may_be_from_another_site(request: HTTPConnection) -> bool:
    """A stricter check, for an API with no key: only an origin that is this server's address or localhost passes."""
    if "origin" not in request.headers:
        return False
    try:  # no other host name is trusted, because of DNS rebinding
        origin = urlsplit(request.headers["origin"])
        if origin.hostname != "localhost":
            ipaddress.ip_address(origin.hostname or "")
    except ValueError:
        return True
    return origin.netloc != request.headers.get("host")


def _limit_body(request: HTTPConnection, receive: Receive, limit: int, slack: int = 0) -> Receive:
    """Returns a `receive` that refuses a body over `limit` bytes, plus `slack` for a form's own markup."""
    in_words = format_size(limit) if limit % 2**20 else f"{limit // 2**20} MiB"
    too_large = HTTPException(413, f"That is larger than this server's limit of {in_words}. Send less at once.")
    if (length := request.headers.get("content-length", "")).isdecimal() and int(length) > limit + slack:
        raise too_large
    size = 0
    deadline: float | None = asyncio.get_running_loop().time() + BODY_WAIT_S

    async def limited() -> Message:
        nonlocal size, deadline
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"The request did not arrive within {BODY_WAIT_S} s. Send it again.") from None
        deadline = deadline if message.get("more_body") else None
        if (size := size + len(message.get("body", b""))) > limit + slack:
            raise too_large
        return message

    return limited
