import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_until
from tests.support.scripted import use_backend
from tokenpace import Request, Settings
from tokenpace.engine.core.policy import BENCH, CHAT
from tokenpace.engine.hosting.redaction import redact_paths
from tokenpace.ui.server import gate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # /v1/completions is deprecated
HELLO = {"model": "llama", "messages": [{"role": "user", "content": "Hello"}]}
JSON = {"Content-Type": "application/json"}
LONG = {"max_tokens": 500, "ignore_eos": True}


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return sum(s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items())


def connect(url, **fields):
    body = json.dumps(HELLO | fields).encode()
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    return connection


def test_what_is_wrong_or_lacking_is_refused_by_name(script, http):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    chat = [
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"type": "function", "function": {"name": "two words"}}]},
        {"add_generation_prompt": False},
        {"tool_choice": "required"},
        {"mirostat": 2},
        {"min_tokens": 5},
        {"temperature": -1},
        {"temperature": "hot"},
        {"n": 65},
        {"max_tokens": 0},
        {"top_logprobs": 2},
        {"logit_bias": {"word": 1}},
        {"response_format": {"type": "json_schema"}},
        {"messages": image},
        {"messages": [{"role": "tool", "content": "4"}]},
        {"messages": []},
        {"model": None},
    ]
    text = [{"max_tokens": 0}, {"suffix": "."}, {"best_of": 2}, {"prompt": [-1]}, {"prompt": [[]]}, {"n": 33}]
    for route, base, cases in [("chat/", HELLO, chat), ("", {"model": "llama", "prompt": ["a", "b"]}, text)]:
        for case in cases:
            response = http.post(f"/v1/{route}completions", json=base | case | {"stream": True})
            (name,), error = case, response.json()["error"]
            assert (response.status_code, error["type"]) == (400, "invalid_request_error"), case
            assert error["param"].startswith(name) and name in error["message"]
    assert script.steps == 0
    idle = {"echo": False, "suffix": None, "n": 2, "best_of": 2, "user": "me", "seed": None, "stream_options": None}
    assert http.post("/v1/completions", json={"model": "llama", "prompt": "a", **idle}).status_code == 200


def test_a_broken_request_gets_an_error_in_the_same_shape(script, http):
    def status(response):
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}
        return response.status_code

    start = b'{"model": "llama", "prompt": '
    bodies = [b"", b"{", b"[]", b"\xff", b"[" * 100_000, start + b'"\\ud800"}', start + b'"", "top_p": NaN}']
    for body in [*bodies, start + b'"", "\\ud800": 1}']:
        assert status(http.post("/v1/completions", content=body, headers=JSON)) == 400, body[:80]
    large = b" " * (gate.MAX_API_BODY_BYTES + 1)
    for body in (large, iter([large])):
        assert status(http.post("/v1/completions", content=body, headers=JSON)) == 413
    assert (status(http.get("/v1/completions")), status(http.post("/v1/images", json={}))) == (405, 404)


def test_a_failure_has_a_status_before_the_first_token_and_is_a_chunk_after_it(script, client, llama):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="llama", prompt=["short", "xq " * 2000], stream=True)
    assert refusal.value.code == "context_length_exceeded"

    def fail(position):
        if position == failing:
            raise OSError(f"cannot read {llama}/model.safetensors")

    script.before_step, failing = fail, 0
    with pytest.raises(openai.InternalServerError, match=r"cannot read llama/model\.safetensors"):
        client.chat.completions.create(**HELLO, stream=True)
    failing = 1
    stream = client.chat.completions.create(**HELLO, stream=True)
    assert next(stream).choices[0].delta.content
    with pytest.raises(openai.APIError, match="cannot read llama/"):
        list(stream)
    failing = None
    assert client.chat.completions.create(**HELLO).choices[0].message.content == "Hello world."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("position", [0, 3])
