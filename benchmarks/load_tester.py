"""The API as NVIDIA's aiperf sees it, beside the runs that the server stored. Exits with 1 if they disagree.

aiperf needs an environment of its own: `uv venv ENV && uv pip install -p ENV aiperf==0.13.0 "transformers<5"`.
With transformers 5, it leaves the chat template out of its count.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.common import TOKENPACE, print_setup
from tokenpace import Engine, Run, Target

TOLERANCE = 0.1
WARM_UPS = 2


@contextmanager
def server(target: str) -> Iterator[str]:
    command = [*TOKENPACE, "serve", "--port", "0", "--no-browser", "-m", target]
    env = {**os.environ, "TOKENPACE_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        assert process.stderr
        try:
            yield next(match[0] for line in process.stderr if (match := re.search(r"http://[\d.:]+", line)))
        finally:
            process.send_signal(signal.SIGINT)


def profile(options: argparse.Namespace, url: str, tokenizer: Path) -> list[dict[str, float]]:
    """aiperf's figures for each request, in order. It counts tokens with a tokenizer of its own."""
    with tempfile.TemporaryDirectory() as folder:
        values = {
            "url": url,
            "model": options.target,
            "tokenizer": tokenizer,
            "endpoint-type": "chat",
            "request-count": options.requests,
            "warmup-request-count": WARM_UPS,
            "concurrency": 1,
            "isl": options.prompt_tokens,
            "osl": options.reply_tokens,
            "extra-inputs": '{"temperature": 0, "stream_options": {"include_usage": true}}',
            "random-seed": 1,
            "workers-max": 1,
            "record-processors": 1,
            "ui": "none",
            "artifact-dir": folder,
        }
        flags = ["--streaming", "--apply-chat-template", "--no-gpu-telemetry", "--no-server-metrics"]
        command = [options.aiperf, "profile", *flags, *(f"--{name}={value}" for name, value in values.items())]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(result.stdout + result.stderr)
        lines = (Path(folder) / "profile_export.jsonl").read_text(encoding="utf-8").splitlines()
    records: list[dict[str, Any]] = sorted(map(json.loads, lines), key=lambda r: r["metadata"]["request_start_ns"])
    return [{name: metric["value"] for name, metric in r["metrics"].items()} for r in records[-options.requests :]]


def report(theirs: list[dict[str, float]], runs: list[Run]) -> bool:
    counts = {
        "input_sequence_length": [run.prompt_tokens for run in runs],
        "usage_prompt_tokens": [run.prompt_tokens for run in runs],
        "output_sequence_length": [run.completion_tokens for run in runs],
        "usage_completion_tokens": [run.completion_tokens for run in runs],
    }
    times_s = {
        "time_to_first_token": [run.ttft_s for run in runs],
        "inter_token_latency": [1 / run.decode_tps if run.decode_tps else None for run in runs],
        "request_latency": [run.total_s for run in runs],
    }
    agreed = []
    for name, ours in counts.items():
        seen = [record[name] for record in theirs]
        equal = sum(a == b for a, b in zip(seen, ours, strict=True))
        print(f"{name}: aiperf {sum(seen):.0f}, Tokenpace {sum(ours)}; equal in {equal} of {len(runs)} requests")
        agreed.append(equal == len(runs))
    for name, own_s in times_s.items():
        pairs = [(record[name], 1000 * time_s) for record, time_s in zip(theirs, own_s, strict=True) if time_s]
        outside, inside = (statistics.fmean(column) for column in zip(*pairs, strict=True))
        print(f"{name}: aiperf {outside:.2f} ms, Tokenpace {inside:.2f} ms, {outside / inside - 1:+.1%}")
        agreed.append(abs(outside / inside - 1) <= TOLERANCE)
    return all(agreed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aiperf", default="aiperf", help="the program")
    parser.add_argument("--target", default="smollm2-135m@openvino/int8", help="a Hub model on OpenVINO")
    parser.add_argument("--requests", type=int, default=20)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--reply-tokens", type=int, default=64)
    options = parser.parse_args()
    print_setup()
    with Engine() as engine:
        list(engine.models.convert(options.target))
        stored = engine.models.stored(Target.parse(options.target).model)
        published = next(model.folder for model in stored if model.kind == "download")
        with server(options.target) as url:
            theirs = profile(options, url, published)
        runs = engine.history.list(limit=options.requests)[::-1]
    sys.exit(0 if report(theirs, runs) else 1)


if __name__ == "__main__":
    main()
