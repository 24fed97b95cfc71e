import csv
import itertools
import json

import pytest

from tests.support import tiny
from tests.support.timing import no_memory_child
from tokenpace import Batch, EvalRequest, InputError, Request, Settings

PROMPTS = ["Hello", '=1+1 "a"\r\nb', "Once upon a time there was", "今天\u2028", "a"]
SAMPLED = Settings(temperature=1, max_tokens=6)


@pytest.fixture
def batch(llama):
    return lambda **fields: Batch(**{"target": f"{llama}@cpu", "prompts": PROMPTS, "settings": SAMPLED, **fields})


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file)) if path.suffix == ".csv" else [json.loads(line) for line in file]


@pytest.mark.slow
def test_records(engine, batch, tmp_path):
    prompts = ["Hello", "#" * 2000, "", "#" * 600, {"messages": [{"role": "user", "content": "Hi"}]}, "\udc80"]
    result = engine.batch(
        batch(prompts=prompts, output=tmp_path / "o.jsonl", raw=True, settings=Settings(ignore_eos=True, max_tokens=64))
    )
    plain, too_long, empty, half, chat, broken = found = rows(result.output)
    assert [row["index"] for row in found] == list(range(6))
    assert (plain["context"], plain["prompt"], plain["length"], plain["finished"]) == ("Hello", "<s>Hello", 64, False)
    assert (plain["message"], plain["duration_seconds"], len(plain["token_ids"])) == (None, plain["total_s"], 64)
    assert chat["prompt"] == "<s>user: Hi\nassistant:"
    for row, message in (
        (too_long, "2,001 tokens"),
        (empty, "empty"),
        (half, "half of the context"),
        (broken, "Unicode"),
    ):
        assert message in row["message"]
    assert (result.done, result.failed, result.completion_tokens) == (6, 3, 192)


def test_finished_means_ended_by_itself_or_a_stop(engine, batch, script):
    for settings, finished in (({}, True), ({"stop": "world"}, True), ({"max_tokens": 1}, False)):
        (record,) = engine.batch(batch(prompts="Hi", chat=True, settings=settings)).records
        assert (record.finished, record.run.prompt) == (finished, "<s>user: Hi\nassistant:")


@pytest.mark.slow
def test_an_items_seed_does_not_depend_on_the_batch(engine, batch, llama):
    results = [engine.batch(batch(batch_size=size, settings=SAMPLED.replace(seed=7))) for size in (1, 2, 5)]
    replies = [[record.run.token_ids for record in result.records] for result in results]
    assert replies[0] == replies[1] == replies[2]
    alone = Request(target=f"{llama}@cpu", prompt=PROMPTS[2], settings=SAMPLED.replace(seed=results[0].records[2].seed))
    assert engine.generate(alone).token_ids == replies[0][2]


@pytest.mark.slow
def test_no_input_gives_ten_different_samples(engine, batch):
    records = engine.batch(batch(prompts=None, settings=Settings(max_tokens=8, seed=1))).records
    others = engine.batch(batch(prompts=None, settings=Settings(max_tokens=8, seed=2))).records
    assert len({record.text for record in records + others}) == 20
    assert {(record.context, record.run.prompt_tokens) for record in records} == {("", 1)}


