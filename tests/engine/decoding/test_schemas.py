import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SMOL
from tokenpace import InputError, Request, Settings

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["猫", "dog", None]}},
}


def ask(target, schema=PERSON, **settings):
    return Request(target=target, prompt="Ada, 36, has a dog.", settings=Settings(json_schema=schema, **settings))


@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize("schema", [PERSON, {"type": "integer", "minimum": 1, "maximum": 500}])
def test_even_a_random_model_writes_valid_json(shared_engine, llama, device, schema):
    for seed in range(4):
        request = ask(f"{llama}@{device}/fp32", schema, temperature=1.5, top_p=0.9, seed=seed, speculate=bool(seed % 2))
        run = shared_engine.generate(request)
        assert run.finish_reason == "eos"
        jsonschema.validate(json.loads(run.text), schema)


@pytest.mark.slow
def test_a_real_model_fills_the_schema(engine):
    person = json.loads(engine.generate(ask(f"{SMOL}@cpu")).text)
    jsonschema.validate(person, PERSON)
    assert person["age"] == 36


def test_a_reply_that_is_cut_short_says_so(engine, llama):
    run = engine.generate(ask(f"{llama}@cpu", max_tokens=3))
    assert (run.finish_reason, run.text[0]) == ("length", "{")
    assert "cut the JSON short" in run.warnings[0]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"type": "object",}', "line 1, column 1"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "a JSON object"),
        ({"type": "objekt"}, "objekt"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "other.json"}, "point inside it"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "cannot be enforced"),
        ({"description": "a" * 100_000}, "limit is 100,000"),
        ({"const": json.loads("[" * 70 + "]" * 70)}, "limit is 64"),
        ({"items": {"minProperties": 2}}, "may repeat a key"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_schema_is_refused(schema, cause):
    with pytest.raises(InputError, match=cause):
        Settings(json_schema=schema)


@pytest.mark.parametrize("ending", [{"stop": "}"}, {"ignore_eos": True}, {"eos_token": 0}, {"stop_tokens": [5]}])
def test_nothing_else_may_end_the_json(ending):
    with pytest.raises(InputError, match="ends where its JSON does"):
        Settings(json_schema=PERSON, **ending)


KEYWORDS = st.sampled_from(["type", "properties", "items", "required", "enum", "$ref", "pattern", "anyOf", "minimum"])
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["string", "object", "#", "(", "\ud800"])
)


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner), max_leaves=6))
def test_any_json_is_a_schema_or_a_clear_refusal(value):
    try:
        settings = Settings(json_schema=value)
    except InputError as error:
        assert str(error).startswith("json_schema: ")
    else:
        assert Settings(**json.loads(settings.model_dump_json())) == settings
