import json
import shutil
from dataclasses import replace

import pytest

from tests.support import run_with_optimum
from tests.support.timing import PROCESS_BYTES, steady_machine
from tokenpace import AdviceRequest, Engine, InputError, Request, Settings, Target
from tokenpace.engine.backends import script as scripts
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.studies.advice.judgement import best_of_each, judge
from tokenpace.engine.studies.advice.options import Prospect
from tokenpace.engine.studies.advice.records import Loss, Speed
from tokenpace.engine.studies.footprint import Footprint

GB = 10**9


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    steady_machine(monkeypatch)


def option(precision, speeds, ttft_s, memory, kl, model="m"):
    speed = Speed(decode_tps=speeds, ttft_s=ttft_s, disk_bytes=1, warnings=[])
    target = Target(model, "openvino", precision)
    reference, loss = replace(target, precision="fp32"), Loss(kl_mean=kl, top1_agreement=1)
    return Prospect(
        target, model, None, True, reference, speed=speed, loss=loss, footprint=Footprint(memory * GB, True)
    )


OPTIONS = [
    option("fp32", [10, 10.1, 9.9], 0.4, 4, 0),
    option("fp16", [30, 30.3, 29.7], 0.2, 3, 1e-7),
    option("int8", [40, 42, 38], 0.3, 2, 0.005),
    option("int4", [41, 43, 39], 0.3, 1, 0.1),
]


@pytest.mark.parametrize(
    ("limits", "winner", "words"),
    [
        ({}, "int8", "no option is clearly faster, and none as fast loses less"),
        ({"max_memory": "1.5GB"}, "int4", "the only option within your limits"),
        ({"max_kl": 0.001}, "fp16", "the fastest option within your limits, at 30.0 tokens/s"),
        ({"max_ttft_s": 0.25}, "fp16", "200 ms"),
        ({"max_kl": 0}, "fp32", "its own reference"),
    ],
)
def test_the_recommendation(limits, winner, words):
    _, recommended, reason = judge(OPTIONS, AdviceRequest(models="m", **limits))
    assert recommended == f"m@openvino/{winner}" and words in reason


def test_a_noisy_leader_does_not_hide_a_clear_difference():
    speeds = {"int4": [40, 52, 64], "int8": [50.9, 51, 51.1], "fp16": [44.9, 45, 45.1]}
    options = [option(name, rates, 0.1, 1, 1 / 10**n) for n, (name, rates) in enumerate(speeds.items())]
    assert judge(options, AdviceRequest(models="m"))[1] == "m@openvino/int8"


def test_a_prompt_too_long_to_time_is_left_out(engine, script, llama):
    advice = engine.advise(AdviceRequest(models=f"{llama}@cpu/fp32", prompts=["Hi", "#" * 4000], repeats=2))
    assert advice.recommended and "1 prompt" in advice.warnings[0]


def test_if_none_fits_each_has_its_limit():
    candidates, recommended, reason = judge(OPTIONS, AdviceRequest(models="m", max_memory=GB, max_kl=0.01))
    assert recommended is None and [list(c.excluded_by) for c in candidates] == [["memory"]] * 3 + [["kl"]]
    assert "int8: 2.00 GB is over the memory limit of 1.00 GB" in reason and "int4: a KL of 0.1 is over" in reason


def test_options_are_beaten_only_within_their_model():
    small = option("fp32", [90, 91], 0.1, 1, 0, model="small")
    candidates, _, _ = judge([*OPTIONS, small], AdviceRequest(models="m"))
    assert [candidate.unbeaten for candidate in candidates] == [False, True, True, True, True]


def test_models_are_not_ranked_without_cases():
    small = option("fp32", [90, 91, 92], 0.1, 1, 0, model="small")
    _, _, reason = judge([*OPTIONS, small], AdviceRequest(models="m"))
    assert reason.startswith("What these models can do has not been compared")
    assert best_of_each([*OPTIONS, small], AdviceRequest(models="m")) == {
        "m": "m@openvino/int8",
        "small": "small@openvino/fp32",
    }
    assert "No answers were checked" in judge(OPTIONS, AdviceRequest(models="m"))[2]


