import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import ROOT, wait_until
from tokenpace import Engine

# The server as `tokenpace serve` runs it, on a model that writes for ever, and with a study under way.
PROGRAM = """
import sys, time
import pytest
from tests.support import tiny
from tests.support.scripted import Script, use_backend
from tokenpace import Batch, Engine, Settings, Target
from tokenpace.ui.server.app import run_server

script = Script(tiny.byte_level_bpe())
script.reply, script.before_step = [70], lambda position: time.sleep(0.05)
use_backend(pytest.MonkeyPatch(), lambda files: script)
with Engine() as engine:
    announce = lambda message: print(message, flush=True)
    short = Settings(max_tokens=2)
    study = Batch(target=sys.argv[1] + "@cpu", prompts="Hi", samples=10_000, batch_size=1, settings=short)
    engine.studies.start(study)
    run_server(engine, [Target(sys.argv[1], "cpu")], "127.0.0.1", 0, False, announce)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_stores_all_work_and_tells_each_caller(roomy_llama):
    body = {"model": "roomy", "prompt": "Hi", "max_tokens": 10_000}
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, roomy_llama], cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://[\d.:]+", line)))
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http, ThreadPoolExecutor() as pool:
                wait_until(lambda: http.post("/v1/completions", json=body | {"max_tokens": 1}).is_success)
                plain = pool.submit(http.post, "/v1/completions", json=body)
                with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as streamed:
                    events = (line.removeprefix("data: ") for line in streamed.iter_lines() if line)
                    for _ in range(20):
                        next(events)
                    server.send_signal(signal.SIGTERM)
                    *_, failure, last = events
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert (json.loads(failure)["error"]["message"], last) == ("The server is shutting down.", "[DONE]")
    assert (plain.result().status_code, plain.result().json()["error"]["type"]) == (503, "server_error")
    with Engine() as engine:
        assert [run.finish_reason for run in engine.history.list(kind="api")] == ["cancelled", "cancelled", "length"]
        assert [status.state for status in engine.studies.list()] == ["interrupted"]


# The real command, with a model whose load never ends.
LOADING = """
import sys, time
import pytest
from tests.support.scripted import use_backend
from tokenpace.ui.cli.main import main

use_backend(pytest.MonkeyPatch(), lambda files: print("loading", flush=True) or time.sleep(600))
main(["generate", "Hi", "-m", sys.argv[1] + "@cpu"])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows sends Ctrl-C to a whole console")
def test_a_stopped_command_does_not_wait_for_a_load(llama):
    with subprocess.Popen([sys.executable, "-c", LOADING, llama], cwd=ROOT, stdout=subprocess.PIPE) as command:
        try:
            assert command.stdout.readline() == b"loading\n"
            command.send_signal(signal.SIGINT)
            assert command.wait(30) == 1
        finally:
            command.kill()