def test_a_prompt_that_nearly_fills_the_context_shortens_no_other_reply(engine, batch):
    result = engine.batch(
        batch(prompts=["#" * 1015, "a"], raw=True, settings=Settings(max_tokens=20, eos_token=tiny.BOS))
    )
    assert [(record.length, record.run.batch_size) for record in result.records] == [(8, 2), (20, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["o.jsonl", "o.csv"])
def test_resume_from_any_cut_loses_and_doubles_nothing(engine, batch, tmp_path, name):
    path, seeded = tmp_path / name, SAMPLED.replace(seed=3)
    total = engine.batch(batch(output=path, settings=seeded)).completion_tokens
    whole, expected = path.read_bytes(), [(row["index"], row["text"]) for row in rows(path)]
    line_ends = [i + 1 for i, byte in enumerate(whole) if byte == 10]
    for cut in {
        0,
        2,
        30,
        len(whole) // 2,
        *line_ends[::2],
        *(end - 1 for end in line_ends[1::2]),
        line_ends[0] - 1,
        len(whole),
    }:
        path.write_bytes(whole[:cut])
        # Once a record is there, the seed is read from it.
        result = engine.batch(
            batch(output=path, resume=True, batch_size=2, settings=SAMPLED if cut > len(whole) // 3 else seeded)
        )
        assert [(row["index"], row["text"]) for row in rows(path)] == expected
        assert (result.done, result.completion_tokens) == (5, total)


@pytest.mark.slow
def test_existing_output_is_never_harmed(engine, batch, tmp_path):
    path = tmp_path / "o.jsonl"
    engine.batch(batch(output=path, prompts=PROMPTS[:2]))
    before = path.read_bytes()
    for fields, message in [
        ({}, "exists"),
        ({"resume": True, "prompts": ["Other"]}, "input has changed"),
        ({"resume": True, "prompts": PROMPTS[:1]}, "input has changed"),
        ({"resume": True, "system": "Be kind."}, "another model, seed or settings"),
        ({"overwrite": True, "target": "./nowhere"}, "no folder"),
        ({"overwrite": True, "prompts": None, "file": path, "format": "text"}, "is the input"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.batch(batch(output=path, **fields))
        assert path.read_bytes() == before
    assert engine.batch(batch(output=path, overwrite=True, prompts="Hi")).done == len(rows(path)) == 1
    path.write_text("my notes")
    with pytest.raises(InputError, match="not as Tokenpace wrote it"):
        engine.batch(batch(output=path, resume=True))
    assert path.read_text() == "my notes"


def test_an_output_that_answered_a_row_of_totals_is_resumed(engine, batch, tmp_path):
    file, output = tmp_path / "a.csv", tmp_path / "o.jsonl"
    file.write_text("id,prompt,price\n1,Hi,2\n2,,3\n3,Ho,4\nTotal,,9\n")
    assert engine.batch(batch(prompts=["Hi", "", "Ho", ""], output=output)).failed == 2
    result = engine.batch(batch(prompts=None, file=file, output=output, resume=True))
    assert (result.total, result.done, result.resumed, result.failed) == (3, 3, 2, 1)
    assert [row["index"] for row in rows(output)] == [0, 1, 2, 3]


def test_results_are_written_as_they_finish_and_one_batch_owns_the_file(engine, batch, script, tmp_path):
    path, prompts = tmp_path / "o.jsonl", itertools.count()
    reached, go_on = script.pause_at(0)
    pause, script.before_step = script.before_step, lambda at: at == 0 and next(prompts) == 1 and pause(0)
    study = engine.studies.start(batch(output=path, batch_size=2))
    assert reached.wait(60)
    assert len(rows(path)) == study.latest.done == 2
    with pytest.raises(InputError, match="Another batch"):
        engine.batch(batch(output=path, resume=True))
    study.cancel()
    go_on.set()
    assert (study.result().cancelled, study.result().done, study.result().exit_status) == (True, 2, 1)


def test_failed_rows_fail_the_batch_and_a_resume_asks_only_those_again(engine, batch, script, tmp_path):
    def fail_the_second(position):
        if position == 0 and next(prompts) == 1:
            raise RuntimeError("Once only")

    prompts, script.before_step = itertools.count(), fail_the_second
    fields = {"output": tmp_path / "o.jsonl", "batch_size": 1, "prompts": ["a", "b", "c"], "settings": {}}
    first = engine.batch(batch(**fields))
    assert (first.done, first.failed, first.exit_status) == (3, 1, 1)
    again = engine.batch(batch(**fields, resume=True))
    assert (again.done, again.resumed, again.failed, again.exit_status) == (3, 2, 0, 0)
    assert [(row["context"], row["text"]) for row in rows(again.output)] == [(p, script.reply) for p in "abc"]
    assert 3 * again.timed_tokens == again.completion_tokens, "the time covers only the row that was asked again"


def test_a_batch_sends_what_an_evaluation_sent(engine, batch, script, llama, monkeypatch):
    no_memory_child(monkeypatch)
    cases, wording = [{"Ticket text": "Late again", "label": "delivery"}], "Label this: {{Ticket text}}"
    (case,) = engine.evaluate(EvalRequest(targets=f"{llama}@cpu", cases=cases, prompts=wording)).rows[0].cases
    (record,) = engine.batch(batch(prompts=cases, prompt_template=wording, settings={})).records
    evaluated = engine.history.find([case.run])[case.run]
    assert record.run.prompt == evaluated.prompt == "<s>user: Label this: Late again\nassistant:"
    assert record.run.settings.replace(seed=0) == evaluated.settings.replace(seed=0)


def test_turns_are_asked_in_one_chat(engine, batch, script):
    rows = [{"question_id": 7, "turns": ["One", "Two", "Three"]}, "Alone"]
    result = engine.batch(batch(prompts=rows, settings={}))
    chat, alone = (record.to_dict() for record in result.records)
    said = "user: One\nassistant: Hello world.\nuser: Two\nassistant: Hello world.\nuser: Three"
    assert (chat["prompt"], chat["row_id"], alone["turns"]) == (f"<s>{said}\nassistant:", 7, None)
    assert [(turn["prompt"], turn["text"]) for turn in chat["turns"]] == [(t, script.reply) for t in rows[0]["turns"]]
    assert result.completion_tokens == 4 * alone["length"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["o.jsonl", "o.csv"])
def test_a_rows_own_settings_are_used_and_its_columns_are_written(engine, batch, tmp_path, name):
    own = {"id": "q7", "=note": "=1", "system": "Be kind.", "prompt": "Hi", "max_tokens": 2, "seed": 11, "answer": "Yo"}
    fields = {"prompts": [own, "B", "C"], "output": tmp_path / name}
    path = engine.batch(batch(**fields)).output
    first, _, third = rows(path)
    assert (int(first["length"]), int(first["seed"]), first["expected"]) == (2, 11, "Yo")
    if name == "o.jsonl":
        assert first["prompt"] == "<s>system: Be kind.\nuser: Hi\nassistant:"
        assert (first["row_id"], first["columns"]) == ("q7", own)
    else:
        assert (first["input_id"], first["'=note"], first["answer"]) == ("q7", "'=1", "Yo")
    path.write_bytes(path.read_bytes()[:-5])
    assert engine.batch(batch(**fields, resume=True)).resumed == 2
    assert [rows(path)[2][key] for key in ("text", "seed")] == [third["text"], third["seed"]]


@pytest.mark.slow
def test_the_chat_template_is_used_unless_raw_text_is_asked_for(engine, batch, script):
    def is_chat(**fields):
        return "user:" in engine.batch(batch(**{"prompts": "Hi", **fields})).records[0].run.prompt

    assert [is_chat(), is_chat(raw=True), is_chat(chat=False)] == [True, False, False]
    assert is_chat(prompts=[{"turns": ["Hi"]}], raw=True)


def test_what_the_rows_share_is_read_once(engine, batch):
    records = engine.batch(batch(prompts=["a", "b", "c"], chat=True, system="Be brief. " * 30, batch_size=1)).records
    assert [record.run.cached_tokens > 100 for record in records] == [False, True, True]
