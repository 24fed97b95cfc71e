import pytest

from tests.support import timing
from tokenpace import AdviceRequest, Benchmark, QualityRequest, Request
from tokenpace.engine.core.child import ChildCrashed
from tokenpace.engine.core.machine import CpuWatch, process_memory
from tokenpace.engine.core.stream import Job
from tokenpace.engine.grid.cache import Cache
from tokenpace.engine.measures import memory


@pytest.fixture
def children(monkeypatch):
    """The arguments of each process that would have been started."""
    calls = []
    monkeypatch.setattr(memory, "run_child", lambda job, home, call: calls.append(call) or 10**8 * len(calls))
    return calls


def measure(engine, name, fresh=False, **load):
    return memory.measure_footprint(Job(), timing.prepared(engine, name), Cache(engine.home, fresh=fresh), **load)


@pytest.mark.slow
def test_every_view_names_the_peak_of_a_process_of_its_own(engine, llama, monkeypatch):
    monkeypatch.setattr(CpuWatch, "others_were_busy", lambda self: False)
    monkeypatch.setattr("tokenpace.engine.measures.bandwidth.measure_bandwidth", lambda: timing.BANDWIDTH)
    target, ballast = f"{llama}@cpu/fp32", b"x" * 10**9
    assert str(engine.footprint(target)).startswith("about ")
    (result,) = engine.bench(Benchmark(targets=target, workloads="8x2", repeats=1)).results
    # Python and torch count, although the model is under a megabyte; what this process holds does not.
    assert 150e6 < result.peak_memory_bytes < process_memory() - len(ballast) / 2, result.warnings
    assert engine.history.count() == 2

    advice = engine.advise(AdviceRequest(models=target, repeats=2, reply_tokens=2, threads=(), max_memory="100MB"))
    quality = engine.quality(QualityRequest(target=target, prompts=["Hi"], max_tokens=2))
    known = engine.footprint(target)
    assert {advice.candidates[0].memory_bytes, quality.memory_bytes, known.bytes} == {result.peak_memory_bytes}
    assert known.measured
    assert "over the limit of 100 MB" in advice.reason


def test_a_figure_is_kept_for_each_length_and_number_of_users(engine, roomy_llama, children):
    def child_number(**load):
        return measure(engine, f"{roomy_llama}@cpu", **load).bytes // 10**8

    assert [child_number(tokens=n) for n in (0, 512, 513, 1024, 30, 10**6, 10**7)] == [1, 1, 2, 2, 1, 3, 3]
    assert (child_number(users=3), len(children[-1]["requests"])) == (4, 3)
    assert (child_number(fresh=True), child_number()) == (5, 5)


def test_a_failure_is_explained_and_not_kept(engine, llama, monkeypatch):
    def crash(*arguments):
        raise ChildCrashed("memory", 1, "No psutil here.")

    monkeypatch.setattr(memory, "run_child", crash)
    found = measure(engine, f"{llama}@cpu")
    assert found.bytes is None
    assert [(notice.code, "No psutil here." in notice) for notice in found.notices] == [("memory_unknown", True)]
    assert not engine.footprint(f"{llama}@cpu").measured


def test_with_no_room_for_the_process_a_model_in_use_stays_loaded(engine, script, llama, children, monkeypatch):
    engine.generate(Request(target=f"{llama}@cpu", prompt="Hi"))
    monkeypatch.setattr("tokenpace.engine.serving.pool.free_memory", lambda pool: 10**6)
    assert measure(engine, f"{llama}@cpu").problem
    assert children == []
    assert len(engine.models.loaded()) == 1
