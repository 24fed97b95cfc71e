"""The README's promise, with a real model, a real server process and a restart."""

import contextlib
import re
import signal
import subprocess
import sys

import httpx
from playwright.sync_api import expect

from tests.support import ROOT, SMOL


@contextlib.contextmanager
def app(*arguments):
    command = [sys.executable, str(ROOT / "app.py"), "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(match[0] for line in process.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            process.send_signal(signal.SIGINT)
            log = process.communicate(timeout=60)[1]
    assert "Traceback" not in log, log


def test_chat_on_both_backends_then_restart_and_find_both_runs(visit):
    with app("-m", "smollm2-135m@openvino/int8") as url:
        assert httpx.get(url, headers={"Host": "other.invalid"}, timeout=60).status_code == 400
        visitor = visit(url)
        visitor.unfold("Sampling")
        visitor.field("Max tokens").fill("400")
        visitor.field("Ignore the end token").check()
        visitor.send("What is the capital of France?")
        expect(visitor.live).to_contain_text(re.compile("conver", re.I), timeout=300_000)
        expect(visitor.live).to_contain_text(
            re.compile(r"Paris.*first token.*tokens/s\d+ tokens", re.S), timeout=300_000
        )
        visitor.button("Stop").click()
        expect(visitor.replies.last).to_contain_text(re.compile(rf"{SMOL}@openvino/int8.*tokens/s.*cold.*stopped"))

        visitor.choose("Device", "PyTorch, CPU")
        expect(visitor.text("int8 and int4 run through OpenVINO")).to_be_visible()
        expect(visitor.page.get_by_label("Precision", exact=True).first).to_have_value("int8 (n/a)")
        visitor.choose("Precision", "fp32")
        visitor.field("Max tokens").fill("12")
        expect(visitor.ask("And of Italy?")).to_contain_text(f"{SMOL}@cpu/fp32")
        visitor.page.close()

    with app() as url:
        visitor = visit(url)
        expect(visitor.page.get_by_label("Model", exact=True).first).to_have_value(
            "HuggingFaceTB/SmolLM2-360M-Instruct"
        )
        visitor.button("What is the capital of France?").click()
        expect(visitor.replies).to_have_count(2)
        visitor.open_tab("History")
        for plot in ("#tp-ttft", "#tp-throughput"):
            expect(visitor.page.locator(f"{plot} .scatterlayer .point")).to_have_count(2)
            expect(visitor.page.locator(f"{plot} .legend")).to_contain_text(
                re.compile(r"cpu/fp32 \(cold.*openvino/int8 \(cold")
            )
        expect(visitor.page.locator("#tp-runs tbody tr")).to_have_count(2)
        # Stopped with the page still open, as people do.
