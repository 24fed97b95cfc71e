import csv
import json
import time

from playwright.sync_api import expect

from tests.support import wait_until
from tokenpace import Request
from tokenpace.ui.web.plots.palette import Palette
from tokenpace.ui.web.plots.runs import first_token_figure, throughput_figure


def test_batch_from_a_file_with_stop_and_resume(script, url, visit, tmp_path):
    script.reply = "=<b>sum</b>"
    (tmp_path / "in.csv").write_text("id;Prompt\r\n1;Café\r\n2;\r\n3;<i>c</i>\r\n", encoding="utf-16")
    visitor = visit(url)
    visitor.open_tab("Batch")
    visitor.page.locator("input[type=file]").first.set_input_files(tmp_path / "in.csv")
    expect(visitor.page.locator(".file-preview")).to_be_visible()
    visitor.choose("Results as", "csv")
    reached, resume = script.pause_at(2)
    visitor.button("Run batch").click()
    expect(visitor.button("Stop batch")).to_be_visible()
    assert reached.wait(60)
    with visitor.page.expect_response(lambda response: "predict" in response.url):
        visitor.button("Stop batch").click()
    resume.set()
    expect(visitor.text("Stopped: 0 of 3")).to_be_visible()
    visitor.button("Resume").click()
    expect(visitor.text("Finished: 3 of 3")).to_be_visible()
    expect(visitor.page.locator("#tp-batch-results tbody tr")).to_contain_text(
        ["Café=<b>sum</b>", "Line 3", "<i>c</i>"]
    )
    with visitor.page.expect_download() as download:
        visitor.page.locator("a[download='in.csv.output.csv']").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["'=<b>sum</b>", "", "'=<b>sum</b>"]


def test_models_tab(url, visit, engine, roomy_llama):
    visitor = visit(url)
    visitor.open_tab("History")
    expect(visitor.text("No runs yet")).to_be_visible()
    visitor.open_tab("Models")
    visitor.button("Will it fit?").click()
    expect(visitor.text("a context of 16,384 tokens")).to_be_visible()
    visitor.button("Load").click()
    expect(visitor.page.locator("#tp-inventory")).to_contain_text(f"{roomy_llama}@cpu/fp32")
    visitor.button("Unload").click()
    expect(visitor.text("Nothing is loaded")).to_be_visible()
    assert engine.models.loaded() == []

    visitor.choose("Device", "OpenVINO, CPU")
    visitor.button("Download and convert").click()
    expect(visitor.text("Converting")).to_be_visible()
    visitor.button("Cancel").click()
    expect(visitor.text("Cancelled.")).to_be_visible()
    assert engine.models.stored() == []

    visitor.unfold("Save as a model preset")
    visitor.field("Name of the model preset").fill("roomy")
    visitor.button("Save model preset").click()
    expect(visitor.text("Saved in")).to_be_visible()
    assert engine.presets.load().model("roomy").model == str(roomy_llama)


def test_figures_set_cold_and_contended_runs_apart(engine, script, llama):
    run = engine.generate(Request(target=f"{llama}@cpu", prompt="Hi"))
    for number, (cold, contended, rate) in enumerate([(False, False, 20), (False, True, 5), (False, False, None)]):
        fields = {
            "id": str(number),
            "target": "a/<b>@cpu/fp32",
            "cold": cold,
            "contended": contended,
            "decode_tps": rate,
        }
        engine.history.add(run.model_copy(update={**fields, "ttft_s": 0.25}))
    runs, palette = engine.history.figures(), Palette()
    assert {trace.name: trace.y for trace in throughput_figure(runs, palette).data} == {
        "llama@cpu/fp32 (cold)": (run.decode_tps,),
        "&lt;b&gt;@cpu/fp32": (20,),
        "&lt;b&gt;@cpu/fp32 (contended)": (5,),
    }
    warm = next(trace for trace in first_token_figure(runs, palette).data if trace.mode == "lines+markers")
    assert (warm.y, warm.marker.color) == ((250, 250), palette.colour("a/<b>@cpu/fp32"))


def test_a_batch_can_be_resumed_after_a_reload(script, url, visit, engine):
    visitor = visit(url)
    visitor.open_tab("Batch")
    visitor.field("Prompts").fill("\n".join(f"Prompt {n}" for n in range(200)))
    visitor.field("Batch size").fill("2")
    script.before_step = lambda position: time.sleep(0.05)
    visitor.button("Run batch").click()
    expect(visitor.text("of 200 results")).to_be_visible()
    visitor.page.close()
    wait_until(lambda: not engine._jobs._running)
    script.before_step = lambda position: None
    later = visit(url)
    later.open_tab("Batch")
    later.button("Resume").click()
    expect(later.text("Finished: 200 of 200")).to_contain_text("from before")
    (output,) = engine.home.glob("batches/*/*.jsonl")
    assert [json.loads(line)["index"] for line in output.read_text().splitlines()] == list(range(200))
