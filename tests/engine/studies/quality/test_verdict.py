from dataclasses import replace

import pytest

from tokenpace import QualityReport
from tokenpace.engine.measures.kl import drift_words
from tokenpace.engine.studies.quality import with_verdict

MB = 10**6


def judged(kl=0.15, change=(8, 17), **fields):
    ci95 = {"kl_mean": (0.8 * kl, 1.2 * kl), "perplexity_change_percent": change}
    report = QualityReport("a/m@openvino/int4", "a/m@cpu/fp32", 900, 9, kl, 1, 0.8, 11, 10, ci95, [], [], 12.5)
    usual = {"alternative": "a/m@openvino/int8", "alternative_kl_mean": 0.005, "alternative_memory_bytes": 700 * MB}
    return with_verdict(
        replace(report, **usual | {"memory_bytes": 600 * MB, "reference_memory_bytes": 1000 * MB} | fields)
    )


def test_a_lossy_precision_is_weighed_against_the_usual_one_and_not_the_reference():
    report = judged()
    assert (report.drift, report.memory_saved_bytes) == ("noticeable", 400 * MB)
    assert report.conclusion.headline == (
        "Keep to m · OpenVINO int8: m · OpenVINO int4 has noticeable drift, for a saving of 100 MB of memory."
    )
    assert "perplexity rises by 12.5% (+8.0% to +17.0%), and the likeliest token differs 20%" in report.verdict


@pytest.mark.parametrize(
    ("fields", "outcome", "words"),
    [
        ({"kl": 0.02}, "use", "saves 100 MB"),
        ({"kl": 0.045}, "undecided", "borderline"),
        ({"kl": 0.001, "memory_bytes": 900 * MB}, "reject", "needs less memory"),
        ({"kl": 0.001, "memory_bytes": 900 * MB, "alternative_kl_mean": 0.1}, "use", "drifts less"),
        ({"memory_bytes": None}, "reject", "has noticeable drift."),
        ({"ci95": {"kl_mean": None, "perplexity_change_percent": None}}, "undecided", "too little text"),
    ],
)
def test_the_headline_says_whether_to_use_the_precision(fields, outcome, words):
    verdict = judged(**fields).conclusion
    assert verdict.outcome == outcome
    assert words in verdict.headline


def test_nothing_is_claimed_that_was_not_found():
    verdict = judged(change=(-1, 3), memory_bytes=None).verdict
    assert "no clear change" in verdict
    assert "memory" not in verdict


def test_an_interval_over_a_border_names_both_sides():
    assert drift_words(0.045, (0.04, 0.06)) == "small to noticeable"
    assert [drift_words(kl) for kl in (0, 0.031, 0.1, 0.45)] == ["negligible", "small", "noticeable", "large"]
