import pytest

from tests.support import tiny
from tests.support.timing import prepared
from tokenpace import Engine, Request, Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.measures import bandwidth
from tokenpace.engine.measures.latency import Capacity, exact_prompt, measure_capacity, users_served


def test_each_level_is_timed_on_prompts_that_no_cache_has_seen(script, llama):
    requests = [Request(prompt=f"Label this: t{n}", settings=Settings(max_tokens=3, ignore_eos=True)) for n in range(2)]
    with Engine(clock=lambda: script.now) as engine:
        alone, four = measure_capacity(Job(), prepared(engine, f"{llama}@cpu"), requests, [4, 1])
        prompts = [run.prompt for run in engine.history.list(100)]
    assert alone == Capacity(1, 20, pytest.approx(1 / 0.75), 0.75, 0.75, 0.5)
    assert (four.users, four.requests) == (4, 20)
    assert four.p95_s >= four.p50_s >= 0.75
    assert len(set(prompts)) == 45, "each level has one warm-up for each user, and 20 requests"
    assert all("Label this: [" in prompt for prompt in prompts)


def test_a_number_of_users_is_served_only_if_all_fewer_are():
    levels = [Capacity(users, 20, 1, 1, p95_s, 1) for users, p95_s in ((8, 0.9), (1, 0.5), (2, 1.0), (4, 1.1))]
    assert [users_served(levels, 0.1, limit) for limit in (0.4, 0.5, 1, 2)] == [0, 1, 2, 8]


def test_no_users_is_never_said_of_a_target_that_answers_one_in_time():
    assert users_served([Capacity(8, 32, 1, 3, 4, 1)], alone_p95_s=0.5, max_p95_s=1) == 1


def test_bandwidth_is_measured_or_unknown(monkeypatch):
    monkeypatch.setattr(bandwidth, "BUFFER_BYTES", 2**20)
    monkeypatch.setattr(bandwidth, "BUFFER_BYTES_PER_CORE", 2**20)
    assert bandwidth.measure_bandwidth() > 0
    monkeypatch.setattr(bandwidth, "available_memory", lambda: 2**20)
    assert bandwidth.measure_bandwidth() is None


@pytest.mark.parametrize("build", [tiny.byte_level_bpe, tiny.sentencepiece_with_byte_fallback])
def test_prompts_have_the_exact_length(build):
    tokenizer = tiny.wrap(build())
    lengths = [1, *range(4, 40), 512]
    assert [len(tokenizer.encode(exact_prompt(n, tokenizer), True)) for n in lengths] == lengths
