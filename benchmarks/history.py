"""The History tab with 100,000 runs, in Chromium: from the click until its tables and plots are painted."""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from playwright.sync_api import Page

from benchmarks.common import MODEL, print_setup
from benchmarks.page import address, chromium, serve
from tokenpace import Engine, Run, Runtime, Settings
from tokenpace.engine.core.machine import library_versions
from tokenpace.engine.history.transfer import save_runs

SESSION_RUNS = 100
TARGETS = [f"{MODEL}@{place}" for place in ("cpu/fp32", "openvino/fp16", "openvino/int8", "openvino/int4")]
# Clicks, waits until the table and both plots are there and the trend is a new one, and lets a frame be painted.
TIME_CLICK = """async (button) => {
  const parts = ["#tp-runs td", "#tp-throughput .point", "#tp-ttft .point"];
  const trend = () => document.querySelector("#tp-throughput .js-plotly-plot")?.data;
  const [old, began] = [trend(), performance.now()];
  button.click();
  const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  let tables = old ? null : undefined;
  while (trend() === old || !parts.every((part) => document.querySelector(part))) {
    if (tables === undefined && document.querySelector(parts[0]))
      tables = await painted().then(() => (performance.now() - began) / 1000);
    if (performance.now() - began > 15000) throw new Error("The tab was not drawn.");
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
  await painted();
  return [tables, (performance.now() - began) / 1000];
}"""


def invented_runs(number: int) -> Iterator[Run]:
    """A year on three machines, with an upgrade every quarter. Half are benchmarks; each chat has its own prompt."""
    chance, versions, start = random.Random(1), library_versions(), datetime.now(UTC) - timedelta(days=365)
    for index in range(number):
        session, place = divmod(index, SESSION_RUNS)
        quarter, target, bench = 4 * index // number, (session + place // 50) % len(TARGETS), session // 4 % 2
        prompt_tokens = (128, 512)[place % 2] if bench else chance.randrange(20, 400)
        rate = (10 + 8 * target) * (1 + session % 3) * (0.8 if quarter == 2 else 1) * chance.lognormvariate(0, 0.04)
        ttft_s = 0.02 + prompt_tokens / (20 * rate)
        yield Run(
            id=f"{chance.getrandbits(128):032x}",
            created_at=start + timedelta(days=365 * (index - place) / number, seconds=10 * place),
            session=f"{session:012x}",
            kind="bench" if bench else "chat",
            workload=f"{prompt_tokens}x64" if bench else None,
            target=TARGETS[target],
            runtime=Runtime(backend="invented", threads=2),
            prompt=f"{0 if bench else index} " + "word " * prompt_tokens,
            prompt_token_ids=[1234] * prompt_tokens,
            prompt_tokens=prompt_tokens,
            cached_tokens=0 if bench or place % 3 else 16,
            text="word " * 64,
            token_ids=[1234] * 64,
            token_times_s=[ttft_s + token / rate for token in range(64)],
            completion_tokens=64,
            settings=Settings(max_tokens=64, seed=index),
            finish_reason="cancelled" if chance.random() < 0.01 else "length",
            ttft_s=ttft_s,
            total_s=ttft_s + 63 / rate,
            decode_tps=rate,
            prefill_tps=prompt_tokens / ttft_s,
            cold=place % 50 == 0,
            contended=chance.random() < 0.03,
            machine={"id": f"{session % 3 + 10:x}" * 12, "cpu": "An invented processor"},
            versions=versions | {"openvino": f"2026.{quarter + 1}.0"},
            **{"revision": None, "tokenizer": None, "error": None, "load_s": None, "queue_s": 0, "warnings": []},
            **{"forced_tokens": 0, "batch_size": 1, "model_disk_bytes": 1},
            **{"peak_memory_bytes": None, "model_memory_bytes": None},
        )


def fill(home: Path, number: int) -> None:
    with Engine(home) as engine, tempfile.TemporaryDirectory() as folder:
        if not engine.history.count():
            save_runs(file := Path(folder) / "runs.jsonl", invented_runs(number))
            began = time.perf_counter()
            engine.history.merge(file)
            print(f"imported {file.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - began:.0f} s")
        print(f"{engine.history.count():,} runs")


def visit(page: Page, url: str, engine: Engine) -> dict[str, float]:
    page.goto(url)
    page.locator(".tp-face .tp-note").first.wait_for()
    page.wait_for_timeout(2000)  # the page's own start is not the tab's
    tab = page.get_by_role("tab", name="History")
    tables, whole = tab.evaluate(TIME_CLICK)
    times = {"first opening, tables": tables or whole, "first opening, with loading Plotly": whole}
    page.wait_for_timeout(1000)
    page.get_by_role("tab", name="Chat").click()
    warm = {"cold": False, "contended": False, "cached_tokens": 0, "finish_reason": "length"}  # so that it is plotted
    engine.history.add(next(invented_runs(1)).model_copy(update={"id": "new", "created_at": datetime.now(UTC), **warm}))
    page.wait_for_timeout(1000)
    times["opening after a new run"] = tab.evaluate(TIME_CLICK)[1]
    engine.history.delete(["new"])
    page.wait_for_timeout(1000)
    times["leaving busy runs out"] = page.get_by_label("Busy", exact=True).evaluate(TIME_CLICK)[1]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--visits", type=int, default=7)
    parser.add_argument("--home", type=Path, help="Keep the invented history in this folder, for the next time.")
    options = parser.parse_args()
    print_setup()
    with tempfile.TemporaryDirectory() as scratch:
        fill(home := options.home or Path(scratch), options.runs)
        os.environ["TOKENPACE_HOME"], visits = str(home), []
        with serve() as server, chromium() as browser:
            url = address(server)
            for _ in range(options.visits):
                window = browser.new_context(viewport={"width": 1400, "height": 1000})  # with an empty cache
                with window, Engine(home) as engine:
                    visits.append(visit(window.new_page(), url, engine))
    for name in visits[0]:
        times = [each[name] for each in visits]
        print(f"{name}: median {statistics.median(times):.2f} s ({', '.join(f'{t:.2f}' for t in times)})")


if __name__ == "__main__":
    main()
