import pytest

from tokenpace import Request, Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.studies.bench.capacity import Capacity, measure_capacity, requests_needed, users_held


def test_each_level_is_timed_on_prompts_that_no_cache_has_seen(engine, script, llama):
    settings = Settings(max_tokens=3, ignore_eos=True)
    requests = [Request(target=f"{llama}@cpu", prompt=f"Label this: t{n}", settings=settings) for n in range(2)]
    alone, four = measure_capacity(engine.router, Job(), requests, [4, 1])
    assert alone == Capacity(1, 20, pytest.approx(1 / 0.75), 0.75, 0.75, 0.5)
    assert (four.users, four.requests) == (4, 20) and four.p95_s >= four.p50_s >= 0.75
    prompts = [run.prompt for run in engine.history.list(100)]
    assert len(set(prompts)) == requests_needed([1, 4]) == 45
    assert all("Label this: [" in prompt for prompt in prompts)


def test_a_level_is_held_only_if_all_below_it_are():
    levels = [Capacity(users, 20, 1, 1, p95_s, 1) for users, p95_s in ((8, 0.9), (1, 0.5), (2, 1.0), (4, 1.1))]
    assert [users_held(levels, limit) for limit in (0.4, 0.5, 1, 2)] == [0, 1, 2, 8]
