"""Says what an endpoint's failure means. Visitors see these errors, so they name the endpoint and never its URL."""

import math
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from tokenpace.engine.core.errors import ContextLengthError, InputError, ModelError, TokenpaceError
from tokenpace.engine.serving.remote.endpoints import Endpoint

# No HTTP status identifies these two failures, so they are recognised by the server's message.
_TOO_LONG = re.compile(r"context[ _](length|size|window)|model's context|reduce the length")
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|exceeded your current quota")


class EndpointFault(TokenpaceError):
    """The endpoint would fail any other prompt in the same way, so a study stops asking this target."""


class Unavailable(EndpointFault, ModelError):
    """The endpoint cannot answer, though the request may be fine."""


class Transient(Unavailable):
    """The endpoint failed in a way that may pass, so the request is worth sending again."""

    retry_after_s: float | None = None


class NotServed(EndpointFault, InputError):
    """The endpoint lacks the model, or a setting that was asked for."""


def error_for_status(
    endpoint: Endpoint, path: str, status: int, complaint: str, setting: str | None = None
) -> TokenpaceError:
    """Returns the error for an HTTP status. `complaint` is the server's own message, which may name a `setting`."""
    who, said = f"The endpoint {endpoint.name}", f" It said: {complaint}" if complaint else ""
    if 300 <= status < 400:
        message = f"{who} answered with a redirect ({status}), which is never followed. Give its final URL."
        return Unavailable(message, "endpoint_protocol")
    if status in (401, 403):  # the complaint is not quoted, as servers repeat parts of the key here
        fault = "refused the key" if endpoint.key else "wants a key"
        message = f"{who} {fault} ({status}). Set {endpoint.key_env}, then start Tokenpace again."
        return Unavailable(message, "endpoint_key")
    if status == 402 or (status == 429 and _OUT_OF_CREDIT.search(complaint)):
        return Unavailable(f"{who} wants payment ({status}). Add credit to its account.{said}", "endpoint_unpaid")
    if status in (404, 405, 501):
        raw = " Some servers take no raw prompts." if path == "/completions" else ""
        message = f"{who} has no such model, or no {path} ({status}). Check the model's name and the URL.{raw}{said}"
        return NotServed(message, "endpoint_no_model", field="target")
    if status in (408, 409, 425, 429, 502, 503, 504, 529):
        message = f"{who} is busy or limits requests ({status}). Try later, or with fewer at once.{said}"
        return Transient(message, "endpoint_busy")
    message = f"{who} refused the request ({status}).{said}"
    if _TOO_LONG.search(complaint):
        return ContextLengthError(message)
    if status >= 500:
        return Transient(f"{who} failed ({status}).{said}", "endpoint_failed")
    if setting:
        message = f"{who} rejects {setting.removeprefix('settings.')} ({status}). Change it or leave it out.{said}"
        return NotServed(message, "setting_rejected", field=setting)
    return InputError(message, "endpoint_refused")


def retry_after_s(header: str) -> float | None:
    """Reads a Retry-After header, which holds seconds or a date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            when = parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return None
        seconds = (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return max(seconds, 0.0) if math.isfinite(seconds) else None
