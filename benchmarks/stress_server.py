"""The server that the stress script starts."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.common import TOKENPACE

START_S = 600


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    process: psutil.Process
    log: Path


@contextmanager
def public_server(home: Path, target: str, **limits: int) -> Iterator[Server]:
    """Ready once it offers the target."""
    command = [*TOKENPACE, "serve", "--public", "--host", "127.0.0.1", "--port", "0", "--no-browser", "-m", target]
    settings = {f"TOKENPACE_LIMIT_{name.upper()}": str(value) for name, value in limits.items()}
    settings["TOKENPACE_PROXY"] = "1"  # so that clients on one address can be told apart
    log, deadline = home / f"server-{time.time_ns()}.log", time.monotonic() + START_S
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=os.environ | settings | {"TOKENPACE_HOME": str(home)}, stderr=output) as process,
    ):
        try:
            while not ((url := re.search(r"http://127.0.0.1:\d+", log.read_text())) and (model := _offered(url[0]))):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The server did not start. {log.read_text()}")
                time.sleep(0.2)
            yield Server(url[0], model, psutil.Process(process.pid), log)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(60)
            finally:
                process.kill()


def _offered(url: str) -> str | None:
    models = httpx.get(f"{url}/v1/models", timeout=START_S, trust_env=False).json().get("data")
    return models[0]["id"] if models else None
