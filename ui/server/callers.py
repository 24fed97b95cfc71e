"""Reads who sent a request from its cookie, its key and its network address."""

import hashlib
import ipaddress
import re
import secrets

from starlette.requests import HTTPConnection

from tokenpace.engine.core.environment import environment
from tokenpace.engine.hosting.limits import Caller

COOKIE = "tokenpace-id"
COOKIE_DAYS = 365
_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


def new_token() -> str:
    return secrets.token_urlsafe(32)


def token_of(request: HTTPConnection) -> str | None:
    token = request.cookies.get(COOKIE, "")
    return token if _TOKEN.fullmatch(token) else None


def key_of(request: HTTPConnection) -> str:
    """Returns the API key as OpenAI's or Anthropic's clients send it, or "" if there is none."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return (key if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")).strip()


def user(name: str) -> Caller:
    return Caller(digest("user", name), f"user {name}", name)


def cookie_header(request: HTTPConnection, name: str, value: str, days: int) -> str:
    """Returns a Set-Cookie value. Over https it is partitioned, since a Space is shown in another site's frame."""
    forwarded = request.headers.get("x-forwarded-proto", "").partition(",")[0].strip()
    reach = "SameSite=None; Secure; Partitioned" if "https" in (request.scope["scheme"], forwarded) else "SameSite=Lax"
    return f"{name}={value}; Path=/; Max-Age={days * 86400}; HttpOnly; {reach}"


def address_of(request: HTTPConnection, proxy: bool) -> str:
    """Returns the client's address. X-Forwarded-For is read from its end, since a client can forge its start."""
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")).split(",") if proxy else []
    hops = [address for text in reversed(forwarded) if (address := _parse(text))]
    peer = _parse(request.client.host) if request.client else None
    # Elsewhere a private address can be the client's own.
    past_proxies = [hop for hop in hops if hop.is_global] if environment().on_a_space else []
    address = next(iter([*past_proxies, *hops]), peer)
    if isinstance(address, ipaddress.IPv6Address):  # one subscriber has a whole /64
        return str(address.ipv4_mapped or ipaddress.IPv6Address(int(address) >> 64 << 64))
    return str(address)


def _parse(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    without_port = re.sub(r"^\[(.*)\](?::\d+)?$|^([\d.]+):\d+$", r"\1\2", text.strip())
    try:
        return ipaddress.ip_address(without_port)
    except ValueError:
        return None
