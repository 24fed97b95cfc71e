import io
import json

import pytest

from tests.support.runs import make_run, sitting, store
from tokenpace.ui.cli.main import main


@pytest.fixture
def call(capsys, monkeypatch):
    def call(line, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as exit:
            main(["history", *line.split()])
        return (exit.value.code, *capsys.readouterr())

    return call


def test_runs_travel_by_file_and_by_pipe(call, engine):
    runs = store(engine.history, [make_run(1, kind="bench", workload="\x1b[2J"), make_run(0)])
    listed, exported = call("list --json")[1], call("export --kind bench")[1]
    table = call("list --library torch=2.14 --kind bench")
    assert "\\x1b[2J" in table[1] and runs[0].id[:8] in table[1] and "1 of 1 matching run; 2 in all" in table[2]
    assert json.loads(call("export out.jsonl --json")[1]) == {"exported": 2}
    assert (call("export out.jsonl")[0], call("export out.jsonl --force")[0]) == (2, 0)
    call("delete --all --yes")
    assert json.loads(call("import - --json", exported)[1]) == {"added": 1, "duplicates": 0}
    assert "1 new run; skipped 3 duplicates" in call("import - out.jsonl", listed)[2]
    assert engine.history.list() == runs
    assert call("import missing.jsonl")[0] == 2


def test_deleting_asks_first(call, engine):
    runs = store(engine.history, [make_run(id="aa1"), make_run(id="aa2"), make_run(1, kind="bench")])
    for line, stdin, status in [
        ("delete --yes", "", 2),
        ("delete --kind= --yes", "", 2),
        ("delete aa --yes", "", 2),
        ("delete --kind chat", "", 2),
        ("delete --kind chat", "\n", 1),
    ]:
        assert (call(line, stdin)[0], engine.history.count()) == (status, 3), line
    assert json.loads(call("delete aa1 --yes --json")[1]) == {"deleted": 1}
    assert "Delete 1 run for good?" in call("delete --kind chat", "y\n")[2]
    assert engine.history.list() == runs[2:]


def test_the_summary_points_out_a_change(call, engine):
    store(engine.history, sitting(0, 20) + sitting(1, 10, versions={"tokenpace": "0.1", "torch": "3"}))
    out = call("summary --by version")[1]
    assert "from 20.0 tokens/s to 10.0 tokens/s (-50%" in out and "Changed: torch 2.14.1 → 3." in out
    found = json.loads(call("summary --by version --json")[1])
    assert {g["version"]: g["decode_tps"]["median"] for g in found["groups"]} == {"torch 3": 10, "torch 2.14.1": 20}
    assert [change["slower"] for change in found["changes"]] == [True]


def test_the_summary_keeps_a_batch_apart_and_the_list_is_searched(call, engine):
    row = {"kind": "batch", "contended": True, "batch_size": 4, "decode_tps": 3.0, "completion_tokens": 6, "total_s": 2}
    store(engine.history, [make_run(1, prompt="Rain in Köln?"), *(make_run(**row) for _ in range(4))])
    found = json.loads(call("summary --json")[1])
    assert [(group["condition"], group["decode_tps"]["median"]) for group in found["groups"]] == [("warm", 10)]
    assert [(each["replies"], each["tokens_per_second"]) for each in found["batches"]] == [(4, 12)]
    assert "leave out 4 runs" in call("summary")[2]
    assert len(json.loads(call("summary --shared --json")[1])["groups"]) == 2
    assert [run["prompt"] for run in json.loads(call("list --search KÖLN --json")[1])] == ["Rain in Köln?"]
