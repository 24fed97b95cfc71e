import itertools
import json
import socket
import threading
import time

import pytest

from tests.engine.serving.remote.mock import BREAK, DONE, HANG, Mock, Status, delta, event, saying, usage
from tokenpace import (
    Cancelled,
    Delta,
    Engine,
    Finished,
    InputError,
    ModelError,
    Progress,
    QualityRequest,
    Request,
    Settings,
    Started,
)
from tokenpace.engine.core.policy import CHAT
from tokenpace.engine.serving.remote.call import RemoteCall
from tokenpace.engine.serving.remote.chunks import read_chunk
from tokenpace.engine.serving.remote.endpoints import KeyRedactor
from tokenpace.engine.serving.remote.reply import RemoteReply


def ask(prompt="Hi", **fields):
    return Request(target="m@box", prompt=prompt, **fields)


def test_counts_come_from_usage_and_nothing_is_invented(mock):
    now, shown = [0.0], threading.Semaphore(0)

    def at(time_s):
        return lambda: now.__setitem__(0, time_s)

    counts = usage(30, 4, prompt_tokens_details={"cached_tokens": 10})
    empty = [delta(role="assistant"), delta(""), b": ping\n\n", b"data:\n\n", event({"choices": []}), event({})]
    steps = [*empty, at(2), delta("a"), shown.acquire, at(3.5), delta(" b c d"), shown.acquire, at(9)]
    mock.answers = [[*steps, delta(finish="length"), counts, DONE]]
    with Engine(endpoints={"box": mock.url}, clock=lambda: now[0]) as engine:
        deltas = []
        for item in engine.stream(ask(system="S")):
            if isinstance(item, Delta):
                deltas.append(item)
                shown.release()
        run = item.run
        assert engine.history.list() == [run]
    assert deltas == [Delta("a", (), ()), Delta(" b c d", (), ())]
    assert (run.target, run.text, run.finish_reason, run.warnings) == ("m@box", "a b c d", "length", [])
    assert (run.prompt_tokens, run.cached_tokens, run.completion_tokens) == (30, 10, 4)
    assert (run.ttft_s, run.total_s, run.decode_tps, run.prefill_tps) == (2, 3.5, 2, 10)
    assert (run.remote, run.counts_estimated, run.contended) == (True, False, False)
    assert (run.token_ids, run.token_times_s, run.model_disk_bytes, run.load_s) == ([], [], None, None)
    assert json.loads(run.prompt) == mock.bodies[0]["messages"]
    assert mock.keys == [None]


@pytest.mark.parametrize(("tokens", "total_s", "rate"), [(2, 2, 1), (3, 3, 1), (20, 2, 10)])
def test_the_rate_allows_for_a_counted_end_token_and_for_bundles(tokens, total_s, rate):
    reply = RemoteReply(RemoteCall(ask(), CHAT), KeyRedactor([]), lambda text: None)
    for time_s, step in enumerate([delta("a"), delta("b"), delta(finish="stop"), usage(7, tokens)], 1):
        reply.accept(read_chunk(step.decode().removeprefix("data:")), time_s)
    fields = reply.finish(None)
    assert (fields["total_s"], fields["decode_tps"], bool(fields["warnings"])) == (total_s, rate, tokens == 20)


@pytest.mark.parametrize("counts", [[], [usage(None, "3")], [usage(0, 0)]])
def test_without_usage_counts_are_estimates_and_not_chunks(engine, mock, counts):
    mock.answers = [[delta("x" * 40, "stop"), *counts, DONE]]
    run = engine.generate(ask())
    assert (run.counts_estimated, run.completion_tokens, run.decode_tps, run.prefill_tps) == (True, 10, None, None)
    assert "estimated" in run.warnings[0]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_reasoning_is_folded(engine, mock, name):
    thought = [delta(**{name: "Hm"}), delta(**{name: "m."})]
    mock.answers = [[*thought, *saying("Yes")], [*thought, delta(finish="length"), DONE]]
    assert [(run.reasoning, run.text) for run in map(engine.generate, [ask(), ask()])] == [
        ("Hmm.", "Yes"),
        ("Hmm.", ""),
    ]


