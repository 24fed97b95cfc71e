"""Every study asks a row's turns in one chat, under the row's own system prompt and settings."""

import pytest

from tests.engine.serving.remote.mock import Mock
from tests.support.timing import steady_machine
from tokenpace import Batch, Benchmark, Engine, EvalRequest, QualityRequest

ROWS = [{"turns": ["One", "Two"], "system": "Be kind.", "max_tokens": 40}]
STUDIES = {
    "batch": lambda target: Batch(target=target, prompts=ROWS, raw=True),
    "bench": lambda target: Benchmark(targets=target, prompts=ROWS, repeats=1, raw=True),
    "quality": lambda target: QualityRequest(target=target, reference=target, prompts=ROWS, raw=True),
    "evaluate": lambda target: EvalRequest(targets=target, cases=ROWS, raw=True, prefix_cache=False),
}


@pytest.mark.parametrize("kind", STUDIES)
def test_on_this_machine(engine, script, llama, monkeypatch, kind):
    steady_machine(monkeypatch)
    engine.studies.start(STUDIES[kind](f"{llama}@cpu")).result()
    first = "<s>system: Be kind.\nuser: One\nassistant:"
    asked = {(run.prompt, run.settings.max_tokens) for run in engine.history.list() if run.kind != "warm-up"}
    assert asked == {(first, 40), (f"{first} Hello world.\nuser: Two\nassistant:", 40)}


@pytest.mark.parametrize("kind", ["batch", "evaluate"])
def test_on_an_endpoint(kind):
    with Mock() as mock, Engine(endpoints={"box": mock.url}) as engine:
        engine.studies.start(STUDIES[kind]("m@box")).result()
    _, last = mock.bodies
    assert [message["content"] for message in last["messages"]] == ["Be kind.", "One", "Hello world", "Two"]
