import json

from tests.engine.serving.remote.mock import DONE, Status, _Handler, event
from tokenpace import Engine, Message, Request


def calling(**call):
    return event({"choices": [{"delta": {"tool_calls": [call]}}]})


def test_tools_pass_through_in_both_directions(engine, mock):
    ending = event({"choices": [{"delta": {}, "finish_reason": "tool_calls"}]})
    pieces = [
        calling(index=0, id="call_1", function={"name": "add", "arguments": '{"a"'}),
        calling(index=1, id="call_2", function={"name": "add", "arguments": "{}"}),
        calling(index=0, function={"arguments": ": 1}"}),
    ]
    mock.answers = [[*pieces, ending, DONE]]
    asked = {"target": "m@box", "tools": [{"name": "add"}]}
    run = engine.generate(Request(prompt="Add", forced_tool="add", **asked))
    assert [(call.id, json.loads(call.arguments)) for call in run.tool_calls] == [("call_1", {"a": 1}), ("call_2", {})]
    assert (run.finish_reason, mock.bodies[0]["tool_choice"]["function"]) == ("eos", {"name": "add"})

    result = Message(role="tool", content="1", tool_call_id="call_1")
    again = engine.generate(Request(messages=[run.as_message(), result], **asked))
    called, answered = mock.bodies[1]["messages"]
    assert (called["tool_calls"][0]["function"]["arguments"], answered["tool_call_id"]) == ('{"a": 1}', "call_1")
    list(engine.repeat(again))
    assert mock.bodies[2]["tools"] == mock.bodies[1]["tools"] and mock.bodies[2]["messages"] == [called, answered]


def test_requests_reuse_one_connection(engine, mock, monkeypatch):
    connections, accept = [], mock.process_request
    monkeypatch.setattr(mock, "process_request", lambda *given: connections.append(given) or accept(*given))
    monkeypatch.setattr("tokenpace.engine.serving.remote.client._LAST_BYTES_S", 60)
    monkeypatch.setattr("tokenpace.engine.serving.remote.client.KEPT_OPEN_S", 600)
    assert [engine.generate(Request(target="m@box", prompt="Hi")).text for _ in range(3)] == ["Hello world"] * 3
    assert len(connections) == 1


def test_a_server_that_speaks_only_under_v3_is_found(mock, monkeypatch):
    listing = _Handler.do_GET

    def only_v3(handler):
        return listing(handler) if handler.path == "/v3/models" else handler._answer(Status(400, {"error": "No"}))

    monkeypatch.setattr(_Handler, "do_GET", only_v3)
    with Engine(endpoints={"box": mock.url.removesuffix("/v1")}) as engine:
        engine.generate(Request(target="m@box", prompt="Hi"))
    assert mock.paths == ["/v3/chat/completions"]


def test_another_name_for_the_model_is_pointed_out_once(engine, mock):
    mock.answers = [[event({"model": "other", "choices": [{"delta": {"content": "Hi"}}]}), DONE]]
    runs = [engine.generate(Request(target="m@box", prompt="Hi")) for _ in range(3)]
    assert [any("as the model other" in warning for warning in run.warnings) for run in runs] == [True, False, False]
