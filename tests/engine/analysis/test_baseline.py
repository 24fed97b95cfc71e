import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.serving.remote.mock import Mock, saying
from tests.support import ROOT
from tokenpace import Engine, EvalRequest, InputError
from tokenpace.engine.analysis.baseline import AccuracyBaseline
from tokenpace.engine.measures.checks.case_set import CaseSet

CASES = [{"text": str(n), "label": "odd" if n % 2 else "even"} for n in range(1, 26)]
RELEASED = ROOT / "tests/engine/studies/released/evaluation.json"


@pytest.fixture
def gate(tmp_path):
    """Evaluates a model that is wrong on the numbers in `wrong`, against the first evaluation that it made."""
    file = tmp_path / "before.json"

    def evaluate(cases=CASES, wrong=(), style="{}", **fields):
        def answer(body):
            number = int(body["messages"][-1]["content"].split()[-1])
            return saying(style.format("odd" if (number % 2) != (number in wrong) else "even"))

        mock.answers, baseline = [answer], file if file.exists() else None
        report = engine.evaluate(EvalRequest(targets="m@box", cases=cases, baseline=baseline, **fields))
        if not baseline:
            file.write_text(json.dumps(asdict(report), default=str))
        return report

    with Mock() as mock, Engine(endpoints={"box": mock.url}) as engine:
        yield evaluate


@pytest.mark.slow
def test_a_deleted_row_or_a_new_wording_hides_no_regression(gate):
    gate()
    assert gate(CASES[1:]).exit_status == 0
    report = gate(CASES[1:], wrong=range(10, 16))
    assert (report.exit_status, report.rows[0].baseline.test.cases, report.rows[0].baseline.test.lost) == (3, 24, 6)
    assert gate(CASES[::-1], wrong=range(10, 16), prompts="Odd or even: {{text}}").exit_status == 3


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "status"), [(2, 0), (3, 3)])
def test_a_drop_of_over_ten_points_fails_however_few_the_cases(gate, lost, status):
    gate()
    assert gate(wrong=range(1, lost + 1)).exit_status == status


def test_too_little_overlap_is_refused(gate):
    gate(CASES[:12])
    for cases in (CASES[:6], CASES, CASES[12:]):
        with pytest.raises(InputError, match="could miss a regression"):
            gate(cases)


@pytest.mark.slow
def test_a_more_lenient_check_hides_no_regression(gate):
    assert gate(style="It is {}.", check="exact").rows[0].passed == 0
    assert gate(style="It is {}.", wrong=range(8)).exit_status == 3


@pytest.mark.slow
def test_a_check_that_changed_under_its_name_hides_no_regression(gate):
    assert gate(check=lambda reply, expected: False).rows[0].passed == 0
    assert gate(check=lambda reply, expected: reply == expected, wrong=range(8)).exit_status == 3


@pytest.mark.slow
def test_a_baseline_without_its_replies_keeps_its_scores(gate, tmp_path):
    gate()
    stored = json.loads((file := tmp_path / "before.json").read_text())
    for case in stored["rows"][0]["cases"]:
        del case["reply"]
    file.write_text(json.dumps(stored))
    assert gate(wrong=range(8), check="exact").exit_status == 3


@settings(max_examples=20)
@given(st.permutations(CASES[:6]))
def test_a_released_baseline_pairs_its_cases_in_any_order(cases):
    earlier = CaseSet(EvalRequest(cases=cases[:5], prompts="Is {{text}}", check="exact"))
    change = AccuracyBaseline(RELEASED, earlier).change(("a/tiny@cpu/fp32", "Is {{text}}", "prompt"), np.ones(5))
    assert change.same_row
    assert change.test.gained == sum(case["label"] == "even" for case in cases[:5]), "it always answered odd"
