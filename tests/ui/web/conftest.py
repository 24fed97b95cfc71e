import os
import shutil
import socket
import threading

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import Visitor
from tokenpace import Target
from tokenpace.ui.web.server import create_app
from tokenpace.ui.web.site import Site

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    path = os.environ.get("TOKENPACE_TEST_BROWSER") or next(filter(None, found), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    """Opens a page, and at the end checks that it ran without errors and fetched nothing from elsewhere."""
    visitors = []

    def visit(url, **options):
        visitors.append(Visitor(browser, url, **options))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.page.context.close()
    assert [fault for visitor in visitors for fault in visitor.faults] == []


@pytest.fixture
def targets(roomy_llama):
    return [Target(str(roomy_llama), "cpu")]


@pytest.fixture
def url(engine, targets):
    with Site(engine, targets) as site, socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(site), log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()
