import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import tiny
from tests.support.browser import Stage, Visitor
from tests.support.page import serving
from tests.support.scripted import Script, use_backend
from tokenpace import Engine, Target
from tokenpace.ui.web.site import Site

expect.set_options(timeout=30_000)
# No name resolves, so nothing leaves the machine. Playwright's routes would do that too, but switch the cache off.
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-gpu",
    # Each window would draw its own toolbar as a web page, for a quarter of all the browser's work.
    "--disable-features=SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@pytest.fixture(scope="package")
def browser():
    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    path = os.environ.get("TOKENPACE_TEST_BROWSER") or next(filter(None, found), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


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
    with serving(Site(engine, targets)) as url:
        yield url


@pytest.fixture(scope="module")
def stage_targets(roomy_llama):
    """The targets that a module's shared server starts with."""
    return [Target(str(roomy_llama), "cpu", precision) for precision in ("fp32", "bf16")]


@pytest.fixture(scope="module")
def shared_stage(browser, stage_targets, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        scripts = {precision: Script(tiny.byte_level_bpe()) for precision in ("fp32", "bf16", "fp16")}
        use_backend(stack.enter_context(pytest.MonkeyPatch.context()), lambda files: scripts[files.target.precision])
        engine = stack.enter_context(Engine(tmp_path_factory.mktemp("stage")))
        url = stack.enter_context(serving(Site(engine, stage_targets)))
        yield stack.enter_context(contextlib.closing(Stage(browser, engine, scripts, url)))


@pytest.fixture
def stage(shared_stage):
    """One server and one loaded page for a whole module, since each takes seconds. A test finds the database empty."""
    yield shared_stage
    shared_stage.reset()
