"""Evaluate's claims: equal rows are rarely called different (`noise`), a shared system prompt is read once (`shared`),
and memory hardly grows with the cases (`memory`)."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import MODEL, TOKENPACE, peak_memory, print_setup, ratio
from tokenpace import Engine, EvalRequest, Settings
from tokenpace.engine.analysis.significance import paired_tests
from tokenpace.engine.core.units import format_seconds, format_size

TICKETS = Path(__file__).parents[1] / "examples" / "tickets.csv"
RULE = "Read each ticket with care, and pass it to the one team that can settle it without asking the customer again. "


def false_alarms(rows: int, cases: int, related: bool, evaluations: int) -> float:
    """The share of evaluations that call any two equal rows different. Related rows find the same cases hard."""
    chance, alarms = np.random.default_rng([rows, cases, related]), 0
    for _ in range(evaluations):
        ease = chance.beta(0.7, 0.3, cases) if related else 0.5
        outcomes = (chance.random((rows, cases)) < ease).astype(np.int8)
        alarms += any(test.significant for test in paired_tests(list(itertools.combinations(outcomes, 2))))
    return alarms / evaluations


def noise(evaluations: int) -> None:
    print(f"Of {evaluations:,} evaluations each, with unrelated / related rows")
    for rows in (2, 4, 8, 32):
        shares = {
            cases: " / ".join(f"{false_alarms(rows, cases, related, evaluations):.1%}" for related in (False, True))
            for cases in (24, 200, 1000)
        }
        print(f"{rows} rows:", "; ".join(f"{cases:,} cases {share}" for cases, share in shares.items()), flush=True)


def shared(target: str, rounds: int) -> None:
    """The whole evaluation is timed, with the model loaded and its memory known from a first, uncounted round."""
    cases = [line.split(",", 1)[1].rsplit(",", 1) for line in TICKETS.read_text(encoding="utf-8").splitlines()[1:25]]
    seconds: dict[bool, list[float]] = {True: [], False: []}
    with Engine() as engine:
        for _ in range(rounds + 1):
            for cached, times in seconds.items():
                request = EvalRequest(
                    targets=target,
                    cases=[{"text": text, "label": label} for text, label in cases],
                    system=RULE * 21 + "Answer with one word: account, billing, bug or delivery.",
                    settings=Settings(max_tokens=4),
                    prefix_cache=cached,
                    fresh=True,
                )
                began = time.perf_counter()
                report = engine.evaluate(request)
                times.append(time.perf_counter() - began)
                engine.studies.delete(str(report.id))
                if cached:
                    tokens = report.rows[0].cached_tokens
    once, each = seconds[True][1:], seconds[False][1:]
    print(f"24 cases that share {tokens:.0f} tokens: {statistics.median(once):.1f} s with them read once,", end=" ")
    print(f"{statistics.median(each):.1f} s with them read each time; ratio {ratio(each, once)}")


def memory(target: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with Engine() as engine:  # a copy, so that 11,000 runs stay out of the user's history
            list(engine.models.export(target, Path(folder) / "model"))
        for count in (1_000, 10_000):
            file, home = Path(folder) / f"{count}.jsonl", Path(folder) / f"home-{count}"
            file.write_text("\n".join(json.dumps({"prompt": f"{n} + 1 =", "answer": n + 1}) for n in range(count)))
            command = [*TOKENPACE, "eval", str(file), "-m", f"{folder}/model@auto", "--raw", "--max-tokens", "2"]
            env, peak = {**os.environ, "TOKENPACE_HOME": str(home)}, 0
            for elsewhere in ("TOKENPACE_DATABASE_URL", "TOKENPACE_BUCKET"):
                env.pop(elsewhere, None)
            with subprocess.Popen(
                [*command, "--json", "-o", f"{file}.html"],
                env=env,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
            ) as process:
                while process.poll() is None:
                    peak = max(peak, peak_memory(process))
                    time.sleep(0.05)
            assert process.returncode == 0
            with Engine(home) as engine:
                study, began = engine.studies.open(engine.studies.list()[0].id), time.perf_counter()
                study.items.page(study.items.count(marks=["failed"]) - 25, 25, marks=["failed"])
                page_s = time.perf_counter() - began
            print(
                f"{count:,} cases: peak memory {format_size(peak)}, the last page of failures in "
                f"{format_seconds(page_s)}, a report of {format_size(Path(f'{file}.html').stat().st_size)}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["noise", "shared", "memory"])
    parser.add_argument("target", nargs="?", default=f"{MODEL}@openvino/int8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--evaluations", type=int, default=2000)
    options = parser.parse_args()
    print_setup()
    if options.measure == "noise":
        noise(options.evaluations)
    elif options.measure == "shared":
        shared(options.target, options.rounds)
    else:
        memory(options.target)


if __name__ == "__main__":
    main()
