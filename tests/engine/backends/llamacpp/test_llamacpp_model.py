"""The backend and its conversions against transformers, through `Backend.step`."""

import contextlib
import random

import numpy as np
import pytest
import torch
import transformers

from tests.support import SMOL, gguf, tiny
from tests.support.timing import steady_machine
from tokenpace import InputError, QualityRequest, Request, Settings
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.llamacpp import kv_cache
from tokenpace.engine.backends.llamacpp import model as llamacpp_model
from tokenpace.engine.backends.llamacpp.conversion import why_not_writable
from tokenpace.engine.backends.llamacpp.model import LlamaCpp
from tokenpace.engine.backends.llamacpp.tokenizer import GgufTokenizer
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.stream import Job
from tokenpace.engine.text.tokenizer import load_tokenizer

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied and with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3}),
    "linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "gpt2": ("gpt2", {}),
}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 300), k=count)


def expected(folder, ids):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([ids])).logits[0].numpy()


def assert_agrees(logits, reference):
    """By the whole error, since single logits of a random model are sensitive."""
    assert logits.shape == reference.shape
    assert np.linalg.norm(logits - reference) < 0.02 * np.linalg.norm(reference)


def opened(path):
    return contextlib.closing(LlamaCpp(path, "f16", threads=1, use_gpu=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_f16_agrees_with_transformers(installed, tmp_path, family):
    kind, overrides = FAMILIES[family]
    folder, ids = gguf.save_model(tmp_path / "model", kind, **overrides), tokens(60)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases begin as 0 and norms as 1, which would hide a wrong order
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    with opened(gguf.write(folder, tmp_path / "model.gguf")) as backend:
        assert_agrees(backend.step([Feed(0, 0, ids, keep=60)]), expected(folder, ids))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gemma3"}, "not gemma3"),
        ({"model_type": "qwen2", "rope_scaling": {"type": "yarn"}}, "yarn RoPE"),
        ({"model_type": "mistral", "sliding_window": 4096, "max_position_embeddings": 32768}, "sliding window"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantised weights"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "activation"),
    ],
)
def test_what_a_file_would_lose_is_refused(config, words):
    assert words in why_not_writable(config)
    assert "Name a GGUF repository" in why_not_writable(config)


def test_sequences_share_steps_rewind_and_copy(file, original):
    first, second, other = tokens(40, 1), tokens(25, 2), tokens(6, 3)
    with opened(file) as backend:
        both = backend.step([Feed(7, 0, first[:30], keep=2), Feed(2**100, 0, second, keep=3)])
        assert_agrees(both, np.concatenate([expected(original, first)[28:30], expected(original, second)[-3:]]))
        backend.copy(7, 9, 12)
        backend.step([Feed(7, 30, other)])
        rewound = backend.step([Feed(9, 12, other), Feed(7, 8, second)])
        references = [expected(original, ids)[-1] for ids in (first[:12] + other, first[:8] + second)]
        assert_agrees(rewound, np.stack(references))


def test_the_cache_grows_and_shrinks_with_its_sequences_intact(file, original, monkeypatch):
    monkeypatch.setattr(kv_cache, "KEPT_TOKENS", 2048)
    kept, long = tokens(21), tokens(2300, 1)
    with opened(file) as backend:
        backend.step([Feed(0, 0, kept[:19])])
        for slot in range(1, 40):
            backend.copy(0, slot, 10)
        for start in range(0, 2300, 460):
            logits = backend.step([Feed(50, start, long[start : start + 460])])
        assert_agrees(logits, expected(original, long)[-1:])
        assert backend._cache.context.room == (4096, 64)
        assert_agrees(backend.step([Feed(39, 10, kept[10:20])]), expected(original, kept)[19:20])
        for slot in (*range(39), 50):
            backend.release(slot)
        assert backend._cache.context.room.tokens == 2048
        assert_agrees(backend.step([Feed(39, 20, kept[20:])]), expected(original, kept)[20:])


def test_other_sequences_do_not_change_a_logit(file):
    """A seed repeats its reply only if this holds exactly, also through compactions."""
    ids, chance, others = tokens(190), random.Random(0), {}

    def read(backend, between):
        for start, end in ((0, 70), *((n, n + 1) for n in range(70, 190))):
            between()
            backend.step([Feed(0, start, [*ids[start:end], 5, 6])])  # as with proposals that turn out wrong
            between()
            logits = backend.step([Feed(0, start, ids[start:end])]).copy()
        return logits

    def crowd():
        slot, source = chance.randrange(1, 9), chance.choice([0, *others])
        if chance.random() < 0.2:
            others.pop(slot, None)
            return backend.release(slot)
        if slot not in others and source in others:
            others[slot] = chance.randint(1, others[source])
            return backend.copy(source, slot, others[slot])
        feed = Feed(slot, chance.randint(0, others.get(slot, 0)), tokens(chance.randint(1, 90)))
        others[slot] = feed.end
        backend.step([feed])

    with opened(file) as backend:
        alone = read(backend, lambda: None)
        backend.release(0)
        assert np.array_equal(read(backend, crowd), alone)


def test_a_failed_step_leaves_the_model_usable(file, original):
    ids = tokens(10)
    with opened(file) as backend:
        with pytest.raises(RuntimeError, match=r"llama\.cpp failed"):
            backend.step([Feed(0, 0, [10**6])])
        with pytest.raises(ValueError, match="at most 2048"):
            backend.step([Feed(0, 0, [5] * 3000)])
        assert_agrees(backend.step([Feed(0, 0, ids)]), expected(original, ids)[-1:])


def test_a_model_is_converted_and_its_loss_measured_against_pytorch(installed, engine, original, file, monkeypatch):
    steady_machine(monkeypatch)
    target, reference = f"{original}@llamacpp/q4_k_m", f"{original}@cpu/fp32"
    request = Request(target=target, prompt="Hello 1234", settings=Settings(max_tokens=4))
    run = engine.generate(request)
    assert (run.runtime.backend, run.runtime.weights) == ("llama.cpp", "q4_k_m")
    assert run.prompt_token_ids == engine.generate(request.model_copy(update={"target": reference})).prompt_token_ids
    # K-quants need widths that 256 divides, so most tensors of this model take another type, and the run says so.
    assert next(iter(run.runtime.details["recipe"]["tensor_types"])) == "q5_0"
    assert [stored.name for stored in engine.models.stored()] == [target]
    quantised, full = (engine.quality(QualityRequest(target=name, reference=reference)) for name in (target, str(file)))
    assert full.kl_mean < 0.001 < quantised.kl_mean < 1


def test_a_step_that_is_padded_gives_only_what_was_asked(installed, original, tmp_path):
    ids = tokens(12)
    with opened(gguf.write(original, tmp_path / "small.gguf", file_type=2)) as backend:
        whole = backend.step([Feed(0, 0, ids, keep=12)]).copy()
        parts = [backend.step([Feed(1, start, ids[start : start + 3], keep=3)]).copy() for start in range(0, 12, 3)]
        assert np.linalg.norm(np.concatenate(parts) - whole) < 0.1 * np.linalg.norm(whole)


def test_a_model_with_a_recurrent_state_runs_side_by_side_without_rewinding(installed, tmp_path):
    first, second = tokens(9, 1), tokens(9, 2)
    with opened(gguf.write_mamba(tmp_path / "mamba.gguf")) as backend:
        assert not backend.rewinds
        alone = [backend.step([Feed(0, 0, ids)]).copy() for ids in (first, second)]
        backend.step([Feed(0, 0, first[:5])])
        backend.step([Feed(1, 0, second[:7]), Feed(2, 0, first)])
        assert_agrees(backend.step([Feed(0, 5, first[5:]), Feed(1, 7, second[7:])]), np.concatenate(alone))


def test_a_gpu_that_cannot_take_the_model_gives_way_to_the_processor(file, engine, monkeypatch):
    def try_out(path, use):
        if use == "gpu":
            raise ModelError("out of memory")

    monkeypatch.setattr(llamacpp_model.library, "gpus", lambda: ["Vulkan0, a card"])
    monkeypatch.setattr(llamacpp_model, "try_out", try_out)
    run = engine.generate(Request(target=str(file), prompt="Hello", settings=Settings(max_tokens=2)))
    assert "card" not in run.runtime.device_name
    assert any("ran on the processor" in warning for warning in run.warnings)


def test_an_architecture_that_cannot_be_written_is_refused_before_any_work(installed, engine, tmp_path):
    folder = tiny.save_model(tmp_path / "gemma", "gemma")
    with pytest.raises(InputError, match=r"not gemma\. Name a GGUF repository"):
        engine.generate(Request(target=f"{folder}@llamacpp", prompt="Hello"))


def test_a_real_model_in_f16_agrees_with_transformers_from_the_file_alone(installed, engine, tmp_path):
    folder = engine.router.local.placer.place(Job(), f"{SMOL}@cpu/fp32").ready.files.folder
    path, text = gguf.write(folder, tmp_path / "smol.gguf"), "In 2026, 1234567 isn't  prime.\n\tdef naïve(今天): 👩🏽‍🚀"
    ids = GgufTokenizer(path).encode(f"<|im_start|>{text}", add_special_tokens=True)
    assert ids == load_tokenizer(folder).encode(f"<|im_start|>{text}", add_special_tokens=True)
    with opened(path) as backend:
        assert_agrees(backend.step([Feed(0, 0, ids, keep=len(ids))]), expected(folder, ids))
    path.unlink()
