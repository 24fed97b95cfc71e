"""What every request passes, whatever its route: where it comes from, who sends it, and how much it asks."""

import asyncio
import contextlib
import json
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import gradio as gr
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenpace.engine.core.units import format_size
from tokenpace.engine.hosting.limits import Busy, Caller, Rate
from tokenpace.ui.api.errors import ApiError, from_engine
from tokenpace.ui.api.guard import MAX_BODY_BYTES
from tokenpace.ui.server import callers
from tokenpace.ui.server.login import Login
from tokenpace.ui.web.gradio_compat import leftovers
from tokenpace.ui.web.gradio_compat import routes as gradio_routes
from tokenpace.ui.web.site import Site

CALLS_PER_REQUEST = 20  # opening a tab takes a dozen calls that run no model
MIN_CALLS_PER_MINUTE = 600
MAX_CONNECTIONS = 256
MAX_API_CONNECTIONS = 64
BODY_WAIT_S = 60
_FORM_BYTES = 2**16
_STATIC = re.compile(r"/(assets/|static/|svelte/|health$|favicon\.ico$|manifest\.json$)")


class Gate:
    def __init__(self, app: ASGIApp, site: Site, page: gr.Blocks, hosts: Collection[str] | None, has_key: bool) -> None:
        """With `hosts`, the server answers to those names only: else a website could point its own name here."""
        self._app, self._site, self._page, self._hosts, self._has_key = app, site, page, hosts, has_key
        hosting = site.hosting
        self._framable = hosting.proxy or (site.public and hosts is None)
        self._login = Login(hosting.users) if hosting.users else None
        calls = max(MIN_CALLS_PER_MINUTE, CALLS_PER_REQUEST * hosting.limits.requests_per_minute)
        self._calls = Rate(calls, "calls")
        self._connections: Counter[tuple[str, bool]] = Counter()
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
            try:
                self._check_origin(request)
                if not (_STATIC.match(scope["path"]) and scope["method"] in ("GET", "HEAD")):
                    caller = self._identify(request)
                    if self._site.public:
                        stack.enter_context(self._counted(caller.client, _is_api(scope)))
                    app, scope, receive = await self._admit(request, receive, caller)
            except (HTTPException, Busy) as error:
                app = _refusal(scope, error)
            except ClientDisconnect:
                return
            await app(scope, receive, self._with_headers(request, send))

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
        host = re.sub(r":\d*$", "", request.headers.get("host", "")).lower()
        if self._hosts is not None and host not in self._hosts:
            raise HTTPException(400, "This server does not go by that name. Behind a proxy, set TOKENPACE_PROXY=1.")
        # No website can send this header, as no preflight is granted; a browser's extension can.
        keyed = _is_api(request.scope) and "authorization" in request.headers
        if not keyed and callers.is_from_another_site(request, self._framable):
            raise HTTPException(403, "Other websites cannot use this server. Open its page, or call it from a program.")

    def _identify(self, request: HTTPConnection) -> Caller:
        """The owner is empty for a browser that keeps no cookie."""
        address = callers.address_of(request, self._site.hosting.proxy)
        if self._login and (name := self._login.by_key(request, address) or self._login.by_cookie(request)):
            return callers.user(name)
        if _is_api(request.scope):
            return Caller(callers.digest(self._salt, address, request.headers.get("authorization", "")), address)
        token = callers.token_of(request)
        return Caller(callers.digest("cookie", token) if token else "", address)

    async def _admit(self, request: HTTPConnection, receive: Receive, caller: Caller) -> tuple[ASGIApp, Scope, Receive]:
        scope = request.scope
        if answer := await self._ask_for_login(request, receive, caller):
            return answer, scope, receive
        receive = self._limited(request, receive, caller)
        if not _is_api(scope):
            gradio_routes.check_route(scope)
            scope, receive, caller = await self._bind_session(scope, receive, caller)
        return self._app, {**scope, "state": {**scope.get("state", {}), "caller": caller}}, receive

    async def _ask_for_login(self, request: HTTPConnection, receive: Receive, caller: Caller) -> Response | None:
        login, route = self._login, (request.scope["method"], request.scope["path"])
        if login is None:
            return None
        if route == ("POST", "/login"):
            body = await Request(request.scope, _at_most(request, receive, _FORM_BYTES)).body()
            return login.enter(request, body, caller.client)
        if route == ("POST", "/logout"):
            return login.leave(request)
        if caller.name or (self._has_key and _is_api(request.scope)):  # the API checks its own key
            return None
        if route in (("GET", "/"), ("HEAD", "/"), ("GET", "/login")):
            return login.form()
        raise HTTPException(401, "Log in on the page. A program sends `Authorization: Bearer NAME:PASSWORD`.")

    def _limited(self, request: HTTPConnection, receive: Receive, caller: Caller) -> Receive:
        if (policy := self._site.policy) is None or request.scope["method"] != "POST":
            return receive
        if _is_api(request.scope):
            return _at_most(request, receive, MAX_BODY_BYTES)
        if request.scope["path"] != gradio_routes.UPLOAD:
            return _at_most(request, receive, 8 * policy.limits.prompt_characters + 4 * _FORM_BYTES)
        policy.admission.rate.charge(caller.client)
        return _at_most(request, receive, policy.limits.upload_bytes, _FORM_BYTES)

    async def _bind_session(self, scope: Scope, receive: Receive, caller: Caller) -> tuple[Scope, Receive, Caller]:
        """The browser names its own Gradio session. Mixed with its owner, no name can reach another's."""
        call = gradio_routes.read_call(await Request(scope, receive).body()) if gradio_routes.is_call(scope) else None
        named = call["session_hash"] if call else gradio_routes.session_in(scope)
        if named is None:
            return scope, receive, caller
        caller = replace(caller, owner=caller.owner or callers.digest("session", named))
        session = callers.digest(caller.owner, named)[:32]
        if call is None:
            return gradio_routes.with_session(scope, session), receive, caller
        if scope["path"] == gradio_routes.JOIN and self._site.public:
            if not any(fn.queue and number == call.get("fn_index") for number, fn in self._page.fns.items()):
                raise HTTPException(403, "The page does not queue this call.")
            leftovers.limit_unread(self._page, session)
        unread = [{"type": "http.request", "body": json.dumps(call | {"session_hash": session}).encode()}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return scope, again, caller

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

        return amended if request.scope["path"] == "/" else send


def _is_api(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/")


def _at_most(request: HTTPConnection, receive: Receive, limit: int, slack: int = 0) -> Receive:
    too_large, size = HTTPException(413, f"That is larger than this server's limit of {format_size(limit)}."), 0
    if (length := request.headers.get("content-length", "")).isdecimal() and int(length) > limit + slack:
        raise too_large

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


def _refusal(scope: Scope, error: HTTPException | Busy) -> Response:
    if isinstance(error, Busy):
        refusal = from_engine(error, {})
    else:
        code = {401: "invalid_api_key", 403: "foreign_origin"}.get(error.status_code)
        refusal = ApiError(error.status_code, error.detail, code=code)
    if _is_api(scope):
        return refusal.response()
    return JSONResponse({"error": str(refusal), "detail": str(refusal)}, refusal.status, refusal.headers)
