import openai
import pytest

from tests.support import tiny

pytestmark = pytest.mark.slow


def chat(filler):
    turns = [("user", "The code is 4172. " + "#" * filler), ("assistant", "Noted."), ("user", "What is the code?")]
    return {"model": "llama", "messages": [{"role": role, "content": text} for role, text in turns]}


def test_a_chat_that_fits_is_sent_whole_and_its_reply_is_capped(script, client, engine):
    script.reply = [40]
    reply = client.chat.completions.create(**chat(900), max_tokens=4096)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")
    assert "4172" in engine.history.list()[0].prompt and "capped" in " ".join(reply.warnings)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_that_does_not_fit_is_refused(script, client, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**chat(1100), max_tokens=12, stream=stream)
    assert (refusal.value.code, script.steps) == ("context_length_exceeded", 0)


def test_reasoning_effort_none_switches_thinking_off(serve, script, engine, tmp_path):
    switch = "{{ messages[-1].content }}{% if enable_thinking is false %}<think></think>{% endif %}"
    models = [
        tiny.save_model(tmp_path / name, template=text) for name, text in [("a", switch), ("b", "{{ 1 }}<think>")]
    ]
    client = openai.OpenAI(base_url=serve(*(f"{model}@cpu" for model in models)) + "/v1", api_key="none")
    client.chat.completions.create(**chat(0) | {"model": "a"}, reasoning_effort="none")
    assert engine.history.list()[0].prompt.endswith("<think></think>")
    client.chat.completions.create(**chat(0) | {"model": "b"}, reasoning_effort="none")
    assert engine.history.list()[0].prompt.rstrip().endswith("</think>")
