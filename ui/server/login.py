"""The optional login. People fill in a form on the page, and programs send NAME:PASSWORD as their API key."""

import asyncio
import functools
import hashlib
import hmac
import logging
import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

from itsdangerous import BadSignature, TimestampSigner
from markupsafe import escape
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.history.logins import Logins
from tokenpace.engine.hosting.limits import Busy, Rate
from tokenpace.ui.server.callers import cookie_header, digest, key_of, new_token

log = logging.getLogger(__name__)

COOKIE = "tokenpace-login"
KEY_HOLDER = "*"
"""The only user of a page that the API key guards. No real user can have this name."""
LOGIN_DAYS = 30
FAILURES_PER_MINUTE = 10
RECHECK_S = 2  # how long another replica may go on accepting a cookie after its Log out
_FORM = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Tokenpace: log in</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="color-scheme" content="light dark">
<style>form {{ display: grid; gap: 16px; max-width: 300px; margin: 80px auto; font: 16px system-ui, sans-serif }}
label {{ display: grid; gap: 4px }} input, button {{ padding: 8px; font: inherit }} h1, p {{ margin: 0 }}</style>
<form method="post" action="login" onsubmit="this.action = 'login' + location.hash"><h1>Tokenpace</h1>
<p role="alert">{message}</p>{fields}<button>Log in</button></form></html>"""
_USER_FIELDS = """
<label>Name <input name="name" value="{name}" autocomplete="username" autocapitalize="none" required autofocus></label>
<label>Password <input name="password" type="password" autocomplete="current-password" required></label>"""
_KEY_FIELD = """
<label>API key <input name="password" type="password" autocomplete="current-password" required autofocus></label>"""
_STILL_IN = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Tokenpace: log out</title>
<form method="post" action="logout">
<p role="alert">{name}, you are still logged in: the database cannot be used just now.</p>
<button>Try again</button></form></html>"""


class Login:
    """A cookie opens the page while its signature holds and its login is open in the database."""

    def __init__(self, users: Mapping[str, str], logins: Logins) -> None:
        self._users, self._logins = users, logins
        self.is_by_key = KEY_HOLDER in users
        """The form asks for the API key alone, which lets a visitor in and does not say who they are."""
        self._failures = Rate(FAILURES_PER_MINUTE, "failed logins")
        self._signer = functools.cache(self._make_signer)
        self._confirmed: dict[str, float] = {}
        """When each login was last known to be open."""
        self._unstored: set[str] = set()
        """The logins that were opened while the database failed. They last only as long as this process."""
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
        fields = _KEY_FIELD if self.is_by_key else _USER_FIELDS.format(name=escape(name))
        return HTMLResponse(_FORM.format(message=escape(message), fields=fields), status)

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
        token = new_token()
        login_id = digest("login", token)
        try:
            await asyncio.to_thread(self._logins.open, login_id, datetime.now(UTC) + timedelta(days=LOGIN_DAYS))
        except StorageError:
            log.info("A login could not be stored", exc_info=True)
            self._unstored.add(login_id)
        self._confirmed[login_id] = time.monotonic()
        cookie = f"{name}|{self._signer(name).sign(token).decode()}"
        return _to_page(cookie_header(request, COOKIE, cookie, LOGIN_DAYS))

    async def leave(self, request: HTTPConnection) -> Response:
        name, login_id = self._read_cookie(request)
        async with self._lock:
            try:
                if login_id and login_id not in self._unstored:
                    await asyncio.to_thread(self._logins.close, login_id)
            except StorageError:
                log.info("A login could not be ended", exc_info=True)
                return HTMLResponse(_STILL_IN.format(name=escape(name)), 503)
            self._unstored.discard(login_id)
            self._confirmed.pop(login_id, None)
        return _to_page(cookie_header(request, COOKIE, "", 0))

    def _read_cookie(self, request: HTTPConnection) -> tuple[str, str]:
        """Returns the user's name and the login's id. Both are empty unless the cookie's signature is valid."""
        name, _, signed = request.cookies.get(COOKIE, "").partition("|")
        if name not in self._users:
            return "", ""
        try:
            return name, digest("login", self._signer(name).unsign(signed, LOGIN_DAYS * 86400).decode())
        except BadSignature as error:  # its message quotes the cookie
            log.info("A login cookie was refused (%s)", type(error).__name__)
            return "", ""

    async def _is_open(self, login_id: str) -> bool:
        if login_id in self._unstored or time.monotonic() - self._confirmed.get(login_id, -math.inf) < RECHECK_S:
            return True
        async with self._lock:  # or an answer from before a Log out could be kept after it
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
        if _same(password, self._users.get(name, "")) and name in self._users:
            return True
        self._failures.charge(address)
        return False

    def _make_signer(self, name: str) -> TimestampSigner:
        """Derives the signing key from the password, so a login works on every replica until the password changes."""
        key = hashlib.scrypt(self._users[name].encode(), salt=f"tokenpace {name}".encode(), n=2**14, r=8, p=1)
        return TimestampSigner(key, digest_method=hashlib.sha256)


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(digest(given), digest(wanted))


def _to_page(cookie: str) -> Response:
    return RedirectResponse("./", 303, {"Set-Cookie": cookie})
