"""What real clients send beyond the protocols' core: agents' loops, files, and fields of their own."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engine.serving.remote.mock import Mock, saying
from tests.support import documents, wait_until
from tokenpace import Engine

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "Hi"}]
GRANITE = "ibm-granite/granite-4.0-350m"


def run_agent(url, model, responses, question, streamed=False, after_call=lambda: None):
    import agents

    agents.set_tracing_disabled(True)
    towns = []

    @agents.function_tool
    def get_weather(town: str) -> str:
        """Get the current weather in a town."""
        towns.append(town)
        after_call()
        return "Snow, -7 C"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            protocol = agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel
            settings = agents.ModelSettings(temperature=0, max_tokens=200)
            agent = agents.Agent("Guide", model=protocol(model, client), tools=[get_weather], model_settings=settings)
            if not streamed:
                return await agents.Runner.run(agent, question)
            result = agents.Runner.run_streamed(agent, question)
            async for _ in result.stream_events():
                pass
            return result

    with ThreadPoolExecutor(1) as thread:  # the browser's tests leave Playwright's event loop running on this one
        return thread.submit(asyncio.run, run()).result().final_output, towns


def test_the_agents_sdk_runs_a_tool_loop_over_both_protocols(script, url):
    for responses in (True, False):
        for streamed in (True, False):
            script.reply = (
                '<think>Hm</think><tool_call>{"name": "get_weather", "arguments": {"town": "Oslo"}}</tool_call>'
            )
            answered = run_agent(url, "llama", responses, "Hi", streamed, lambda: setattr(script, "reply", "Cold"))
            assert answered == ("Cold", ["Oslo"]), (responses, streamed)


def test_granite_with_real_weights_calls_a_tool_in_its_own_format_and_uses_the_result(serve, engine):
    list(engine.models.load(f"{GRANITE}@cpu/fp32"))
    answer, towns = run_agent(serve(f"{GRANITE}@cpu/fp32"), GRANITE, True, "What is the weather in Tromso?")
    assert towns == ["Tromso"]
    assert "snow" in answer.lower()
    assert not any(run.warnings for run in engine.history.list())


def test_fields_that_cannot_change_the_reply_are_accepted(script, http):
    idle = {"client_metadata": {"a": "1"}, "litellm_trace_id": "t", "session_id": "s", "stream_options": {"a": 1}}
    echoed = [
        *ASK,
        {"role": "assistant", "content": "Yes", "provider_specific_fields": {}, "refusal": "", "id": 1},
        *ASK,
    ]
    tool = {"name": "f", "defer_loading": False}
    for route, fields in {
        "chat/completions": {"messages": echoed, "reasoning_effort": "max", "tools": [{"function": tool}]},
        "responses": {"input": echoed, "reasoning": {"effort": "max"}, "truncation": "auto"},
        "messages": {"messages": echoed, "max_tokens": 9, "metadata": {"user_id": "u"}, "context_management": {}},
    }.items():
        response = http.post(f"/v1/{route}", json={"model": "llama", **idle, **fields})
        assert response.status_code == 200, response.text


def test_a_kind_of_tool_or_part_that_is_lacking_is_named(script, http):
    audio = [{"role": "user", "content": [{"type": "input_audio"}]}]
    for route, fields, named in [
        ("responses", {"input": "Hi", "tools": [{"type": "function", "name": "f"}, {"type": "mcp"}]}, "mcp"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("chat/completions", {"messages": ASK, "tools": [{"type": "custom", "custom": {}}]}, "custom"),
        ("chat/completions", {"messages": audio}, "input_audio"),
    ]:
        response = http.post(f"/v1/{route}", json={"model": "llama", **fields})
        assert (response.status_code, f"'{named}'" in response.json()["error"]["message"]) == (400, True), response.text


def test_a_forced_tool_that_is_not_given_is_blamed_on_tool_choice_in_each_protocol(script, http):
    for route, fields in {
        "chat/completions": {"messages": ASK, "tool_choice": {"function": {"name": "f"}}},
        "responses": {"input": "Hi", "tool_choice": {"type": "function", "name": "f"}},
        "messages": {"messages": ASK, "max_tokens": 9, "tool_choice": {"type": "any"}},
    }.items():
        response = http.post(f"/v1/{route}", json={"model": "llama", **fields})
        assert (response.status_code, "`tool_choice`" in response.text) == (400, True), response.text


def test_ollama_s_routes_point_to_ours(http):
    for response in (http.get("/api/tags"), http.post("/api/chat", json={})):
        assert (response.status_code, "/v1" in response.json()["error"]) == (404, True)


def file_part(data):
    return {"filename": "lease.pdf", "file_data": "data:application/pdf;base64," + base64.b64encode(data).decode()}


def send_file(client, data):
    messages = [{"role": "user", "content": [{"type": "file", "file": data}, {"type": "text", "text": "Rent?"}]}]
    return client.chat.completions.create(model="llama", messages=messages)


def test_a_file_reaches_the_model_alike_in_each_protocol(script, client, claude, engine):
    part = file_part(documents.pdf("The rent is 900."))
    send_file(client, part)
    content = [{"type": "input_file", **part}, {"type": "input_text", "text": "Rent?"}]
    client.responses.create(model="llama", input=[{"role": "user", "content": content}])
    for source in (
        {"type": "base64", "media_type": "application/pdf", "data": part["file_data"].partition(",")[2]},
        {"type": "text", "media_type": "text/plain", "data": "The rent is 900."},
    ):
        content = [{"type": "document", "source": source, "title": "lease.pdf"}, {"type": "text", "text": "Rent?"}]
        claude.messages.create(model="llama", max_tokens=9, messages=[{"role": "user", "content": content}])
    first, *others = [run.prompt for run in engine.history.list()]
    assert "The rent is 900." in first
    assert others == [first] * 3
    assert "no text" in send_file(client, file_part(documents.pdf("Rent", ""))).warnings[0]
    for data, said in ((file_part(documents.pdf("")), "probably a scan"), ({"file_id": "file-1"}, "file_data")):
        with pytest.raises(openai.BadRequestError, match=said):
            send_file(client, data)


def test_a_visitor_s_files_are_limited_in_size_and_count_towards_the_rate(script, serve, llama):
    url = serve(f"{llama}@cpu", limits={"upload_bytes": 100, "requests_per_minute": 1})
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    wait_until(lambda: client.models.list().data)
    with pytest.raises(openai.BadRequestError, match="larger than the limit"):
        send_file(client, file_part(b"a" * 101))
    with pytest.raises(openai.RateLimitError):
        send_file(client, file_part(b"a" * 101))


def test_a_whole_reply_has_no_thought_that_a_lone_closer_ended(serve, tmp_path):
    with Mock() as mock, Engine(tmp_path / "front", endpoints={"box": mock.url}) as front:
        mock.answers = [saying("Lyon? ", "No.", "</think>", "Nice")]
        client = openai.OpenAI(base_url=serve("m@box", engine=front) + "/v1", api_key="none")
        message = json.loads(client.chat.completions.create(model="m@box", messages=ASK).choices[0].message.to_json())
    assert (message["reasoning_content"], message["content"]) == ("Lyon? No.", "Nice")
