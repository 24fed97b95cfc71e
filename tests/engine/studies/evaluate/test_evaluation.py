import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.engine.serving.remote.mock import HANG, Mock, Status, saying
from tests.support import tiny
from tests.support.scripted import Script, use_backend
from tests.support.timing import PROCESS_BYTES, steady_machine
from tokenpace import Engine, EvalRequest, EvalRow, InputError, ModelError
from tokenpace.engine.studies.evaluate.results import EvalReport
from tokenpace.engine.studies.evaluate.runner import EvalRunner
from tokenpace.engine.studies.evaluate.verdict import with_verdict
from tokenpace.ui.cli.main import main
from tokenpace.ui.report.evaluate_document import to_html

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
    page = to_html(report)
    assert (page.count("<details>"), page.count("<circle"), "&lt;b&gt;odd" in page) == (96, 4, True)
    assert not re.search("<i>|<b>odd|<script", page)


def test_no_winner_is_named_on_noise(remote):
    report = remote.evaluate(EvalRequest(targets=["upto13@box", "upto16@box"], cases=CASES))
    # How long a loopback request takes is chance, so the times are made equal, and then clearly unequal.
    equal = replace(report, recommended=None, rows=[replace(row, p50_s=1.0) for row in report.rows])
    undecided = with_verdict(equal, [False, False])
    assert (undecided.recommended, undecided.leader) == (None, 1)
    assert f"about {undecided.more_cases} more cases" in undecided.reason and "always answering" in undecided.reason
    for times, recommended in (((0.5, 1.0), None), ((1.0, 0.5), "upto16@box")):
        rows = [replace(row, p50_s=seconds) for row, seconds in zip(report.rows, times, strict=True)]
        assert with_verdict(replace(equal, rows=rows), [True, True]).recommended == recommended


def test_with_nothing_expected_the_clearly_faster_is_recommended():
    def verdict(*times):
        rows = [EvalRow(f"m{n}@box", "", p50_s=seconds, p95_s=seconds) for n, seconds in enumerate(times)]
        return with_verdict(EvalReport(None, "", rows), [False] * len(rows))

    assert (verdict(2, 1).recommended, verdict(1.1, 1).recommended) == ("m1@box", None)
    assert "only timed" in verdict(1).reason


def test_a_cell_is_reused_unless_something_that_it_depends_on_changed(remote, mock):
    def asked(**fields):
        before = len(mock.bodies)
        report = remote.evaluate(EvalRequest(**{"targets": "upto2@box", "cases": CASES[:3], **fields}))
        return len(mock.bodies) - before, report.rows[0].passed

    assert [asked(), asked(), asked(check="regex"), asked(cases=CASES[:4])] == [(3, 2), (0, 2), (0, 3), (1, 2)]
    for change in ({"system": "S"}, {"settings": {"max_tokens": 9}}, {"prompts": "Is {{text}}"}, {"fresh": True}):
        assert asked(**change) == (3, 2)


@pytest.mark.parametrize("fresh", [False, True])
def test_a_stopped_evaluation_resumes_after_a_restart(home, mock, fresh):
    mock.answers = [answer] * 5 + [HANG, answer]
    with Engine(endpoints={"box": mock.url}) as engine:
        study = engine.start_evaluation(EvalRequest(targets="upto24@box", cases=CASES, fresh=fresh))
        assert mock.hanging.wait(60)
        study.cancel()
        assert (study.result().complete, study.result().recommended, study.result().rows[0].done) == (False, None, 5)
    with Engine(endpoints={"box": mock.url}) as engine:
        report = engine.studies.resume(study.id).result()
    assert (report.rows[0].passed, report.rows[0].reused, len(mock.bodies)) == (24, 5, 25)


def test_a_failure_costs_its_cell_or_its_target_and_nothing_else(remote, mock):
    mock.answers = [Status(404), Status(400, "Too long"), answer]
    request = EvalRequest(targets=["gone9@box", "upto9@box"], cases=CASES[:4])
    gone, row = remote.evaluate(request).rows
    assert ("no such model" in gone.error, row.passed, row.total, row.errors) == (True, 3, 4, 1)
    assert [row.passed for row in remote.evaluate(request).rows] == [4, 4]
    mock.answers = [Status(500)]
    with pytest.raises(ModelError, match="No case got a reply"):
        remote.evaluate(EvalRequest(targets="new1@box", cases=CASES[:2]))
    with pytest.raises(InputError, match="is remote"):
        remote.start_evaluation(EvalRequest(targets="new1@box", cases=CASES, check="choice"))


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
        (["-m", "upto12@box", "--baseline", "cases.jsonl"], 2, "not what"),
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


def test_a_model_stands_for_its_options_and_a_lone_case_is_read_when_it_is_timed(engine, llama):
    context = SimpleNamespace(router=engine.router, models=engine.models, job=None, folder=engine.home)
    published = []
    EvalRunner(context, EvalRequest(targets=str(llama), cases=CASES), published.append)
    assert {f"{llama}@cpu/fp32", f"{llama}@openvino/int8"} < {row.target for row in published[0].rows}
    lone = EvalRequest(targets=f"{llama}@cpu", cases=["Once upon a time " * 20], settings={"max_tokens": 1})
    (row,) = engine.evaluate(lone).rows
    assert row.cached_tokens < 10 < row.prompt_tokens
