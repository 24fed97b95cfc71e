"""Errors in OpenAI's shape."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from tokenpace.engine.core.errors import Cancelled, ContextLengthError, InputError, TokenpaceError
from tokenpace.engine.hosting.limits import Busy
from tokenpace.engine.hosting.redaction import redact_paths
from tokenpace.engine.hosting.served import NotOffered, NotReady

log = logging.getLogger(__name__)

_OWN_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_NO_MODEL = (
    "This server has no such model. GET /v1/models lists those that it has; "
    "its operator can add one with `tokenpace models convert` or `tokenpace serve -m`."
)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status)

    def json(self) -> str:
        kind = "server_error" if self.status >= 500 else _OWN_ERROR_TYPES.get(self.status, "invalid_request_error")
        return json.dumps({"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}})

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return Response(self.json(), self.status, headers or self.headers, "application/json")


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
    if isinstance(error, InputError):
        return ApiError(400, message, code="context_length_exceeded" if isinstance(error, ContextLengthError) else None)
    return ApiError(503, message)
