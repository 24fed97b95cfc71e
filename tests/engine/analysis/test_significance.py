import numpy as np
import pytest
from scipy import stats

from benchmarks.evaluate import false_alarms
from tokenpace.engine.analysis.significance import more_cases, paired_tests, wilson


def pair(gained, lost, same):
    return (np.array([a] * gained + [b] * lost + [1] * same, dtype=np.int8) for a, b in ((1, 0), (0, 1)))


@pytest.mark.parametrize(("passed", "total"), [(0, 1), (13, 24), (24, 24), (9000, 10_000)])
def test_the_interval_is_wilsons(passed, total):
    assert wilson(passed, total) == pytest.approx(tuple(stats.binomtest(passed, total).proportion_ci(method="wilson")))


def test_the_test_is_exact_and_allows_for_its_family():
    (alone,) = paired_tests([tuple(pair(7, 0, 9))])
    assert (alone.p_value, alone.significant) == (pytest.approx(stats.binomtest(7, 7).pvalue), True)
    among, *equal = paired_tests([tuple(pair(7, 0, 9)), *[tuple(pair(0, 0, 16))] * 3])
    assert (among.p_value, among.significant, equal[0].p_value) == (pytest.approx(4 * alone.p_value), False, 1)


@pytest.mark.parametrize("related", [False, True])
@pytest.mark.parametrize(("rows", "evaluations"), [(2, 2000), (5, 600), (12, 200)])
def test_equal_rows_are_called_different_in_at_most_one_evaluation_of_twenty(rows, evaluations, related):
    assert false_alarms(rows, 150, related, evaluations) <= 0.05


@pytest.mark.parametrize(("gained", "lost", "same"), [(8, 4, 12), (3, 0, 21), (30, 20, 150)])
def test_that_many_more_cases_would_mostly_settle_it(gained, lost, same):
    (test,) = paired_tests([tuple(pair(gained, lost, same))])
    shares, chance = np.array([gained, lost, same]) / test.cases, np.random.default_rng(0)
    draws = chance.multinomial(test.cases + more_cases(test, 1), shares, 300)
    assert 0.75 < np.mean([paired_tests([tuple(pair(*draw))])[0].significant for draw in draws]) < 0.97
