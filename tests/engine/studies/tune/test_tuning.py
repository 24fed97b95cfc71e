"""Tuning from cases to a saved task, on small sets and tiny models."""

import json
import random
import shutil

import numpy as np
import pytest

from tests.support import wait_until
from tests.support.tasks import TOPICS, labelled
from tokenpace import EvalRequest, InputError, Request, Settings, TuneRequest
from tokenpace.engine.core.stream import Job
from tokenpace.engine.measures import memory
from tokenpace.engine.studies.tune.budget import TimeBudget
from tokenpace.engine.studies.tune.classifiers import encoders_for
from tokenpace.engine.studies.tune.conclusion import without_selection_bias
from tokenpace.engine.tasks.encoders import DEFAULT_ENCODER, MULTILINGUAL_ENCODER


@pytest.fixture(autouse=True)
def no_measuring_child(request, monkeypatch):
    if "encoder" not in request.fixturenames:
        monkeypatch.setattr(memory, "run_child", lambda *arguments: 10**8)


def tune(engine, cases, **fields):
    return engine.tune(TuneRequest(**{"name": "sorter", "cases": cases, "methods": ["words"]} | fields))


def ask(engine, text, name="sorter"):
    return engine.generate(Request(target=f"task:{name}", prompt=text))


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow
def test_labels_are_cross_validated_and_the_best_method_is_saved(engine):
    report = tune(engine, labelled())
    assert (report.recommended, report.exit_status, report.conclusion.outcome) == ("task:sorter", 0, "use")
    assert (report.rows[0].method, report.rows[0].total) == ("words", 60)
    assert "needs no language model" in report.reason
    assert report.coverage[-1].accuracy == report.accuracy > 0.9
    assert ask(engine, "a cherry").text == "fruit"
    assert engine.studies.open(report.id).result().plan == report.plan, "the stored result lost its plan"


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 3])
def test_shuffled_labels_score_at_chance_and_nothing_is_recommended(engine, copies):
    rows = labelled(90)
    labels = random.Random(1).sample([row["label"] for row in rows], len(rows))
    shuffled = [
        {"text": row["text"] + "!" * copy, "label": label}
        for row, label in zip(rows, labels, strict=True)
        for copy in range(copies)  # a method that saw a case's duplicate would get it right
    ]
    report = tune(engine, shuffled)
    assert report.accuracy == pytest.approx(1 / 3, abs=0.12)
    assert (report.recommended, report.conclusion.outcome, report.exit_status) == (None, "reject", 3)
    assert engine.tasks.list() == []


def test_the_best_of_many_equal_methods_is_not_credited_with_its_luck():
    draws = [(np.random.default_rng(seed).random((12, 40)) < 0.5).astype(np.int8) for seed in range(30)]
    assert np.mean([each.mean(axis=1).max() for each in draws]) > 0.6
    assert np.mean([without_selection_bias(list(each)) for each in draws]) == pytest.approx(0.5, abs=0.035)


@pytest.mark.slow
def test_with_a_test_file_the_task_gives_the_very_replies_that_were_scored(engine, tmp_path):
    tested = labelled(30, seed=5)
    report = tune(engine, labelled() + tested[:2], test=write(tmp_path / "test.jsonl", tested))
    assert "duplicates of 2 cases" in report.scoring
    for row, case in zip(tested, report.rows[0].cases, strict=True):
        run = ask(engine, row["text"])
        assert (run.text, run.confidence) == (case.reply, case.confidence)


def test_copies_in_a_test_file_count_once(engine, tmp_path):
    report = tune(engine, labelled(), test=write(tmp_path / "test.jsonl", labelled(3, seed=5) * 20))
    assert (report.rows[0].total, report.task) == (3, None)


@pytest.mark.slow
def test_a_task_keeps_its_prompt_when_another_prompt_names_another_column(engine):
    cases = [{"body": row["text"], "subject": "hello", "label": row["label"]} for row in labelled()]
    tune(engine, cases, prompts=["Sort: {{body}}", "Sort: {{subject}}"])
    assert engine.tasks.get("sorter").method.prompt == "Sort: {{body}}"


@pytest.mark.slow
def test_an_evaluation_leaves_out_the_cases_that_a_task_learnt_from(engine):
    tune(engine, labelled())
    report = engine.evaluate(EvalRequest(targets="task:sorter", cases=labelled(6) + labelled(30, seed=5)))
    assert (report.rows[0].total, report.recommended) == (30, "task:sorter")
    with pytest.raises(InputError, match="learnt from every one"):
        engine.evaluate(EvalRequest(targets="task:sorter", cases=labelled()))


