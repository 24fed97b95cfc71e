"""Batches of 8 beside one at a time (`speed`), and peak memory as a file grows (`memory`)."""

import argparse
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import MODEL, TOKENPACE, peak_memory, print_setup, ratio
from tokenpace import Batch, Engine, Settings
from tokenpace.engine.core.units import format_size

WORDS = "the keeper climbed a long stair while rain beat on glass and far below small boats turned for home".split()  # noqa: SIM905


def prompts(count: int, most_words: int) -> list[str]:
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=chance.randint(2, most_words))) for _ in range(count)]


def speed(target: str, rounds: int) -> None:
    rates: dict[int, list[float]] = {1: [], 8: []}
    with Engine() as engine:
        for tokens in (2, *[64] * rounds):  # the first pass warms up
            for size in rates:
                settings = Settings(temperature=0, max_tokens=tokens, ignore_eos=True)
                began = time.perf_counter()
                result = engine.batch(Batch(target=target, prompts=prompts(8, 24), batch_size=size, settings=settings))
                rates[size].append(result.completion_tokens / (time.perf_counter() - began))
    alone, together = rates[1][1:], rates[8][1:]
    print(f"{statistics.median(alone):.1f} tokens/s one at a time, {statistics.median(together):.1f} in batches of 8")
    print(f"ratio {ratio(together, alone)}")


def memory(target: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with Engine() as engine:  # a copy, so that 11,000 runs stay out of the user's history
            list(engine.models.export(target, Path(folder) / "model"))
        for count in (1_000, 10_000):
            file = Path(folder) / f"{count}.txt"
            file.write_text("\n".join(prompts(count, 6)))
            command = [*TOKENPACE, "batch", str(file), "-m", f"{folder}/model", "--max-tokens", "2"]
            env, peak = {**os.environ, "TOKENPACE_HOME": f"{folder}/home-{count}"}, 0
            for elsewhere in ("TOKENPACE_DATABASE_URL", "TOKENPACE_BUCKET"):
                env.pop(elsewhere, None)
            with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL, text=True) as process:
                while process.poll() is None:
                    peak = max(peak, peak_memory(process))
                    time.sleep(0.5)
            assert process.returncode == 0
            print(f"{count:,} prompts: peak memory {format_size(peak)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("target", nargs="?", default=f"{MODEL}@openvino/int8")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_setup()
    if options.measure == "speed":
        speed(options.target, options.rounds)
    else:
        memory(options.target)


if __name__ == "__main__":
    main()
