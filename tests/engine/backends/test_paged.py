import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.scripted import use_backend
from tokenpace import Finished, Request, Settings, Target
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.openvino import graph as openvino_graph
from tokenpace.engine.backends.openvino import model as openvino
from tokenpace.engine.backends.provider import ModelFiles
from tokenpace.engine.backends.pytorch import attention
from tokenpace.engine.backends.pytorch import model as pytorch
from tokenpace.engine.backends.pytorch.weights import load_model


def files(folder, device, tmp_path, precision="fp32"):
    return ModelFiles(Target("m", device, precision), folder, tmp_path / "compiled", False)


def flash_on_the_cpu(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, debug, *, scale=None, **window):
    """What torch's variable-length kernel computes: causal from each sequence's end, with a window to the left."""
    assert (q_starts.dtype, k_starts.dtype, causal) == (torch.int32, torch.int32, True)
    assert max_q >= q_starts.diff().max() and max_k >= k_starts.diff().max()
    outputs = []
    for (a, b), (c, d) in zip(*(itertools.pairwise(starts.tolist()) for starts in (q_starts, k_starts)), strict=True):
        back = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        seen = (back >= 0) & (back <= window.get("window_size_left", d))
        parts = (part.transpose(0, 1) for part in (q[a:b], k[c:d], v[c:d]))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*parts, seen, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1).contiguous(), *[torch.empty(0)] * 4


@pytest.fixture
def kernel(request, monkeypatch):
    """With "flash", the CPU takes the path of a GPU that has that kernel."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        if request.param == "flash":
            library.impl("_flash_attention_forward", flash_on_the_cpu, "CPU")
            monkeypatch.setattr(pytorch, "has_flash_kernel", lambda model, files: True)
        yield request.param


@pytest.mark.parametrize(
    ("device", "kernel"), [("cpu", "masked"), ("cpu", "flash"), ("openvino", "its own")], indirect=["kernel"]
)
def test_any_mix_of_steps_rewinds_and_copies_gives_the_models_own_logits(llama, converted, tmp_path, device, kernel):
    reference = load_model(files(llama, "cpu", tmp_path))
    library, folder = (pytorch, llama) if device == "cpu" else (openvino, converted("fp32"))
    backend = library.open_backend(files(folder, device, tmp_path))
    assert (backend.runtime.details.get("attention") == "flash") == (kernel == "flash")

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


def test_a_shrink_that_runs_out_of_memory_leaves_the_pool_whole(llama, tmp_path, monkeypatch):
    def new_empty(tensor, shape):
        if next(calls) % 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.empty(shape, dtype=tensor.dtype)

    backend, calls = pytorch.open_backend(files(llama, "cpu", tmp_path)), itertools.count()
    for slot in range(1, 21):
        backend.step([Feed(slot, 0, [slot + 5] * 480 + [7] * 32)])
    before = backend.step([Feed(20, 511, [9, 8])]).copy()
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", new_empty)
        for slot in range(1, 20):
            backend.release(slot)
    assert backend._capacity == 512, "the shrink was meant to fail"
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
    monkeypatch.setattr(openvino_graph, "join_narrow_projections", lambda model: None)
    apart, more = logits_and_products()
    assert fewer < more
    np.testing.assert_allclose(joined, apart, atol=1e-2)


@pytest.fixture
def compile_with(monkeypatch):
    """Compiles steps as on a GPU, but with a compiler of the test's."""

    def install(compiler):
        def open_backend(files):
            backend = pytorch.open_backend(files)
            backend.compile(backend=compiler)
            assert backend.proposal_cost == 0.5, "the model reads this as it loads, before the step is compiled"
            return backend

        use_backend(monkeypatch, open_backend)

    return install


def of_length(model, tokens):
    settings = Settings(temperature=0, max_tokens=12, ignore_eos=True, speculate=False)
    ids = np.random.default_rng(tokens).integers(3, 300, tokens).tolist()
    return Request(target=f"{model}@cpu", prompt="", prompt_ids=ids, raw=True, settings=settings, reuse_key=None)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["masked", "flash"], indirect=True)
