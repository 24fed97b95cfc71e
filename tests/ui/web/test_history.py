import re

import plotly.graph_objects as go
import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.runs import START, make_run, sitting, store
from tokenpace import Engine, Request, Settings
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.history.transfer import read_runs
from tokenpace.ui.web.plots import distribution_figure, prompt_length_figure, trend_figure

TAG = "<img src=x onerror=alert(1)>"


def open_history(stage, item=""):
    visitor = stage.open(f"#history/{item}" if item else "#history")
    visitor.button("Refresh").click()
    return visitor


def test_it_opens_on_two_plots_in_the_browsers_zone_and_keeps_its_filters(stage):
    engine = stage.engine
    chats = [make_run(n / 60, cold=n == 0, cached_tokens=n) for n in range(5)]
    chats += [make_run(0.2, kind="batch", contended=True, batch_size=3, decode_tps=1.0) for _ in range(3)]
    store(engine.history, [*chats, *sitting(1, 20, 2, target="b/large@cpu/bf16")])
    visitor = open_history(stage)
    page = visitor.page
    expect(visitor.text("10 runs in 2 visits")).to_be_visible()
    for plot in (page.locator("#tp-ttft"), page.locator("#tp-throughput")):
        expect(plot.locator(".legendtext")).to_contain_text(["small · PyTorch fp32", "large · PyTorch bf16", "cached"])
        expect(plot.locator(".scatterlayer .js-line")).to_have_count(2)
        expect(plot.locator("g.xtick").first).to_contain_text("21:00")
        expect(plot).to_be_in_viewport(ratio=1)
    expect(page.locator("#tp-throughput .legendtext").last).to_contain_text("a batch")
    medians = page.locator("#tp-groups [data-label=Runs]")
    expect(medians).to_have_text(["2", "5"])
    expect(page.locator("#tp-groups [data-label='All replies together']")).to_have_text("10.0 tokens/s")
    visitor.field("Shared").check()
    expect(medians).to_have_text(["2", "8"])
    visitor.field("Shared").uncheck()

    visitor.field("Cold").uncheck()
    visitor.unfold("More filters")
    visitor.choose("Target", "small · PyTorch fp32")
    visitor.field("Until").fill("2026-03-01 21:02")
    visitor.field("Until").press("Enter")
    expect(visitor.text("2 of 10 runs")).to_be_visible()
    page.reload()
    expect(visitor.text("2 of 10 runs")).to_be_visible()
    visitor.unfold("More filters")
    visitor.field("Until").fill("soon")
    visitor.field("Until").press("Enter")
    expect(page.locator("#tp-history-problem")).to_contain_text("Until: 'soon' is not a date")
    expect(visitor.text("2 of 10 runs")).to_be_visible()

    page.set_viewport_size({"width": 390, "height": 720})
    for table in ("#tp-groups", "#tp-runs"):
        figure = page.locator(f"{table} [data-label=Throughput]").first
        figure.scroll_into_view_if_needed()
        assert (box := figure.bounding_box())["x"] + box["width"] <= 390
    visitor.button("Clear filters").click()


def test_import_filter_export_and_delete(stage, tmp_path):
    engine = stage.engine
    odd = {"target": f"{TAG}@cuda/fp16", "workload": TAG, "machine": {"id": TAG, "cpu": TAG}, "prompt": TAG}
    with Engine(tmp_path / "server") as server:
        store(server.history, sitting(0, 20, 14, **odd) + sitting(1, 10, 14, versions={"torch": TAG}, **odd))
        server.history.export(tmp_path / "server.jsonl")
    (own,) = store(engine.history, [make_run(100, cold=True)])
    (tmp_path / "bad.jsonl").write_text("{")
    visitor = open_history(stage)
    page = visitor.page
    expect(visitor.text("1 run in 1 visit")).to_be_visible()
    visitor.unfold("Export, import and delete")
    for name, outcome in (("bad.jsonl", "Nothing was imported"), ("server.jsonl", "Imported 28 new runs")):
        with page.expect_file_chooser() as chooser:
            visitor.button("Import runs").click()
        chooser.value.set_files(tmp_path / name)
        expect(visitor.text(outcome)).to_be_visible()
    expect(page.locator(".tp-change")).to_contain_text(TAG)
    visitor.unfold("More rows and plots")
    expect(page.locator("#tp-distribution path.box")).to_have_count(2)
    visitor.button("Older").click()
    expect(visitor.text("16 to 29 of 29")).to_be_visible()
    visitor.field("Search prompts and replies").fill("hi hello")
    expect(page.locator("#tp-runs a")).to_have_text(["Hi"])
    visitor.field("Search prompts and replies").fill("")
    page.locator("#tp-runs").get_by_role("link", name=TAG).first.click()
    expect(prompt := page.locator("#tp-opened pre").first).to_have_text(TAG)
    expect(prompt).to_have_css("white-space", "pre-wrap")

    visitor.button("Export runs").click()
    with page.expect_download() as download:
        visitor.text("Download 29 runs").click()
    assert {run.id for run in read_runs(download.value.path())} == set(engine.history.ids())

    visitor.unfold("More filters")
    visitor.choose("Workload", TAG)
    expect(visitor.text("28 of 29 runs")).to_be_visible()
    visitor.button("Delete runs…").click()
    visitor.button("Keep them").click()
    expect(visitor.text("Nothing was deleted")).to_be_visible()
    visitor.button("Delete runs…").click()
    visitor.button("Delete 28 runs").click()
    expect(visitor.text("No run matches")).to_be_visible()
    expect(page.locator("#tp-opened")).to_be_hidden()
    visitor.button("Clear filters").click()
    expect(visitor.text("1 run in 1 visit")).to_be_visible()
    assert engine.history.list() == [own]


