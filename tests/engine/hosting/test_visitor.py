"""The engine as a visitor of a public server has it."""

import gzip
import inspect
import json
from pathlib import Path

import pytest

from tests.support.documents import paragraph, word
from tests.support.pictures import square
from tests.support.runs import make_run, store
from tests.support.tasks import save_method
from tests.support.timing import no_memory_child
from tokenpace import (
    AdviceRequest,
    Attachment,
    Batch,
    Benchmark,
    ComparisonRequest,
    Engine,
    EvalRequest,
    InputError,
    Message,
    QualityRequest,
    Request,
    Settings,
    Target,
)
from tokenpace.engine.front import Front
from tokenpace.engine.history.conversations import Conversation
from tokenpace.engine.hosting.limits import Admission, Busy, Caller, Limits
from tokenpace.engine.hosting.policy import OPEN_FIELDS, VisitorPolicy
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.engine.hosting.visitor import Visitor

HIGH, LOW = "llama@cpu/fp32", "llama@cpu/bf16"
SHORT = Settings(max_tokens=8)


@pytest.fixture
def served(engine, script, llama, monkeypatch):
    no_memory_child(monkeypatch)
    served = ServedTargets(
        engine, [Target(str(llama), "cpu", precision) for precision in ("fp32", "bf16")], public=True
    )
    served.resolve(HIGH), served.resolve(LOW)
    yield served
    served.close()


@pytest.fixture
def visit(engine, served):
    def visit(owner="ann", **limits):
        return Visitor(engine, VisitorPolicy(engine, served, Limits(**limits)), Caller(owner, f"{owner}'s address"))

    return visit


def test_the_engine_and_a_visitor_take_the_same_calls(engine, visit):
    for name, member in inspect.getmembers(Front):
        for front in (engine, visit()) if not name.startswith("_") else ():
            own = getattr(front, name)
            assert (
                isinstance(member, property)
                or list(inspect.signature(own).parameters.values())
                == (list(inspect.signature(member).parameters.values())[1:])
            )


def test_a_visitor_sets_nothing_that_is_the_operators(visit, script, llama):
    closed = {"threads": 1, "tokenizer": "llama", "workload": "mine", "owner": "bob", "target": f"{llama}@cpu"}
    for name, value in (closed | {"settings": {"kv_cache": False}}).items():
        request = Request(**{"target": "llama", "prompt": "Hi", name: value})
        with pytest.raises(InputError, match=r"(?i)this server"):
            visit().stream(request)
        with pytest.raises(InputError, match=r"(?i)this server"):
            visit().studies.start(ComparisonRequest(requests=[request, request]))
    with pytest.raises(InputError, match="hreads"):
        visit().studies.start(Benchmark(targets="llama", workloads="8x4", threads=[1]))
    with pytest.raises(InputError, match="not do that for visitors"):
        visit().studies.start(AdviceRequest(models="llama"))
    script.reply = f"See {llama} and /etc/fstab."
    *_, finished = visit().stream(Request(target="llama", prompt="Hi"))
    assert (finished.run.target, finished.run.text) == (HIGH, script.reply)


@pytest.mark.parametrize(("model", "name"), [(Settings, "seed"), (Message, "content")])
def test_a_setting_or_a_messages_field_is_closed_until_it_is_listed(visit, monkeypatch, model, name):
    monkeypatch.setitem(OPEN_FIELDS, model, OPEN_FIELDS[model] - {name})
    with pytest.raises(InputError, match=f"cannot set {name}"):
        visit().stream(Request(target=HIGH, messages=[Message(role="user", content="Hi")], settings={"seed": 1}))
    with pytest.raises(InputError, match=f"Prompt 1: .*cannot set {name}"):
        visit().studies.start(
            Batch(target=HIGH, prompts=[{"messages": [{"role": "user", "content": "Hi"}], "seed": 1}])
        )


LONG = "x" * 600
DEEP = {"type": "array", "items": {"type": "array", "items": {"type": "array", "items": {}}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"name": "look", "description": LONG}]}, "The prompt has"),
        ({"tools": [{"name": "look", "parameters": DEEP}]}, "nested 4 deep"),
        ({"template_arguments": {"note": LONG}}, "The prompt has"),
        ({"template_arguments": {"notes": [1]}}, "a text, a number"),
        ({"prompt": "", "raw": True, "prompt_ids": [5] * 150}, "The prompt has"),
        ({"prompt": "x" * 400, "score_prompt": "only", "logprobs": 20}, "Scoring this prompt"),
        ({"prompt": None, "messages": [{"role": "assistant", "content": "", "reasoning": LONG}]}, "The prompt has"),
    ],
)
def test_all_that_a_model_reads_counts_towards_the_limits(engine, served, fields, words):
    request = Request(**{"target": HIGH, "prompt": "Hi"} | fields)
    with pytest.raises(InputError, match=words):
        VisitorPolicy(engine, served, Limits(prompt_characters=500, schema_depth=3, bench_tokens=2000)).request(request)
    if "a text" not in words:
        assert VisitorPolicy(engine, served, Limits()).request(request).settings.max_tokens == 512


