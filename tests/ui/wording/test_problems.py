import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace import Benchmark, InputError, Settings
from tokenpace.engine.core.notices import Notice
from tokenpace.ui.wording.problems import in_page_words
from tokenpace.ui.wording.typed import read_typed


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        (InputError("Too many.", field="concurrency.0"), "Users at once: Too many."),
        (InputError("It is too long.", field="settings.max_tokens"), "Max tokens: It is too long."),
        (InputError("No such thing.", field="hidden_field"), "No such thing."),
        (Notice("Lower `max_tokens`.", field="settings.max_tokens"), "Lower “Max tokens”."),
        ("There is no column '--x' or `top_k`. Try --y.", "There is no column '--x' or “top_k”. Try --y."),
    ],
)
def test_the_page_names_a_problems_field_by_its_label_and_leaves_other_words_alone(problem, words):
    assert in_page_words(problem, {"concurrency": "Users at once"}) == words


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Settings(temperature="0,7"), "Temperature: '0,7' is not a number. Write it in digits, with a point"),
        (lambda: Settings(max_tokens="1.5"), "Max tokens: '1.5' is not a whole number."),
        (lambda: Benchmark(targets="a", pause_s=-1), "Pause s: it should be greater than or equal to 0"),
        (lambda: read_typed(concurrency="two"), "Users at once: It takes a whole number"),
    ],
)
def test_a_wrong_value_is_refused_in_plain_words(build, words):
    with pytest.raises(InputError) as refusal:
        build()
    assert in_page_words(refusal.value, {"concurrency": "Users at once"}).startswith(words)


@given(st.sampled_from(["max_p95_s", "min_accuracy", "users"]), st.text("0123456789.,e- ms²%", max_size=12))
def test_a_typed_number_is_read_or_refused_at_its_field(field, text):
    try:
        value = read_typed(**{field: text}).get(field, [])
    except InputError as error:
        assert (error.field, repr(text.strip()) in str(error)) == (field, True)
    else:
        assert all(0 <= number < float("inf") for number in (value if isinstance(value, list) else [value]))