@pytest.mark.parametrize(
    "answer",
    [
        saying("\ud83d", "\ude80\u2028"),
        [delta("🚀\u2028", "stop"), BREAK],
        [delta([{"type": "text", "text": "🚀\u2028"}]), DONE, HANG],
        Status(200, {"choices": [{"message": {"content": "🚀\u2028"}, "finish_reason": "stop"}]}),
    ],
    ids=["split pair", "no DONE", "no finish reason", "not streamed"],
)
def test_other_ways_to_send_a_whole_reply(engine, mock, answer):
    mock.answers = [answer]
    run = engine.generate(ask())
    assert (run.text, run.finish_reason) == ("🚀\u2028", "eos")


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ([], "cut short"),
        ([b'data: {"choi'], "cut short"),
        ([BREAK], "cut short"),
        ([event({"error": {"message": "out of memory"}}), DONE], "out of memory"),
        ([b"data: <html>\n\n"], "other than"),
    ],
)
def test_a_stream_cut_short_keeps_its_text_and_is_not_retried(engine, mock, ending, message):
    mock.answers = [[usage(7, 1), delta("Half"), *ending], saying("Whole")]
    run = engine.generate(ask())
    assert (run.text, run.finish_reason, run.counts_estimated, len(mock.bodies)) == ("Half", "error", True, 1)
    assert message in run.error
    assert engine.generate(ask()).text == "Whole"


@pytest.mark.slow
def test_silence_and_endless_empty_chunks_time_out(home, mock):
    home.mkdir()
    (home / "config.toml").write_text(f'[endpoints.box]\nurl = "{mock.url}"\ntimeout_s = 0.5')
    mock.answers = [HANG, itertools.chain([delta("Half")], itertools.cycle([delta(""), lambda: time.sleep(0.05)]))]
    with Engine() as engine:
        with pytest.raises(ModelError, match=r"nothing for 0\.5 s"):
            engine.generate(ask())
        run = engine.generate(ask())
    assert (run.text, run.finish_reason, len(mock.bodies)) == ("Half", "error", 2)


def test_retry_after_is_waited_for_and_is_not_first_token_time(mock):
    now = [0.0]

    def busy(body):
        now[0] += 5
        return Status(429, headers={"Retry-After": "0.3"})

    mock.answers = [busy, Status(503, headers={"Retry-After": "Thu, 01 Jan 2015 00:00:00 GMT"}), saying("Hi")]
    with Engine(endpoints={"box": mock.url}, clock=lambda: now[0]) as engine:
        began = time.monotonic()
        *events, finished = engine.stream(ask())
    assert time.monotonic() - began >= 0.3
    assert [e.stage for e in events if isinstance(e, Progress)] == ["resolve", "wait", "wait"]
    assert (finished.run.text, finished.run.queue_s, finished.run.ttft_s) == ("Hi", 5, 0)


@pytest.mark.parametrize(
    ("answer", "error", "message", "tries"),
    [
        (Status(429, headers={"Retry-After": "0"}), ModelError, "busy", 5),
        (Status(429, headers={"Retry-After": "3600"}), ModelError, "3,600 s", 1),
        (Status(401), ModelError, "TOKENPACE_ENDPOINT_BOX_KEY", 1),
        (Status(404, {"error": "no model m"}), InputError, "no model m", 1),
        (Status(400, {"error": {"message": "too long"}}), InputError, "too long", 1),
        (Status(500, "<html>"), ModelError, r"failed \(500\)\.$", 3),
    ],
)
def test_refusals_name_their_cause(engine, mock, answer, error, message, tries):
    mock.answers = [answer]
    with pytest.raises(error, match=message):
        engine.generate(ask())
    assert (len(mock.bodies), engine.history.count()) == (tries, 0)


def test_no_redirect_is_followed(engine, mock):
    with Mock() as other:
        mock.answers = [Status(307, headers={"Location": other.url + "/chat/completions"})]
        with pytest.raises(ModelError, match="redirect"):
            engine.generate(ask())
        assert other.bodies == []


def test_a_server_that_is_down():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with Engine(endpoints={"box": url}) as engine, pytest.raises(ModelError, match="box cannot be reached"):
            engine.generate(ask())


def test_stop_closes_the_connection_while_the_server_is_silent(engine, mock):
    mock.answers = [[delta("Half"), HANG], HANG]
    for item in (stream := engine.stream(ask())):
        if isinstance(item, Delta):
            stream.cancel()
    assert (item.run.text, item.run.finish_reason, engine.history.count()) == ("Half", "cancelled", 1)
    assert mock.left.wait(30)
    mock.hanging.clear(), mock.left.clear()
    stream = engine.stream(ask())
    assert mock.hanging.wait(30)
    stream.cancel()
    with pytest.raises(Cancelled):
        list(stream)
    assert mock.left.wait(30)


