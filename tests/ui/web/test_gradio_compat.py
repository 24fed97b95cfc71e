"""Each test fails if the part of Gradio that ui/web/gradio_compat/ relies on has moved."""

import ast
import inspect
import json
import logging
import re
import subprocess
import sys
from types import SimpleNamespace

import gradio as gr
import pytest
from fastapi import FastAPI
from gradio import queueing
from gradio.state_holder import SessionState

from tests.support import ROOT
from tests.support.page import PageClient, serving
from tokenpace.ui.web.gradio_compat import building, leftovers
from tokenpace.ui.web.gradio_compat.building import plot_value
from tokenpace.ui.web.site import Site

SLOW_TO_IMPORT = {
    "alembic",
    "latex2mathml",
    "openpyxl",
    "openvino",
    "plotly",
    "pypdf",
    "scipy",
    "torch",
    "transformers",
}
START = """
import json, sys
from tokenpace import Engine
from tokenpace.ui.server.app import Site, create_app
with Engine() as engine, Site(engine) as site:
    create_app(site)
print(json.dumps(list(sys.modules)))
"""


def test_the_pin_is_the_version_whose_scripts_were_checked():
    """Before changing it, see in a browser that drawing.js still saves time."""
    assert gr.__version__ == building.CHECKED_VERSION
    assert f"gradio=={building.CHECKED_VERSION}" in (ROOT / "requirements.txt").read_text().split()


@pytest.mark.slow
def test_the_start_imports_nothing_slow_and_every_patch_finds_its_place(engine):
    engine.history.count()  # the first start makes the database, which needs alembic
    started = subprocess.run([sys.executable, "-c", START], capture_output=True, text=True, cwd=ROOT, check=False)
    assert (started.returncode, started.stderr) == (0, "")
    assert SLOW_TO_IMPORT & set(json.loads(started.stdout)) == set()


def test_a_patch_that_misses_says_so_and_adds_nothing(caplog):
    part = SimpleNamespace(there=1)
    with building.patched(part, "there", 2), building.patched(part, "moved", 2):
        assert vars(part) == {"there": 2}
    assert vars(part) == {"there": 1}
    assert [(record.levelno, "moved" in record.message) for record in caplog.records] == [(logging.WARNING, True)]


def test_the_page_is_described_once_and_only_generators_are_queued(monkeypatch, caplog):
    def build():
        with gr.Blocks() as page:
            gr.Button().click(lambda: None)
            gr.Button().click(lambda: (yield))
        return page

    described, describe = [], gr.Blocks.get_config_file
    monkeypatch.setattr(gr.Blocks, "get_config_file", lambda page: described.append(page) or describe(page))
    page = building.mount(FastAPI(), build, css="p { color: red }")
    assert described == [page] and "red" in page.config["css"]
    assert [(each["queue"], each["show_progress_on"]) for each in page.config["dependencies"]] == [(0, []), (1, [])]
    assert page._queue.sleep_when_free == building.QUEUE_POLL_S
    assert "sleep(self.sleep_when_free)" in inspect.getsource(queueing.Queue)
    assert caplog.records == []


@pytest.mark.slow
def test_a_public_page_keeps_no_sent_values_and_few_unread_answers(engine, targets, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(SessionState, "_update_value_in_config", SessionState._update_value_in_config)
    monkeypatch.setenv("GRADIO_TEMP_DIR", "")
    leftovers.keep_less(tmp_path / "cache")
    assert "_update_value_in_config(" in inspect.getsource(gr.Blocks) and caplog.records == []
    with serving(Site(engine, targets, public=True)) as url:
        client = PageClient(url)
        assert client.upload("a.txt", "Hi")["path"].startswith(str(tmp_path / "cache"))
        queued = next(listener for listener in client.listeners if listener["queue"])
        call = {"data": client.fill(queued, {}), "fn_index": queued["id"], "session_hash": "a"}
        joins = [client.http.post("/gradio_api/queue/join", json=call) for _ in range(leftovers.MAX_UNREAD_ANSWERS + 1)]
        assert [answer.status_code for answer in joins[-2:]] == [200, 429]


def test_a_plot_is_passed_on_as_it_is():
    assert gr.Plot().postprocess(plot_value("{}")).model_dump() == {"type": "plotly", "plot": "{}"}


@pytest.mark.parametrize("folder", ["ui", "engine"])
@pytest.mark.slow
def test_nothing_else_reaches_into_gradio(folder):
    reaches = []
    for path in (ROOT / folder).rglob("*.py"):
        text = "" if "gradio_compat" in path.parts else path.read_text(encoding="utf-8")
        found = re.findall(r"(?m)^\s*(?:from|import) gradio[._]\S+|gradio_api|\bpage\.fns\b", text)
        private = [
            node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute) and node.attr[0] == "_"
        ]
        found += [name for name in map(ast.unparse, private) if re.match(r"(gr|page|tab)\.", name)]
        reaches += [(path.name, name) for name in found]
    assert reaches == []
