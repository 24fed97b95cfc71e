"""Turns errors into responses, in OpenAI's shape or in Anthropic's."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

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
        self.headers: Mapping[str, str] | None = _HEADERS.get(status)

    def json(self, anthropic: bool = False) -> str:
        kind = _OWN_ERROR_TYPES.get(self.status, "invalid_request_error")
        if anthropic:
            kind = "api_error" if self.status >= 500 else _ANTHROPIC_ERROR_TYPES.get(self.status, kind)
            return json.dumps({"type": "error", "error": {"type": kind, "message": str(self)}})
        kind = "server_error" if self.status >= 500 else kind
        return json.dumps({"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}})

    def response(self, scope: Scope) -> Response:
        """Returns the error in the shape of the protocol whose route was called."""
        body = self.json(anthropic=scope["path"].startswith("/v1/messages"))
        return Response(body, self.status, self.headers, "application/json")


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, param, "invalid_value")


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, param, "unsupported_parameter")


@contextmanager
def refused_as(param: str) -> Iterator[None]:
    """Blames one field of the body for any InputError raised in this block."""
    try:
        yield
    except InputError as error:
        raise invalid(param, f"`{param}`: {error}") from None


def from_validation(problem: Mapping[str, Any]) -> ApiError:
    if problem["type"] == "json_invalid":
        return ApiError(400, f"The body is not JSON: {problem['ctx']['error']}, at character {problem['loc'][-1]}.")
    steps = [f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in problem["loc"][1:]]
    param = "".join(steps).removeprefix(".")
    if not steps:
        return ApiError(400, "The body must be a JSON object.")
    if problem["type"] == "extra_forbidden":
        return unsupported(param, f"Tokenpace does not support `{param}`. Leave it out.")
    if problem["type"] == "missing":
        return ApiError(400, f"`{param}` is required.", param, "missing_required_parameter")
    message = problem["msg"].removeprefix("Value error, ")
    return invalid(param, f"`{param}`: {message[0].lower()}{message[1:]}.")


def from_engine(error: BaseException, folders: Mapping[str, str]) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, TokenpaceError):
        log.error("An API request failed", exc_info=error)
        return ApiError(500, "The server failed. Its log has the cause.")
    log.info("An API request was not answered", exc_info=error)
    if isinstance(error, Cancelled):  # the only other cause is a caller who hung up, and who reads no answer
        return ApiError(503, "The server is shutting down.")
    if isinstance(error, NotOffered):
        return ApiError(404, _NO_MODEL, "model", "model_not_found")
    message = redact_paths(str(error), folders)
    if isinstance(error, Busy | NotReady):
        status, code = (429, "rate_limit_exceeded") if isinstance(error, Busy) else (503, None)
        refusal = ApiError(status, message, code=code)
        refusal.headers = {"Retry-After": str(error.retry_s)}
        return refusal
    return ApiError(400 if isinstance(error, InputError) else 503, message, code=error.code)
