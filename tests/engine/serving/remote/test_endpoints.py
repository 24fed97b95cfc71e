import json
import logging
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.serving.remote.mock import DONE, Status, delta, event, saying
from tokenpace import Engine, InputError, ModelError, Request, Target, TokenpaceError
from tokenpace.engine.doctor import diagnose
from tokenpace.engine.serving.remote.chunks import EventReader, read_chunk
from tokenpace.engine.serving.remote.endpoints import KeyRedactor
from tokenpace.engine.serving.remote.reply import RedactedText

KEY = "sk-made/up-4-tests"
HI = Request(target="m@box", prompt="Hi")


def configure(home, text, encoding="utf-8"):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(text, encoding=encoding)


def cut(whole, places):
    ends = sorted(place % (len(whole) + 1) for place in places)
    return [whole[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)]


def test_the_files_key_goes_only_to_the_files_server(home, mock, monkeypatch):
    configure(home, f'[endpoints.Box]\r\nurl = "{mock.url}/chat/completions/"\r\nkey_env = "MINE"', "utf-16")
    with Engine() as engine:
        with pytest.raises(ModelError, match="Set MINE"):
            engine.generate(HI)
        assert any("Set MINE" in problem for problem in diagnose(engine)["problems"])
    monkeypatch.setenv("MINE", f"{KEY}\n")
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    for endpoints in ({}, {"box": mock.url.removesuffix("/v1")}):
        with Engine(endpoints=endpoints) as engine:
            engine.generate(HI)
    assert (mock.keys, set(mock.paths)) == ([f"Bearer {KEY}", None], {"/v1/chat/completions"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[endpoints.a]\nurl = "http://me:SECRET@host.invalid/v1"', "TOKENPACE_ENDPOINT_A_KEY"),
        ('[endpoints.a]\nurl = "http://host.invalid/v1?key=SECRET"', "query"),
        ('[endpoints.a]\nurl = "http://host.invalid:SECRET"', "look like"),
        ('[endpoints.a]\nurl = "SECRET"', "look like"),
        ('[endpoints.a]\nurl = "http://host.invalid"\napi_key = "SECRET"', "only from the environment"),
        ('[endpoints.a]\nurl = "http://host.invalid"\nkey_env = "sk-SECRET"', "key_env"),
        ('[endpoints.a]\nurl = "http://host.invalid"\ntimeout_s = 0', "timeout_s"),
        ('[endpoints.cpu]\nurl = "http://host.invalid"', "device"),
        ('[endpoints]\na = "http://host.invalid"', r"\[endpoints.a\]"),
        ('[endpoint.a]\nurl = "http://host.invalid"', "endpoints"),
        ("[endpoints.a]\nurl = SECRET", "line 2"),
    ],
)
def test_a_bad_endpoint_is_refused_without_repeating_it(home, text, message):
    configure(home, text)
    with pytest.raises(InputError, match=message) as refusal:
        Engine()
    assert "config.toml" in str(refusal.value) and "SECRET" not in str(refusal.value)


def test_a_key_that_the_server_echoes_appears_nowhere(home, mock, monkeypatch, caplog):
    monkeypatch.setenv("TOKENPACE_ENDPOINT_BOX_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    answers = [
        Status(401, {"error": f"Bad key {KEY[:12]}***"}, {"X-Echo": KEY}, reason=KEY),
        Status(500, "x" * 388 + KEY),
        Status(400, f"raw {KEY}".replace("/", "\\/")),
        Status(200, headers={f"Bad {KEY}": "header"}),
        saying("It is ", *KEY, "."),
        [event({"model": KEY}), delta(reasoning=KEY), delta(finish=KEY), DONE],
        [delta("a"), event({"error": KEY})],
    ]
    seen = []
    with Engine(endpoints={"box": mock.url}) as engine:
        for answer in answers:
            mock.answers = [answer]
            try:
                seen += map(repr, engine.stream(HI))
            except TokenpaceError as error:
                seen += traceback.format_exception(error)
        assert engine.history.list()[-1].text == "It is [key]."
        seen += [repr(engine.router.endpoints), json.dumps(diagnose(engine)), caplog.text]
    stored = b"".join(path.read_bytes() for path in home.glob("*.db*")).decode("latin-1")
    assert set(mock.keys) == {f"Bearer {KEY}"}
    assert KEY[:7] not in "".join(seen) + stored


def test_an_unknown_device_is_refused_before_any_work(engine, mock):
    wrong = Request(target="m@bocks", prompt="Hi")
    for stream in (engine.stream(wrong), engine.compare([HI, wrong])):
        with pytest.raises(InputError, match=r"Unknown device 'bocks'.*endpoints are box"):
            next(stream)
    assert mock.bodies == []
    for target in ("m@gpu", "m@cuda0", "m@int8", "m@box/int8", "./me@work/model", "m@http://host.invalid", "m@box:80"):
        with pytest.raises(InputError, match="unknown device"):
            Request(target=target, prompt="Hi")


@given(st.text("ab/@:.", min_size=1), st.text("aZ9_-é", max_size=5).map("x{}".format))
def test_a_remote_target_keeps_any_model_name_and_round_trips(model, name):
    try:
        target = Target.parse(f"{model}@{name}")
    except InputError:
        assert not name.isascii()
    else:
        assert (target.model, target.device, target.remote) == (model, name.lower(), True)
        assert Target.parse(str(target)) == target


@given(
    st.lists(st.lists(st.text("a: \u2028\x85\x0c今🚀", min_size=1), min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.lists(st.integers(0, 300), max_size=30),
)
def test_events_survive_any_cut_and_line_ending(events, end, mark, places):
    wire = "".join("".join(f"data: {line}{end}: note{end}id: 1{end}" for line in lines) + end for lines in events)
    reader = EventReader()
    found = [data for piece in cut((mark + wire).encode(), places) for data in reader.push(piece)]
    assert found + reader.flush() == ["\n".join(lines) for lines in events]


NAMES = "choices delta content text usage prompt_tokens completion_tokens error message finish_reason model timings"


@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=2),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=3),
        max_leaves=8,
    )
)
def test_json_of_any_shape_is_read_as_text_and_counts(value):
    chunk = read_chunk(json.dumps(value))
    assert isinstance(chunk.text + chunk.reasoning + chunk.model + (chunk.error or ""), str)
    assert chunk.usage is None or all(count is None or count >= 0 for count in vars(chunk.usage).values())


@given(st.lists(st.sampled_from([KEY, KEY[:5], KEY[5:], "s", " "])).map("".join), st.lists(st.integers(0, 99)))
def test_a_key_is_hidden_wherever_the_text_is_cut(text, places):
    growing = RedactedText(KeyRedactor([KEY]))
    shown = "".join(map(growing.add, cut(text, places))) + growing.add("", last=True)
    assert shown == growing.text == text.replace(KEY, "[key]")
