"""Greedy fp32 output is transformers' own, token for token."""

from functools import cache

import pytest

from tests.support import GPT2, SMOL, tiny
from tokenpace import Batch, Request, Settings

pytestmark = pytest.mark.slow

GREEDY = Settings(temperature=0, max_tokens=24)
LONG = "The quick brown fox jumps over the lazy dog. Once upon a time, 今天下雨 # " * 16
PROMPTS = ["Hello", LONG, "Once upon a time there was", "a", "The lazy dog, 今天"]
GEMMA3N = {  # its last layer borrows the keys of the first
    "num_kv_shared_layers": 1,
    "layer_types": ["full_attention"] * 2,
    "activation_sparsity_pattern": [0.0] * 2,
    "vocab_size_per_layer_input": 320,
}
reference_ids = cache(tiny.reference_ids)


@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize(("model", "chat"), [(SMOL, True), (GPT2, False)])
def test_real_models(shared_engine, model, chat, device):
    engine = shared_engine
    target, prompt = f"{model}@{device}/fp32", "Why is the sky blue? Explain it to a child, naïvely:"
    run = engine.generate(Request(target=target, prompt=prompt, raw=not chat, settings=GREEDY))
    assert (run.prompt_tokens, run.token_ids) == reference_ids(model, prompt, 24, chat)
    assert (run.runtime.weights, run.runtime.compute, run.runtime.kv_cache) == ("fp32",) * 3
    assert run.runtime.details["paged"]
    alone, together = (
        engine.batch(
            Batch(target=target, prompts=PROMPTS[2:], raw=True, batch_size=size, settings=GREEDY.replace(max_tokens=8))
        ).records
        for size in (1, 3)
    )
    assert [record.run.token_ids for record in alone] == [record.run.token_ids for record in together]
    engine.models.unload()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mistral", {"sliding_window": 16}),
        ("gemma", {}),
        ("gemma2", {"sliding_window": 16}),
        ("gemma3n_text", GEMMA3N),
        ("mamba", {}),
        ("bloom", {}),
    ],
)
def test_other_architectures(engine, tmp_path, kind, options):
    folder = tiny.save_model(tmp_path / kind, kind, tie_word_embeddings=False, **options)
    result = engine.batch(Batch(target=f"{folder}@cpu/fp32", prompts=PROMPTS[:3], raw=True, settings=GREEDY))
    assert len({token for record in result.records for token in record.run.token_ids}) > 10
    for prompt, record in zip(PROMPTS, result.records, strict=False):
        expected = tiny.reference_ids(folder, prompt, 24)
        alone = engine.generate(Request(target=f"{folder}@cpu/fp32", prompt=prompt, raw=True, settings=GREEDY))
        assert (alone.prompt_tokens, alone.token_ids) == (record.run.prompt_tokens, record.run.token_ids) == expected
    assert alone.runtime.details["paged"] == (kind not in ("gemma2", "mamba", "bloom"))
    assert alone.runtime.details["paged"] != any("without paged attention" in warning for warning in alone.warnings)


def test_a_sliding_window_holds_on_openvino(engine, tmp_path):
    folder = tiny.save_model(tmp_path / "mistral", "mistral", sliding_window=16)
    for prompt in PROMPTS[:2]:
        run = engine.generate(Request(target=f"{folder}@openvino/fp32", prompt=prompt, raw=True, settings=GREEDY))
        assert (run.prompt_tokens, run.token_ids) == tiny.reference_ids(folder, prompt, 24)
    assert run.runtime.details["paged"]


@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize(("size", "kv_cache"), [(2, True), (5, True), (5, False)])
def test_batch_size_and_cache_change_nothing(shared_engine, llama, device, size, kv_cache):
    expected = [reference_ids(llama, prompt, 24) for prompt in PROMPTS]
    assert expected[1][0] > 512  # read in chunks
    end = expected[0][1][5]  # so that rows leave the batch at different steps
    settings = GREEDY.replace(kv_cache=kv_cache, stop_tokens=[end])
    result = shared_engine.batch(
        Batch(target=f"{llama}@{device}/fp32", prompts=PROMPTS, raw=True, batch_size=size, settings=settings)
    )
    cut = [(length, ids[: ids.index(end)] if end in ids else ids) for length, ids in expected]
    assert [(record.run.prompt_tokens, record.run.token_ids) for record in result.records] == cut
    assert result.records[0].run.batch_size == (size if kv_cache else 1)
    assert result.completion_tokens == sum(len(ids) for _, ids in cut)
    assert {record.run.finish_reason for record in result.records} >= {"stop", "length"}


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "bf16"), ("cpu", "fp16"), ("openvino", "fp16"), ("openvino", "int8"), ("openvino", "int4")],
)
def test_each_precision_reports_what_ran(shared_engine, llama, device, precision):
    settings = GREEDY.replace(ignore_eos=True)
    request = Request(target=f"{llama}@{device}/{precision}", prompt="Hello", settings=settings)
    run = shared_engine.generate(request)
    assert (run.target, run.runtime.weights, run.completion_tokens) == (request.target, precision, 24)
    if precision == "int4":
        assert run.runtime.details["recipe"]["group_size"] == 32
    shared_engine.models.unload()
    again = shared_engine.generate(request)  # now from the compile cache, where there is one
    assert (again.token_ids, again.runtime, again.cold) == (run.token_ids, run.runtime, True)


@pytest.mark.parametrize("length", [590, 700])
def test_longrope_across_its_switch(engine, tmp_path, length):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [8.0] * 12, "rope_theta": 10000.0}
    folder = tiny.save_model(tmp_path / "phi3", "phi3", rope_parameters=rope, original_max_position_embeddings=600)
    prompt = tiny.byte_level_bpe().decode([35 + (n * n) % 50 for n in range(length)])
    cached, recomputed = (
        engine.generate(
            Request(
                target=f"{folder}@cpu", prompt=prompt, raw=True, settings=GREEDY.replace(kv_cache=use, max_tokens=40)
            )
        )
        for use in (True, False)
    )
    assert cached.prompt_tokens + cached.completion_tokens > 610
    assert cached.token_ids == recomputed.token_ids
