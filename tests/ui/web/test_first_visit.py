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
        visitor.field("Max tokens").fill("6000")  # minutes of writing, so that Stop comes in time
        visitor.unfold("More settings")
        visitor.field("Ignore the end token").check()
        visitor.send("What is the capital of France?")
        expect(visitor.live).to_contain_text(re.compile("conver", re.I), timeout=300_000)
        expect(visitor.live).to_contain_text(re.compile(r"Paris.*tokens/s", re.S), timeout=300_000)
        visitor.button("Stop").click()
        expect(visitor.replies.last).to_contain_text(re.compile(r"SmolLM2-135M · OpenVINO int8.*tokens/s", re.S))
        expect(visitor.replies.last).to_contain_text("stopped")

        visitor.pick("Model", f"{SMOL}@cpu/fp32")
        visitor.field("Max tokens").fill("12")
        expect(visitor.ask("And of Italy?")).to_contain_text("SmolLM2-135M · PyTorch fp32")
        visitor.page.close()

    with app() as url:
        visitor = visit(url)
        expect(visitor.picker()).to_contain_text("SmolLM2-360M")
        visitor.page.locator("#tp-saved").get_by_text("What is the capital of France?").click()
        expect(visitor.replies).to_have_count(2)
        visitor.open_tab("History")
        for plot in ("#tp-ttft", "#tp-throughput"):
            for name in ("SmolLM2-135M · OpenVINO int8", "SmolLM2-135M · PyTorch fp32"):
                expect(visitor.page.locator(f"{plot} .legend")).to_contain_text(name)
        expect(visitor.page.locator("#tp-runs tbody tr")).to_have_count(2)
        # Stopped with the page still open, as people do.
