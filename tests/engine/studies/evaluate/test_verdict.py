"""The verdict on rows whose figures a test sets. A row is right on the first `passed` of the cases."""

import itertools

import numpy as np
import pytest

from tokenpace import EvalReport, EvalRow
from tokenpace.engine.analysis.baseline import BaselineChange
from tokenpace.engine.analysis.significance import paired_tests, wilson
from tokenpace.engine.measures.checks.case_set import Commonest
from tokenpace.engine.measures.latency import Capacity
from tokenpace.engine.studies.evaluate.records import RowComparison
from tokenpace.engine.studies.evaluate.verdict import with_verdict

GB = 10**9


def judged(*rows, cases=40, labels=4, **requirements):
    outcomes = [(np.arange(cases) < row["passed"]).astype(np.int8) for row in rows]
    constant = (np.arange(cases) % labels == 0).astype(np.int8)
    pairs = list(itertools.combinations(range(len(rows)), 2))
    tests = paired_tests([(outcomes[a], outcomes[b]) for a, b in pairs])

    def result(name, fields, test):
        score = {"total": cases, "accuracy": fields["passed"] / cases, "ci95": wilson(fields["passed"], cases)}
        costs = {"p50_s": 0.5, "p95_s": 0.5, "process_memory_bytes": GB}
        return EvalRow(f"{name}@cpu/fp32", "", beats_constant=test.clearly_better, **score | costs | fields)

    report = EvalReport(
        None,
        "",
        list(map(result, "abc", rows, paired_tests([(each, constant) for each in outcomes]))),
        complete=True,
        requirements=requirements,
        commonest=Commonest("billing", int(constant.sum()), cases),
        comparisons=[RowComparison(*pair, test) for pair, test in zip(pairs, tests, strict=True)],
    )
    return with_verdict(report)


def test_a_clear_winner_is_recommended():
    report = judged({"passed": 22}, {"passed": 38})
    assert (report.recommended, report.conclusion.outcome, report.exit_status) == ("b@cpu/fp32", "use", 0)
    assert report.conclusion.headline.startswith("Run b · PyTorch fp32: it gets 38 of 40 right")


@pytest.mark.parametrize("passed", [0, 10, 13, 19])
def test_a_row_near_a_constant_answer_or_mostly_wrong_is_never_recommended(passed):
    report = judged({"passed": passed})
    assert (report.recommended, report.conclusion.outcome) == (None, "reject")
    assert report.conclusion.headline == "None of these does your task."
    assert report.conclusion.next_steps


def test_high_accuracy_is_not_enough_where_a_constant_answer_has_it_too():
    assert judged({"passed": 40}, labels=1).recommended is None


def test_a_good_score_on_a_few_cases_asks_for_more():
    report = judged({"passed": 3}, cases=4)
    assert (report.recommended, report.conclusion.outcome) == (None, "undecided")
    assert "too few" in report.conclusion.headline


def test_no_winner_is_named_on_noise_unless_the_leader_is_also_cheaper():
    undecided = judged({"passed": 33}, {"passed": 36})
    assert (undecided.recommended, undecided.leader, undecided.conclusion.outcome) == (None, 1, "undecided")
    assert f"about {undecided.more_cases} more cases" in undecided.reason
    assert judged({"passed": 33, "p50_s": 0.2}, {"passed": 36}).recommended is None
    assert judged({"passed": 33}, {"passed": 36, "p50_s": 0.2}).recommended == "b@cpu/fp32"


@pytest.mark.parametrize("minimum", [{}, {"min_accuracy": 0.8}])
def test_the_closest_is_the_row_that_misses_by_least(minimum):
    report = judged({"passed": 0}, {"passed": 33, "process_memory_bytes": int(1.06 * GB)}, max_memory=GB, **minimum)
    assert (report.recommended, report.featured, report.exit_status) == (None, 1, 3)
    assert report.conclusion.next_steps == ("Allow 1.06 GB of memory, or try a lower precision.",)


def test_a_useless_row_does_not_pass_the_gate_for_a_new_row_that_has_collapsed():
    (test,) = paired_tests([(np.arange(40) < 8, np.arange(40) < 36)])
    collapsed = {"passed": 8, "baseline": BaselineChange("a@cpu/bf16", "", False, test)}
    report = judged(collapsed, {"passed": 12})
    assert report.exit_status == 3
    assert "28 cases lost" in report.missed[0]


def test_a_number_of_users_is_a_requirement():
    def serving(p95_s):
        return {"passed": 38, "capacity": [Capacity(8, 32, 1, p95_s, p95_s, 0.1)]}

    report = judged(serving(3.0), max_p95_s=1, users=8)
    assert (report.recommended, report.exit_status) == (None, 3)
    assert report.rows[0].missed == ["with 8 users at once, p95 3.00 s is over the limit of 1.00 s"]
    assert judged(serving(3.0), serving(0.9), max_p95_s=1, users=8).recommended == "b@cpu/fp32"


def test_a_row_that_was_only_timed_is_not_recommended():
    rows = [EvalRow(f"m{seconds}@box", "", p50_s=seconds, p95_s=seconds) for seconds in (2, 1)]
    report = with_verdict(EvalReport(None, "", rows, complete=True))
    assert (report.recommended, report.leader, report.conclusion.outcome) == (None, 1, "measured")
    assert "only timed" in report.conclusion.headline


@pytest.mark.parametrize("leader", [None, 0, 2])
def test_every_row_is_tested_against_the_constant_answer_whichever_leads(leader):
    outcomes = {row: (np.arange(40) < passed).astype(np.int8) for row, passed in enumerate((38, 36, 10))}
    report = EvalReport(None, "", [EvalRow(f"{name}@cpu/fp32", "") for name in "abc"])
    tested = report.with_tests(outcomes, (np.arange(40) % 4 == 0).astype(np.int8), leader)
    assert [row.beats_constant for row in tested.rows] == [True, True, False]
