"""The web server."""

import contextlib
import gc
import ipaddress
import logging
import os
import socket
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
from tokenpace.ui.server.gate import Access, Gate
from tokenpace.ui.server.login import Login
from tokenpace.ui.server.stopping import StoppingServer
from tokenpace.ui.web.gradio_compat import leftovers
from tokenpace.ui.web.page import mount_page
from tokenpace.ui.web.site import Site

FIRST_PAINT_S = 3  # how long the models wait for a page, whose drawing their loading would slow
_OPEN_TO_ALL = "Warning: there is no login. Anyone who can reach this address can read chats and manage models."
_PUBLIC = "Public mode: visitors are kept apart, within limits, and manage no models. --private gives them everything."


def create_app(
    site: Site,
    api_key: str | None = None,
    hosts: Collection[str] | None = None,
    *,
    with_page: bool = True,
) -> FastAPI:
    app, engine, policy = FastAPI(openapi_url=None), site.operator, site.policy
    metrics = add_api(app, engine, site.served, api_key is not None, policy)
    page = mount_page(app, site) if with_page else None
    login = Login(site.hosting.users, engine.logins) if site.hosting.users else None
    app.add_middleware(Gate, site, Access(api_key, hosts, login), metrics, page)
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
        public = environment().on_a_space or hosting.proxy or not local if public is None else public
        site = Site(engine, targets or hosting.targets, public=public, prepare=True, hosting=hosting, announce=announce)
        stack.enter_context(site)
        if public:
            leftovers.keep_less(site.cache)
        url_host = f"[{host}]" if ":" in host else host
        hosts = {url_host.lower(), "localhost", "127.0.0.1", "[::1]"} if local and not hosting.proxy else None
        app = create_app(site, api_key, hosts)
        if public:
            announce(_PUBLIC)
        elif hosts is None and not hosting.users:
            announce(_OPEN_TO_ALL + (" The API key guards /v1 only, not the page." if api_key else ""))
        url = f"http://{'127.0.0.1' if address == '0.0.0.0' else url_host}:{port}"
        announce(f"Tokenpace is at {url} (Ctrl-C stops it)")
        announce(f"Its OpenAI API is at {url}/v1" + (", with a key" if api_key else ""))
        if open_browser:
            webbrowser.open(url)
        # An open page holds a connection for ever, so shutting down cuts it, and need not report that.
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        server = StoppingServer(config, engine)
        logging.getLogger("uvicorn.error").addFilter(lambda record: not server.should_exit)
        # The gate starts this sooner, at the first call of a page that has been drawn, or of a program.
        preload = threading.Timer(FIRST_PAINT_S, site.served.start)
        stack.callback(preload.cancel)
        preload.start()
        gc.freeze()  # the page's description is large, and the collector would read it in the middle of replies
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address"
        raise TokenpaceError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
    # asyncio sets this only on sockets that it made. Without it, a token can wait 40 ms for the one before it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