def test_the_decode_step_is_compiled_once_as_the_model_loads_and_freed_with_it(
    engine, roomy_llama, compile_with, kernel
):
    def compiler(graph, inputs):
        compiled.append(weakref.ref(step := lambda *arguments: graph.forward(*arguments)))
        return step

    requests, compiled = [of_length(roomy_llama, tokens) for tokens in (2, 60, 2040, 2040, 2040)], []
    eager = [engine.generate(request).token_ids for request in requests]
    engine.models.unload()
    compile_with(compiler)
    list(engine.models.load(f"{roomy_llama}@cpu"))
    assert len(compiled) == 1, "the load did not compile the step"
    runs = [engine.generate(request) for request in requests]
    assert [run.token_ids for run in runs] == eager
    assert (len(compiled), runs[-1].runtime.details["compiled"]) == (1, True), "a longer context or pool recompiled"
    assert [runs[n].cold for n in (1, 2, 4)] == [False, True, False], "only a shape that is new delays its run"
    engine.models.unload()
    gc.collect()
    assert compiled[0]() is None, "the compiled code outlived its model"


@pytest.mark.slow
def test_a_step_that_cannot_be_compiled_runs_eagerly_with_a_warning(engine, llama, compile_with):
    eager = engine.generate(of_length(llama, 20))
    engine.models.unload()
    compile_with(lambda graph, inputs: 1 / 0)
    run = engine.generate(of_length(llama, 20))
    assert (run.token_ids, run.runtime.details["compiled"]) == (eager.token_ids, False)
    assert [warning.code for warning in run.warnings] == ["not_compiled"]


@pytest.mark.parametrize("kernel", ["masked", "flash"], indirect=True)
def test_a_sliding_window_hides_the_same_tokens_in_each_kernel(tmp_path, kernel):
    folder = tiny.save_model(tmp_path / "windowed", "mistral", sliding_window=6)
    reference, backend = (
        load_model(files(folder, "cpu", tmp_path)),
        pytorch.open_backend(files(folder, "cpu", tmp_path)),
    )
    ids = list(range(10, 30))
    with torch.inference_mode():
        expected = reference(torch.tensor([ids])).logits[0]
    backend.step([Feed(1, 0, ids[:9]), Feed(2, 0, ids[:3])])
    np.testing.assert_allclose(backend.step([Feed(1, 9, ids[9:19], 10)]), expected[9:19], atol=2e-3)
    np.testing.assert_allclose(
        backend.step([Feed(1, 19, ids[19:]), Feed(2, 3, ids[3:4])]), expected[[19, 3]], atol=2e-3
    )
    np.testing.assert_allclose(backend.step([Feed(1, 19, ids[19:])]), expected[[19]], atol=2e-3)


@given(st.lists(st.tuples(st.sampled_from([1, 1, 4]), st.integers(0, 20_000)), min_size=1, max_size=32))
def test_padding_at_most_doubles_what_a_step_reads(sizes):
    feeds = [Feed(slot, start, [7] * new) for slot, (new, start) in enumerate(sizes)]
    groups = [feeds[run] for run in attention.similar_feeds(feeds)]
    assert [feed for group in groups for feed in group] == feeds
    assert sum(len(group) * max(feed.end for feed in group) for group in groups) <= 2 * sum(f.end for f in feeds)


@pytest.mark.slow
def test_running_out_of_memory_fails_the_longest_request_with_advice_and_no_other(engine, roomy_llama, monkeypatch):
    def new_empty(tensor, shape):
        grown.extend([shape] if shape[0] > 2048 else [])
        if len(grown) > 2 and shape[0] > 2048:  # a part of the pool has grown
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.empty(shape, dtype=tensor.dtype)

    requests, grown = [of_length(roomy_llama, 30), of_length(roomy_llama, 2100)], []
    requests[0] = requests[0].model_copy(update={"settings": requests[0].settings.replace(max_tokens=60)})
    alone = engine.generate(requests[0])
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    runs = {event.index: event.run for event in engine.stream_batch(requests) if isinstance(event, Finished)}
    assert "Shorten the prompt" in runs[1].error
    assert runs[0].token_ids == alone.token_ids, "the request beside it was harmed"
    assert engine.generate(requests[0]).token_ids == alone.token_ids, "the next request was harmed"
    (model,) = engine._local._schedulers["system"].pool._models.values()
    assert {len(cache) for pair in model.backend._pool.values() for cache in pair} == {2048}, "memory stayed taken"
