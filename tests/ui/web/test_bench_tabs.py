import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.timing import steady_machine


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    steady_machine(monkeypatch)
    for tab in ("bench_tab", "advisor_tab"):
        monkeypatch.setattr(f"tokenpace.ui.web.{tab}.DRAWING_PAUSE_S", 0)


def test_a_benchmark_survives_a_reload(script, url, visit):
    visitor = visit(url)
    visitor.open_tab("Benchmark")
    visitor.field("Repeats").fill("none")
    visitor.button("Run benchmark").click()
    expect(visitor.page.locator("#tp-bench-problem")).to_contain_text("repeats")
    visitor.field("Repeats").fill("2")
    reached, resume = script.pause_at(2)
    visitor.button("Run benchmark").click()
    expect(visitor.button("Cancel benchmark")).to_be_visible()
    assert reached.wait(60)
    visitor.page.reload()
    expect(visitor.text("Runs as")).to_be_visible()
    visitor.open_tab("Benchmark")
    expect(visitor.button("Cancel benchmark")).to_be_visible()
    resume.set()
    expect(visitor.page.locator("#tp-bench-details")).to_contain_text("p90")
    expect(visitor.page.locator(".js-plotly-plot:visible")).to_have_count(2)
    with visitor.page.expect_download() as download:
        visitor.button("Runs as JSONL").click()
    assert len(download.value.path().read_text().splitlines()) == 3


def test_advice_leads_to_chat_and_to_an_export(script, url, visit, converted, llama, shared_engine, engine):
    converted("fp32")
    (engine.home / "models").symlink_to(shared_engine.home / "models")
    visitor = visit(url)
    visitor.open_tab("Advisor")
    models = visitor.field("Models to consider")
    models.press("Backspace")
    models.fill(f"{llama}@openvino/fp32")
    models.press("Enter")
    models.blur()
    visitor.button("What will it take?").click()
    expect(visitor.text("Measuring 1 of 1 option will take roughly")).to_be_visible()
    visitor.button("Measure and advise").click()
    expect(visitor.page.locator("#tp-advice")).to_contain_text(f"Run {llama}@openvino/fp32")
    expect(visitor.page.locator(".js-plotly-plot:visible")).to_contain_text("own reference")
    visitor.button("Copy script").click()
    assert "OVModelForCausalLM" in visitor.page.evaluate("navigator.clipboard.readText()")
    visitor.button("Export the converted folder").click()
    with visitor.page.expect_download() as download:
        visitor.page.locator("a[download='llama-fp32.zip']").click()
    assert "llama-fp32/openvino_model.bin" in zipfile.ZipFile(download.value.path()).namelist()
    visitor.button("Open in Chat").click()
    expect(visitor.message).to_be_visible()
    expect(visitor.text("Runs as openvino/fp32")).to_be_visible()
