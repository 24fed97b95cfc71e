import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace import InputError, Settings
from tokenpace.engine.core.appearance import Palette, short_name
from tokenpace.engine.core.notices import Notice
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.settings import SamplingForm
from tokenpace.ui.wording.problems import in_page_words

SMOL = "HuggingFaceTB/SmolLM2-360M"


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (f"{SMOL}-Instruct@openvino/int8", "SmolLM2-360M · OpenVINO int8"),
        (f"{SMOL}-Instruct@auto/auto", "SmolLM2-360M"),
        ("C:\\models\\mine\\@cuda:1/bf16", "mine · PyTorch CUDA 1 bf16"),
        ("llama3:8b@ollama", "llama3:8b · ollama"),
        (f"{SMOL}@openvino/int8@lab", "SmolLM2-360M · lab"),
    ],
)
def test_a_target_has_one_short_name(target, name):
    assert short_name(target) == Palette().name(target) == name


def test_names_are_lengthened_only_until_they_differ():
    targets = [f"{model}@cpu/fp32" for model in (f"{SMOL}-Instruct", SMOL, "a/gpt", "b/gpt", "c/other")]
    names = [Palette(targets).name(target).removesuffix(" · PyTorch fp32") for target in targets]
    assert names == ["SmolLM2-360M-Instruct", "SmolLM2-360M", "a/gpt", "b/gpt", "other"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ({"logit_bias": '{"13": 500}'}, "Token bias: it should be less than or equal to 100, not 500."),
        ({"top_p": "2", "seed": "-1"}, "Top-p: it should be less than or equal to 1. Seed: it should be greater"),
        ({"stop_tokens": "13\nx"}, "Stop tokens: 'x' is not a token id."),
    ],
)
def test_a_wrong_field_goes_by_its_label(typed, words):
    with pytest.raises(InputError) as refusal:
        SamplingForm(None, True).read(typed)
    assert in_page_words(refusal.value).startswith(words)


@given(
    st.builds(
        Settings,
        temperature=st.none() | st.floats(0, 100),
        seed=st.none() | st.integers(0, 2**63 - 1),
        stop=st.lists(st.text("a \\n\n", min_size=1), max_size=3),
        stop_tokens=st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=3), max_size=2),
        logit_bias=st.none() | st.just({13: -5.0}),
        speculate=st.sampled_from([None, False]),
        kv_cache=st.booleans(),
        think=st.none() | st.booleans(),
        reasoning_effort=st.sampled_from([None, "low"]),
    )
)
def test_settings_survive_their_form(settings):
    form = SamplingForm(None, speculates=True)
    assert form.read(form.write(settings)) == settings


def test_the_form_has_every_setting():
    assert set(re.findall(r'name="(\w+)"', SamplingForm(None, True).render())) == set(Settings.model_fields)


def test_a_decimal_comma_is_read_where_it_is_not_ambiguous():
    assert SamplingForm(None, True).read({"temperature": "0,7"}).temperature == 0.7
    with pytest.raises(InputError):
        SamplingForm(None, True).read({"max_tokens": "1,000"})


def test_serious_notices_stay_in_sight_however_many_small_ones_there_are():
    small, serious = [f"small {n}" for n in range(9)], [Notice(f"serious {n}", severity="serious") for n in range(3)]
    in_sight, _, folded = markup.warnings([*small, *serious]).partition("<details")
    assert (in_sight.count("serious "), in_sight.count("small"), folded.count("small")) == (3, 0, 9)
