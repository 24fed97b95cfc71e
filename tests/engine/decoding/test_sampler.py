import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from tokenpace import ModelError, Settings
from tokenpace.engine.decoding.sampler import Sampler


def reference(logits, seen, settings):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        transformers.TemperatureLogitsWarper(settings.temperature),
        *([transformers.TopKLogitsWarper(settings.top_k)] if settings.top_k else []),
        *([transformers.TopPLogitsWarper(settings.top_p)] if settings.top_p else []),
        *([transformers.MinPLogitsWarper(settings.min_p)] if settings.min_p else []),
    ]
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([seen]), torch.tensor(logits[None]).double())
    return scores.softmax(-1)[0].numpy()


@given(
    seed=st.integers(0, 10**6),
    spread=st.sampled_from([0.3, 2.0, 8.0]),
    temperature=st.floats(0.05, 3),
    top_k=st.sampled_from([0, 1, 5, 50, 5000]),
    top_p=st.sampled_from([0.0, 0.01, 0.5, 0.85, 0.999, 1.0]),
    min_p=st.sampled_from([0.0, 0.02, 0.5, 1.0]),
    repetition_penalty=st.floats(0.5, 2),
)
def test_distribution_equals_transformers(seed, spread, **fields):
    logits = (np.random.default_rng(seed).normal(size=2000) * spread).astype(np.float32)
    seen = [int(logits.argmax()), int(logits.argmin()), 7, 7]
    settings = Settings(**fields)
    ids, weights = Sampler(settings, seen).candidates(logits)
    ours = np.zeros(len(logits))
    ours[slice(None) if ids is None else ids] = weights / weights.sum()
    np.testing.assert_allclose(ours, reference(logits, seen, settings), atol=1e-5)


def test_draws_follow_the_distribution():
    logits = np.linspace(0, 3, 12, dtype=np.float32)
    settings = Settings(temperature=0.9, top_k=8, top_p=0.9, repetition_penalty=1.0, seed=1)
    sampler = Sampler(settings, [0])
    counts = np.bincount([sampler.sample(logits) for _ in range(10_000)], minlength=12)
    expected = reference(logits, [0], settings) * 10_000
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


def test_penalty_covers_generated_tokens_and_leaves_the_logits_alone():
    logits = np.array([3, 2.9, 2.8, 0], dtype=np.float32)
    sampler = Sampler(Settings(temperature=0, repetition_penalty=2), [3])
    written = []
    for _ in range(4):
        written.append(sampler.sample(logits))
        sampler.remember(written[-1])
    assert written == [0, 1, 2, 0]
    assert logits[0] == 3


def test_presence_frequency_and_bias_shift_the_logits():
    logits = np.array([3, 2, 1, 0], dtype=np.float32)
    sampler = Sampler(Settings(temperature=1, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 2}), [1])
    for token in (0, 0, 2):
        sampler.remember(token)
    assert np.log(sampler.candidates(logits)[1]).tolist() == pytest.approx([0, 0, -1.75, 0], abs=1e-6)


@given(seed=st.integers(0, 10**6), size=st.sampled_from([2, 255, 256, 257, 3000]))
def test_a_draw_is_where_the_running_sum_passes_the_random_share(seed, size):
    random = np.random.default_rng(seed)
    logits = np.where(random.random(size) < 0.7, -np.inf, random.normal(size=size)).astype(np.float32)
    logits[random.integers(size)] = 0
    running = np.cumsum(np.exp(logits.astype(np.float64)))
    expected = np.searchsorted(running, np.random.default_rng(seed).random() * running[-1], "right")
    assert Sampler(Settings(temperature=1, seed=seed), []).sample(logits) == expected


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_overflow_is_an_error_and_not_a_token(bad, temperature):
    with pytest.raises(ModelError, match="higher precision"):
        Sampler(Settings(temperature=temperature), []).sample(np.array([1, bad, 2], dtype=np.float32))


def test_a_vanishing_temperature_is_greedy():
    assert Sampler(Settings(temperature=5e-324), []).sample(np.array([1, 3, -np.inf], dtype=np.float32)) == 1
