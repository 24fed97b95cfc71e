from tests.support.runs import make_run, sitting, store
from tokenpace import Runtime


def test_a_version_that_was_hardly_used_hides_no_change(engine):
    for day, (rate, runs) in enumerate([(20, 10), (20, 2), (10, 10)]):
        store(engine.history, sitting(day, rate, runs, versions={"torch": str(day)}))
    (change,) = engine.history.overview().changes
    assert (change.slower, change.versions) == (True, {"torch": ("0", "2")})


def test_the_thread_counts_of_a_sweep_share_no_figure(engine):
    for threads in (1, 2):
        runtime = Runtime(backend="openvino", threads=threads, details={"threads_asked": threads})
        engine.history.add(make_run(threads, runtime=runtime))
    assert sorted(group.condition for group in engine.history.overview().groups) == ["threads=1", "threads=2"]
