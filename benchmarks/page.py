"""A long reply in Chromium: the server's peak memory, and how smoothly the page follows at the start and the end."""

import argparse
import itertools
import os
import re
import shutil
import signal
import statistics
import subprocess

from playwright.sync_api import sync_playwright

from benchmarks.common import MODEL, STORY, TOKENPACE, peak_memory, print_setup
from tokenpace import Engine
from tokenpace.engine.units import format_size

WATCH = """() => {
  Object.assign(window, { updates: [], stalls: [] });
  const live = document.getElementById("tp-live");
  const watcher = new MutationObserver(() => live.querySelector(".tp-body") && updates.push(performance.now()));
  watcher.observe(live, { subtree: true, childList: true, characterData: true });
  new PerformanceObserver((list) => stalls.push(...list.getEntries().map((task) => task.startTime)))
    .observe({ type: "longtask" });
}"""


def watch_reply(url: str, tokens: int) -> tuple[list[float], list[float]]:
    """When the reply was redrawn, and when the page was blocked for over 50 ms."""
    with sync_playwright() as playwright:
        path = os.environ.get("TOKENPACE_TEST_BROWSER") or shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"]).new_page()
        page.goto(url)
        page.get_by_text("Runs as").wait_for()
        page.get_by_text("Sampling", exact=True).first.click()
        for label, value in {"Max tokens": tokens, "Temperature": 0.8, "Seed": 1}.items():
            page.get_by_label(label).first.fill(str(value))
        page.get_by_label("Ignore the end token").first.check()
        page.evaluate(WATCH)
        page.get_by_placeholder("Type a message").fill(STORY)
        page.keyboard.press("Enter")
        page.wait_for_function("document.querySelector('#tp-transcript .tp-assistant')", polling=1000, timeout=0)
        return page.evaluate("updates"), page.evaluate("stalls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default=f"{MODEL}@openvino/int8")
    parser.add_argument("--tokens", type=int, default=4000)
    options = parser.parse_args()
    print_setup()
    with subprocess.Popen(
        [*TOKENPACE, "serve", "--port", "0", "-m", options.target], stderr=subprocess.PIPE, text=True
    ) as server:
        assert server.stderr
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
            updates, stalls = watch_reply(url, options.tokens)
            print(f"server's peak memory: {format_size(peak_memory(server))}")
        finally:
            server.send_signal(signal.SIGINT)
    with Engine() as engine:
        (run,) = engine.history.list(1)
    print(f"{run.completion_tokens:,} tokens at {run.decode_tps:.1f} tokens/s")
    tenth = len(updates) // 10
    for name, part, times in (
        ("first", updates[:tenth], run.token_times_s[: options.tokens // 10]),
        ("last", updates[-tenth:], run.token_times_s[-options.tokens // 10 :]),
    ):
        gaps = [after - before for before, after in itertools.pairwise(part)]
        blocked = sum(part[0] <= stall <= part[-1] for stall in stalls)
        print(
            f"{name} tenth: a token every {1000 * (times[-1] - times[0]) / (len(times) - 1):.0f} ms, redrawn every "
            f"{statistics.median(gaps):.0f} ms (p95 {statistics.quantiles(gaps, n=20)[-1]:.0f}), {blocked} stalls"
        )


if __name__ == "__main__":
    main()
