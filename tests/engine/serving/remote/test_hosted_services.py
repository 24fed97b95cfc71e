"""Mocks that are as strict as Mistral's, Groq's, Cerebras' and OpenAI's APIs, with each one's shape of error."""

import pytest

from tests.engine.serving.remote.mock import DONE, Status, delta, saying, usage
from tokenpace import InputError, Message, Request, Settings

COMMON = {"model", "messages", "stream", "temperature", "reasoning_effort"}
TURNS = [
    Message(role="user", content="Hi"),
    Message(role="assistant", content="Hello", reasoning="A greeting"),
    Message(role="user", content="Again"),
]


def mistral(names):
    detail = [{"type": "extra_forbidden", "loc": ["body", n], "msg": "Extra inputs are not permitted"} for n in names]
    return Status(422, {"object": "error", "message": {"detail": detail}, "type": "invalid_request_error"})


def groq(names):
    return Status(400, {"error": {"message": f"property '{names[0]}' is unsupported"}})


def cerebras(names):
    return Status(400, {"message": f"{names[0]}: property '{names[0]}' is unsupported", "param": "validation_error"})


SERVICES = {
    "mistral": (mistral, {"max_tokens", "random_seed"}, set()),
    "groq": (groq, {"max_tokens", "seed", "stream_options"}, {"reasoning"}),
    "cerebras": (cerebras, {"max_tokens", "seed", "stream_options"}, {"reasoning"}),
}


@pytest.fixture(params=SERVICES)
def service(request, mock):
    refuse, fields, message_fields = SERVICES[request.param]

    def answer(body):
        unknown = [name for name in body if name not in COMMON | fields]
        unknown += [name for turn in body["messages"] for name in turn.keys() - {"role", "content", *message_fields}]
        return refuse(unknown) if unknown else saying("Yes")

    mock.answers = [answer]
    return request.param


def test_nothing_is_sent_that_was_not_set(engine, mock):
    engine.generate(Request(target="m@box", prompt="Hi"))
    assert mock.bodies[0].keys() == {"model", "messages", "stream", "stream_options"}


def test_a_second_turn_works_with_a_seed_and_thinking_on_and_is_rejected_only_once(engine, mock, service):
    request = Request(target="m@box", messages=TURNS, settings=Settings(seed=5, think=True))
    run, sent = engine.generate(request), len(mock.bodies)
    body = mock.bodies[-1]
    assert (run.text, run.warnings) == ("Yes", [])
    assert (body["random_seed" if service == "mistral" else "seed"], body["reasoning_effort"]) == (5, "high")
    assert body["messages"][1].get("reasoning") == (None if service == "mistral" else "A greeting")
    engine.generate(request)
    assert mock.bodies[sent:] == [body]


def test_a_setting_that_the_service_lacks_is_refused_with_its_reason(engine, service):
    with pytest.raises(InputError, match=r"rejects top_k.*(not permitted|unsupported)") as refusal:
        engine.generate(Request(target="m@box", prompt="Hi", settings=Settings(top_k=3)))
    assert refusal.value.field == "settings.top_k"


def test_thinking_is_switched_off_either_way_or_refused(engine, mock):
    request = Request(target="m@box", prompt="Hi", settings=Settings(think=False))
    mock.answers = [groq(["reasoning_effort"]), groq(["chat_template_kwargs"])]
    with pytest.raises(InputError, match="rejects think"):
        engine.generate(request)
    mock.answers = [groq(["reasoning_effort"]), [delta(reasoning="Hm"), *saying("Yes")]]
    (notice,) = engine.generate(request).warnings
    assert mock.bodies[-1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert (notice.code, notice.field) == ("setting_ignored", "settings.think")


def test_openai_s_newer_name_for_the_length_is_used_when_it_asks(engine, mock):
    mock.answers = [
        Status(400, {"error": {"message": "Use 'max_completion_tokens'.", "param": "max_tokens"}}),
        saying("a"),
    ]
    engine.generate(Request(target="m@box", prompt="Hi", settings=Settings(max_tokens=9)))
    assert mock.bodies[-1]["max_completion_tokens"] == 9


def test_mistral_s_thoughts_and_parallel_calls_are_read(engine, mock):
    thought = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]
    calls = [{"index": 0, "id": name, "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    mock.answers = [[delta(thought), delta(tool_calls=calls, finish="tool_calls"), usage(7, 2), DONE]]
    run = engine.generate(Request(target="m@box", prompt="Hi", tools=[{"name": "f"}]))
    assert (run.reasoning, [call.id for call in run.tool_calls]) == ("Hm", ["a", "b"])