def test_the_reference_is_never_of_a_lower_precision(engine, served):
    policy = VisitorPolicy(engine, served, Limits())
    assert policy.study(QualityRequest(target=LOW)).reference.endswith("@cpu/fp32")
    with pytest.raises(InputError, match="no higher precision"):
        policy.study(QualityRequest(target=HIGH))
    assert policy.study(QualityRequest(target=HIGH, reference=LOW)).reference.endswith("@cpu/bf16")


ROWS = {
    "Line 1: A reply can have 64 tokens": [{"prompt": "Hi", "max_tokens": 65}],
    "Line 2: The prompt has": [{"prompt": "Hi"}, {"prompt": "Hi", "system": "x" * 600}],
    "Line 1: The prompt has": [{"turns": ["Hi", "x" * 300, "x" * 300]}],
    "at most 4 replies": [{"turns": list("abcde")}],
    "would read and write about": [{"turns": list("abc"), "max_tokens": 64}],
    "Unpacked": [{"prompt": "Hi", "notes": "x" * 9000}],
}


@pytest.mark.parametrize("words", ROWS)
def test_a_rows_own_settings_and_turns_count(visit, words):
    Path("rows.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS[words])).encode()))
    visitor = visit(reply_tokens=64, prompt_characters=500, batch_replies=4, bench_tokens=300, upload_bytes=1000)
    for request in (Batch(target=LOW, file="rows.jsonl.gz"), QualityRequest(target=LOW, file="rows.jsonl.gz")):
        with pytest.raises(InputError, match=words):
            visitor.studies.start(request)


CASES = [{"text": f"Ticket {number}", "label": "ab"[number % 2]} for number in range(4)]
EVALUATIONS = {
    "no check of your own": {"check": " Regex"},
    "no regular expression": {"cases": [{"text": "a", "__expected": "a"}, {"text": "b", "label": "not-regex: b+"}]},
    "only name columns": {"prompts": "{{text * 9}}"},
    "cannot set baseline, users": {"users": 2, "baseline": "earlier.json"},
    "can have 6 replies": {"targets": [HIGH, LOW]},
    "Case 2: A reply can have": {"cases": [CASES[0], CASES[1] | {"max_tokens": 65}]},
    "Case 1: The prompt has": {"check": "choice", "choices": ["a", "b" * 500]},
    "would read and write": {"settings": {"max_tokens": 64}},
    "does not offer": {"targets": "smollm2-135m"},
}


@pytest.mark.parametrize("words", EVALUATIONS)
def test_an_evaluation_is_held_to_the_limits(visit, words):
    visitor = visit(reply_tokens=64, prompt_characters=500, evaluation_replies=6, bench_tokens=200)
    with pytest.raises(InputError, match=words):
        visitor.studies.start(
            EvalRequest(**{"targets": HIGH, "cases": CASES, "prompts": "{{text}}"} | EVALUATIONS[words])
        )


def test_the_default_limits_allow_the_built_in_tasks_on_two_targets_and_a_ranking(engine, served):
    policy = VisitorPolicy(engine, served, Limits())
    assert policy.study(EvalRequest(targets=[HIGH, LOW])).settings.max_tokens == 32
    assert (
        policy.study(EvalRequest(targets=HIGH, cases=CASES, prompts="{{text}}", check="choice")).settings == Settings()
    )


@pytest.mark.slow
def test_a_visitors_studies_are_their_own_and_show_no_folder(engine, visit, script, llama):
    script.reply, prompt = "See /etc/fstab.", "What is in https://example.com/a and /etc/fstab?"
    columns = [Request(target=target, prompt=prompt, settings=Settings(max_tokens=40)) for target in (HIGH, LOW)]
    requests = [
        ComparisonRequest(requests=columns, mark_partings=False),
        Batch(target=HIGH, prompts=[prompt], output="out.jsonl"),
        Benchmark(targets=HIGH, workloads="8x4", repeats=1),
        QualityRequest(target=LOW, prompts=[prompt], max_tokens=4),
        EvalRequest(targets=[HIGH, LOW], cases=[{"text": prompt, "label": script.reply}], prompts="/a {{text}}"),
    ]
    for request in requests:
        visit().studies.start(request, keep_files=True).result()
    statuses = visit().studies.list()
    assert len(statuses) == 5
    assert visit("bob").studies.list() == engine.studies.list() == []
    assert {run.owner for run in engine.history.list()} == {"ann"}
    shown = {status.kind: visit().studies.open(status.id) for status in statuses}
    for study in shown.values():
        assert str(llama.parent) not in repr((study.status, study.request, study.latest, list(study.items.each())))
    assert shown["batch"].latest.output == Path("out.jsonl")
    record = json.loads(visit().studies.kept_file(shown["batch"].id, "output").read_text())
    assert (record["target"], record["context"], record["text"]) == (HIGH, prompt, script.reply)
    assert str(llama.parent) not in repr(record), "a batch's download names the model's folder"
    (turn,), (row,) = shown["compare"].latest.turns, shown["batch"].items.each()
    assert turn.prompt == row.content["context"] == shown["compare"].status.title == prompt
    assert turn.replies[0].text == row.content["text"] == script.reply
    assert [(row.target, row.variant, row.passed) for row in shown["evaluate"].latest.rows] == [
        (target, "/a {{text}}", 1) for target in (HIGH, LOW)
    ]


def test_a_resume_meets_todays_limits_and_takes_a_place_in_the_queue(visit, script):
    reached, go_on = script.pause_at(1)
    ann = visit(requests_at_once=1)
    batch = Batch(target=HIGH, prompts=["a", "/usr/bin"], batch_size=1, output="out.jsonl", settings=SHORT)
    study = ann.studies.start(batch, keep_files=True)
    assert reached.wait(60)
    with pytest.raises(Busy):
        ann.stream(Request(target=HIGH, prompt="Hi"))
    study.cancel(), go_on.set()
    assert study.result().cancelled
    with pytest.raises(InputError, match="A reply can have 4 tokens"):
        visit(reply_tokens=4).studies.resume(study.id)
    (resumed := ann.studies.resume(study.id)).result()
    assert [item.content["context"] for item in resumed.items.each()] == ["a", "/usr/bin"]


def test_a_resumed_comparison_is_asked_in_the_visitors_own_words(visit, script):
    reached, go_on = script.pause_at(1)
    asked = Request(target=HIGH, system="See /etc", messages=[Message(role="user", content="Is /usr/bin a folder?")])
    study = visit().studies.start(ComparisonRequest(requests=[asked, asked], mark_partings=False))
    assert reached.wait(60)
    study.cancel(), go_on.set(), study.result()
    runs = visit().studies.resume(study.id).result().turns[0].runs.values()
    assert ["See /etc" in run.prompt and "Is /usr/bin a" in run.prompt for run in runs] == [True, True]


def test_a_blind_round_is_voted_on_after_a_restart_by_its_owner_alone(engine, served, visit):
    columns = [Request(target=target, prompt="Hi", settings=SHORT) for target in (HIGH, LOW)]
    study = visit().studies.start(ComparisonRequest(requests=columns, blind=True, mark_partings=False))
    assert study.result().turns[0].runs == {} and engine.history.count() == 0
    with Engine() as later:
        ann, bob = (
            Visitor(later, VisitorPolicy(later, served, Limits()), Caller(name, name)) for name in ("ann", "bob")
        )
        with pytest.raises(InputError, match="no such result"):
            bob.vote(study.id, 0)
        assert {run.target for run in ann.vote(study.id, 0).latest.turns[0].runs.values()} == {HIGH, LOW}
        assert (ann.history.count(), bob.history.count(), len(later.votes.list())) == (2, 0, 1)


def test_the_server_keeps_a_bounded_number_of_visitors_studies(visit):
    for owner in ("ann", "bob", "cy"):
        visit(owner, kept_studies=2).studies.start(Batch(target=HIGH, prompts="a", settings=SHORT)).result()
    assert [len(visit(owner).studies.list()) for owner in ("ann", "bob", "cy")] == [0, 1, 1]


def test_one_client_pushes_out_only_its_own_studies(engine, served):
    policy = VisitorPolicy(engine, served, Limits(kept_studies=3, kept_studies_each=2))
    callers = [Caller("ann", "home"), *(Caller(f"cookie {number}", "flood") for number in range(4))]
    visitors = [Visitor(engine, policy, caller) for caller in callers]
    for visitor in visitors:
        visitor.studies.start(Batch(target=HIGH, prompts="a", settings=SHORT)).result()
    assert [len(visitor.studies.list()) for visitor in visitors] == [1, 0, 0, 1, 1]


def test_visitors_oldest_runs_and_chats_go_and_the_operators_stay(engine, visit):
    own, _, newer, newest = store(engine.history, [make_run(n, owner="bob" if n else None) for n in range(4)])
    chats = [front.conversations.save(Conversation()).id for front in (engine, visit(), visit())]
    *_, finished = visit(kept_runs=2, kept_chats=1).stream(Request(target=HIGH, prompt="Hi"))
    assert set(engine.history.ids()) == {own.id, newer.id, newest.id, finished.run.id}
    assert {title.id for title in engine.conversations.list()} == {chats[0], chats[2]}


def test_the_historys_plots_are_rationed(visit):
    visitor = visit(history_views_per_minute=2)
    visitor.shared_history.overview(["target"]), visitor.history.timeline(["target"])
    with pytest.raises(Busy, match="2 views of the history"):
        visitor.shared_history.timeline(["target"])


def test_token_counts_are_rationed_apart_from_replies(visit):
    visitor, request = visit(requests_per_minute=1), Request(target=HIGH, prompt="Hi")
    with pytest.raises(Busy, match="20 token counts"):
        for _ in range(100):
            visitor.count_tokens(request)
    assert list(visitor.stream(request))[-1].run.text == "Hello world."


def test_an_attached_file_unpacks_within_the_limit_and_takes_a_place_while_it_is_read():
    limits, padded = Limits(upload_bytes=1000, requests_at_once=1), word(paragraph("Hi") + "<w:p/>" * 2000)
    assert Attachment.read("a.docx", padded).text == "Hi"
    admission = Admission(limits)
    with pytest.raises(InputError, match="unpacks to more"), admission.admitted("ann"):
        Attachment.read("a.docx", padded, limits.for_a_file)
    with admission.admitted("ann"), pytest.raises(Busy, match="1 under way"), admission.admitted("ann"):
        pass


@pytest.fixture
def task_visitor(engine, script, llama, monkeypatch):
    """A visitor to a server whose one task has a prompt of two columns, and no limit of its own on a reply."""
    no_memory_child(monkeypatch)
    save_method(engine, "pair", model=f"{llama}@cpu", prompt="{{first}} or {{second}}?")
    served = ServedTargets(engine, [Target("task:pair")], public=True)
    limits = Limits(reply_tokens=4, prompt_characters=100)
    yield Visitor(engine, VisitorPolicy(engine, served, limits), Caller("ann", "home"))
    served.close()


def test_a_tasks_replies_keep_to_the_limit_when_repeated_or_evaluated(engine, task_visitor):
    *_, finished = task_visitor.stream(Request(target="task:pair", prompt="a or b?"))
    list(task_visitor.repeat(finished.run))
    cases = [{"first": label, "second": "c", "label": label} for label in "ab"]
    task_visitor.studies.start(EvalRequest(targets="task:pair", cases=cases)).result()
    lengths = {(run.kind, run.completion_tokens) for run in engine.history.list() if run.kind != "warm-up"}
    assert lengths == {("generate", 4), ("repeat", 4), ("evaluate", 4)}
    with pytest.raises(InputError, match="ranks none"):
        task_visitor.studies.start(EvalRequest(targets="task:pair", cases=cases, check="choice"))


def test_the_columns_that_fill_a_tasks_prompt_count_towards_the_limit(task_visitor):
    Path("rows.csv").write_text(f"text,first,second,label\nHi,a,{LONG},a\n")
    for request in (Batch(target="task:pair", file="rows.csv"), EvalRequest(targets="task:pair", file="rows.csv")):
        with pytest.raises(InputError, match="The prompt has 606 characters"):
            task_visitor.studies.start(request)


def test_pictures_are_limited_and_name_no_file_of_the_servers(visit, tmp_path):
    (tmp_path / "theirs.png").write_bytes(picture := square())
    for limit, message in (("pictures", "2 pictures"), ("picture_bytes", "bytes"), ("picture_pixels", "pixels")):
        with pytest.raises(InputError, match=message):
            visit(**{limit: 1}).stream(Request(target=HIGH, prompt="Hi", images=[picture] * 2))
    for cell in ("theirs.png", {"path": str(tmp_path / "theirs.png")}):
        with pytest.raises(InputError, match="cannot be a file's name"):
            visit().studies.start(EvalRequest(targets=HIGH, cases=[{"prompt": "Hi", "image": cell}]))
