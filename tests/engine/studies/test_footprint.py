import pytest

from tests.support import timing
from tokenpace import AdviceRequest, Benchmark, Cancelled, QualityRequest
from tokenpace.engine.core.machine import CpuWatch, process_memory
from tokenpace.engine.core.stream import Job
from tokenpace.engine.studies import footprint
from tokenpace.engine.studies.footprint import known_footprint, measure_footprint


@pytest.fixture
def children(monkeypatch):
    """The task of each process that would have been started."""
    tasks = []
    monkeypatch.setattr(footprint, "run_child", lambda job, home, task: tasks.append(task) or 10**8 * len(tasks))
    return tasks


def test_every_view_names_the_peak_of_a_process_of_its_own(engine, llama, monkeypatch):
    monkeypatch.setattr(CpuWatch, "others_were_busy", lambda self: False)
    monkeypatch.setattr("tokenpace.engine.studies.bench.bandwidth.measure_bandwidth", lambda: timing.BANDWIDTH)
    target, ballast = f"{llama}@cpu/fp32", b"x" * 10**9
    assert str(known_footprint(engine.router, target)).startswith("about ")
    (result,) = engine.bench(Benchmark(targets=target, workloads="8x2", repeats=1)).results
    # Python and torch count, although the model is under a megabyte; what this process holds does not.
    assert 150e6 < result.peak_memory_bytes < process_memory() - len(ballast) / 2
    assert engine.history.count() == 2

    advice = engine.advise(AdviceRequest(models=target, repeats=2, max_memory="100MB"))
    quality = engine.quality(QualityRequest(target=target, prompts=["Hi"], max_tokens=2))
    known = known_footprint(engine.router, target)
    assert {advice.candidates[0].memory_bytes, quality.memory_bytes, known.bytes} == {result.peak_memory_bytes}
    assert known.measured and advice.recommended is None and "over the memory limit" in advice.reason


def test_a_figure_is_kept_for_each_length_and_number_of_users(engine, roomy_llama, children):
    def measure(**load):
        return measure_footprint(engine.router, Job(), f"{roomy_llama}@cpu", **load).bytes // 10**8

    assert [measure(tokens=n) for n in (0, 512, 513, 1024, 30, 10**6, 10**7)] == [1, 1, 2, 2, 1, 3, 3]
    assert (measure(users=3), len(children[-1]["requests"]), measure(fresh=True), measure()) == (4, 3, 5, 5)


def test_a_failure_is_explained_and_not_kept(engine, llama, monkeypatch, tmp_path):
    (broken := tmp_path / "broken").mkdir()
    (broken / "psutil.py").write_text("raise SystemExit('No psutil here.')")
    monkeypatch.syspath_prepend(broken)
    found = measure_footprint(engine.router, Job(), f"{llama}@cpu")
    assert (found.bytes, found.problem) == (None, "its process ended with status 1. No psutil here.")
    assert not known_footprint(engine.router, f"{llama}@cpu").measured


def test_no_process_is_started_without_room_for_it(engine, llama, children, monkeypatch):
    list(engine.models.load(f"{llama}@cpu"))
    monkeypatch.setattr("tokenpace.engine.serving.pool.free_memory", lambda pool: 10**6)
    assert "which is in use" in measure_footprint(engine.router, Job(), f"{llama}@cpu").problem
    assert children == []
    assert len(engine.models.loaded()) == 1, "a model in use was unloaded"


def test_a_cancel_ends_the_process(tmp_path):
    (job := Job()).cancelled.set()
    with pytest.raises(Cancelled):
        footprint.run_child(job, tmp_path, {})
