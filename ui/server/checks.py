"""The gate's checks of where a request comes from, and of how large and slow its body is."""

import asyncio
import ipaddress
import re
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Message, Receive

from tokenpace.engine.core.units import format_size
from tokenpace.ui.web.gradio_compat import routes as gradio_routes

BODY_WAIT_S = 60
FOREIGN = "Other websites cannot use this server. Open its page, or call it from a program."


def check_host(request: HTTPConnection, hosts: Collection[str] | None) -> None:
    host = re.sub(r":\d*$", "", request.headers.get("host", "")).lower()
    if hosts is not None and host not in hosts:
        raise HTTPException(400, "This server does not go by that name. Behind a proxy, set TOKENPACE_PROXY=1.")


def is_from_another_site(request: HTTPConnection, framable: bool) -> bool:
    """Says whether another website made the browser send this. Such a site may only link to the page or frame it."""
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is None:  # browsers send it only over https and to loopback
        own = (headers.get("host"), headers.get("x-forwarded-host"))
        return "origin" in headers and headers["origin"].partition("://")[2] not in own
    if site in ("same-origin", "none"):
        return False
    opens = request.scope["method"] == "GET" and not request.scope["path"].startswith(gradio_routes.PREFIX)
    return not (opens and headers.get("sec-fetch-dest") in ("document", "iframe" if framable else "document"))


def may_be_from_another_site(request: HTTPConnection) -> bool:
    """A stricter test, for an API with no key. It trusts no host name, since any website can point its own here."""
    if "origin" not in request.headers:
        return False
    try:
        origin = urlsplit(request.headers["origin"])
        if origin.hostname != "localhost":
            ipaddress.ip_address(origin.hostname or "")
    except ValueError:
        return True
    return origin.netloc != request.headers.get("host")


def limit_body(request: HTTPConnection, receive: Receive, limit: int, slack: int = 0) -> Receive:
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
