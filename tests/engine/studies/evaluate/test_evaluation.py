import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image as Picture

from tests.engine.serving.remote.mock import BREAK, DONE, HANG, Mock, Status, delta, saying
from tests.support import tiny
from tests.support.scripted import Script, use_backend
from tests.support.timing import PROCESS_BYTES, steady_machine
from tokenpace import Benchmark, Engine, EvalRequest, InputError
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.studies.evaluate.study import EVALUATE_STUDY, Evaluation
from tokenpace.engine.tasks.method import Method
from tokenpace.engine.tasks.task import Manifest, write_manifest
from tokenpace.ui.cli.main import main
from tokenpace.ui.report.draw import to_html
from tokenpace.ui.report.evaluation import evaluation_report

pytestmark = pytest.mark.slow

LABELS = ("odd", "even")
CASES = [{"id": f"t{n}", "text": str(n), "label": LABELS[n % 2 - 1]} for n in range(1, 25)]


def answer(body):
    """The model `upto20` is right up to 20. The word "hard" in a prompt costs it the first two."""
    prompt = body["messages"][-1]["content"]
    number = int(re.findall(r"\d+", prompt)[-1])
    right = number <= int(re.sub(r"\D", "", body["model"])) and not ("hard" in prompt and number <= 2)
    return saying(LABELS[number % 2 - 1] if right else "<b>oddly" if number % 2 else "odd")


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    steady_machine(monkeypatch)
    monkeypatch.setattr("tokenpace.engine.serving.remote.client.BACK_OFF_S", (0,) * 4)


@pytest.fixture
def mock():
    with Mock() as mock:
        mock.answers = [answer]
        yield mock


@pytest.fixture
def remote(home, mock):
    with Engine(endpoints={"box": mock.url}) as engine:
        yield engine


def test_the_grid_its_statistics_and_its_report(remote, mock):
    prompts = ["<i>Is {{text}}", "A hard one: {{ text }}"]
    report = remote.evaluate(EvalRequest(targets=["upto8@box", "upto24@box"], cases=CASES, prompts=prompts, system="S"))
    assert [(row.target, row.variant, row.passed, row.total) for row in report.rows] == [
        ("upto8@box", prompts[0], 8, 24),
        ("upto8@box", prompts[1], 6, 24),
        ("upto24@box", prompts[0], 24, 24),
        ("upto24@box", prompts[1], 22, 24),
    ]
    assert mock.bodies[0]["messages"] == [{"role": "system", "content": "S"}, {"role": "user", "content": "<i>Is 1"}]
    assert (len(mock.bodies), {body["temperature"] for body in mock.bodies}) == (96, {0})
    weak = report.rows[0]
    assert [(case.id, case.reply, case.expected, case.passed) for case in weak.cases[7:9]] == [
        ("t8", "even", "even", True),
        ("t9", "<b>oddly", "odd", False),
    ]
    assert weak.confusion == {"even": {"even": 4, "odd": 8, "(other)": 0}, "odd": {"even": 0, "odd": 4, "(other)": 8}}
    assert (report.recommended, report.leader, report.commonest.passed, report.missed) == ("upto24@box", 2, 12, [])
    study = remote.studies.open(report.id)
    assert (study.items.count(marks=["failed"]), study.items.count(differing=True)) == (18, 18)
    page = to_html(evaluation_report(report, Palette()), Palette())
    assert (page.count("<section popover"), page.count("</circle>"), "&lt;b&gt;odd" in page) == (96, 4, True)
    assert not re.search("<i>|<b>odd|<script", page)


