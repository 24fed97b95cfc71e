import csv
import itertools
import json

import pytest
from markdown_it import MarkdownIt

from tests.engine.serving.remote.mock import Mock
from tests.support import tiny
from tests.support.timing import BANDWIDTH, steady_machine
from tokenpace import Benchmark, Engine, InputError, Runtime, Settings
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.ui.report.benchmark import benchmark_report


def pace(script, step_times):
    """Each run in turn takes the next of these for a decode step."""
    step_times = iter(step_times)

    def before_step(position):
        if position == 0:
            script.STEP_S = next(step_times)

    script.before_step = before_step


def order(engine):
    return [run.target.rpartition("/")[2] for run in reversed(engine.history.list())]


def test_every_figure_is_exact(engine, script, llama):
    script.runtime = Runtime(backend="scripted", weights="fp32", kv_cache="fp16")
    pace(script, [8, 0.125, 0.25, 0.5])
    (result,) = engine.bench(Benchmark(targets=f"{llama}@cpu", workloads="40x5", repeats=3)).results
    assert (result.cold_run.cold, result.cold_run.decode_tps, result.load_s) == (True, 1 / 8, 0)
    assert [(r.cold, r.prompt_tokens, r.cached_tokens, r.completion_tokens) for r in result.runs] == [
        (False, 40, 0, 5)
    ] * 3
    assert {(run.kind, run.workload, run.settings.speculate) for run in result.runs} == {("bench", "40x5", False)}
    decode, margin = result.decode_tps, 4.302653 * (28 / 3 / 3) ** 0.5
    assert (decode.median, decode.mean, decode.p90) == (4, pytest.approx(14 / 3), pytest.approx(7.2))
    assert decode.ci95 == pytest.approx((14 / 3 - margin, 14 / 3 + margin))
    assert (result.ttft_s.ci95, result.prefill_tps.median, result.total_s.median) == ((0.5, 0.5), 80, 1.5)
    assert (result.latency_s.median, result.throughput_tps.median) == (1.5, 5 / 1.5)
    assert result.flags == ["unsteady"]
    # All but the untied embedding in fp32, and 42.5 positions of K and V for 2 layers of 2 heads of 24, in fp16.
    parameters = engine.models.check(str(llama)).parameters - tiny.byte_level_bpe().get_vocab_size() * 96
    assert result.bytes_per_token == parameters * 4 + 42.5 * 2 * 2 * 2 * 24 * 2
    assert result.bandwidth_share == pytest.approx(4 * result.bytes_per_token / BANDWIDTH)


@pytest.mark.parametrize(("times", "faster"), [((1, 2, 2.1, 1.1, 1, 2), True), ((1, 1.2, 1, 1.2, 1, 1.1), False)])
def test_targets_alternate_and_only_clear_differences_count(engine, script, llama, times, faster):
    pace(script, [1, 1, *times])
    report = engine.bench(Benchmark(targets=[f"{llama}@cpu/fp32", f"{llama}@cpu/bf16"], workloads="8x3", repeats=3))
    assert order(engine) == ["fp32", "bf16", "fp32", "bf16", "bf16", "fp32", "fp32", "bf16"]
    assert [(verdict.figure, verdict.faster) for verdict in report.comparisons()] == [
        ("decode_tps", faster),
        ("ttft_s", False),
    ]
    assert ("PyTorch fp32 decodes" in report.conclusion.headline) == faster
    assert report.conclusion.outcome == "measured", "speed alone recommends nothing"


def test_percentiles_are_over_requests_and_intervals_over_repeats(engine, script, llama):
    script.reply, steps = "ab", [0.25, 0.25, 0.25, 4]
    pace(script, [1, *steps * 3])
    spec = Benchmark(targets=f"{llama}@cpu", prompts=list("abcd"), repeats=3, settings=Settings(max_tokens=2))
    total = engine.bench(spec).results[0].total_s
    assert (total.median, total.p90, total.p95) == (0.75, 4.5, 4.5)
    assert (total.count, total.mean, total.ci95) == (3, 1.6875, (1.6875, 1.6875))