def test_settings_that_are_rejected_lacking_or_ignored_are_reported(engine, mock):
    detail = [{"loc": ["body", "top_k"], "msg": "Extra inputs", "input": {"temperature": 0}}]
    mock.answers = [
        Status(422, {"detail": detail}),
        Status(400, {"error": "Unknown: stream_options"}),
        saying("a", "b"),
    ]
    asked = {"top_k": 5, "min_p": 0.1, "ignore_eos": True, "eos_token": 3}
    request = ask(template="chatml", settings=Settings(temperature=0, top_p=0, max_tokens=1, **asked))
    run = list(engine.stream(request, policy=CHAT))[-1].run
    sent = mock.bodies[-1]
    assert (sent["temperature"], sent["top_p"]) == (0, 1)
    assert not {"top_k", "stream_options", "eos_token"} & sent.keys()
    assert (run.settings.top_k, run.settings.eos_token, run.settings.min_p) == (None, None, 0.1)
    expected = ["rejected top_k", "eos_token, template", "min_p, ignore_eos", "ended early", "wrote more"]
    assert all(part in warning for part, warning in zip(expected, run.warnings, strict=True))
    (warning,) = engine.generate(ask(settings=Settings(json_schema={"type": "object"}))).warnings
    assert mock.bodies[-1]["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert "not JSON" in warning


def test_a_length_or_a_schema_is_never_dropped(engine, mock):
    mock.answers = [Status(400, {"error": "max_tokens and json_schema in response_format are not allowed"})]
    with pytest.raises(InputError, match="not allowed"):
        engine.generate(ask(settings=Settings(max_tokens=9, json_schema={"type": "object"})))
    assert len(mock.bodies) == 1


def test_a_stop_text_that_the_server_ignores_still_ends_the_reply(engine, mock):
    mock.answers = [[delta("a</e"), delta("nd>b"), delta("c"), HANG]]
    run = engine.generate(ask(settings=Settings(stop="</end>")))
    assert (run.text, run.finish_reason) == ("a", "stop")
    assert "past a stop" in run.warnings[0]


@pytest.mark.parametrize("fields", [{"raw": True}, {"system": "S"}])
def test_a_repeat_sends_the_same_and_asks_llama_cpp_to_reuse_nothing(engine, mock, fields):
    mock.owner = "llamacpp"
    run = engine.generate(ask("[1]", settings=Settings(repetition_penalty=1.2), **fields))
    *_, again = engine.repeat(engine.history.list()[0])
    assert (again.run.kind, again.run.settings, run.warnings) == ("repeat", run.settings, [])
    assert mock.bodies[1] == mock.bodies[0] | {"cache_prompt": False, "repeat_penalty": 1.2}
    assert mock.paths == ["/v1/completions" if "raw" in fields else "/v1/chat/completions"] * 2


@pytest.mark.parametrize("together", [False, True])
def test_a_comparison_mixes_local_and_remote(engine, mock, script, llama, together):
    mock.answers = [lambda body: saying("far") if body["model"] == "m" else Status(404)]
    targets = ["m@box", f"{llama}@cpu", "other@box", "m@box"]
    events = list(engine.compare([Request(target=target, prompt="Hi") for target in targets], together=together))
    runs = {e.index: e.run for e in events if isinstance(e, Finished)}
    assert {index: run.text for index, run in runs.items()} == {0: "far", 1: script.reply, 3: "far"}
    assert len({run.settings.seed for run in runs.values()}) == 1
    others = [e for e in events if not isinstance(e, Progress | Started | Delta | Finished)]
    assert [(type(e).__name__, e.index) for e in others] == [("Refused", 2)]


def test_what_needs_the_model_refuses_a_remote_target(engine):
    run = engine.generate(ask())
    for work in (
        lambda: engine.inspect(run),
        lambda: engine.branch(run, 0, 1),
        lambda: engine.studies.stream(QualityRequest(target="m@box")),
        lambda: engine.models.load("m@box"),
        lambda: engine.models.convert("m@box"),
    ):
        with pytest.raises(InputError, match="remote endpoint will not do"):
            list(work())


def test_reasoning_stays_out_of_json(engine, mock):
    mock.answers = [[delta(reasoning_content="Hmm"), *saying("{}")]]
    assert engine.generate(Request(target="m@box", prompt="Hi", settings=Settings(json_schema={}))).text == "{}"