def test_a_repeat_stays_with_its_own_run(stage, stage_targets):
    engine, script, targets = stage.engine, stage.script, stage_targets
    other, first = (
        engine.generate(Request(target=targets[0], prompt=text, settings=Settings(top_k=7)))
        for text in ("Other", "Own")
    )
    visitor = open_history(stage, first.id)
    page, opened = visitor.page, visitor.page.locator("#tp-opened")
    expect(page.locator("#tp-timeline .js-line")).to_have_count(1)
    reached, resume = script.pause_at(5)
    visitor.button("Repeat with its settings").click()
    assert reached.wait(60)
    expect(visitor.button("Stop repeating")).to_be_visible()
    page.locator(f"#tp-runs a[href$='{other.id}']").click()
    expect(opened).to_contain_text("Other")
    resume.set()
    wait_until(lambda: engine.history.count(kind="repeat"))
    visitor.button("Refresh").click()
    expect(visitor.text("3 runs in")).to_be_visible()
    expect(opened).not_to_contain_text("The repeat")
    page.go_back()
    expect(opened).to_contain_text("wrote the same reply")
    expect(page.locator("#tp-timeline .scatterlayer .js-line")).to_have_count(2)
    (again,) = engine.history.list(kind="repeat")
    assert (again.prompt, again.settings.top_k, again.settings.seed) == (first.prompt, 7, first.settings.seed)
    visitor.unfold("Export, import and delete")
    visitor.button("Export runs").click()
    expect(offer := page.get_by_role("link", name="Download 3 runs")).to_be_visible()
    visitor.button("Delete this run").click()
    expect(offer).to_have_count(0)
    expect(visitor.text("2 runs in")).to_be_visible()
    expect(opened).to_be_hidden()
    expect(page).to_have_url(re.compile("#history$"))


def test_the_plots_mark_conditions_visits_and_long_prompts(engine):
    odd = [{"cold": True}, {"cached_tokens": 1}, {"contended": True, "prompt_tokens": 900, "ttft_s": 20}, {}]
    store(engine.history, [make_run(n // 2, target="a/<b>@cpu/fp32", decode_tps=n + 1, **odd[n]) for n in range(4)])
    timeline, palette = engine.history.timeline(shared=True), Palette()
    figure = go.Figure(trend_figure(timeline, "ttft_s", palette, START.tzinfo))
    key, line, cold, busy, *keys = figure.data
    assert (key.name, line.marker.color) == ("&lt;b&gt; · PyTorch fp32", palette.colour("a/<b>@cpu/fp32"))
    assert sorted(line.y) == [500, 500, 500, 20_000] and figure.layout.yaxis.type == "log"
    assert line.marker.size[busy.x[0]] == max(line.marker.size) > line.marker.size[cold.x[0]]
    assert (line.marker.symbol.count("circle-open"), len(keys)) == (1, 3)
    assert [note.text for note in figure.layout.annotations] == ["visit 1", "visit 2"]
    (box,) = go.Figure(distribution_figure(timeline, palette)).data
    assert (*box.q1, *box.median, *box.q3) == pytest.approx((1.75, 2.5, 3.25))
    lengths = go.Figure(prompt_length_figure(timeline, palette)).data[1]
    assert (lengths.x, lengths.y) == ((3, 900), (500, 20_000))