def test_a_released_record_gives_its_speed_but_not_its_memory(engine, script, llama):
    request = AdviceRequest(models=f"{llama}@cpu/fp32", repeats=2, max_memory="100MB", threads=())
    engine.advise(request)
    next((engine.home / "advice").glob("peak-*")).unlink()
    file = next((engine.home / "advice").glob("speed-*"))
    released = {"decode_tps": [7.0, 7.0], "ttft_s": 0.5, "memory_bytes": 5_000_000, "disk_bytes": 9, "warnings": []}
    file.write_text(json.dumps({"format": 1, "valid_for": {}, "measurement": released}))
    (planned,) = engine.plan_advice(request).candidates
    assert (planned.decode_tps, planned.memory_bytes, planned.todo) == (7, None, ["memory"])
    runs, (advised,) = engine.history.count(), engine.advise(request).candidates
    assert (advised.decode_tps, advised.memory_bytes, list(advised.excluded_by)) == (7, PROCESS_BYTES, ["memory"])
    assert engine.history.count() == runs


def test_it_measures_once_while_measurements_are_valid(engine, llama, tmp_path, monkeypatch):
    model = shutil.copytree(llama, tmp_path / "model")
    request = AdviceRequest(models=[f"{model}@cpu/fp32", f"{model}@cpu/bf16"], repeats=2, max_kl=0, reply_tokens=4)

    def todo(engine=engine, **changes):
        return [c.todo for c in engine.plan_advice(request.model_copy(update=changes)).candidates]

    everything = [["speed"], ["speed", "quality"]]
    assert todo() == everything and engine.history.count() == 0
    advice = engine.advise(request)
    exact, rounded = advice.candidates
    assert advice.recommended == exact.target and list(rounded.excluded_by) == ["kl"]
    assert rounded.kl_mean > 0 == exact.kl_mean and rounded.reference == exact.target
    assert {run.settings.speculate for run in engine.history.list()} == {False} and engine.models.loaded() == []

    runs, again = engine.history.count(), engine.advise(request)
    assert engine.history.count() == runs and again.needs_s == 0
    assert again.candidates == [replace(candidate, reused=True) for candidate in advice.candidates]

    assert todo(prompts=("Hi",)) == todo(fresh=True) == everything
    assert todo(repeats=3) == [["speed"], ["speed"]]
    with monkeypatch.context() as patch, Engine() as upgraded:
        patch.setattr("tokenpace.__version__", "99")
        assert todo(upgraded) == everything
    next((engine.home / "advice").glob("loss-*")).write_text('{"format": 1, "measurement": {}}')
    assert todo() == [[], ["quality"]]
    (model / "config.json").write_text((model / "config.json").read_text() + " ")
    assert todo() == everything


def test_speed_on_a_busy_machine_is_flagged_and_not_kept(engine, script, llama, monkeypatch):
    monkeypatch.setattr(CpuWatch, "others_were_busy", lambda self: True)
    request = AdviceRequest(models=f"{llama}@cpu/fp32", prompts=["Hi", "Hello there"], repeats=2)
    assert "Other work" in " ".join(engine.advise(request).candidates[0].warnings)
    assert engine.plan_advice(request).candidates[0].todo == ["speed"]


def test_the_plan(engine, llama):
    plan = engine.plan_advice(AdviceRequest(models=str(llama), max_memory="500kB"))
    work = {c.target.rpartition("@")[2]: c.todo or list(c.excluded_by) for c in plan.candidates}
    assert (work["openvino/int8"], work["cpu/fp32"]) == (["convert", "speed", "quality"], ["memory"])
    assert plan.needs_s > 0 and plan.needs_disk_bytes > 0 and plan.recommended is None
    assert any(reason.startswith("cpu/int4") for reason in plan.unavailable) and engine.models.stored(str(llama)) == []
    with pytest.raises(InputError, match="OpenVINO"):
        engine.plan_advice(AdviceRequest(models=f"{llama}@cpu/int8"))


def test_the_scripts_write_what_tokenpace_does(shared_engine, converted, llama):
    converted("fp32")
    programs, replies = [], []
    for target in (f"{llama}@cpu/fp32", f"{llama}@openvino/fp32"):
        programs.append(
            shared_engine.advise(
                AdviceRequest(models=target, prompts=["Hi"], repeats=2, reply_tokens=4, threads=())
            ).script
        )
        settings = Settings(temperature=0, max_tokens=scripts.MAX_TOKENS)
        replies.append(shared_engine.generate(Request(target=target, prompt=scripts.PROMPT, settings=settings)).text)
    # One process for both, since importing the libraries is most of the time.
    printed = run_with_optimum("".join(programs) + "import sys; assert 'tokenpace' not in sys.modules")
    assert all(replies) and printed == "".join(f"{reply}\n" for reply in replies)
