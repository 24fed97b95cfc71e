"""Builds the web app, serves it, and shuts it down gracefully on Ctrl-C or SIGTERM."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import webbrowser
from collections.abc import Callable, Collection, Sequence

import uvicorn
from fastapi import FastAPI

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.configuration import read_hosting
from tokenpace.ui.api.routes import add_api
from tokenpace.ui.server.callers import KEY_HOLDER, Login
from tokenpace.ui.server.gate import Gate
from tokenpace.ui.web.gradio_compat import leftovers
from tokenpace.ui.web.page import mount_page
from tokenpace.ui.web.site import Site

FIRST_PAINT_S = 3  # models start loading after this long, so that they do not slow the page's first paint
WORK_ENDS_S = 3  # how long connections stay open while a model finishes its step
_OPEN_TO_ALL = "Anyone who can reach this address can read chats and manage models. Set TOKENPACE_API_KEY to lock it."
_PUBLIC = "Public mode: visitors are kept apart, within limits, and manage no models. --private gives them everything."


def create_app(
    site: Site,
    api_key: str | None = None,
    hosts: Collection[str] | None = None,
    *,
    with_page: bool = True,
    key_guards_page: bool = False,
) -> FastAPI:
    """Returns the page and the API behind the `Gate` middleware. `hosts`, if given, are the allowed Host headers."""
    app, engine, policy = FastAPI(openapi_url=None), site.operator, site.policy
    metrics = add_api(app, engine, site.served, api_key is not None, policy)
    page = mount_page(app, site) if with_page else None
    users = site.hosting.users or ({KEY_HOLDER: api_key} if api_key and key_guards_page else {})
    login = Login(users, engine.logins) if users else None
    app.add_middleware(Gate, site, metrics, page, api_key, login, hosts)
    return app


def run_server(
    engine: Engine,
    targets: Sequence[Target],
    host: str,
    port: int,
    open_browser: bool,
    announce: Callable[[str], None],
    api_key: str | None = None,
    public: bool | None = None,
) -> None:
    hosting = read_hosting(engine.home)
    with _listen(host, port) as listener, contextlib.ExitStack() as stack:
        address, port = listener.getsockname()[:2]
        local = ipaddress.ip_address(address).is_loopback
        exposed, on_a_space = hosting.proxy or not local, environment().on_a_space
        open_to_strangers = on_a_space if public is None else public
        public = on_a_space or exposed if public is None else public
        site = Site(engine, targets or hosting.targets, public=public, prepare=True, hosting=hosting, announce=announce)
        stack.enter_context(site)
        if public:
            leftovers.keep_less(site.cache)
        else:  # Gradio's own folder can be read by every user of the machine
            os.environ.setdefault("GRADIO_TEMP_DIR", str(site.cache.resolve()))
        url_host = f"[{host}]" if ":" in host else host
        hosts = {url_host.lower(), "localhost", "127.0.0.1", "[::1]"} if not exposed else None
        key_guards_page = bool(api_key) and exposed and not open_to_strangers and not hosting.users
        app = create_app(site, api_key, hosts, key_guards_page=key_guards_page)
        if public:
            announce(_PUBLIC)
        elif exposed and not (hosting.users or api_key):
            announce(_OPEN_TO_ALL)
        if key_guards_page:
            announce("The page asks for the API key too. With --public, it is open to everyone.")
        url = f"http://{'127.0.0.1' if address == '0.0.0.0' else url_host}:{port}"
        announce(f"Tokenpace is at {url} (Ctrl-C stops it)")
        announce(f"Its OpenAI API is at {url}/v1" + (", with a key" if api_key else ""))
        if open_browser:
            webbrowser.open(url)
        # An open page never closes its connection, so shutdown cuts it after 1 s. The filter below hides that error.
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        server = _Server(config, engine)
        logging.getLogger("uvicorn.error").addFilter(lambda record: not server.should_exit)
        # The gate starts loading sooner, at the page's first POST or at the first API request.
        preload = threading.Timer(FIRST_PAINT_S, site.served.start)
        stack.callback(preload.cancel)
        preload.start()
        gc.freeze()  # the page's config is large, and the garbage collector would scan it in the middle of replies
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address"
        raise TokenpaceError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
    # asyncio disables Nagle's algorithm only on its own sockets. With it on, a token can be delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    """A server that stores all running work before it closes its connections."""

    def __init__(self, config: uvicorn.Config, engine: Engine) -> None:
        super().__init__(config)
        self._engine = engine

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        if threading.current_thread() is threading.main_thread():
            # uvicorn sends the signal again once it has stopped, which would kill us before the last run is stored.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        super().run(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Ends the work while its connections are still open, so that each caller is told why."""
        await asyncio.wait([asyncio.ensure_future(asyncio.to_thread(self._engine.stop))], timeout=WORK_ENDS_S)
        await super().shutdown(sockets)