def test_a_dropped_connection_cancels_running_work(script, url, http, engine, stream, position):
    reached, resume = script.pause_at(position)
    with connect(url, stream=stream, **LONG) as connection:
        assert reached.wait(60)
        if stream and position:
            assert connection.recv(15) == b"HTTP/1.1 200 OK"
        else:
            assert metric(http, "tokenpace_api_open_requests") == 1
            connection.setblocking(False)
            with pytest.raises(BlockingIOError):
                connection.recv(1)
    wait_until(lambda: metric(http, "tokenpace_api_open_requests") == 0)
    resume.set()
    (run,) = wait_until(engine.history.list)
    assert run.finish_reason == "cancelled" and run.completion_tokens <= position + 1


def test_many_can_wait_and_leave_while_the_server_still_answers(script, url, http, engine, llama, monkeypatch):
    def waiting():
        return sum(thread.name == "tokenpace-api-stream" for thread in threading.enumerate())

    reached, resume = script.pause_at(1)
    ahead = engine.stream(Request(target=f"{llama}@cpu", prompt="Hi"), policy=BENCH)
    assert reached.wait(60)
    with contextlib.ExitStack() as stack:
        for number in range(50):
            stack.enter_context(connect(url, stream=bool(number % 2), **LONG))
        wait_until(lambda: waiting() == 50)
        assert http.get("/v1/models").status_code == http.get("/health").status_code == 200
        monkeypatch.setattr(gate, "MAX_OPEN_API_REQUESTS", 50)
        refused = http.post("/v1/chat/completions", json=HELLO)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    wait_until(lambda: metric(http, "tokenpace_api_responses_total", status="499") == 50)
    resume.set()
    list(ahead)
    wait_until(lambda: waiting() == 0)
    assert [run.kind for run in engine.history.list() if run.completion_tokens] == ["bench"]


def test_metrics_count_every_kind_of_run(script, client, http, engine, llama):
    usage = client.chat.completions.create(**HELLO).usage
    list(engine.stream(Request(target=f"{llama}@cpu", prompt="Hi", settings=Settings(max_tokens=2)), policy=CHAT))
    assert metric(http, "tokenpace_prompt_tokens_total", kind="api", target="llama@cpu/fp32") == usage.prompt_tokens
    assert metric(http, "tokenpace_completion_tokens_total") == usage.completion_tokens + 2
    assert metric(http, "tokenpace_runs_total", kind="chat", finish_reason="length") == 1
    total = sum(run.ttft_s for run in engine.history.list())
    assert metric(http, "tokenpace_time_to_first_token_seconds_sum") == pytest.approx(total)


@settings(max_examples=30)
@given(st.lists(st.from_regex(r"[a-z][a-z0-9._-]{0,8}[a-z]", fullmatch=True), min_size=1, max_size=4))
def test_no_message_shows_a_path(steps):
    tail, folders = "/".join(steps), {"/srv/my models/llama": "llama", "/srv/my data": "…"}
    for path in (f"/{tail}", f"~/{tail}", f"/srv/my data/{tail}", "C:\\" + "\\".join(steps), f"http://{tail}"):
        assert redact_paths(f"Cannot read {path}. See ('{path}').", folders) == "Cannot read …. See ('…')."
    kept = f"org/{tail}@cpu/fp32 lacks #/{tail}, in 3 / 4 tokens/s at /completions and /chat/completions."
    assert redact_paths(f"/srv/my models/llama@cpu: {kept}", folders) == f"llama@cpu: {kept}"


def test_stopping_tells_a_caller_whose_model_is_still_loading(script, engine, http, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def load(files):
        began.set()
        may_end.wait()
        return script

    use_backend(monkeypatch, load)
    with ThreadPoolExecutor() as pool:
        try:
            asked = pool.submit(http.post, "/v1/chat/completions", json=HELLO)
            assert began.wait(60)
            pool.submit(engine.stop).result(60)
            answer = asked.result(60)
        finally:
            may_end.set()
    assert (answer.status_code, answer.json()["error"]["message"]) == (503, "The server is shutting down.")
