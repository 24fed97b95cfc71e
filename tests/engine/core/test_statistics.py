import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tokenpace.engine.core.statistics import Summary, ratio, summarize

samples = st.lists(st.integers(1, 1000), min_size=2, max_size=12, unique=True)


def test_a_summary_by_hand():
    summary = summarize([2, 4, None, 4, 6, 14])
    assert (summary.count, summary.median, summary.mean, summary.p90) == (5, 4, 6, pytest.approx(10.8))
    margin = 2.776445 * (22 / 5) ** 0.5  # from a table of Student's t, for 4 degrees of freedom
    assert summary.ci95 == pytest.approx((6 - margin, 6 + margin), rel=1e-5)
    assert summary.variation == pytest.approx(22**0.5 / 6) and summary.unsteady
    assert not summarize([9, 10, 11]).unsteady


def test_too_few_values_give_no_interval():
    assert (summarize([None]), summarize([3])) == (Summary(0), Summary(1, 3, 3, 3, p95=3))
    assert not ratio([100], [1, 2, 3]).supported


@settings(max_examples=30)
@given(samples, samples)
def test_unpaired_ratios_agree_with_scipy(a, b):
    expected = stats.ttest_ind(np.log(a), np.log(b), equal_var=False).confidence_interval()
    assert np.log(ratio(a, b).interval) == pytest.approx(np.array(expected), abs=1e-6)


def test_pairing_sees_through_drift():
    slow, fast = [10, 20, 30, 40], [11.1, 21.9, 33.2, 43.8]
    assert ratio(fast, slow, paired=True).supported and not ratio(fast, slow).supported
    expected = stats.ttest_rel(np.log(fast), np.log(slow)).confidence_interval()
    assert np.log(ratio(fast, slow, paired=True).interval) == pytest.approx(np.array(expected))
    assert not ratio(slow, slow, paired=True).supported
