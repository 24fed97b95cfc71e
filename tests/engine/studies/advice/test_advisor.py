import json
import shutil
from dataclasses import replace

import pytest

from tests.support import run_with_optimum
from tests.support.timing import PROCESS_BYTES, steady_machine
from tokenpace import AdviceRequest, Engine, InputError, Request, Settings, Target
from tokenpace.engine.analysis.verdict import Miss
from tokenpace.engine.backends import script as scripts
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.grid.gateway import ResolvedTarget
from tokenpace.engine.measures.memory import Footprint
from tokenpace.engine.studies.advice.candidates import CandidateState, Loss, Speed
from tokenpace.engine.studies.advice.verdict import describe, judge

GB = 10**9


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    steady_machine(monkeypatch)


def option(precision, speeds, ttft_s, memory, kl, model="m"):
    speed = Speed(decode_tps=speeds, ttft_s=ttft_s, disk_bytes=1, warnings=[])
    target = Target(model, "openvino", precision)
    resolved, reference = ResolvedTarget(target, ""), ResolvedTarget(replace(target, precision="fp32"), "")
    loss, footprint = Loss(kl_mean=kl, top1_agreement=1), Footprint(memory * GB, True)
    return CandidateState(resolved, reference=reference, speed=speed, loss=loss, footprint=footprint)


OPTIONS = [
    option("fp32", [10, 10.1, 9.9], 0.4, 4, 0),
    option("fp16", [30, 30.3, 29.7], 0.2, 3, 1e-7),
    option("int8", [40, 42, 38], 0.3, 2, 0.005),
    option("int4", [41, 43, 39], 0.3, 1, 0.1),
]


@pytest.mark.parametrize(
    ("limits", "winner", "outcome", "words"),
    [
        ({}, "int8", "use", "To run m here, use OpenVINO int8: it is the best of the 4 options."),
        ({"max_kl": 1}, "int8", "use", "is clearly faster, and none as fast drifts less"),
        ({"max_memory": "1.5GB"}, "int4", "undecided", "it has noticeable drift from fp32 (a mean KL of 0.1): check"),
        ({"max_kl": 0.001}, "fp16", "use", "It is the fastest that qualifies. It writes 30.0 tokens/s"),
        ({"max_ttft_s": 0.25}, "fp16", "use", "200 ms"),
        ({"max_kl": 0}, "fp32", "use", "its own reference"),
    ],
)
def test_the_recommendation(limits, winner, outcome, words):
    best, verdict = judge(OPTIONS, AdviceRequest(models="m", **limits))
    assert (best.target.precision, verdict.outcome) == (winner, outcome)
    assert words in str(verdict)


def test_a_faster_option_with_noticeable_drift_is_recommended_only_if_that_drift_is_allowed():
    options = [OPTIONS[2], option("int4", [80, 81, 79], 0.1, 1, 0.1)]
    best, verdict = judge(options, AdviceRequest(models="m"))
    assert best.target.precision == "int8"
    assert "OpenVINO int4 is faster, but has noticeable drift" in str(verdict)
    assert judge(options, AdviceRequest(models="m", max_kl=0.2))[0].target.precision == "int4"


def test_an_option_that_failed_is_not_said_to_be_beaten():
    broken = replace(OPTIONS[2], speed=None, ruled_out=[Miss("error", "The disk is full.", 1)])
    _, verdict = judge([OPTIONS[0], broken], AdviceRequest(models="m"))
    assert verdict.headline.endswith("the best that could be measured, with 1 of the 2 options failing.")
    assert "m · OpenVINO int8 could not be measured: The disk is full." in verdict.evidence


def test_a_noisy_leader_does_not_hide_a_clear_difference():
    speeds = {"int4": [40, 52, 64], "int8": [50.9, 51, 51.1], "fp16": [44.9, 45, 45.1]}
    options = [option(name, rates, 0.1, 1, 1 / 10**n) for n, (name, rates) in enumerate(speeds.items())]
    assert judge(options, AdviceRequest(models="m", max_kl=9))[0].target.precision == "int8"