def test_a_local_cell_is_reused_unless_something_that_it_depends_on_changed(engine, script, llama, monkeypatch):
    def reused(**fields):
        return engine.evaluate(EvalRequest(**{"targets": f"{llama}@cpu", "cases": CASES[:3], **fields})).rows[0].reused

    assert [reused(), reused(), reused(check="contains"), reused(cases=CASES[3::-1])] == [0, 3, 3, 3]
    for change in ({"system": "S"}, {"settings": {"max_tokens": 9}}, {"prompts": "Is {{text}}"}, {"fresh": True}):
        assert reused(**change) == 0, change
    monkeypatch.setattr(CpuWatch, "others_were_busy", lambda self: True)
    assert [reused(system="Busy"), reused(system="Busy")] == [0, 0], "times from a busy machine were reused"


def test_a_remote_reply_is_not_reused_by_another_evaluation(remote, mock):
    for _ in range(2):
        remote.evaluate(EvalRequest(targets="upto2@box", cases=CASES[:3]))
    assert len(mock.bodies) == 6


@pytest.mark.parametrize("fresh", [False, True])
def test_a_stopped_evaluation_resumes_after_a_restart(home, mock, fresh):
    mock.answers = [answer] * 5 + [HANG, answer]
    with Engine(endpoints={"box": mock.url}) as engine:
        study = engine.studies.start(EvalRequest(targets="upto24@box", cases=CASES, fresh=fresh))
        assert mock.hanging.wait(60)
        study.cancel()
        assert (study.result().complete, study.result().recommended, study.result().rows[0].done) == (False, None, 5)
    with Engine(endpoints={"box": mock.url}) as engine:
        report = engine.studies.resume(study.id).result()
    assert (report.rows[0].passed, report.rows[0].reused, len(mock.bodies)) == (24, 5, 25)


@pytest.mark.parametrize("failure", [Status(402), Status(500), [delta("od"), BREAK], [DONE]])
def test_an_endpoints_failure_stops_its_row_and_is_no_score(remote, mock, failure):
    mock.answers = [lambda body: failure if body["model"] == "bad9" and "3" in str(body["messages"]) else answer(body)]
    report = remote.evaluate(EvalRequest(targets=["bad9@box", "upto9@box"], cases=CASES[:4]))
    assert [(row.passed, row.total, bool(row.error)) for row in report.rows] == [(2, 2, True), (4, 4, False)]
    assert (report.complete, report.exit_status, report.recommended) == (False, 1, None)
    assert report.conclusion.headline == "No verdict: bad9 · box did not finish."
    assert remote.studies.open(report.id).result().exit_status == 1
    mock.answers, asked = [answer], len(mock.bodies)
    resumed = remote.studies.resume(report.id).result()
    assert (resumed.exit_status, resumed.rows[0].passed, len(mock.bodies) - asked) == (0, 4, 2)


def test_a_setting_that_the_endpoint_rejects_is_refused_only_if_it_was_asked_for(remote, mock):
    rejection = Status(400, {"error": {"message": "Unsupported parameter: 'temperature'", "param": "temperature"}})
    mock.answers = [lambda body: rejection if "temperature" in body else answer(body)]
    assert remote.evaluate(EvalRequest(targets="upto9@box", cases=CASES[:2])).complete
    with pytest.raises(InputError, match="temperature"):
        remote.evaluate(EvalRequest(targets="upto8@box", cases=CASES[:2], settings={"temperature": 0.5}))
    with pytest.raises(InputError, match="is remote"):
        remote.studies.start(EvalRequest(targets="new1@box", cases=CASES, check="choice"))


def test_a_case_that_does_not_fit_is_refused_before_any_is_asked(engine, script, llama):
    with pytest.raises(InputError, match=r"Case 3: .* context holds 1,024"):
        engine.evaluate(EvalRequest(targets=f"{llama}@cpu", cases=[*CASES[:2], {"text": "#" * 2000, "label": "odd"}]))
    assert engine.history.count() == 0


def test_a_picture_that_the_model_cannot_see_is_refused(engine, script, llama, tmp_path):
    Picture.new("RGB", (8, 8)).save(tmp_path / "a.png")
    rows, target = [{"prompt": "What is this?", "image": "a.png"}], f"{llama}@cpu"
    for request in (EvalRequest(targets=target, cases=rows), Benchmark(targets=target, prompts=rows)):
        with pytest.raises(InputError, match="picture"):
            engine.studies.start(request).result()


