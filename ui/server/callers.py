"""Identifies who sent a request, from its address, cookies and key, and runs the optional login.

People log in with a form on the page, and programs send NAME:PASSWORD as their API key.
"""

import asyncio
import functools
import hashlib
import hmac
import ipaddress
import logging
import math
import re
import secrets
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

from itsdangerous import BadSignature, TimestampSigner
from jinja2 import Template
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.history.logins import Logins
from tokenpace.engine.hosting.limits import Busy, Rate

log = logging.getLogger(__name__)

VISITOR_COOKIE, VISITOR_DAYS = "tokenpace-id", 365
LOGIN_COOKIE, LOGIN_DAYS = "tokenpace-login", 30
KEY_HOLDER = "*"
"""The stand-in user name for a page that the API key guards. No real user can have this name."""
FAILURES_PER_MINUTE = 10
RECHECK_S = 2  # how long another replica may go on accepting a cookie after its Log out
_FORM_HTML = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Tokenpace: {{ action }}</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="color-scheme" content="light dark">
<style>form { display: grid; gap: 16px; max-width: 300px; margin: 80px auto; font: 16px system-ui, sans-serif }
label { display: grid; gap: 4px } input, button { padding: 8px; font: inherit } h1, p { margin: 0 }</style>
<form method="post" action="{{ action }}" onsubmit="this.action = '{{ action }}' + location.hash"><h1>Tokenpace</h1>
<p role="alert">{{ message }}</p>{% if action == "login" and is_by_key %}
<label>API key <input name="password" type="password" autocomplete="current-password" required autofocus></label>
{% elif action == "login" %}
<label>Name <input name="name" value="{{ name }}" autocomplete="username" autocapitalize="none" required autofocus>
</label><label>Password <input name="password" type="password" autocomplete="current-password" required></label>
{% endif %}<button>{{ button }}</button></form></html>"""
_FORM = Template(_FORM_HTML, autoescape=True)


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


def token_of(request: HTTPConnection) -> str | None:
    """Returns the random token by which a browser is known, if it has sent one."""
    token = request.cookies.get(VISITOR_COOKIE, "")
    return token if re.fullmatch(r"[\w-]{43}", token, re.ASCII) else None


def key_of(request: HTTPConnection) -> str:
    """Returns the API key as OpenAI's or Anthropic's clients send it, or "" if there is none."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return (key if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")).strip()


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
    # Only on a Space are private addresses skipped as proxies. Elsewhere, one can be the client's own.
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


class Login:
    """Logs users in and out. A cookie is accepted while it is validly signed and its login is open in the database."""

    def __init__(self, users: Mapping[str, str], logins: Logins) -> None:
        self._users, self._logins = users, logins
        self.is_by_key = KEY_HOLDER in users
        """The form asks for the API key alone, which lets a visitor in and does not say who they are."""
        self._failures = Rate(FAILURES_PER_MINUTE, "failed logins")
        self._signer = functools.cache(self._make_signer)
        self._confirmed: dict[str, float] = {}
        """When each login was last seen open. One that could not be stored has infinity, and works only here."""
        self._lock = asyncio.Lock()

    async def by_cookie(self, request: HTTPConnection) -> str | None:
        name, login_id = self._read_cookie(request)
        return name if login_id and await self._is_open(login_id) else None

    def by_key(self, request: HTTPConnection, address: str) -> str | None:
        name, _, password = key_of(request).partition(":")
        if self.is_by_key:
            name, password = KEY_HOLDER if name else "", key_of(request)
        return name if name in self._users and self._accepts(name, password, address) else None

    def form(self, message: str = "Log in to use this server.", name: str = "", status: int = 200) -> Response:
        return _form(status, action="login", button="Log in", message=message, name=name, is_by_key=self.is_by_key)

    async def enter(self, request: HTTPConnection, body: bytes, address: str) -> Response:
        fields = parse_qs(body.decode(errors="replace"))
        name, password = fields.get("name", [""])[0].strip(), fields.get("password", [""])[0]
        wrong = "The name or the password is wrong."
        if self.is_by_key:
            name, password, wrong = KEY_HOLDER, password.strip(), "That is not this server's API key."
        try:
            if not self._accepts(name, password, address):
                return self.form(wrong, name, 401)
        except Busy as error:
            log.info("An address has failed to log in too often", exc_info=True)
            return self.form(str(error), name, 429)
        token = secrets.token_urlsafe(32)
        login_id = digest("login", token)
        try:
            await asyncio.to_thread(self._logins.open, login_id, datetime.now(UTC) + timedelta(days=LOGIN_DAYS))
            self._confirmed[login_id] = time.monotonic()
        except StorageError:
            log.info("A login could not be stored", exc_info=True)
            self._confirmed[login_id] = math.inf
        cookie = f"{name}|{self._signer(name).sign(token).decode()}"
        return _to_page(request, cookie, LOGIN_DAYS)

    async def leave(self, request: HTTPConnection) -> Response:
        name, login_id = self._read_cookie(request)
        async with self._lock:
            try:
                if login_id and self._confirmed.get(login_id) != math.inf:
                    await asyncio.to_thread(self._logins.close, login_id)
            except StorageError:
                log.info("A login could not be ended", exc_info=True)
                message = f"{name}, you are still logged in: the database cannot be used just now."
                return _form(503, action="logout", button="Try again", message=message)
            self._confirmed.pop(login_id, None)
        return _to_page(request, "", 0)

    def _read_cookie(self, request: HTTPConnection) -> tuple[str, str]:
        """Returns the user's name and the login's id. Both are empty unless the cookie's signature is valid."""
        name, _, signed = request.cookies.get(LOGIN_COOKIE, "").partition("|")
        if name not in self._users:
            return "", ""
        try:
            return name, digest("login", self._signer(name).unsign(signed, LOGIN_DAYS * 86400).decode())
        except BadSignature as error:  # its message quotes the cookie
            log.info("A login cookie was refused (%s)", type(error).__name__)
            return "", ""

    async def _is_open(self, login_id: str) -> bool:
        if time.monotonic() - self._confirmed.get(login_id, -math.inf) < RECHECK_S:
            return True
        async with self._lock:  # without the lock, a result from before a Log out could be cached after it
            try:
                is_open = await asyncio.to_thread(self._logins.is_open, login_id)
            except StorageError:
                log.info("A login could not be checked", exc_info=True)
                is_open = login_id in self._confirmed
            if is_open:
                self._confirmed[login_id] = time.monotonic()
            else:
                self._confirmed.pop(login_id, None)
        return is_open

    def _accepts(self, name: str, password: str, address: str) -> bool:
        self._failures.check(address)
        if hmac.compare_digest(digest(password), digest(self._users.get(name, ""))) and name in self._users:
            return True
        self._failures.charge(address)
        return False

    def _make_signer(self, name: str) -> TimestampSigner:
        """Derives the signing key from the password, so a login works on every replica until the password changes."""
        key = hashlib.scrypt(self._users[name].encode(), salt=f"tokenpace {name}".encode(), n=2**14, r=8, p=1)
        return TimestampSigner(key, digest_method=hashlib.sha256)


def _form(status: int, **fields: object) -> Response:
    return HTMLResponse(_FORM.render(fields), status)


def _to_page(request: HTTPConnection, cookie: str, days: int) -> Response:
    return RedirectResponse("./", 303, {"Set-Cookie": cookie_header(request, LOGIN_COOKIE, cookie, days)})
