"""The optional login: a form for the page, and NAME:PASSWORD as the key for programs."""

import functools
import hashlib
import hmac
import time
from collections.abc import Mapping
from urllib.parse import parse_qs

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response

from tokenpace.engine.hosting.limits import Busy, Rate
from tokenpace.ui.server.callers import cookie_header, digest
from tokenpace.ui.web.widgets.markup import escape

COOKIE = "tokenpace-login"
LOGIN_DAYS = 30
FAILURES_PER_MINUTE = 10
_FORM = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Tokenpace: log in</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="color-scheme" content="light dark">
<style>form {{ display: grid; gap: 16px; max-width: 300px; margin: 80px auto; font: 16px system-ui, sans-serif }}
label {{ display: grid; gap: 4px }} input, button {{ padding: 8px; font: inherit }} h1, p {{ margin: 0 }}</style>
<form method="post" action="login"><h1>Tokenpace</h1><p role="alert">{message}</p>
<label>Name <input name="name" value="{name}" autocomplete="username" autocapitalize="none" required autofocus></label>
<label>Password <input name="password" type="password" autocomplete="current-password" required></label>
<button>Log in</button></form></html>"""


class Login:
    def __init__(self, users: Mapping[str, str]) -> None:
        self._users = users
        self._failures = Rate(FAILURES_PER_MINUTE, "failed logins")
        self._key = functools.cache(self._derive_key)

    async def by_cookie(self, request: HTTPConnection) -> str | None:
        name, _, rest = request.cookies.get(COOKIE, "").partition("|")
        until, _, signature = rest.partition("|")
        if name in self._users and _same(signature, self._sign(name, until)) and int(until) > time.time():
            return name
        return None

    def by_key(self, request: HTTPConnection, address: str) -> str | None:
        name, _, password = request.headers.get("authorization", "").partition(" ")[2].strip().partition(":")
        return name if name in self._users and self._accepts(name, password, address) else None

    def form(self, message: str = "Log in to use this server.", name: str = "", status: int = 200) -> Response:
        return HTMLResponse(_FORM.format(message=escape(message), name=escape(name)), status)

    async def enter(self, request: HTTPConnection, body: bytes, address: str) -> Response:
        fields = parse_qs(body.decode(errors="replace"))
        name, password = fields.get("name", [""])[0].strip(), fields.get("password", [""])[0]
        try:
            if not self._accepts(name, password, address):
                return self.form("The name or the password is wrong.", name, 401)
        except Busy as error:
            return self.form(str(error), name, 429)
        until = str(int(time.time()) + LOGIN_DAYS * 86400)
        return _to_page(cookie_header(request, COOKIE, f"{name}|{until}|{self._sign(name, until)}", LOGIN_DAYS))

    async def leave(self, request: HTTPConnection) -> Response:
        return _to_page(cookie_header(request, COOKIE, "", 0))

    def _accepts(self, name: str, password: str, address: str) -> bool:
        self._failures.check(address)
        if _same(password, self._users.get(name, "")) and name in self._users:
            return True
        self._failures.charge(address)
        return False

    def _sign(self, name: str, until: str) -> str:
        return hmac.new(self._key(name), until.encode(errors="replace"), "sha256").hexdigest()

    def _derive_key(self, name: str) -> bytes:
        """From the password, so that a login outlasts a restart, holds on every replica and ends with a change."""
        return hashlib.scrypt(self._users[name].encode(), salt=f"tokenpace {name}".encode(), n=2**14, r=8, p=1)


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(digest(given), digest(wanted))


def _to_page(cookie: str) -> Response:
    return RedirectResponse("./", 303, {"Set-Cookie": cookie})
