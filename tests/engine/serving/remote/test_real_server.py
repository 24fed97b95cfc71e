"""Against `transformers serve`, with a tiny model."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import wait_until
from tokenpace import Batch, Engine, InputError, Request, Settings

pytestmark = pytest.mark.slow


@pytest.fixture
def url(llama):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--device", "cpu", "--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]

    def listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([Path(sys.executable).with_name("transformers"), "serve", llama, *options]) as server:
        try:
            wait_until(listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_text_and_counts_equal_those_of_the_same_model_run_here(url, llama):
    settings = Settings(temperature=0, max_tokens=12)
    with Engine(endpoints={"hf": url}) as engine:
        far, near = (
            engine.generate(Request(target=f"{llama}@{device}", prompt="Hello", settings=settings))
            for device in ("hf", "cpu")
        )
        assert far.text.replace("\ufffd", "") == near.text.replace("\ufffd", "") != ""
        assert (far.prompt_tokens, far.completion_tokens) == (near.prompt_tokens, near.completion_tokens)
        assert (far.finish_reason, far.counts_estimated) == ("length", False)
        with pytest.raises(InputError, match="rejects top_k"):
            engine.generate(Request(target=f"{llama}@hf", prompt="Hello", settings=settings.replace(top_k=1)))
        batch = {"target": f"{llama}@hf", "prompts": ["Hello"] * 2, "settings": settings, "concurrency": 2}
        assert [record.text for record in engine.batch(Batch(**batch)).records] == [far.text] * 2
        assert all(record.text for record in engine.batch(Batch(raw=True, **batch)).records)
