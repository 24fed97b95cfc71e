import io
import json
import re
from pathlib import Path

import pytest

from tests.engine.serving.remote.mock import Mock, saying
from tests.support.timing import steady_machine


@pytest.fixture
def evaluate(call, monkeypatch):
    steady_machine(monkeypatch)
    Path("mails.txt").write_text("One\nTwo\nThree\n")
    with Mock() as mock:
        verdict = json.dumps({"reason": "Too curt", "verdict": "fail"})
        mock.answers = [lambda body: saying(verdict if body["model"] == "judge" else "Hi\x1b[2J\nReply 2")]
        yield lambda *flags: call("eval", "--endpoint", f"box={mock.url}", "-m", "a@box", "--json", *flags)


def test_votes_begin_with_the_evaluation_and_go_on_later(call, evaluate, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("7\n\n1\nq\n"))
    _, out, err = evaluate("mails.txt", "--check", "judge:Is it warm?", "--judge", "judge@box", "--vote")
    assert "  | Hi\\x1b[2J\n  | Reply 2\n" in err, "a reply must stay text"
    cases = json.loads(out)["rows"][0]["cases"]
    assert sorted((case["voted"], case["passed"], case["reason"]) for case in cases) == [
        *[(False, False, "Too curt")] * 2,
        (True, True, "Too curt"),
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("0\n0\n"))
    _, out, err = call("studies", "vote", re.search(r"studies vote (\w+)", err)[1])
    assert "agrees with you on 2 of 3 replies" in " ".join(out.split())
    assert "Too curt" in out
    assert "studies vote" not in err


def test_cases_with_answers_are_refused_before_they_are_asked(evaluate):
    status, _, err = evaluate("--vote")
    assert (status, "no exact answers" in err) == (2, True)
