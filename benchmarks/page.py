"""A long reply in Chromium: its speed beside the same reply with no page, and how smoothly the page follows.

Also the time from start to a usable page, and the server's peak memory.
"""

import argparse
import itertools
import os
import re
import shutil
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from playwright.sync_api import Page, sync_playwright

from benchmarks.common import MODEL, STORY, TOKENPACE, peak_memory, print_setup, ratio, verdict
from tokenpace import Engine, Request, Run
from tokenpace.engine.core.units import format_seconds, format_size

TARGET = 0.95
WATCH = """() => {
  Object.assign(window, { updates: [], stalls: [] });
  const live = document.getElementById("tp-live");
  const watcher = new MutationObserver(() => live.querySelector(".tp-body") && updates.push(performance.now()));
  watcher.observe(live, { subtree: true, childList: true, characterData: true });
  new PerformanceObserver((list) => stalls.push(...list.getEntries().map((task) => task.startTime)))
    .observe({ type: "longtask" });
}"""


def address(server: "subprocess.Popen[str]") -> str:
    said = ""
    for line in server.stderr or ():
        if match := re.search(r"http://\S+", line):
            return match[0]
        said += line
    raise SystemExit(f"The server did not start. {said}")


@contextmanager
def chromium() -> Iterator[Page]:
    with sync_playwright() as playwright:
        path = os.environ.get("TOKENPACE_TEST_BROWSER") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"]).new_page()


def visit(page: Page, url: str) -> None:
    page.goto(url)
    page.get_by_text("Runs as").first.wait_for()
    page.get_by_placeholder("Type a message").fill(STORY)


def watch_reply(url: str, tokens: int) -> tuple[list[float], list[float]]:
    """When the reply was redrawn, and when the page was blocked for over 50 ms."""
    with chromium() as page:
        visit(page, url)
        page.get_by_text("Sampling", exact=True).first.click()
        for label, value in {"Max tokens": tokens, "Temperature": 0.8, "Seed": 1}.items():
            page.get_by_label(label).first.fill(str(value))
        page.get_by_label("Ignore the end token").first.check()
        for box in page.get_by_label("Guess tokens ahead").all()[:1]:
            box.uncheck()
        page.evaluate(WATCH)
        page.get_by_placeholder("Type a message").press("Enter")
        page.wait_for_function("document.querySelector('#tp-transcript .tp-assistant')", polling=1000, timeout=0)
        return page.evaluate("updates"), page.evaluate("stalls")


def rate(run: Run, tokens: int) -> float:
    if run.completion_tokens != tokens or run.speculation or not run.decode_tps:
        raise SystemExit(f"Expected {tokens} tokens without guesses; got {run.completion_tokens}. {run.error or ''}")
    return run.decode_tps


def print_smoothness(run: Run, updates: list[float], stalls: list[float]) -> None:
    redraws, tokens = len(updates) // 10, run.completion_tokens // 10
    if min(redraws, tokens) < 3:
        print("The reply is too short to judge smoothness.")
        return
    for name, part, times in (
        ("first", updates[:redraws], run.token_times_s[:tokens]),
        ("last", updates[-redraws:], run.token_times_s[-tokens:]),
    ):
        gaps = [after - before for before, after in itertools.pairwise(part)]
        blocked = sum(part[0] <= stall <= part[-1] for stall in stalls)
        print(
            f"{name} tenth: a token every {1000 * (times[-1] - times[0]) / (len(times) - 1):.0f} ms, redrawn every "
            f"{statistics.median(gaps):.0f} ms (p95 {statistics.quantiles(gaps, n=20)[-1]:.0f}), {blocked} stalls"
        )


def compare(url: str, tokens: int, rounds: int) -> None:
    """The browser is closed while this process writes the same reply."""
    watched: list[float] = []
    alone: list[float] = []
    with Engine() as engine:
        for number in range(rounds):
            for attached in (False, True) if number % 2 else (True, False):  # so that drift cancels
                if attached:
                    updates, stalls = watch_reply(url, tokens)
                    (run,) = engine.history.list(1)
                    watched.append(rate(run, tokens))
                else:
                    request = Request(target=run.target, prompt=STORY, settings=run.settings, reuse_key=None)
                    alone.append(rate(engine.generate(request), tokens))
            print(f"{tokens:,} tokens: {watched[-1]:.1f} tokens/s with a browser, {alone[-1]:.1f} without", flush=True)
    if rounds > 1:
        decided = verdict([a / b for a, b in zip(watched, alone, strict=True)], TARGET)
        print(f"with a browser: {ratio(watched, alone)} of the speed without; target {TARGET}: {decided}")
    print_smoothness(run, updates, stalls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default=f"{MODEL}@openvino/int8")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.tokens < 2 or options.rounds < 1:
        parser.error("give 2 tokens or more, and 1 round or more")
    print_setup()
    with ExitStack() as stack:
        with chromium() as page:
            began = time.perf_counter()
            command = [*TOKENPACE, "serve", "--port", "0", "--no-browser", "-m", options.target]
            server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            stack.callback(server.send_signal, signal.SIGINT)
            url = address(server)
            visit(page, url)
            print(f"start to a usable page: {format_seconds(time.perf_counter() - began)}")
        compare(url, options.tokens, options.rounds)
        print(f"server's peak memory: {format_size(peak_memory(server))}")


if __name__ == "__main__":
    main()
