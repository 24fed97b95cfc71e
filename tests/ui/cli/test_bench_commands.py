import json
from pathlib import Path

import pytest

from tests.support.timing import steady_machine
from tokenpace import Run


@pytest.fixture(autouse=True)
def steady(script, monkeypatch):
    steady_machine(monkeypatch)


def test_bench(call, llama):
    Path("mine.txt").write_text("Hi\n")
    flags = ["bench", "-m", f"{llama}@cpu", "--workload", "9x3", "-w", "mine.txt", "--repeats", 2]
    status, out, _ = call(*flags, "--json", "-o", "out.md")
    exact, own = json.loads(out)
    assert (status, exact["target"], exact["workload"], own["workload"]) == (0, f"{llama}@cpu/fp32", "9x3", "mine.txt")
    assert [Run(**run).completion_tokens for run in exact["runs"]] == [3, 3]
    assert exact["ttft_s"]["ci95"][0] <= exact["ttft_s"]["mean"] and exact["decode_tps"]["median"] > 0
    assert "| 9x3 |" in Path("out.md").read_text(encoding="utf-8")
    status, out, _ = call(*flags, "-w", "5000x1")
    assert status == 1 and "p90" in out and "context holds" in out
    for bad in (["-o", "out.pdf"], ["-o", "nowhere/out.csv"], ["--threads", "two"], ["--concurrency", "0"]):
        assert call(*flags, *bad)[:2] == (2, "")


def test_bench_exits_with_3_on_a_regression(call, llama):
    flags = ["bench", "-m", f"{llama}@cpu", "-w", "9x3", "--repeats", 6, "--json"]
    (result,) = json.loads(call(*flags)[1])
    for factor, expected in ((10**6, 0), (10**-6, 3)):
        samples = {"ttft_s": [time * factor for time in result["samples"]["ttft_s"]]}
        Path("before.json").write_text(json.dumps([result | {"samples": samples}]))
        status, out, err = call(*flags, "--baseline", "before.json")
        assert (status, len(json.loads(out)), "first token has regressed" in err) == (expected, 1, bool(expected))
    for bad in (["--baseline", "absent.json"], ["--tolerance", 5], ["--baseline", "before.json", "--repeats", 2]):
        assert call(*flags[:5], *bad)[:2] == (2, "")


@pytest.mark.slow
def test_advise(call, llama):
    flags = ["advise", f"{llama}@cpu/fp32", "--repeats", 2]
    assert "will take roughly" in call(*flags, "--plan")[1]
    status, out, err = call(*flags, "--json", "--script", "run.py")
    assert (status, json.loads(out)["recommended"]) == (0, f"{llama}@cpu/fp32") and "will take roughly" in err
    assert "AutoModelForCausalLM" in Path("run.py").read_text(encoding="utf-8")
    status, out, _ = call(*flags, "--max-ttft", "0.000001ms")
    assert status == 3, "nothing fits"
    assert "ruled out: first-token" in out and "own reference" in out, "the table that explains it is still printed"
    for bad in (["--max-memory", "4"], ["--check", "exact"], ["--cases", "absent.csv"], ["--threads", "many"]):
        assert call(*flags, *bad)[:2] == (2, "")


@pytest.mark.slow
def test_advise_on_cases(call, script, llama):
    flags, script.reply = ["advise", f"{llama}@cpu/fp32", "--repeats", 2, "--threads", "none"], "billing"
    assert "--tasks" in call(*flags)[2]
    Path("cases.csv").write_text("text,team\nCharged twice,billing\nNo parcel,delivery\n")
    status, out, _ = call(*flags, "--cases", "cases.csv", "--prompt", "Team? {{text}}", "--expected", "team", "--json")
    assert (status, json.loads(out)["candidates"][0]["accuracy"]) == (3, 0.5), "a constant answer does not do the task"
    status, out, err = call(*flags, "--tasks")
    assert status == 3 and "Right" in out and "--tasks" not in err
