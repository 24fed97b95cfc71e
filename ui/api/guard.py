"""What a request must pass before its body is read."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenpace.ui.api.errors import ApiError
from tokenpace.ui.api.metrics import Metrics

MAX_BODY_BYTES = 4 * 2**20
MAX_OPEN_REQUESTS = 256
_TOO_LARGE = f"The body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB. Send less at once."


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, key, metrics
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        size, status = 0, 499  # nginx's code for a caller who left before the answer

        async def limited() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        caller = scope.get("state", {}).get("caller")
        refusal = self._refusal(scope["method"], Headers(scope=scope), bool(caller and caller.name))
        self._open += 1
        try:
            with self._metrics.open_requests.track_inprogress():
                await (refusal.response() if refusal else self._app)(scope, limited, noted)
        finally:
            self._open -= 1
            self._metrics.responses.labels(status).inc()

    def _refusal(self, method: str, headers: Headers, logged_in: bool) -> ApiError | None:
        if self._key is not None and not logged_in:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self._key.encode()):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                return ApiError(401, message, code="invalid_api_key")
        elif "origin" in headers and not _is_own(headers["origin"], headers.get("host", "")):
            return ApiError(403, "Other websites cannot use this API. Call it from a program.", code="foreign_origin")
        # A form or a plain fetch on another website cannot send this type, and no preflight is ever granted.
        if method == "POST" and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return ApiError(415, "Send the body as JSON, with the header `Content-Type: application/json`.")
        if (length := headers.get("content-length", "")).isdecimal() and int(length) > MAX_BODY_BYTES:
            return ApiError(413, _TOO_LARGE)
        if self._open >= MAX_OPEN_REQUESTS:
            message = f"{MAX_OPEN_REQUESTS} requests are open, which is the limit. Try again soon."
            return ApiError(429, message, code="rate_limit_exceeded")
        return None


def _is_own(origin: str, host: str) -> bool:
    """A name proves nothing, since any website can point its own at this machine."""
    try:
        url = urlsplit(origin)
        return url.netloc == host and (url.hostname == "localhost" or bool(ipaddress.ip_address(url.hostname or "")))
    except ValueError:
        return False
