"""Turns errors into responses, in OpenAI's shape or in Anthropic's."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.hosting.limits import Busy
from tokenpace.engine.hosting.redaction import redact_paths
from tokenpace.engine.hosting.served import NotOffered, NotReady

log = logging.getLogger(__name__)

_OWN_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large"}
_NO_MODEL = (
    "This server has no such model. GET /v1/models lists those that it has; "
    "its operator can add one with `tokenpace models convert` or `tokenpace serve -m`."
)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """A failure with its HTTP status. `param` names the field of the body that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status)

    def json(self, anthropic: bool = False) -> str:
        kind = _OWN_ERROR_TYPES.get(self.status, "invalid_request_error")
        if anthropic:
            kind = "api_error" if self.status >= 500 else _ANTHROPIC_ERROR_TYPES.get(self.status, kind)
            return json.dumps({"type": "error", "error": {"type": kind, "message": str(self)}})
        kind = "server_error" if self.status >= 500 else kind
        return json.dumps({"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}})

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return _ErrorResponse(self, headers or self.headers)


class _ErrorResponse(Response):
    """Takes the shape of the protocol whose route was called, wherever the error was raised."""

    def __init__(self, error: ApiError, headers: Mapping[str, str] | None) -> None:
        super().__init__(status_code=error.status)
        self._error, self._given_headers = error, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._error.json(anthropic=scope["path"].startswith("/v1/messages"))
        await Response(body, self.status_code, self._given_headers, "application/json")(scope, receive, send)


def from_validation(problem: Mapping[str, Any]) -> ApiError:
    if problem["type"] == "json_invalid":
        return ApiError(400, f"The body is not JSON: {problem['ctx']['error']}, at character {problem['loc'][-1]}.")
    steps = [f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in problem["loc"][1:]]
    param = "".join(steps).removeprefix(".")
    if not steps:
        return ApiError(400, "The body must be a JSON object.")
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"Tokenpace does not support `{param}`. Leave it out.", param, "unsupported_parameter")
    if problem["type"] == "missing":
        return ApiError(400, f"`{param}` is required.", param, "missing_required_parameter")
    message = problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"`{param}`: {message[0].lower()}{message[1:]}.", param, "invalid_value")


def from_engine(error: Exception, folders: Mapping[str, str]) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, TokenpaceError):
        log.error("An API request failed", exc_info=error)
        return ApiError(500, "The server failed. Its log has the cause.")
    log.info("An API request was not answered", exc_info=error)
    if isinstance(error, Cancelled):  # a caller who cancels has hung up, and reads no answer
        return ApiError(503, "The server is shutting down.")
    if isinstance(error, NotOffered):
        return ApiError(404, _NO_MODEL, "model", "model_not_found")
    message = redact_paths(str(error), folders)
    if isinstance(error, Busy | NotReady):
        refusal = (
            ApiError(429, message, code="rate_limit_exceeded") if isinstance(error, Busy) else ApiError(503, message)
        )
        refusal.headers = {"Retry-After": str(error.retry_s)}
        return refusal
    return ApiError(400 if isinstance(error, InputError) else 503, message, code=error.code)
