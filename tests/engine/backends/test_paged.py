import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import use_backend
from tokenpace import Request, Settings, Target
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.openvino import compile as openvino_compile
from tokenpace.engine.backends.openvino import open as openvino
from tokenpace.engine.backends.pytorch import open as pytorch
from tokenpace.engine.backends.pytorch.model import load_model


def files(folder, device, tmp_path, precision="fp32"):
    return ModelFiles(Target("m", device, precision), folder, tmp_path / "compiled", False)


@pytest.mark.parametrize("device", ["cpu", "openvino"])
def test_any_mix_of_steps_rewinds_and_copies_gives_the_models_own_logits(llama, converted, tmp_path, device):
    reference = load_model(files(llama, "cpu", tmp_path))
    library, folder = (pytorch, llama) if device == "cpu" else (openvino, converted("fp32"))
    backend = library.open_backend(files(folder, device, tmp_path))

    @settings(max_examples=6)
    @given(st.integers(0, 10**6))
    def check(seed):
        random, held = np.random.default_rng(seed), {}
        for _ in range(8):
            if held and random.random() < 0.4:
                source, slot = random.choice(list(held)), max(held) + 1
                held[slot] = held[source][: random.integers(1, len(held[source]) + 1)]
                backend.copy(source, slot, len(held[slot]))
            feeds = []
            for slot in random.permutation(7)[: random.integers(1, 5)].tolist():
                kept = held.get(slot, [])[: random.choice([700, random.integers(700)])]
                ids = random.integers(3, 320, random.choice([1, 1, 5, 300])).tolist()
                held[slot] = kept + ids
                feeds.append(Feed(slot, len(kept), ids, min(len(ids), 3)))
            with torch.inference_mode():
                expected = [reference(torch.tensor([held[feed.slot]])).logits[0, -feed.keep :] for feed in feeds]
            np.testing.assert_allclose(backend.step(feeds), torch.cat(expected), atol=2e-3)
        for slot in held:
            backend.release(slot)

    check()


def test_the_pool_grows_and_shrinks_around_what_it_holds(llama, tmp_path):
    backend = pytorch.open_backend(files(llama, "cpu", tmp_path))
    for slot in range(1, 21):
        backend.step([Feed(slot, 0, [slot + 5] * 480 + [7] * 32)])
    before, grown = backend.step([Feed(20, 511, [9, 8])]).copy(), backend._capacity
    for slot in range(1, 20):
        backend.release(slot)
    assert (grown, backend._capacity) == (512, 128)
    np.testing.assert_allclose(backend.step([Feed(20, 511, [9, 8])]), before, atol=1e-5)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_joining_projections_changes_no_figure(converted, tmp_path, monkeypatch, precision):
    def logits_and_products():
        backend = openvino.open_backend(files(converted(precision), "openvino", tmp_path, precision))
        kinds = [
            node.get_rt_info()["layerType"].astype(str) for node in backend._compiled.get_runtime_model().get_ops()
        ]
        return backend.step([Feed(1, 0, [1, 40, 41], 3)]).copy(), sum("FullyConnected" in kind for kind in kinds)

    joined, fewer = logits_and_products()
    monkeypatch.setattr(openvino_compile, "join_narrow_projections", lambda model: None)
    apart, more = logits_and_products()
    assert fewer < more
    np.testing.assert_allclose(joined, apart, atol=1e-2)


@pytest.fixture
def compile_with(monkeypatch):
    """As on CUDA, but with a compiler of the test's."""

    def install(compiler):
        def open_backend(files):
            backend = pytorch.open_backend(files)
            backend.compile(backend=compiler)
            return backend

        torch._dynamo.reset()
        use_backend(monkeypatch, open_backend)

    return install


def across_two_sizes(llama):
    settings = Settings(temperature=0, max_tokens=24, ignore_eos=True, speculate=False)
    return Request(target=f"{llama}@cpu", prompt="q#" * 250, raw=True, settings=settings, reuse_key=None)


def test_the_decode_step_is_compiled_once_for_each_fixed_size(engine, llama, compile_with):
    eager, graphs = engine.generate(across_two_sizes(llama)), []
    engine.models.unload()
    compile_with(lambda graph, inputs: graphs.append(graph) or graph.forward)
    first, second = (engine.generate(across_two_sizes(llama)) for _ in range(2))
    assert first.token_ids == second.token_ids == eager.token_ids
    assert (len(graphs), second.runtime.details["compiled"], second.cold) == (2, True, False)
    assert [warning.split()[6] for warning in first.warnings if "compiled" in warning] == ["512", "2,048"]


def test_a_step_that_cannot_be_compiled_runs_eagerly_with_a_warning(engine, llama, compile_with):
    eager = engine.generate(across_two_sizes(llama))
    engine.models.unload()
    compile_with(lambda graph, inputs: 1 / 0)
    run = engine.generate(across_two_sizes(llama))
    assert (run.token_ids, run.runtime.details["compiled"]) == (eager.token_ids, False)
    assert "runs eagerly" in run.warnings[0]
    assert engine.generate(across_two_sizes(llama)).warnings == run.warnings[:1]
