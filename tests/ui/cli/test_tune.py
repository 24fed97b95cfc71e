"""From a file of cases to a saved task, and that task in the other commands."""

import csv
import json

import pytest

from tests.support.tasks import labelled, save_classifier
from tokenpace.engine.measures import memory


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture
def cases(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "run_child", lambda *arguments: 10**8)
    return write(tmp_path / "cases.csv", labelled())


@pytest.mark.slow
def test_a_tuned_task_answers_in_generate_batch_and_eval(call, cases, tmp_path):
    status, out, _ = call("tune", cases, "--name", "sorter", "--method", "words", "--json", "-o", "report.html")
    result = json.loads(out)
    assert (status, result["recommended"], result["rows"][0]["method"]) == (0, "task:sorter", "words")
    assert "Accuracy if it answers only when sure" in (tmp_path / "report.html").read_text()
    _, out, said = call("generate", "a plum", "-m", "task:sorter")
    assert (out, "% sure" in said) == ("fruit\n", True)
    new = write(tmp_path / "new.csv", labelled(30, seed=5))
    assert call("batch", new, "-m", "task:sorter", "-o", "sorted.jsonl")[0] == 0
    records = [json.loads(line) for line in (tmp_path / "sorted.jsonl").read_text().splitlines()]
    status, out, _ = call("eval", new, "-m", "task:sorter", "--json")
    scored = json.loads(out)["rows"][0]["cases"]
    assert [(r["text"], r["confidence"]) for r in records] == [(c["reply"], c["confidence"]) for c in scored]
    (tmp_path / "before.json").write_text(out)
    assert call("eval", new, "-m", "task:sorter", "--baseline", "before.json")[0] == status == 0


@pytest.mark.slow
def test_a_task_made_of_several_columns_finds_them_in_a_new_file(call, cases, tmp_path):
    def split(rows):
        return [{"subject": "hello", "body": row["text"], "label": row["label"]} for row in rows]

    train, new = write(tmp_path / "train.csv", split(labelled())), write(tmp_path / "new.csv", split(labelled(30, 5)))
    assert call("tune", train, "--name", "mail", "--method", "words", "-p", "{{subject}}: {{body}}")[0] == 0
    assert json.loads(call("eval", new, "-m", "task:mail", "--json")[1])["rows"][0]["accuracy"] > 0.9
    call("batch", new, "-m", "task:mail", "-o", "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["text"] == "fruit"


@pytest.mark.slow
def test_a_name_in_use_is_replaced_only_if_the_person_agrees(call, cases, engine, monkeypatch):
    digest, command = save_classifier(engine).digest, ("tune", cases, "--name", "sorter", "--method", "words")
    status, _, said = call(*command)
    assert (status, "--overwrite" in said, engine.tasks.get("sorter").digest) == (2, True, digest)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda question, **options: "Replace it?" in question)
    assert call(*command)[0] == 0
    assert engine.tasks.get("sorter").digest != digest


def test_tasks_are_listed_shown_moved_and_deleted(call, engine):
    save_classifier(engine)
    assert call("tasks", "export", "sorter", "copy")[0] == call("tasks", "import", "copy")[0] == 0
    assert [task["target"] for task in json.loads(call("tasks", "list", "--json")[1])] == ["task:copy", "task:sorter"]
    assert "labels: fruit, tool, animal" in call("tasks", "show", "task:copy")[1]
    assert call("tasks", "delete", "sorter")[0] == 0
    status, _, said = call("generate", "a plum", "-m", "task:sorter")
    assert (status, "There is no task 'sorter'" in said) == (2, True)


@pytest.mark.slow
def test_a_task_stands_beside_a_model_in_a_comparison(call, engine, llama):
    save_classifier(engine)
    status, out, _ = call("compare", "a plum", "-m", "task:sorter", "-m", f"{llama}@cpu", "--max-tokens", "3")
    assert (status, "fruit" in out) == (0, True)