@pytest.mark.slow
def test_a_column_of_categories_is_taken_for_the_labels(engine):
    assert tune(engine, [{"text": row["text"], "category": row["label"]} for row in labelled()]).task == "task:sorter"


@pytest.mark.slow
def test_labels_that_look_wrong_are_listed(engine):
    wrong = [{"text": "apple pear plum mango", "label": "tool"}, {**labelled(1)[0], "label": "animal"}]
    suspects = tune(engine, labelled(120) + wrong).suspects
    assert {(each.id, each.suggested) for each in suspects} == {(121, "fruit"), (122, "fruit")}


@pytest.mark.parametrize(
    ("cases", "fields", "message"),
    [
        (labelled(6), {}, "at least 10 different cases"),
        ([{"text": row["text"], "team": row["label"]} for row in labelled()], {}, "No column holds"),
        (labelled(3) * 9, {}, "has 3"),
        ([*labelled(), {"text": "a rock", "label": "mineral"}], {}, "'mineral' has only one"),
        ([{"text": f"case {n}", "label": "same"} for n in range(20)], {}, "same answer"),
        (labelled(), {"settings": Settings(temperature=0.7)}, "same answer every time"),
        (labelled(), {"name": "../up"}, "letters, digits"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_any_work(engine, cases, fields, message):
    with pytest.raises(InputError, match=message):
        tune(engine, cases, **fields)
    assert engine.studies.list() == []


@pytest.mark.slow
def test_a_name_in_use_is_refused_and_a_failed_tuning_keeps_the_old_task(engine):
    tune(engine, labelled())
    with pytest.raises(InputError, match="already"):
        tune(engine, labelled())
    digest = engine.tasks.get("sorter").digest
    assert tune(engine, labelled(seed=3), overwrite=True, max_memory="1MB").task is None
    assert engine.tasks.get("sorter").digest == digest


@pytest.mark.slow
def test_a_hopeless_model_is_dropped_early_and_the_result_is_complete(engine, llama):
    report = tune(engine, labelled(), targets=[f"{llama}@cpu"], methods=["words", "prompt", "examples", "nearest"])
    assert [row.method for row in report.rows] == ["words", "prompt", "examples", "nearest"]
    assert [(row.done, bool(row.dropped)) for row in report.rows[1:]] == [(8, True)] * 3
    assert [step.state for step in report.plan] == ["done", "dropped", "dropped", "dropped"]
    assert (report.complete, report.leader) == (True, 0)
    assert report.rows[2].cached_tokens > report.rows[2].prompt_tokens / 2, "the fixed examples were read again"


@pytest.mark.slow
def test_unsure_inputs_go_to_a_larger_model_and_the_pair_is_scored(engine, llama, script):
    script.reply = '"tool"'
    vague = [{"text": f"item {number}", "label": list(TOPICS)[number % 3]} for number in range(12)]
    report = tune(engine, labelled() + vague, pass_to=f"{llama}@cpu", abstain_below=0.7)
    alone, pair = report.rows
    assert report.leader == 1
    for first, second in zip(alone.cases, pair.cases, strict=True):
        assert second.reply == (first.reply if first.confidence >= 0.7 else "tool")
    assert "passes the other" in report.reason
    assert "passed_on" in [notice.code for notice in ask(engine, "item").warnings]


@pytest.mark.slow
def test_an_evaluation_adds_rows_with_examples_and_saves_its_choice(engine, llama, script, tmp_path):
    step = script.step

    def copy_the_last_example(feeds):
        if not feeds[0].start or len(feeds[0].ids) > 1:
            prompt = script._tokenizer.decode(feeds[0].ids)
            script.reply = prompt.split("assistant: ")[-1].partition("\n")[0] if "assistant: " in prompt else "no"
        return step(feeds)

    script.step, tested = copy_the_last_example, labelled(30, seed=5)
    fields = {
        "examples": write(tmp_path / "train.jsonl", labelled()),
        "shots": 2,
        "save": "sorter",
        "prefix_cache": False,
    }
    report = engine.evaluate(EvalRequest(targets=f"{llama}@cpu", cases=tested, prompts="Sort: {{text}}", **fields))
    assert [row.method for row in report.rows] == ["prompt", "examples", "nearest"]
    assert (report.leader, report.task) == (2, "task:sorter")
    method = engine.tasks.get("sorter").method
    assert method.request("a plum").messages[-1].content == "Sort: a plum"
    again = engine.evaluate(EvalRequest(targets="task:sorter", cases=tested, prefix_cache=False))
    assert [case.reply for case in again.rows[0].cases] == [case.reply for case in report.rows[2].cases]


def test_the_time_budget_ends_a_step_and_leaves_out_downloads():
    now, reached = [0.0], []
    budget = TimeBudget(Job(), 10, lambda: now[0])
    with budget.until(10):
        for stage, seconds in [("load", 6), ("download", 100), ("load", 3), ("evaluate", 2), ("evaluate", 1)]:
            budget.job.report(stage, "Working")
            now[0] += seconds
            budget.job.check_cancelled()
            reached.append(budget.spent_s)
    assert reached == [6, 6, 9]


def test_the_encoder_suits_the_language():
    english, german = ["where is the parcel that I ordered"], ["wo ist mein Paket geblieben heute"]
    assert encoders_for(english) == [DEFAULT_ENCODER]
    assert encoders_for(german) == encoders_for(["包裹在哪里"]) == [MULTILINGUAL_ENCODER]
    assert encoders_for(english + german) == [DEFAULT_ENCODER, MULTILINGUAL_ENCODER]


@pytest.mark.slow
def test_an_encoder_is_a_row_with_its_own_memory(shared_engine, encoder):
    report = tune(shared_engine, labelled(), name="encoded", targets=[str(encoder)], methods=["encoder"])
    assert 50e6 < report.rows[0].process_memory_bytes < 500e6, "serving it must not import torch"
    assert ask(shared_engine, "plum pear", "encoded").text == "fruit"
    shared_engine.tasks.delete("encoded")


@pytest.mark.slow
def test_an_adapter_is_trained_after_a_cancel_and_its_task_gives_the_scored_replies(engine, llama):
    cases = [{"text": row["text"], "expected": {"kind": row["label"]}} for row in labelled(45)]
    request = TuneRequest(name="kinds", cases=cases, targets=[f"{llama}@cpu"], methods=["lora"], min_accuracy=0)
    study = engine.studies.start(request)
    wait_until(lambda: study.latest and study.latest.loss)
    study.cancel()
    assert not study.result().complete
    study = engine.studies.resume(study.id)
    report = study.result().with_cases(study.items)
    (row,) = report.rows
    assert (row.method, row.total) == ("lora", 15)
    assert report.loss[-1][1] < report.loss[0][1]
    for case in row.cases[:3]:
        assert json.loads(case.reply)["kind"] in TOPICS
        assert engine.generate(Request(target=row.task, prompt=case.prompt)).text == case.reply


@pytest.mark.slow
def test_with_a_test_file_an_adapter_learns_every_case_and_goes_with_its_study(engine, llama, tmp_path):
    def records(rows):
        return [{"text": row["text"], "expected": {"kind": row["label"]}} for row in rows]

    test = write(tmp_path / "test.jsonl", records(labelled(3, seed=5)))
    report = tune(engine, records(labelled(21)), test=test, targets=[f"{llama}@cpu"], methods=["lora"])
    draft = engine.tasks.get(report.rows[0].task.removesuffix("@auto"))
    assert (len(draft.method.seen), report.rows[0].total, report.task) == (21, 3, None)
    (adapter,) = engine.home.glob("adapters/*-lora-*")
    assert engine.generate(Request(target=f"{adapter}@cpu", prompt="a plum", settings={"max_tokens": 1})).token_ids
    engine.tasks.save("kept", draft.manifest, draft)
    shutil.copytree(draft.folder, spare := tmp_path / "spare")
    engine.studies.delete(report.id)
    assert adapter.is_dir(), "a saved task's adapter was deleted with the study that trained it"
    engine.tasks.delete("kept")

    # The same adapter, as a study leaves it when no task is saved.
    other = tune(engine, labelled(), test=write(test, labelled(3, seed=5)))
    shutil.copytree(spare, folder := engine.home / "studies" / other.id / "lora-2")
    engine.generate(Request(target=f"task:{folder}", prompt="a plum"))
    assert adapter.is_dir()
    engine.studies.delete(other.id)
    assert (adapter.exists(), engine.models.stored(f"{adapter}@auto")) == (False, [])
