import pytest

from tests.support import SMOL
from tests.support.hub import Hub
from tokenpace import Engine, ModelError, Request, Target
from tokenpace.engine.models.search import recommended


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    yield hub
    hub.stop()


def test_the_list_agrees_with_the_real_model(engine):
    listed = next(each for each in recommended() if each.source.name == SMOL)
    outlook = next(each for each in engine.guide.recommended() if each.model == SMOL)
    real = engine.models.check(SMOL)
    assert listed.source.context_length == real.context_length
    assert outlook.option.target == real.choose().target
    assert (outlook.parameters, outlook.download_bytes, outlook.option.memory_bytes) == pytest.approx(
        (real.parameters, real.download_bytes, real.choose().memory_bytes), rel=0.01
    )


def test_what_is_too_large_says_so_and_gets_no_speed(hub):
    with Engine(memory_budget="1GB") as engine:
        first, *_, last = engine.guide.recommended()
    assert (first.option.fits, first.speed.measured, last.option.fits, last.speed) == (True, False, False, None)
    assert hub.requests == []


def test_a_speed_is_measured_only_by_the_targets_own_undisturbed_runs(engine, script, llama, roomy_llama):
    run = engine.generate(Request(target=f"{llama}@cpu", prompt="Hi"))
    engine.history.delete([run.id])
    for number, (rate, busy) in enumerate([(20, False), (30, False), (40, False), (1, True), (1, True)]):
        fields = {"id": str(number), "decode_tps": rate, "contended": busy, "completion_tokens": 50}
        engine.history.add(run.model_copy(update=fields))
    own = engine.guide.speeds(str(llama))
    assert (own[Target(str(llama), "cpu", "fp32")].low, own[Target(str(llama), "cpu", "fp32")].measured) == (30, True)
    assert own[Target(str(llama), "openvino", "int8")].basis in ("bandwidth", "cores")
    twin = engine.guide.speeds(str(roomy_llama))[Target(str(roomy_llama), "cpu", "fp32")]
    assert (twin.basis, twin.low < 30 < twin.high) == ("other runs", True)


def test_a_search_lists_only_what_can_run(engine, hub, llama):
    hub.models = dict.fromkeys(["a/tiny", "a/tiny-packed", "a/tiny-onnx", "a/other"], llama)
    hub.listings = {
        "a/tiny": {"gated": "manual", "safetensors": {"parameters": {"BF16": 1000, "F32": 10}}},
        "a/tiny-packed": {"tags": ["safetensors", "awq"]},
        "a/tiny-onnx": {"tags": ["onnx"]},
    }
    (hit,) = engine.guide.search("TINY")
    assert (hit.model, hit.parameters, hit.download_bytes, "terms" in hit.about) == ("a/tiny", 1010, 2040, True)
    hub.listings = {"a/tiny": {"safetensors": "nonsense"}}
    with pytest.raises(ModelError, match="not a list of models"):
        engine.guide.search("tiny")