def test_a_prompt_that_does_not_fit_is_not_left_out(engine, script, llama):
    advice = engine.advise(AdviceRequest(models=f"{llama}@cpu/fp32", prompts=["Hi", "#" * 4000], repeats=2))
    assert (advice.recommended, advice.exit_status) == (None, 1)
    assert "context holds 1,024" in advice.reason


def test_if_none_fits_the_closest_is_the_one_that_misses_by_least():
    request = AdviceRequest(models="m", max_memory=GB, max_kl=0.01)
    best, verdict = judge(OPTIONS, request)
    assert (best, verdict.outcome) == (None, "reject")
    assert verdict.evidence == ("The closest is m · OpenVINO int8: memory 2.00 GB is over the limit of 1.00 GB.",)
    assert [list(c.excluded_by) for c in describe(OPTIONS, request)] == [["memory"]] * 3 + [["kl"]]


def test_options_are_beaten_only_within_their_model():
    small = option("fp32", [90, 91], 0.1, 1, 0, model="small")
    assert [c.unbeaten for c in describe([*OPTIONS, small], AdviceRequest(models="m"))] == [False] + [True] * 4


def test_no_model_is_recommended_for_its_speed_alone():
    best, verdict = judge([*OPTIONS, option("fp32", [90, 91, 92], 0.1, 1, 0, model="small")], AdviceRequest(models="m"))
    assert (best, verdict.outcome) == (None, "measured")
    assert [line.partition(" is ")[0] for line in verdict.evidence] == ["m · OpenVINO int8", "small · OpenVINO fp32"]


@pytest.mark.slow
def test_a_model_that_someone_uses_is_never_unloaded(engine, script, llama):
    chatting, rival = f"{llama}@cpu/fp32", f"{llama}@cpu/bf16"
    fields = {"repeats": 2, "reply_tokens": 2, "threads": [1, 7], "prompts": ["Hi"]}
    one_model = engine.models.check(str(llama)).choose("cpu", "fp32").memory_bytes
    for budget in (None, one_model):
        with Engine(memory_budget=budget) as shared:
            shared.generate(Request(target=chatting, prompt="Hi"))
            advice = shared.advise(AdviceRequest(models=[chatting, rival], fresh=True, **fields))
            assert [str(each.target) for each in shared.models.loaded()] == [chatting]
            assert not shared.generate(Request(target=chatting, prompt="Hi")).cold, "it was reloaded"
        assert ("error" in advice.candidates[1].excluded_by) == bool(budget)


def test_a_released_record_gives_its_speed_but_not_its_memory(engine, script, llama):
    request = AdviceRequest(models=f"{llama}@cpu/fp32", repeats=2, max_memory="100MB", threads=())
    engine.advise(request)
    next((engine.home / "advice").glob("peak-*")).unlink()
    file = next((engine.home / "advice").glob("speed-*"))
    released = {"decode_tps": [7.0, 7.0], "ttft_s": 0.5, "memory_bytes": 5_000_000, "disk_bytes": 9, "warnings": []}
    file.write_text(json.dumps({"format": 1, "valid_for": {}, "measurement": released}))
    (planned,) = engine.plan_advice(request).candidates
    assert (planned.decode_tps, planned.memory_bytes, planned.todo) == (7, None, ["memory"])
    runs, advice = engine.history.count(), engine.advise(request)
    (advised,) = advice.candidates
    assert advice.exit_status == 3
    assert (advised.decode_tps, advised.memory_bytes, list(advised.excluded_by)) == (7, PROCESS_BYTES, ["memory"])
    assert engine.history.count() == runs


@pytest.mark.slow
def test_it_measures_once_while_measurements_are_valid(engine, llama, tmp_path, monkeypatch):
    model = shutil.copytree(llama, tmp_path / "model")
    request = AdviceRequest(
        models=[f"{model}@cpu/fp32", f"{model}@cpu/bf16"], repeats=2, max_kl=0, reply_tokens=4, threads=()
    )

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
    request = AdviceRequest(models=f"{llama}@cpu/fp32", prompts=["Hi", "Hello there"], repeats=2, reply_tokens=2)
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