def test_where_nearly_every_reply_fails_the_verdict_says_why(remote, mock):
    mock.answers = [saying("That is an interesting number!")]
    report = remote.evaluate(EvalRequest(targets="chatty@box", cases=CASES[:8]))
    assert (report.recommended, report.conclusion.headline) == (None, "None of these does your task.")
    assert "8 of 8 replies talk without giving" in report.conclusion.next_steps[0]
    assert report.rows[report.featured].confusion["odd"]["(other)"] == 4


def test_the_command_is_a_gate(mock, capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["eval", "cases.jsonl", "--endpoint", f"box={mock.url}", *arguments])
        return (exit.value.code, *capsys.readouterr())

    Path("cases.jsonl").write_text("\n".join(map(json.dumps, CASES)))
    Path("wording.txt").write_text("Is {{text}}\n")
    status, out, _ = call("-m", "upto24@box", "--prompt", "wording.txt", "--json", "-o", "report.html")
    Path("before.json").write_text(out, encoding="utf-16")
    (row,) = json.loads(out)["rows"]
    assert (status, row["variant"], row["accuracy"], len(row["cases"])) == (0, "Is {{text}}", 1, 24)
    assert {"ci95", "p95_s", "process_memory_bytes"} <= row.keys() and "Run upto24" in Path("report.html").read_text(
        "utf-8"
    )
    for arguments, expected, said in [
        (["-m", "upto12@box", "--min-accuracy", "50%"], 0, ""),
        (["-m", "upto12@box", "--min-accuracy", "0.8"], 3, "accuracy 50.0% is under the minimum of 80.0%"),
        (["-m", "upto12@box", "-m", "upto24@box", "--min-accuracy", "0.8"], 0, ""),
        (["-m", "upto24@box", "--max-p95", "1e-9"], 3, "p95"),
        (["-m", "upto22@box", "--baseline", "before.json"], 0, ""),
        (["-m", "upto12@box", "--baseline", "before.json"], 3, "12 cases lost and 0 gained"),
        (["-m", "upto12@box", "--baseline", "cases.jsonl"], 2, "not an evaluation"),
        (["-m", "upto12@box", "--prompt", "absent.txt"], 2, "Cannot read"),
        (["-m", "upto12@box", "-o", "report.pdf"], 2, ".html"),
    ]:
        status, _, err = call(*arguments)
        assert (status, said in err) == (expected, True), err
    mock.answers = [saying("odd")]  # the same endpoint, with another model behind it
    assert call("-m", "upto24@box", "--prompt", "wording.txt", "--baseline", "before.json")[0] == 3


def test_a_local_models_times_memory_and_capacity(script, llama):
    script.reply = "odd"
    with Engine(clock=lambda: script.now) as engine:
        request = EvalRequest(targets=f"{llama}@cpu", cases=CASES[:4], users=[1, 2], max_p95_s=99, max_memory="200MB")
        report = engine.evaluate(request.model_copy(update={"prefix_cache": False}))
    (row,) = report.rows
    assert (row.passed, row.ttft_p95_s, row.p50_s) == (2, script.PREFILL_S, row.cases[0].total_s)
    assert (row.process_memory_bytes, [level.users for level in row.capacity], row.users_held) == (
        PROCESS_BYTES,
        [1, 2],
        2,
    )
    assert report.recommended is None and "memory 300 MB is over the limit of 200 MB" in report.missed[0]