@pytest.mark.parametrize("times", [(1, 2, 9, 1.1), (1, 2, 2.01, 1), (1, 9, 1, 5, 1, 1.5)])
def test_too_few_repeats_are_called_that(engine, script, llama, times):
    pace(script, [1, 1, *times])
    spec = Benchmark(targets=[f"{llama}@cpu/fp32", f"{llama}@cpu/bf16"], workloads="8x3", repeats=len(times) // 2)
    sentence = engine.bench(spec).conclusion.headline
    assert "too few repeats" in sentence and "ratio" not in sentence


def test_targets_that_do_not_fit_together_follow_each_other(engine, script, llama):
    budget = engine.models.check(str(llama)).choose("cpu", "fp32").memory_bytes
    with Engine(memory_budget=budget, clock=lambda: script.now) as small:
        report = small.bench(Benchmark(targets=[f"{llama}@cpu", f"{llama}@cpu/bf16"], workloads="8x3", repeats=2))
    assert order(engine) == ["fp32"] * 3 + ["bf16"] * 3
    assert not report.comparisons()[0].alternated


@pytest.mark.slow
def test_sweeps_on_a_real_backend(monkeypatch, llama):
    steady_machine(monkeypatch)
    with Engine() as engine:
        spec = Benchmark(targets=f"{llama}@cpu", workloads="4,9x3", threads=[2, 1], concurrency=[1, 3], repeats=1)
        report = engine.bench(spec)
    found = {(r.prompt_tokens, r.concurrency, r.runs[0].runtime.threads, len(r.runs)) for r in report.results}
    assert found == {(length, n, threads, n) for length, n, threads in itertools.product((4, 9), (1, 3), (1, 2))}
    assert {(r.concurrency, run.kind, run.cold) for r in report.results for run in r.runs} == {
        (1, "bench", False),
        (3, "load", False),
    }
    assert [chart.x.title for chart in benchmark_report(report, Palette()).charts[:3]] == [
        "Tokens in the prompt",
        "Threads",
        "Seconds for a reply",
    ]


def test_cancelling_keeps_finished_runs(engine, script, llama):
    runs = itertools.count()
    reached, resume = script.pause_at(0)
    pause, script.before_step = script.before_step, lambda at: at == 0 and next(runs) == 3 and pause(0)
    task = engine.studies.start(Benchmark(targets=f"{llama}@cpu", workloads="8x4"))
    assert reached.wait(60)
    progress = next(task.progress())
    assert progress.fraction == pytest.approx(0.2)
    assert engine.history.count() == 3  # so a crash now would lose none
    task.cancel()
    resume.set()
    report = task.result()
    assert (report.complete, report.results[0].repeats) == (False, 2)
    assert [run.finish_reason for run in report.results[0].uncounted_runs] == ["cancelled"]


def test_presets_flags_and_a_failure_that_spares_the_rest(engine, roomy_llama, monkeypatch):
    monkeypatch.setattr(CpuWatch, "others_were_busy", lambda self: True)
    names = ["20000x1", "extract", "story", "chat", "edit"]
    asked = Settings(max_tokens=2, speculate=True)
    report = engine.bench(Benchmark(targets=f"{roomy_llama}@cpu", workloads=names, repeats=1, settings=asked))
    failed, *others = report.results
    assert (report.complete, report.exit_status, report.conclusion.outcome) == (False, 1, "incomplete")
    assert "16,384" in failed.error and failed.decode_tps.median is None
    assert [(r.completion_tokens, r.flags) for r in others] == [(2, ["busy machine", "speculative"])] * 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"workloads": "sotry"}, "Choose from extract"),
        ({"workloads": "0x5"}, "from 1 to"),
        ({"workloads": "2000x5"}, "context holds 1,024"),
        ({"workloads": "5x5", "settings": Settings(stop="a")}, "end 5x5 early"),
        ({"prompts": [" "]}, "no prompts"),
        ({"column": "text"}, "needs a file"),
        ({"repeats": 0}, "repeats"),
        ({"targets": "a/b@nowhere"}, "Unknown device"),
    ],
)
def test_bad_input_is_refused_before_any_run(engine, llama, fields, message):
    with pytest.raises(InputError, match=message):
        engine.bench(Benchmark(**{"targets": f"{llama}@cpu", **fields}))
    assert engine.history.count() == 0


def test_a_prompt_file_and_every_export(engine, script, llama, tmp_path):
    script.reply = '=1,"<script>é\n'
    (file := tmp_path / "<b>|.csv").write_text("id;prompt\r\n1;One\r\n2;\r\n3;Three\r\n", encoding="utf-16")
    report = engine.bench(Benchmark(targets=f"{llama}@cpu", file=file, repeats=2))
    assert "Skipped line 3" in " ".join(report.results[0].warnings)
    for suffix in ("csv", "jsonl", "md", "html"):
        report.export(tmp_path / f"out.{suffix}")
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(r["phase"], r["repeat"]) for r in records] == [("first", None), *(("warm", n) for n in (1, 1, 2, 2))]
    assert {record["text"] for record in records} == {script.reply}
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as rows:
        header, *records = csv.reader(rows)
    assert [dict(zip(header, record, strict=True))["text"] for record in records] == [f"'{script.reply}"] * 5
    table = MarkdownIt().enable("table").render((tmp_path / "out.md").read_text(encoding="utf-8"))
    assert "<td>&lt;b&gt;|.csv</td>" in table
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert [wanted for wanted in ("<svg", "&lt;script&gt;", "&lt;b&gt;|.csv") if wanted not in page] == []
    assert [bad for bad in ("<script", "<b>|", "://") if bad in page] == []
    with pytest.raises(InputError, match=r"\.html"):
        report.export(tmp_path / "out.pdf")


def test_a_remote_target_is_never_sent_the_same_prompt_twice():
    with Mock() as mock, Engine(endpoints={"box": mock.url}) as engine:
        report = engine.bench(Benchmark(targets="m@box", concurrency=[1, 2], repeats=2))
    runs = [run for result in report.results for run in result.runs]
    assert len({run.prompt for run in runs}) == len(runs) == 6
    assert report.bandwidth_bytes_per_s is None
    for result in report.results:
        assert (result.load_s, result.peak_memory_bytes, result.bandwidth_share) == (None, None, None)
        assert "includes the network" in result.flags and result.throughput_tps.median > 0
