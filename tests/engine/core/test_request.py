import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace import InputError, Request, Settings, Target
from tokenpace.engine.core.units import parse_size


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("org/model", ("org/model", "auto", "auto")),
        ("org/model@cuda:1", ("org/model", "cuda:1", "auto")),
        (" org/Model@OpenVINO:gpu/INT4 ", ("org/Model", "openvino:GPU", "int4")),
        ("m@openvino:CPU/fp16", ("m", "openvino", "fp16")),
        ("./me@work/model@cpu/fp32", ("./me@work/model", "cpu", "fp32")),
        (r"C:\models\a b@cpu", (r"C:\models\a b", "cpu", "auto")),
    ],
)
def test_targets(text, parts):
    assert Target.parse(text) == Target(*parts)


@pytest.mark.parametrize("text", ["", "@cpu", "m@", "m@tpu", "m@cpu/", "m@cpu/int3", "m@cuda:-1", "m\n2@cpu"])
def test_bad_targets(text):
    with pytest.raises(InputError):
        Target.parse(text)


@given(st.lists(st.text(max_size=4) | st.sampled_from(["@", "/", ":", "cpu", "cuda", "int8", "m"])).map("".join))
def test_any_text_is_refused_or_round_trips(text):
    try:
        target = Target.parse(text)
    except InputError:
        return
    assert Target.parse(str(target)) == target


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("repetition_penalty", 0),
        ("repetition_penalty", math.nan),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", -1),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("max_tokens", -1),
        ("max_tokens", 0),
        ("seed", -1),
        ("stop", [""]),
        ("stop_tokens", [[]]),
        ("temprature", 1),
    ],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        Settings(**{name: value})
    with pytest.raises(InputError, match=name):
        Request(prompt="Hi", settings={name: value})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "either a prompt or messages"),
        ({"prompt": " "}, "empty"),
        ({"prompt": "a\udc80"}, "Unicode"),
        ({"prompt": "a" * 4_000_001}, "4,000,000"),
        ({"prompt": "a", "raw": True, "system": "b"}, "Raw mode"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "role"),
    ],
)
def test_bad_requests(fields, message):
    with pytest.raises(InputError, match=message):
        Request(**fields)


def test_gaps_are_filled_from_the_model():
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    resolved = Settings(top_p=0).resolve(sampling)
    assert (resolved.temperature, resolved.top_p, resolved.top_k) == (0.6, 0, 0)
    assert resolved.seed is not None
    assert Settings().resolve({"temperature": 0.6}).temperature == 0
    assert Settings(top_k=5).resolve({}).temperature == 1
    assert Settings(temperature=0, seed=0).resolve(sampling).model_dump(include={"temperature", "seed"}) == {
        "temperature": 0,
        "seed": 0,
    }


def test_sizes():
    assert [parse_size(text) for text in ("8GB", "1.5 g", "512MiB")] == [8 * 10**9, 15 * 10**8, 2**29]
    for text in ("8", "-1GB", "0GB", "lots"):
        with pytest.raises(InputError, match="8GB"):
            parse_size(text)


def test_the_length_of_a_text_is_refused_in_characters():
    with pytest.raises(InputError, match="workload: it should have at most 200 characters, not 201"):
        Request(prompt="Hi", workload="w" * 201)
    with pytest.raises(InputError, match="it should have at least 1 character, not 0"):
        Settings(stop="")