def test_the_memory_limit_must_hold_with_all_users(engine, script, llama, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.measures.memory.run_child", lambda _, __, task: 10**8 * len(task["requests"]))
    report = engine.evaluate(EvalRequest(targets=f"{llama}@cpu", cases=CASES[:2], users=3, max_memory="200MB"))
    assert report.rows[0].missed == ["memory 300 MB is over the limit of 200 MB"]


def test_a_task_in_a_folder_named_studies_is_a_saved_one(remote, tmp_path):
    write_manifest(folder := tmp_path / "mine/studies/spring/router", Manifest(method=Method(model="upto9@box")))
    (row,) = remote.evaluate(EvalRequest(targets=f"task:{folder}", cases=CASES[:2])).rows
    assert row.target == row.task


def test_a_shared_system_prompt_is_read_once_and_changes_no_reply(engine, llama):
    fields = {"targets": f"{llama}@cpu", "cases": CASES[:4], "system": "Be brief. " * 30, "settings": {"max_tokens": 4}}
    (shared,), (whole,) = (engine.evaluate(EvalRequest(**fields, prefix_cache=on)).rows for on in (True, False))
    assert [case.reply for case in shared.cases] == [case.reply for case in whole.cases]
    assert whole.cached_tokens == 0 and shared.prompt_tokens - 20 < shared.cached_tokens < shared.prompt_tokens - 2


def test_flips_are_counted_against_the_highest_precision(engine, llama, monkeypatch):
    def backend(files):
        script = Script(tiny.byte_level_bpe())
        script.reply = "odd" if files.target.precision == "fp32" else "even"
        return script

    use_backend(monkeypatch, backend)
    request = EvalRequest(targets=[f"{llama}@cpu/bf16", f"{llama}@cpu/fp32"], cases=CASES[:5], prefix_cache=False)
    lower, highest = engine.evaluate(request).rows
    assert (highest.flips, vars(lower.flips)) == (
        None,
        {"reference": highest.target, "right_to_wrong": 3, "wrong_to_right": 2},
    )


def test_the_right_tool_and_arguments_are_checked(engine, script, llama):
    script.reply = '<tool_call>{"name": "ring", "arguments": {"who": "Ada"}}</tool_call>'
    template = (
        "{% for t in tools %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    )
    calls = [{"name": "ring", "arguments": {"who": who}} for who in ("Ada", "Bo")]
    request = EvalRequest(
        targets=f"{llama}@cpu",
        cases=[{"prompt": f"Call {n}", "expected": expected} for n, expected in enumerate([*calls, "ring", "none"])],
        tools='[{"type": "function", "function": {"name": "ring"}}]',
        check="tool",
        template=template,
        prefix_cache=False,
    )
    (row,) = engine.evaluate(request).rows
    assert ([case.passed for case in row.cases], row.cases[0].tool_calls) == ([True, False, True, False], calls[:1])


def test_a_search_can_run_rows_in_steps_and_drop_one(remote, mock, monkeypatch):
    def search(request, context):
        evaluation = Evaluation(context, request, context.publish)
        weak, strong = (evaluation.add(context.gateway.resolve(name), "") for name in ("upto2@box", "upto24@box"))
        for row in (weak, strong):
            evaluation.run(row, limit=8)
        weak.dropped = "It fell behind."
        evaluation.run(strong)
        return lambda: context.publish(evaluation.conclude(strong))

    monkeypatch.setattr(remote.studies, "_kinds", [replace(EVALUATE_STUDY, prepare=search)])
    report = remote.evaluate(EvalRequest(cases=CASES))
    assert ([row.done for row in report.rows], len(mock.bodies)) == ([8, 24], 32)
    assert (report.complete, report.recommended) == (True, "upto24@box")


def test_a_model_stands_for_its_options_and_a_lone_case_is_read_when_it_is_timed(engine, llama, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Evaluation, "run_all", lambda self: None)
        planned = engine.evaluate(EvalRequest(targets=str(llama), cases=CASES))
    assert {f"{llama}@cpu/fp32", f"{llama}@openvino/int8"} < {row.target for row in planned.rows}
    lone = EvalRequest(targets=f"{llama}@cpu", cases=["Once upon a time " * 20], settings={"max_tokens": 1})
    (row,) = engine.evaluate(lone).rows
    assert row.cached_tokens < 10 < row.prompt_tokens
