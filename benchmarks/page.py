"""The page in Chromium: the time from the start to a usable page, and what watching a reply costs the model.

A watched reply is sent from the page. Its pair is the same reply from the same server's API, with no page open.
Also how smoothly the page follows a long reply, and the server's peak memory.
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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import httpx
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.common import MODEL, STORY, TOKENPACE, peak_memory, print_setup, ratio
from tokenpace import Engine, Run
from tokenpace.engine.core.units import format_seconds, format_size

SETTINGS = {"temperature": 0.8, "seed": 1}  # with a seed, there is no speculative decoding
WATCH = """() => {
  Object.assign(window, { updates: [], stalls: [] });
  const live = document.getElementById("tp-live");
  const watcher = new MutationObserver(() => live.querySelector(".tp-body") && updates.push(performance.now()));
  watcher.observe(live, { subtree: true, childList: true, characterData: true });
  new PerformanceObserver((list) => stalls.push(...list.getEntries().map((task) => task.startTime)))
    .observe({ type: "longtask" });
}"""
BYTES_SENT = "performance.getEntries().reduce((sum, entry) => sum + (entry.transferSize ?? 0), 0)"


def address(server: "subprocess.Popen[str]") -> str:
    said = ""
    for line in server.stderr or ():
        if match := re.search(r"http://\S+", line):
            return match[0]
        said += line
    raise SystemExit(f"The server did not start. {said}")


@contextmanager
def serve(*targets: str, flags: Sequence[str] = ()) -> Iterator["subprocess.Popen[str]"]:
    command = [*TOKENPACE, "serve", "--port", "0", "--no-browser", *(f"--model={target}" for target in targets)]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.send_signal(signal.SIGINT)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        path = os.environ.get("TOKENPACE_TEST_BROWSER") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


def visit(page: Page, url: str) -> None:
    """Opens the page, types a message, and waits until Enter would send it."""
    page.goto(url, wait_until="commit")
    page.get_by_placeholder("Type a message").fill(STORY)
    page.wait_for_function("location.hash")


def processor_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def browser_s() -> float:
    return sum(processor_s(child) for child in psutil.Process().children(recursive=True) if "chrom" in child.name())


def time_starts(browser: Browser, target: str, starts: int) -> None:
    """Times the server's start up to a usable page, in a browser that is open already and has an empty cache."""
    times = []
    for _ in range(starts):
        with browser.new_page() as page:
            before_s, began = browser_s(), time.perf_counter()
            with serve(target) as server:
                url = address(server)
                listening = time.perf_counter() - began
                visit(page, url)
                times.append(time.perf_counter() - began)
                print(
                    f"usable after {times[-1]:.2f} s, listening after {listening:.2f} s; processor time: server "
                    f"{processor_s(psutil.Process(server.pid)):.2f} s, browser {browser_s() - before_s:.2f} s; "
                    f"{format_size(page.evaluate(BYTES_SENT))} sent",
                    flush=True,
                )
    print(f"start to a usable page: {format_seconds(statistics.median(times))}, the median of {starts}\n")


def watch_reply(browser: Browser, url: str, tokens: int) -> tuple[list[float], list[float]]:
    """Returns when the reply was redrawn, and when the page was blocked for over 50 ms."""
    with browser.new_page() as page:
        visit(page, url)
        page.get_by_text("More settings").first.click()
        for label, value in {"Max tokens": tokens, "Temperature": 0.8, "Seed": 1}.items():
            page.get_by_label(label, exact=True).first.fill(str(value))
        page.get_by_label("Ignore the end token").first.check()
        page.evaluate(WATCH)
        page.wait_for_timeout(1500)  # for the page to settle, as it would while a person types
        page.get_by_placeholder("Type a message").press("Enter")
        page.wait_for_function("document.querySelector('#tp-transcript .tp-assistant')", polling=500, timeout=0)
        return page.evaluate("updates"), page.evaluate("stalls")


def ask_api(url: str, tokens: int) -> None:
    model = httpx.get(f"{url}/v1/models", timeout=None).json()["data"][0]["id"]
    body = {"model": model, "messages": [{"role": "user", "content": STORY}], "max_tokens": tokens, **SETTINGS}
    while True:
        answer = httpx.post(f"{url}/v1/chat/completions", json=body | {"ignore_eos": True}, timeout=None)
        if "retry-after" not in answer.headers:  # else it is still being converted
            answer.raise_for_status()
            return
        time.sleep(5)


def last_run(engine: Engine, tokens: int) -> Run:
    (run,) = engine.history.list(1)
    if run.completion_tokens != tokens or run.speculation or not run.decode_tps:
        raise SystemExit(f"Expected {tokens} plain tokens; got {run.completion_tokens}. {run.error or ''}")
    return run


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


def compare(browser: Browser, url: str, engine: Engine, tokens: int, pairs: int) -> None:
    rates: dict[bool, list[float]] = {True: [], False: []}
    for number in range(pairs):
        for watched in (False, True) if number % 2 else (True, False):  # so that drift cancels
            if watched:
                watch_reply(browser, url, tokens)
            else:
                time.sleep(1)  # for the last page to have closed
                ask_api(url, tokens)
            rates[watched].append(last_run(engine, tokens).decode_tps or 0.0)
        print(f"{rates[True][-1]:.1f} tokens/s watched, {rates[False][-1]:.1f} unwatched", flush=True)
    print(f"a watched reply of {tokens:,} tokens: {ratio(rates[True], rates[False])} of an unwatched one's speed\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default=f"{MODEL}@openvino/int8")
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=14)
    parser.add_argument("--tokens", type=int, default=200, help="of each reply in a pair")
    parser.add_argument("--long", type=int, default=1500, help="tokens of the reply that shows smoothness; 0 for none")
    options = parser.parse_args()
    if options.tokens < 2 or options.pairs < 2 or options.starts < 1 or options.long < 0 or options.long == 1:
        parser.error("give 2 tokens or more, 2 pairs or more, and 1 start or more")
    print_setup()
    with chromium() as browser, Engine() as engine:
        with serve(options.target) as server:
            url = address(server)
            ask_api(url, options.tokens)  # converts, loads and warms up
            compare(browser, url, engine, options.tokens, options.pairs)
            if options.long:
                updates, stalls = watch_reply(browser, url, options.long)
                print_smoothness(last_run(engine, options.long), updates, stalls)
            print(f"server's peak memory: {format_size(peak_memory(server))}\n")
        time_starts(browser, options.target, options.starts)


if __name__ == "__main__":
    main()
