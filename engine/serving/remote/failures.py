"""What an HTTP status means for the person who asked. Visitors see these, so they name the endpoint and not its URL."""

import math
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from tokenpace.engine.core.errors import ContextLengthError, InputError, ModelError, TokenpaceError
from tokenpace.engine.serving.remote.endpoints import Endpoint

BUSY_STATUSES = (429, 502, 503, 504)
_TOO_LONG = re.compile(r"context[ _](length|size|window)|model's context")


class EndpointFault(TokenpaceError):
    """Any other prompt would fail in the same way, so a batch stops."""


class Unavailable(EndpointFault, ModelError):
    pass


class NotServed(EndpointFault, InputError):
    pass


def refusal(endpoint: Endpoint, path: str, status: int, complaint: str) -> TokenpaceError:
    who, said = f"The endpoint {endpoint.name}", f" It said: {complaint}" if complaint else ""
    if 300 <= status < 400:
        return Unavailable(f"{who} answered with a redirect ({status}), which is never followed. Give its final URL.")
    if status in (401, 403):  # not quoted, as servers repeat parts of the key here
        fault = "refused the key" if endpoint.key else "wants a key"
        return Unavailable(f"{who} {fault} ({status}). Set {endpoint.key_env}, then start Tokenpace again.")
    if status in (404, 405, 501):
        raw = " Some servers take no raw prompts: use chat (in a batch, --chat)." if path == "/completions" else ""
        return NotServed(
            f"{who} has no such model, or no {path} ({status}). Check the model's name and the URL.{raw}{said}"
        )
    if status in BUSY_STATUSES:
        return Unavailable(f"{who} is busy or limits requests ({status}). Try later, or with fewer at once.{said}")
    if status < 500:
        error = ContextLengthError if _TOO_LONG.search(complaint) else InputError
        return error(f"{who} refused the request ({status}).{said}")
    return ModelError(f"{who} failed ({status}).{said}")


def retry_after_s(header: str) -> float | None:
    """The header holds seconds or a date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            when = parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return None
        seconds = (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return max(seconds, 0.0) if math.isfinite(seconds) else None
