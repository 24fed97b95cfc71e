"""What the commands print and exit with, on a scripted endpoint that says whatever follows SAY."""

import ast
import json
from pathlib import Path

import openpyxl
import pytest

from tests.engine.serving.remote.mock import Mock, Status, saying
from tests.support import ROOT
from tokenpace import StorageError
from tokenpace.engine.history.database import Database

NASTY = "[/billing]\x1b[2J\x9b"


def echo(body):
    return saying(body["messages"][-1]["content"].partition("SAY ")[2])


@pytest.fixture
def mock():
    with Mock() as mock:
        mock.answers = [echo]
        yield mock


@pytest.fixture
def remote(call, mock):
    return lambda *arguments: call(*arguments, "-m", "m@box", "--endpoint", f"box={mock.url}")


def write_cases(pairs):
    """Each pair is what the model says and what is expected."""
    rows = (json.dumps({"text": f"{n} SAY {said}", "expected": right}) for n, (said, right) in enumerate(pairs))
    Path("cases.jsonl").write_text("\n".join(rows))
    return "cases.jsonl"


def test_only_output_py_prints():
    def prints(path):
        calls = (node.func for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Call))
        return any(ast.unparse(function) in ("print", "typer.echo", "click.echo", "Console") for function in calls)

    assert [path.name for path in (ROOT / "ui/cli").glob("*.py") if prints(path)] == ["output.py"]


def test_labels_and_escapes_stay_text_in_every_command(call, remote):
    cases = write_cases([(NASTY, NASTY), ("[bold]x", "[bold]x")] * 4)
    printed = [
        remote("eval", cases, "--check", "exact"),
        remote("generate", f"SAY {NASTY}"),
        remote("compare", f"SAY {NASTY}", "-m", "n@box"),
        remote("generate", f"SAY {NASTY}", "--json"),
        call("history", "list"),
    ]
    assert [place for place, (_, out, err) in enumerate(printed) if {"\x1b", "\x9b"} & set(out + err)] == []
    assert all("[/billing]\\x1b[2J\\x9b" in out for _, out, _ in printed[:3])
    assert json.loads(printed[3][1])["text"] == NASTY


def test_a_missed_limit_keeps_the_tables_that_explain_it_and_is_not_green(remote):
    cases = write_cases([("cat", "cat"), ("dog", "dog"), ("cat", "dog")] * 10)
    status, out, _ = remote("eval", cases, "--min-accuracy", "90%", "-o", "r.html", "-o", "r.md")
    assert status == 3
    for text in (out, Path("r.html").read_text("utf-8"), Path("r.md").read_text("utf-8")):
        assert "What m · box answered" in text
        assert "picks the right one of the 2 labels" in text, "the report says which check was used"
    assert 'class="tp-verdict" data-outcome="reject"' in Path("r.html").read_text("utf-8")


def test_an_error_starts_with_its_flag_and_says_it_once(remote):
    status, _, err = remote("eval", write_cases([("cat", "cat"), ("dog", "dog")]), "--shots", 2)
    assert (status, err.count("--shots"), "Error: --shots: " in err) == (2, 1, True), err


def test_each_field_has_its_precision_and_recall(remote):
    said = json.dumps({"city": "Oslo", "day": "Monday"})
    cases = write_cases([(said, {"city": "Oslo", "day": "Monday"}), (said, {"city": "Oslo", "day": None})])
    rows = [line.split() for line in remote("eval", cases)[1].splitlines()]
    assert ["city", "100%", "100%", "100%"] in rows
    assert ["day", "50%", "100%", "67%"] in rows


def test_an_evaluation_that_did_not_finish_exits_with_1_and_is_resumed(call, remote, mock):
    cases = write_cases([("cat", "cat"), ("dog", "dog")] * 8)
    mock.answers = [echo] * 4 + [Status(402, {"message": "Pay first."})]
    Path("r.html").write_text("last week's")
    status, out, err = remote("eval", cases, "--json", "-o", "r.html")
    assert (status, json.loads(out)["complete"]) == (1, False)
    assert (Path("r.html").read_text(), Path("r.incomplete.html").exists()) == ("last week's", True)
    mock.answers = [echo]
    advice = err.partition("To go on: tokenpace ")[2].split()
    status, out, _ = call(*advice, "--endpoint", f"box={mock.url}")
    assert (status, "16 of 16" in out) == (0, True)


def test_json_has_the_whole_result_when_the_database_fails(remote, monkeypatch):
    def fail(*arguments, **options):
        raise StorageError("The disk is full.")

    monkeypatch.setattr(Database, "transaction", fail)
    _, out, err = remote("eval", write_cases([("cat", "cat"), ("dog", "dog")]), "--json", "-o", "r.html")
    assert [case["reply"] for case in json.loads(out)["rows"][0]["cases"]] == ["cat", "dog"]
    assert "The disk is full." in err


def test_a_batch_with_a_failed_row_exits_with_1_and_a_resume_fills_the_workbook(remote, mock):
    Path("in.csv").write_text(',text,amount\n0,"{""team"": ""billing""}",-1.50\n1,"{""team"": ""bugs""}",2\n')
    batch = ("batch", "in.csv", "-p", "SAY {{text}}", "-o", "out.xlsx", "--batch-size", 1)
    mock.answers = [Status(400, {"message": "Not this one."}), echo]
    status, _, err = remote(*batch)
    assert (status, "Not this one." in err) == (1, True)
    assert "Add --resume or --overwrite." in remote(*batch)[2]
    assert remote(*batch, "--resume")[0] == 0
    assert list(openpyxl.load_workbook("out.xlsx").active.values) == [
        (None, "text", "amount", "reply", "team"),
        (0, '{"team": "billing"}', -1.5, '{"team": "billing"}', "billing"),
        (1, '{"team": "bugs"}', 2, '{"team": "bugs"}', "bugs"),
    ]
