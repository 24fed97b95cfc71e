import anthropic
import pydantic
import pytest

from tests.support import tiny, wait_until

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "Add them"}]
HELLO = {"model": "llama", "max_tokens": 200, "messages": ASK}
ADD = {"name": "add", "input_schema": {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}}


def reply_to(claude, stream, **fields):
    if not stream:
        return claude.messages.create(**HELLO | fields)
    with claude.messages.stream(**HELLO | fields) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_thoughts_text_and_calls_are_blocks_that_can_be_sent_back(script, claude, engine, stream):
    script.reply = '<think>Hm</think>Adding.<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    reply = reply_to(claude, stream, tools=[ADD], system=system, thinking={"type": "enabled", "budget_tokens": 99})
    (thought, text, call), run = reply.content, engine.history.list()[0]
    assert (thought.thinking, text.text, call.input, reply.stop_reason) == ("Hm", "Adding.", {"a": 2}, "tool_use")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (run.prompt_tokens, run.completion_tokens)
    assert "system: Be brief" in run.prompt

    script.reply = "Three"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "overflow", "is_error": True}
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    reply = reply_to(claude, stream, tools=[ADD], messages=ASK + turns)
    assert (reply.content[0].text, reply.stop_reason) == ("Three", "end_turn")
    assert "add returned: Error: overflow" in engine.history.list()[0].prompt


@pytest.mark.parametrize("stream", [False, True])
def test_the_reason_for_stopping_names_the_stop_text(script, claude, stream):
    reply = reply_to(claude, stream, stop_sequences=["never", " world"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Hello", "stop_sequence", " world")
    assert reply_to(claude, stream, max_tokens=1).stop_reason == "max_tokens"


class Flag(pydantic.BaseModel):
    on: bool


def test_a_forced_call_a_schema_and_a_prefill_are_obeyed(claude, engine):
    (call,) = reply_to(claude, False, tools=[ADD], tool_choice={"type": "tool", "name": "add"}).content
    assert call.input in ({"a": 1}, {"a": 2})
    assert isinstance(claude.messages.parse(**HELLO, output_format=Flag).parsed_output, Flag)
    reply_to(claude, False, max_tokens=1, messages=[*ASK, {"role": "assistant", "content": "one,"}])
    assert engine.history.list()[0].prompt.endswith("assistant: one,")


def test_tokens_are_counted_as_they_are_read_without_loading_the_model(script, claude, engine):
    asked = {"model": "llama", "system": "Be brief", "tools": [ADD], "messages": ASK}
    long = claude.messages.count_tokens(**asked | {"messages": [{"role": "user", "content": "#" * 2000}]})
    counted = claude.messages.count_tokens(**asked).input_tokens
    assert (long.input_tokens > 2000, script.steps) == (True, 0)
    assert counted == reply_to(claude, False, **asked).usage.input_tokens


def test_errors_have_anthropic_s_shape_and_the_key_comes_in_x_api_key(script, serve, llama):
    url = serve(f"{llama}@cpu", key="sesame")
    right, wrong = (anthropic.Anthropic(base_url=url, api_key=key, max_retries=0) for key in ("sesame", "sesam"))
    linked = [{"type": "image", "source": {"type": "url", "url": f"{url}/health"}}]
    for client, fields, kind, said in [
        (wrong, {}, "authentication_error", "key"),
        (right, {"model": "other"}, "not_found_error", "no such model"),
        (right, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", "bash_20250124"),
        (right, {"messages": [{"role": "user", "content": linked}]}, "invalid_request_error", "'url'"),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=said) as refusal:
            client.messages.create(**HELLO | fields)
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)

    def fail(position):
        if position == 2:
            raise OSError("the disk is gone")

    script.before_step = fail
    with pytest.raises(anthropic.APIStatusError, match="the disk is gone"):
        reply_to(right, True)


def test_public_mode_s_limits_hold_on_both_routes(script, serve, llama):
    limits = {"reply_tokens": 200, "prompt_characters": 100, "requests_per_minute": 1}
    claude = anthropic.Anthropic(base_url=serve(f"{llama}@cpu", limits=limits), api_key="none", max_retries=0)
    wait_until(lambda: claude.models.list().data)
    long = [{"role": "user", "content": "#" * 400}]
    for fields, said in (({"max_tokens": 201}, "200 tokens"), ({"messages": long}, "limit is 100")):
        with pytest.raises(anthropic.BadRequestError, match=said):
            reply_to(claude, False, **fields)
    assert claude.messages.count_tokens(model="llama", messages=long).input_tokens == 100, "it is not tokenised"
    exact = len(tiny.byte_level_bpe().encode("user: Add them\nassistant:").ids)
    assert claude.messages.count_tokens(model="llama", messages=ASK).input_tokens == exact
    assert reply_to(claude, False).content[0].text == script.reply
    with pytest.raises(anthropic.RateLimitError):
        reply_to(claude, False)
