import datetime
import decimal
import enum
import json
import uuid
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
ASK = [{"role": "user", "content": "Add them"}]
ADD = {"name": "add", "parameters": {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}}
TOOLS = [{"type": "function", "function": ADD}]
TWO_CALLS = "<think>Hm</think>" + "".join(
    f'<tool_call>{{"name": "add", "arguments": {{"a": {n}}}}}</tool_call>' for n in (1, 2)
)


def chat(client, stream, **fields):
    if not stream:
        return client.chat.completions.create(model="llama", **fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="llama", stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def respond(client, stream, **fields):
    if not stream:
        return client.responses.create(model="llama", **fields)
    with client.responses.stream(model="llama", **fields) as events:
        numbers = [event.sequence_number for event in events]
        assert numbers == list(range(len(numbers)))
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_back_and_their_results_go_in(script, client, engine, stream):
    script.reply = TWO_CALLS
    choice = chat(client, stream, messages=ASK, tools=TOOLS)
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content, message.content or None) == ("tool_calls", "Hm", None)
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"a": 1}, {"a": 2}]
    script.reply = "Three"
    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
    choice = chat(client, stream, messages=[*ASK, message, *results], tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("Three", "stop")
    assert engine.history.list()[0].prompt.count("add returned: done") == 2


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_forced_call_comes_from_any_model(client, choice):
    (call,) = chat(client, False, messages=ASK, tools=TOOLS, tool_choice=choice).message.tool_calls
    assert json.loads(call.function.arguments) in ({"a": 1}, {"a": 2})


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_has_reasoning_calls_and_text_as_items(script, client, engine, stream):
    script.reply, tools = TWO_CALLS, [{"type": "function", **ADD}]
    response = respond(client, stream, input="Add them", instructions="Be brief", tools=tools)
    thought, *calls = response.output
    assert (thought.content[0].text, [call.arguments for call in calls]) == ("Hm", ['{"a": 1}', '{"a": 2}'])
    assert response.usage.output_tokens > response.usage.output_tokens_details.reasoning_tokens > 0
    script.reply = "Three"
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "done"} for call in calls]
    response = respond(client, stream, input=[*ASK, *response.output, *results], tools=tools)
    assert (response.output_text, response.status) == ("Three", "completed")
    assert engine.history.list()[0].prompt.count("assistant:") == 2


def test_a_response_says_that_it_was_cut_and_refuses_state(script, client):
    response = client.responses.create(model="llama", input="Hi", max_output_tokens=2, store=True)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="llama", input="Hi", previous_response_id=response.id)
    assert refusal.value.param == "previous_response_id"


class Size(enum.Enum):
    SMALL = "s"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Order(pydantic.BaseModel):
    tags: set[Literal["a", "b"]] = pydantic.Field(max_length=2)
    counts: dict[Literal["x", "y"], bool]
    sizes: dict[Size, bool]
    pair: tuple[bool, None]
    day: datetime.date
    key: uuid.UUID | None
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_ordinary_pydantic_types_are_parsed(client):
    reply = client.chat.completions.parse(model="llama", messages=ASK, response_format=Order, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Order) and "uniqueItems" in reply.warnings[0]
    assert isinstance(client.responses.parse(model="llama", input="Hi", text_format=Order).output_parsed, Order)


class Price(pydantic.BaseModel):
    net: decimal.Decimal
    tax: decimal.Decimal | None = pydantic.Field(max_digits=5, decimal_places=2)


def test_a_decimal_works_and_any_other_lookahead_is_named(script, client):
    script.reply = '{"net": 12.5, "tax": 0.25}'
    parsed = client.chat.completions.parse(model="llama", messages=ASK, response_format=Price).choices[0].message.parsed
    assert parsed == Price(net="12.5", tax="0.25")
    schema = {"name": "word", "schema": {"type": "string", "pattern": "^(?!no)[a-z]+$"}}
    with pytest.raises(openai.BadRequestError, match="look-ahead"):
        chat(client, False, messages=ASK, response_format={"type": "json_schema", "json_schema": schema})


def test_a_last_turn_is_continued_and_a_template_gets_its_arguments(script, serve, engine, tmp_path):
    model = tiny.save_model(tmp_path / "llama", template="{{ mood }}" + tiny.CHAT_TEMPLATE)
    client = openai.OpenAI(base_url=serve(f"{model}@cpu") + "/v1", api_key="none")
    extra = {"continue_final_message": True, "add_generation_prompt": False, "chat_template_kwargs": {"mood": "Calm"}}
    chat(client, False, messages=[*ASK, {"role": "assistant", "content": "one,"}], extra_body=extra)
    assert engine.history.list()[0].prompt == "Calm<s>user: Add them\nassistant: one,"


def test_json_can_have_the_model_s_own_end_token_as_a_stop(client):
    fields = {"messages": ASK, "response_format": {"type": "json_object"}, "max_tokens": 2}
    assert chat(client, False, stop="</s>", **fields).message.content.startswith("{")
    with pytest.raises(openai.BadRequestError, match="ends where its JSON does"):
        chat(client, False, stop="<s>", **fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["world", "o w", "nothing", "d.!"])
def test_logprobs_join_up_to_the_answer(script, client, stream, stop):
    script.reply = "<think>Hm</think>Hello world."
    choice = chat(client, stream, messages=ASK, logprobs=True, stop=stop)
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert choice.message.content == "Hello world.".partition(stop)[0]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_the_prompt_s_logprobs_from_text_or_from_ids(client, max_tokens):
    ids = tiny.byte_level_bpe().encode("The sky is blue").ids
    fields = {"model": "llama", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    text, given = (
        client.completions.create(prompt="The sky is blue", **fields),
        client.completions.create(prompt=ids, **fields),
    )
    scores = text.choices[0].logprobs
    assert scores.token_logprobs == given.choices[0].logprobs.token_logprobs
    assert (scores.token_logprobs[0], len(scores.tokens)) == (None, len(ids) + max_tokens)
    assert "".join(scores.tokens[: len(ids)]) == "The sky is blue" == text.choices[0].text[:15]
    assert (text.usage.completion_tokens, scores.text_offset[1]) == (max_tokens, 0)


def test_an_echo_ends_with_the_model_s_token_even_if_that_is_its_end(script, client):
    script.reply = [tiny.EOS]
    reply = client.completions.create(model="llama", prompt=[5, 6, 7], echo=True, logprobs=1, max_tokens=1)
    assert len(reply.choices[0].logprobs.tokens) == 4 and reply.choices[0].logprobs.tokens[-1] == ""
