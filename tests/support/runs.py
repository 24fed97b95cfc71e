"""Runs with chosen figures, for tests of the history."""

import uuid
from datetime import UTC, datetime, timedelta

from tokenpace import Run, Runtime, Settings

START = datetime(2026, 3, 1, 12, tzinfo=UTC)


def make_run(hours=0.0, **fields):
    usual = {
        "id": uuid.uuid4().hex,
        "created_at": START + timedelta(hours=hours),
        "session": "s1",
        "kind": "chat",
        "target": "a/small@cpu/fp32",
        "runtime": Runtime(backend="invented", threads=2),
        "prompt": "Hi",
        "text": "Hello",
        "token_ids": [5, 6],
        "token_times_s": [0.5, 0.6],
        "prompt_token_ids": [1, 2, 3],
        "settings": Settings(max_tokens=2),
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "finish_reason": "length",
        "ttft_s": 0.5,
        "total_s": 0.6,
        "decode_tps": 10.0,
        "prefill_tps": 6.0,
        "batch_size": 1,
        "machine": {"id": "laptop", "cpu": "A processor"},
        "versions": {"tokenpace": "0.1", "torch": "2.14.1"},
        "warnings": [],
    }
    unknown = ("revision", "tokenizer", "error", "load_s", "peak_memory_bytes", "model_memory_bytes")
    zero = ("cached_tokens", "forced_tokens", "queue_s", "cold", "contended", "model_disk_bytes")
    return Run(**usual | dict.fromkeys(unknown) | dict.fromkeys(zero, 0) | fields)


def sitting(day, rate, runs=6, **fields):
    """One session's runs, within 2% of a rate."""
    rates = [rate * (1 + 0.02 * (n % 3 - 1)) for n in range(runs)]
    return [make_run(24 * day + n / 60, session=f"day{day}", decode_tps=r, **fields) for n, r in enumerate(rates)]


def store(history, runs):
    for run in runs:
        history.add(run)
    return runs
