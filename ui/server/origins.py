"""Keeps other websites from using the server through a visitor's browser."""

import ipaddress
import re
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from tokenpace.ui.web.gradio_compat import routes as gradio_routes

FOREIGN = "Other websites cannot use this server. Open its page, or call it from a program."


def check_host(request: HTTPConnection, hosts: Collection[str] | None) -> None:
    host = re.sub(r":\d*$", "", request.headers.get("host", "")).lower()
    if hosts is not None and host not in hosts:
        raise HTTPException(400, "This server does not go by that name. Behind a proxy, set TOKENPACE_PROXY=1.")


def is_from_another_site(request: HTTPConnection, framable: bool) -> bool:
    """Another site may link to the page, and perhaps frame it, but send nothing else."""
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is None:  # browsers send it only over https and to loopback
        own = (headers.get("host"), headers.get("x-forwarded-host"))
        return "origin" in headers and headers["origin"].partition("://")[2] not in own
    if site in ("same-origin", "none"):
        return False
    opens = request.scope["method"] == "GET" and not request.scope["path"].startswith(gradio_routes.PREFIX)
    return not (opens and headers.get("sec-fetch-dest") in ("document", "iframe" if framable else "document"))


def may_be_from_another_site(request: HTTPConnection) -> bool:
    """The stricter test, for an API with no key. A name proves nothing: any website can point its own here."""
    if "origin" not in request.headers:
        return False
    try:
        origin = urlsplit(request.headers["origin"])
        if origin.hostname != "localhost":
            ipaddress.ip_address(origin.hostname or "")
    except ValueError:
        return True
    return origin.netloc != request.headers.get("host")
