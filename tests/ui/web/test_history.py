import numpy as np
import plotly.graph_objects as go
import pytest
from playwright.sync_api import expect

from tests.support.runs import make_run, sitting, store
from tokenpace import Engine, Request, Settings
from tokenpace.engine.history.transfer import read_runs
from tokenpace.ui.web.plots.history import distribution_figure, prompt_length_figure, trend_figure
from tokenpace.ui.web.plots.palette import Palette
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.history.view import number_groups

TAG = "<img src=x onerror=alert(1)>"


@pytest.fixture
def withheld(engine, monkeypatch):
    """A run of a blind comparison that has no vote yet."""
    (run,) = store(engine.history, [make_run(999, target="unvoted@cpu/int4", session="unvoted")])
    start = Site.__init__

    def start_withholding(site, *arguments, **options):
        start(site, *arguments, **options)
        site.withholders.append(lambda: {run.id})

    monkeypatch.setattr(Site, "__init__", start_withholding)
    return run


def test_import_filter_export_and_delete(withheld, url, visit, engine, tmp_path):
    odd = {"target": f"{TAG}@cuda/fp16", "workload": TAG, "machine": {"id": TAG, "cpu": TAG}, "prompt": TAG}
    with Engine(tmp_path / "server") as server:
        store(server.history, sitting(0, 20, 14, **odd) + sitting(1, 10, 14, versions={"torch": TAG}, **odd))
        server.history.export(tmp_path / "server.jsonl")
    (own,) = store(engine.history, [make_run(100, cold=True)])
    (tmp_path / "bad.jsonl").write_text("{")
    visitor = visit(url)
    page, received = visitor.page, visitor.record_server_messages()
    visitor.open_tab("History")
    expect(visitor.text("1 run, from 1 session")).to_be_visible()
    visitor.unfold("Export, import and delete")
    for name, outcome in (("bad.jsonl", "Nothing was imported"), ("server.jsonl", "Imported 28 new runs")):
        with page.expect_file_chooser() as chooser:
            visitor.button("Import runs").click()
        chooser.value.set_files(tmp_path / name)
        expect(visitor.text(outcome)).to_be_visible()
    expect(page.locator(".tp-change")).to_contain_text(f"{TAG}@cuda/fp16")
    expect(page.locator("#tp-distribution path.box")).to_have_count(2)
    visitor.button("Older").click()
    expect(visitor.text("26 to 29 of 29")).to_be_visible()
    visitor.button("Open").first.click()
    expect(page.locator("#tp-opened pre").first).to_have_text(TAG)

    visitor.button("Export runs").click()
    with page.expect_download() as download:
        page.locator("a[download^='tokenpace-history']").click()
    assert {run.id for run in read_runs(download.value.path())} == set(engine.history.ids()) - {withheld.id}

    visitor.unfold("Filter, group and choose the figure")
    visitor.choose("Workload", TAG)
    expect(visitor.text("28 of 29 runs")).to_be_visible()
    visitor.button("Delete runs…").click()
    visitor.button("Keep them").click()
    expect(visitor.text("Nothing was deleted")).to_be_visible()
    visitor.button("Delete runs…").click()
    visitor.button("Delete 28 runs").click()
    expect(visitor.text("No run matches")).to_be_visible()
    visitor.button("Clear filters").click()
    expect(visitor.text("1 run, from 1 session")).to_be_visible()
    assert engine.history.list() == [withheld, own]
    assert own.id in received() and "unvoted" not in received()


def test_a_run_repeats_and_its_chat_outlives_it(script, url, visit, engine, targets):
    visitor = visit(url)
    visitor.ask("Hi there")
    first = engine.generate(Request(target=targets[0], prompt="Again", settings=Settings(top_k=7)))
    visitor.open_tab("History")
    visitor.button("Open").first.click()
    expect(visitor.page.locator("#tp-timeline .js-line")).to_have_count(1)
    visitor.button("Repeat with its settings").click()
    expect(visitor.text("wrote the same reply")).to_be_visible()
    expect(visitor.page.locator("#tp-timeline .scatterlayer .js-line")).to_have_count(2)
    (again,) = engine.history.list(kind="repeat")
    assert (again.prompt, again.settings.top_k, again.settings.seed) == (first.prompt, 7, first.settings.seed)
    expect(visitor.text("3 runs, from")).to_be_visible()
    visitor.button("Open").last.click()
    expect(visitor.page.locator("#tp-opened")).to_contain_text("Hi there")
    visitor.button("Delete this run").click()
    expect(visitor.text("2 runs, from")).to_be_visible()
    assert engine.history.count(kind="chat") == 0
    visitor.page.reload()
    visitor.button("Hi there").click()
    expect(visitor.replies).to_contain_text("Hello world.")


def test_the_plots_show_percentiles_of_each_group(engine):
    rates = [1, 2, 3, 4, 10]
    store(engine.history, [make_run(0, decode_tps=rate, ttft_s=rate, prompt_tokens=7) for rate in rates])
    store(engine.history, [make_run(1, decode_tps=None), make_run(2, decode_tps=6), make_run(0, cold=True)])
    groups = number_groups(engine.history.overview(), Palette())
    warm, cold = go.Figure(trend_figure(groups, "decode_tps")).data
    assert (warm.y, cold.y, cold.mode) == ((3, 6), (10,), "markers")
    assert (3 - warm.error_y.arrayminus[0], 3 + warm.error_y.array[0]) == pytest.approx(np.percentile(rates, [10, 90]))
    box = go.Figure(distribution_figure(groups, "decode_tps")).data[0]
    assert (box.q1, box.median, box.q3) == ((2.25,), (3.5,), (5.5,))
    lengths = go.Figure(prompt_length_figure(groups)).data[0]
    assert (lengths.x, lengths.y) == ((3, 7), (500, 3000))
