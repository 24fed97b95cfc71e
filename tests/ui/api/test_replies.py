"""Through the official client."""

import json
import math

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tokenpace import Request, Settings

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # /v1/completions is deprecated
HELLO = {"model": "llama", "messages": [{"role": "user", "content": "Hello"}]}


def test_a_chat_is_the_same_whole_streamed_and_in_python(client, engine, llama):
    settings = {"max_tokens": 12, "temperature": 0.8, "top_p": 0.9, "seed": 5, "presence_penalty": 0.5}
    more = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    run = engine.generate(
        Request(target=f"{llama}@cpu", system="Be brief", prompt="One\nTwo", settings=Settings(**settings, **more))
    )
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    asked = {"model": "llama", "messages": messages, "extra_body": more, "stop": None, "tools": [], **settings}

    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})

    ChatCompletion.model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (run.text, "length")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == run.text
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {(ChatCompletionChunk.model_validate(c.to_dict()).id, c.usage) for c in chunks} == {(last.id, None)}
    assert (last.choices, whole.model, last.model) == ([], "llama@cpu/fp32", "llama@cpu/fp32")
    stored = engine.history.list(limit=2)
    for usage, kept in zip((last.usage, whole.usage), stored, strict=True):
        assert (usage.prompt_tokens, usage.completion_tokens) == (run.prompt_tokens, 12)
        assert usage.total_tokens == run.prompt_tokens + 12
        assert (usage.prompt_tokens_details.cached_tokens, kept.kind) == (kept.cached_tokens, "api")


def test_samples_differ_and_repeat_and_each_prompt_counts_once(client):
    def complete(prompt, n):
        reply = client.completions.create(model="llama", prompt=prompt, n=n, seed=-7, extra_body={"top_k": -1})
        return reply, [choice.text for choice in reply.choices]

    reply, texts = complete(["The quick", "Once upon a time there"], 3)
    (first, first_texts), (second, second_texts) = complete("The quick", 1), complete("Once upon a time there", 3)
    assert len(set(texts)) == 6
    assert (texts[:1], texts[3:]) == (first_texts, second_texts)
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert reply.usage.prompt_tokens == first.usage.prompt_tokens + second.usage.prompt_tokens
    assert reply.usage.completion_tokens == sum(choice.completion_tokens for choice in reply.choices)
    assert max(choice.completion_tokens for choice in reply.choices) == 16


def test_both_shapes_of_logprobs(client):
    greedy = {"top_p": 0, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
    chat = client.chat.completions.create(**HELLO, logprobs=True, top_logprobs=3, **greedy).choices[0]
    assert bytes(b for t in chat.logprobs.content for b in t.bytes).decode(errors="replace") == chat.message.content
    for token in chat.logprobs.content:
        scores = [other.logprob for other in token.top_logprobs]
        assert (len(scores), token.logprob) == (3, max(scores))
        assert 0 < sum(map(math.exp, scores)) < 1
    chunks = client.chat.completions.create(**HELLO, logprobs=True, stream=True, **greedy)
    streamed = [token for c in chunks if c.choices[0].logprobs for token in c.choices[0].logprobs.content]
    assert [(t.token, t.top_logprobs) for t in streamed] == [(t.token, []) for t in chat.logprobs.content]

    text = client.completions.create(model="llama", prompt="Hi", logprobs=0, **greedy).choices[0].logprobs
    assert len(text.tokens) == 6
    assert text.top_logprobs == [{token: score} for token, score in zip(text.tokens, text.token_logprobs, strict=True)]


def test_offsets_point_at_their_tokens(script, client):
    script.reply = "naïve ☃ fox"
    asked = {"model": "llama", "prompt": "Hé", "logprobs": 1}
    whole = client.completions.create(**asked).choices[0].logprobs
    for token, offset in zip(whole.tokens, whole.text_offset, strict=True):
        assert "\\x" in token or f"Hé{script.reply}".startswith(token, offset)
    pieces = [chunk.choices[0].logprobs for chunk in client.completions.create(**asked, stream=True)]
    assert [offset for piece in pieces if piece for offset in piece.text_offset] == whole.text_offset


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": " world"}, "Hello", "stop"),
        ({"stop": ["", "zebra", "."]}, "Hello world", "stop"),
        ({"max_tokens": 500, "max_completion_tokens": 2, "logit_bias": {"35": 100}}, "AA", "length"),
        ({"logit_bias": {"2": 100}}, "", "stop"),
    ],
)
def test_how_a_reply_ends(script, client, fields, text, reason):
    whole = client.chat.completions.create(**HELLO, **fields).choices[0]
    with client.chat.completions.stream(**HELLO, **fields) as stream:
        *_, last = (event.snapshot.choices[0] for event in stream if event.type == "chunk")
    for choice in (whole, last):
        assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", text, reason)


def test_every_event_is_one_line_and_the_last_is_done(script, http):
    script.reply = "a\u2028b\x85c\nd"
    with http.stream("POST", "/v1/completions", json={"model": "llama", "prompt": None, "stream": True}) as response:
        *lines, done = filter(None, response.iter_lines())
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert (response.headers["content-type"].split(";")[0], done) == ("text/event-stream", "data: [DONE]")
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == script.reply


def test_a_reply_follows_its_schema_or_says_that_it_was_cut(client):
    schema = {
        "type": "object",
        "properties": {"sunny": {"type": "boolean"}, "city": {"enum": ["Oslo", "Lima"]}},
        "required": ["sunny", "city"],
        "additionalProperties": False,
    }
    strict = {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema, "strict": True}}
    choice = client.chat.completions.create(**HELLO, response_format=strict, seed=1).choices[0]
    jsonschema.validate(json.loads(choice.message.content), schema)
    cut = client.chat.completions.create(**HELLO, response_format={"type": "json_object"}, max_tokens=1).choices[0]
    assert (choice.finish_reason, cut.finish_reason, cut.message.content[0]) == ("stop", "length", "{")
    strict["json_schema"]["schema"] = {"type": "no such type"}
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**HELLO, response_format=strict)
    assert refusal.value.param == "response_format"


def test_a_number_that_json_lacks_is_sent_as_null(client, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.api.logprobs._logprob", lambda candidate: math.nan)
    reply = client.chat.completions.create(**HELLO, logprobs=True, max_tokens=1, extra_body={"ignore_eos": True})
    assert reply.choices[0].logprobs.content[0].logprob is None
