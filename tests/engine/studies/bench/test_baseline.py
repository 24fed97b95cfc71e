import json
import random
from dataclasses import replace

import pytest

from tokenpace import Benchmark, InputError


@pytest.fixture
def against(engine, llama, tmp_path):
    """Whether first-token time has regressed, from these times to those."""
    report = engine.bench(Benchmark(targets=f"{llama}@cpu", workloads="8x3", repeats=1))
    (result,) = report.results

    def against(before, now, tolerance=5, **fields):
        def samples(times):
            return {"ttft_s": times, "decode_tps": [1 / time for time in times]}

        earlier = {"target": result.target, "workload": "8x3", "threads": None, "concurrency": 1} | fields
        (file := tmp_path / "baseline.json").write_text(json.dumps([earlier | {"samples": samples(before)}]), "utf-16")
        return replace(report, results=[replace(result, samples=samples(now))]).against(file, tolerance)

    return against


@pytest.mark.parametrize(
    ("now", "regressed"),
    [([1.5, 1.51, 1.49], True), ([0.5, 0.51, 0.49], False), ([1.04, 1.041, 1.039], False), ([1, 1.3, 1.6], False)],
)
def test_only_a_clear_slowdown_beyond_the_tolerance_counts(against, now, regressed):
    changes = against([1, 1.001, 0.999], now)
    assert [(change.figure, change.regressed) for change in changes] == [
        ("decode_tps", regressed),
        ("ttft_s", regressed),
    ]


def test_times_that_look_slower_but_vary_too_much_to_tell_do_not_pass(engine, llama, against):
    report = engine.bench(Benchmark(targets=f"{llama}@cpu", workloads="8x3", repeats=1))
    report = replace(report, changes=against([1, 1.001, 0.999], [1, 2, 6]))
    assert (report.exit_status, report.conclusion.outcome) == (1, "incomplete")


def test_a_slowdown_within_the_tolerance_is_in_no_doubt_however_the_times_vary(against):
    assert not any(change.in_doubt for change in against([1, 1.001, 0.999], [1, 2, 6], tolerance=300))


@pytest.mark.slow
def test_noise_alone_seldom_fails(against):
    chance = random.Random(0)

    def times():
        return [chance.lognormvariate(0, 0.2) for _ in range(5)]

    assert sum(any(change.regressed for change in against(times(), times(), 0)) for _ in range(200)) <= 10


def test_a_baseline_that_could_never_fail_is_refused(against):
    with pytest.raises(InputError, match="too few repeats"):
        against([1, 1], [2, 2, 2])
    with pytest.raises(InputError, match="none of these targets"):
        against([1, 1, 1], [2, 2, 2], workload="chat")
    with pytest.raises(InputError, match="not a benchmark's result"):
        against([1, 1, 1], [2, 2, 2], concurrency="many")


def test_a_baseline_in_the_request_decides_the_exit_status(engine, script, llama, tmp_path):
    spec, file = Benchmark(targets=f"{llama}@cpu", workloads="8x3", repeats=3), tmp_path / "before.json"
    (result,) = engine.bench(spec).results
    fields = ("target", "workload", "threads", "concurrency", "samples")
    file.write_text(json.dumps([{name: getattr(result, name) for name in fields}]))
    gate = spec.model_copy(update={"baseline": file})
    assert engine.bench(gate).exit_status == 0
    script.STEP_S *= 2
    report = engine.bench(gate)
    assert (report.exit_status, report.conclusion.outcome) == (3, "reject")
    runs = engine.history.count()
    with pytest.raises(InputError, match="none of these targets"):
        engine.bench(gate.model_copy(update={"workloads": ("9x3",)}))
    assert engine.history.count() == runs, "the baseline is refused before any timing"
