"""A tuning with a judge or a larger model, on a clock that only the endpoint's replies move."""

import json

import pytest

from tests.engine.serving.remote.mock import Mock, Status, saying
from tests.support.tasks import TOPICS, labelled
from tests.support.timing import steady_machine
from tokenpace import Engine, Request, TokenpaceError, TuneRequest

GREETINGS = [
    {
        "text": f"Greet guest {n}",
        "expected": f"Welcome to our house, dear guest number {n}, and do make yourself at home.",
    }
    for n in range(12)
]


class Service:
    """Its writer is polite only after examples, and its judge passes what is polite. `seconds` is each one's pace."""

    def __init__(self):
        self.now, self.seconds = 0.0, {}

    def __call__(self, body):
        model, messages = body["model"], body["messages"]
        self.now += self.seconds.get(model, 0)
        if model == "judge":
            passes = json.loads(messages[-1]["content"])["reply"].startswith("Welcome")
            return saying(json.dumps({"reason": "So it seems.", "verdict": "pass" if passes else "fail"}))
        if model == "writer":
            return saying(f"Welcome, after {messages[-2]['content']}" if len(messages) > 2 else "Go away.")
        return Status(402) if model == "unpaid" else saying("tool")


@pytest.fixture
def service():
    return Service()


@pytest.fixture
def engine(home, service, monkeypatch):
    steady_machine(monkeypatch)
    with Mock() as mock, Engine(endpoints={"box": mock.url}, clock=lambda: service.now) as engine:
        mock.answers = [service]
        yield engine


def judged(engine, judge="judge@box", **fields):
    asked = {"cases": GREETINGS, "targets": ["writer@box"], "check": "judge:Be warm", "judge": judge, "minutes": 1}
    return engine.tune(TuneRequest(name="greeter", **asked | fields))


def test_a_judge_picks_the_method_for_free_text(engine):
    report = judged(engine)
    assert [(row.method, row.passed) for row in report.rows] == [("prompt", 0), ("examples", 12), ("nearest", 12)]
    assert (report.task, report.commonest.passed, report.exit_status) == ("task:greeter", 0, 0)
    assert engine.generate(Request(target=report.task, prompt="Greet Ada")).text.startswith("Welcome")


@pytest.mark.parametrize(("pace_s", "task"), [(1.5, "task:greeter"), (4, None), (20, None)])
def test_a_slow_judge_keeps_to_the_time(engine, service, pace_s, task):
    service.seconds["judge"] = pace_s
    report = judged(engine)
    assert service.now <= 60 + pace_s, "more than the request under way came after the end of the time"
    assert (report.task, report.complete) == (task, bool(task))
    assert task or "Allow more minutes" in report.reason


def test_a_judge_that_fails_stops_the_tuning_before_any_method_is_tried(engine):
    with pytest.raises(TokenpaceError, match="402"):
        judged(engine, "unpaid@box")
    assert engine.history.count() == 0


def test_a_pair_that_runs_out_of_time_is_not_saved_until_a_resume_has_scored_it(engine, service):
    service.seconds["large"] = 9
    vague = [{"text": f"item {number}", "label": list(TOPICS)[number % 3]} for number in range(12)]
    fields = {"methods": ["words"], "pass_to": "large@box", "abstain_below": 0.7, "minutes": 1}
    report = engine.tune(TuneRequest(name="pair", cases=labelled() + vague, **fields))
    assert 60 < service.now <= 69
    assert (report.exit_status, engine.tasks.list()) == (1, [])
    assert "The time ran out" in report.reason
    assert engine.studies.resume(report.id).result().task == "task:pair"
