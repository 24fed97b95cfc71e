"""Tokenpace's figures beside a stopwatch in another process, which sees only when tokens come through a pipe."""

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

from benchmarks.common import MODEL, print_setup
from tokenpace import Delta, Engine, Finished, Request, Settings
from tokenpace.engine.core.policy import BENCH

FIGURES = ("ttft_s", "total_s", "prefill_tps", "decode_tps")
TOLERANCE = 0.05


def answer(pipe: Connection, target: str, workload: str, tokens: int) -> None:
    with Engine() as engine:
        preset = engine.presets.load().workload(workload)
        settings = Settings(temperature=0, max_tokens=tokens, ignore_eos=True)
        request = Request(target=target, prompt=preset.prompt, messages=preset.messages, settings=settings)
        while pipe.recv():
            for event in engine.stream(request, policy=BENCH):
                if isinstance(event, Delta):
                    for token in event.token_ids:
                        pipe.send(token)
                elif isinstance(event, Finished):
                    pipe.send(event.run.model_dump(include={*FIGURES, "prompt_tokens"}))


def ours_over_stopwatch(pipe: Connection) -> dict[str, float]:
    began, times = time.monotonic(), []
    pipe.send(True)
    while isinstance(run := pipe.recv(), int):
        times.append(time.monotonic() - began)
    outside = (times[0], times[-1], run["prompt_tokens"] / times[0], (len(times) - 1) / (times[-1] - times[0]))
    return {name: run[name] / value for name, value in zip(FIGURES, outside, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default=f"{MODEL}@openvino/int8")
    parser.add_argument("--workload", default="chat")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_setup()
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=answer, args=(theirs, options.target, options.workload, options.tokens))
    child.start()
    theirs.close()
    _cold, *rounds = (ours_over_stopwatch(ours) for _ in range(options.rounds + 1))
    ours.send(False)
    child.join()
    print("| figure | median difference | largest |\n|---|---|---|")
    differences = {name: [ratios[name] - 1 for ratios in rounds] for name in FIGURES}
    for name, values in differences.items():
        print(f"| `{name}` | {statistics.median(values):+.1%} | {max(values, key=abs):+.1%} |")
    if any(abs(value) > TOLERANCE for values in differences.values() for value in values):
        raise SystemExit(f"A figure is more than {TOLERANCE:.0%} from the stopwatch.")


if __name__ == "__main__":
    main()
