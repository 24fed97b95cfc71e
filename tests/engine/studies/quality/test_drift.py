import pytest

from tokenpace import QualityReport
from tokenpace.engine.studies.quality.drift import drift_words, judged


def report(change, interval):
    ci95 = {"kl_mean": (0.11, 0.19), "perplexity_change_percent": interval}
    return QualityReport("a/m@openvino/int4", "a/m@cpu/fp32", 900, 9, 0.15, 1, 0.8, 11, 10, ci95, [], [], change)


def test_the_verdict():
    found = judged(report(12.5, (8, 17)), 600 * 10**6, 10**9)
    assert (found.drift, found.memory_saved_bytes) == ("noticeable", 400 * 10**6)
    assert found.verdict == (
        "m · OpenVINO int4 shows noticeable drift from m · PyTorch fp32: perplexity rises by 12.5% (+8.0% to +17.0%), "
        "and the likeliest token differs 20% of the time. It saves 400 MB of memory (600 MB against 1.00 GB)."
    )


@pytest.mark.parametrize(("interval", "words"), [((-1, 3), "no clear change"), (None, "too little text")])
def test_nothing_is_claimed_that_was_not_found(interval, words):
    verdict = judged(report(1, interval), None, 10**9).verdict
    assert words in verdict and "memory" not in verdict
    assert "takes 1.00 GB more" in judged(report(1, interval), 2 * 10**9, 10**9).verdict


def test_an_interval_over_a_border_names_both_sides():
    assert drift_words(0.045, (0.04, 0.06)) == "small to noticeable"
    assert [drift_words(kl, None) for kl in (0, 0.031, 0.1, 0.45)] == ["negligible", "small", "noticeable", "large"]
