"""The parts that learn from examples: folds, classifiers, calibration, schemas and varied examples."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace import Settings
from tokenpace.engine.datasets.splits import assign_folds, duplicate_key
from tokenpace.engine.tasks.classifier import Classifier, word_counts
from tokenpace.engine.tasks.confidence import calibrate, coverage_curve
from tokenpace.engine.tasks.method import Example
from tokenpace.engine.tasks.training_set import ValueSwapper, infer_schema


@given(st.lists(st.tuples(st.text("abAB .!", max_size=3), st.integers(0, 2)), min_size=1, max_size=40))
def test_duplicates_share_a_fold_whatever_their_labels(rows):
    texts, labels = zip(*rows, strict=True)
    folds = assign_folds(texts, labels, 5)
    assert len(set(zip(map(duplicate_key, texts), folds, strict=True))) == len(set(map(duplicate_key, texts)))


def test_each_label_is_spread_over_the_folds():
    labels = ["common"] * 20 + ["rare"] * 5
    assert sorted(assign_folds([f"text {n}" for n in range(25)], labels, 5)[20:]) == [0, 1, 2, 3, 4]


def test_word_features_work_without_spaces_and_with_two_labels():
    texts = ["今天下雨了", "明天会下雨", "我想吃苹果", "苹果很好吃"]
    classifier = Classifier.fit(word_counts(texts), np.array([3, 3, 7, 7]))
    assert classifier.predict(word_counts(["下雨吗", "买苹果", ""]))[0].tolist()[:2] == [3, 7]


def test_an_encoder_whose_vectors_lie_close_together_is_fitted_as_well():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 3
    vectors = np.eye(8)[labels] + rng.normal(0, 0.2, (60, 8))
    wide, narrow = (Classifier.fit(each, labels).predict(each) for each in (vectors, 1 + vectors / 50))
    assert np.allclose(wide[1], narrow[1], atol=0.02)


def test_a_calibrated_confidence_is_the_share_that_is_right():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 3, 8000)
    right = rng.random(8000) < 1 / (1 + np.exp(-(0.5 * scores + 1)))
    calibration = calibrate(scores[:4000], right[:4000])
    confidences = np.array([calibration.confidence(score) for score in scores[4000:]])
    for low in (0.3, 0.5, 0.7):
        band = (confidences > low) & (confidences < low + 0.2)
        assert right[4000:][band].mean() == pytest.approx(confidences[band].mean(), abs=0.06)


def test_a_few_right_answers_do_not_make_a_task_certain():
    assert calibrate([1.0, 2.0, 3.0], [True] * 3).confidence(3.0) < 0.9


def test_the_coverage_curve_keeps_equal_confidences_together():
    curve = coverage_curve([0.9, 0.5, 0.5, 0.2], [True, True, False, False])
    assert [(p.threshold, p.answered, round(p.accuracy, 2)) for p in curve] == [
        (0.9, 0.25, 1),
        (0.5, 0.75, 0.67),
        (0.2, 1, 0.5),
    ]


_KEYS = st.sampled_from(["a", "b.c", "d (e)", "é f"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.sampled_from(["x", "y"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.slow
@given(st.lists(st.dictionaries(_KEYS, _VALUES), min_size=1, max_size=9))
def test_an_inferred_schema_allows_every_example_and_can_be_enforced(objects):
    schema = Settings(json_schema=infer_schema([(each, "") for each in objects])).json_schema
    validator = jsonschema.Draft202012Validator(schema)
    assert all(map(validator.is_valid, objects))
    assert not validator.is_valid(objects[0] | {"invented": 1})


def test_only_a_field_that_is_not_quoted_is_held_to_its_values():
    objects = [{"mood": mood, "town": town} for mood in ("glad", "sad") for town in ("Oslo", "Lima")] * 3
    fields = infer_schema([(each, f"in {each['town']}") for each in objects])["properties"]
    assert fields == {"mood": {"type": "string", "enum": ["glad", "sad"]}, "town": {"type": "string"}}


def test_a_varied_example_still_quotes_its_text():
    rows = [("to Oslo on Monday", "Oslo", "Monday"), ("on Friday to Lima", "Lima", "Friday")]
    quoted = [Example(text=text, answer=json.dumps({"town": town, "day": day})) for text, town, day in rows]
    derived = Example(text="to Rome", answer=json.dumps({"town": "Rome", "country": "Italy"}))
    swapper, rng = ValueSwapper([*quoted, derived]), random.Random(0)
    varied = {swapper.varied(quoted[0], rng) for _ in range(60)}
    assert len(varied) == 4
    assert all(each.text == "to {town} on {day}".format(**json.loads(each.answer)) for each in varied)
    assert {swapper.varied(derived, rng) for _ in range(20)} == {derived}, "another town would make the country wrong"
