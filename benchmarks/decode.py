"""Decode speed beside transformers' fp32 `generate` with a TextIteratorStreamer.

Each contender has a process of its own. They take turns, so that drift hits all alike.
"""

import argparse
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import psutil

from benchmarks.common import MODEL, STORY, print_setup, ratio
from tokenpace import Engine, Request, Settings
from tokenpace.engine.units import format_seconds, format_size

BASELINE = "transformers"
Timing = tuple[float, float, int]  # first token in seconds, tokens per second, resident bytes


@cache
def _engine() -> Engine:
    return Engine()


def time_tokenpace(target: str, tokens: int) -> Timing:
    settings = Settings(temperature=0, max_tokens=tokens, ignore_eos=True)
    run = _engine().generate(Request(target=target, prompt=STORY, settings=settings))
    assert run.completion_tokens == tokens and run.ttft_s and run.decode_tps, run.error
    return run.ttft_s, run.decode_tps, psutil.Process().memory_info().rss


@cache
def _transformers(model: str, device: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(
        device
    )


def time_transformers(name: str, device: str, tokens: int) -> Timing:
    from transformers import TextIteratorStreamer

    tokenizer, model = _transformers(name, device)
    times = []

    class TimedStreamer(TextIteratorStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())  # per token: the streamer's text comes a word at a time
            super().put(value)

    began, streamer = time.perf_counter(), TimedStreamer(tokenizer, skip_prompt=True)
    turns = [{"role": "user", "content": STORY}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").to(device)
    options = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens, "streamer": streamer}
    thread = threading.Thread(target=model.generate, kwargs={**inputs, **options})
    thread.start()
    "".join(streamer)
    thread.join()
    _prompt, *written = times
    assert len(written) == tokens
    return written[0] - began, (tokens - 1) / (written[-1] - written[0]), psutil.Process().memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "placements", nargs="*", default=["openvino/int8", "openvino/int4", "openvino/fp16", "cpu/fp32"]
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--baseline-device", default="cpu")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_setup()
    work: dict[str, partial[Timing]] = {BASELINE: partial(time_transformers, options.model, options.baseline_device)}
    work |= {placement: partial(time_tokenpace, f"{options.model}@{placement}") for placement in options.placements}
    timings: dict[str, list[Timing]] = {name: [] for name in work}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in work}
        for name, measure in work.items():  # load and warm up
            pools[name].submit(measure, 16).result()
        for _ in range(options.rounds):
            for name, measure in work.items():
                timings[name].append(pools[name].submit(measure, options.tokens).result())
    print("| contender | decode, tokens/s | times transformers | first token | process memory |\n|---|---|---|---|---|")
    for name, rows in timings.items():
        first, rates, memory = zip(*rows, strict=True)
        faster = "" if name == BASELINE else ratio(rates, [row[1] for row in timings[BASELINE]])
        cells = (
            f"{statistics.median(rates):.1f}",
            faster,
            format_seconds(statistics.median(first)),
            format_size(max(memory)),
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
