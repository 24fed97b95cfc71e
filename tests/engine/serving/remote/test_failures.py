"""A failure of an endpoint is tried again where that can help, and never passes for a reply."""

import pytest

from tests.engine.serving.remote.mock import BREAK, DONE, Status, delta, event, saying, usage
from tokenpace import Delta, Finished, Request, Settings
from tokenpace.engine.core.events import Refused
from tokenpace.engine.core.policy import BENCH, CHAT, EVALUATE, GENERATE
from tokenpace.engine.serving.remote.failures import EndpointFault


def events_of(engine, policy=EVALUATE, **fields):
    return list(engine.stream_batch([Request(target="m@box", prompt="Hi", **fields)], policy=policy))


FAILURES = [
    (Status(402, {"message": "Pay"}), "endpoint_unpaid", 1),
    (Status(429, {"error": {"message": "You exceeded your current quota"}}), "endpoint_unpaid", 1),
    (Status(429), "endpoint_busy", 5),
    (Status(500), "endpoint_failed", 5),
    (Status(200, {"message": "Later"}), "endpoint_no_reply", 5),
    (Status(200, {"choices": [{"message": {"content": ""}, "finish_reason": "stop"}]}), "endpoint_no_reply", 5),
    ([DONE], "endpoint_no_reply", 5),
    ([delta("Half"), BREAK], "endpoint_cut", 5),
    ([delta("Half")], "endpoint_cut", 5),
    ([delta("Half"), event({"error": "overloaded"})], "endpoint_failed", 5),
]


@pytest.mark.parametrize(("answer", "code", "tries"), FAILURES)
def test_a_lasting_failure_is_an_error_with_a_code_and_leaves_no_run(engine, mock, answer, code, tries):
    mock.answers = [answer]
    *earlier, last = events_of(engine)
    assert isinstance(last, Refused) and isinstance(last.error, EndpointFault)
    assert (last.error.code, len(mock.bodies)) == (code, tries)
    assert not any(isinstance(each, Delta | Finished) for each in earlier)
    assert engine.history.count() == 0


def test_passing_failures_leave_no_trace_in_the_reply(engine, mock):
    mock.answers = [Status(500), [delta("Half"), BREAK], [DONE], saying("Whole")]
    events = events_of(engine)
    assert [each.text for each in events if isinstance(each, Delta)] == ["Whole"]
    assert (events[-1].run.text, events[-1].run.finish_reason) == ("Whole", "eos")


def test_a_model_that_ends_at_once_has_replied(engine, mock):
    mock.answers = [[delta(finish="stop"), usage(7, 1), DONE]]
    assert [notice.code for notice in events_of(engine)[-1].run.warnings] == ["empty_reply"]


@pytest.mark.parametrize(
    "answer", [Status(400, {"error": "max_tokens exceeds the context length"}), [delta(finish="content_filter"), DONE]]
)
def test_a_refusal_of_one_prompt_is_not_the_endpoint_s_fault(engine, mock, answer):
    mock.answers = [answer]
    assert not isinstance(events_of(engine, settings=Settings(max_tokens=9))[-1].error, EndpointFault)
    assert len(mock.bodies) == 1


@pytest.mark.parametrize(("policy", "refused"), [(EVALUATE, True), (GENERATE, True), (CHAT, False), (BENCH, False)])
def test_a_rejected_setting_is_refused_unless_the_policy_can_do_without(engine, mock, policy, refused):
    mock.answers = [Status(400, {"error": {"message": "Unsupported value", "param": "temperature"}}), saying("Hi")]
    last = events_of(engine, policy, settings=Settings(temperature=0))[-1]
    said = last.error if refused else last.run.warnings[0]
    assert (said.code, said.field) == ("setting_rejected" if refused else "setting_dropped", "settings.temperature")


@pytest.mark.parametrize(("arguments", "finish"), [('{"path": "a', "length"), ("", "length"), ("{oops", "tool_calls")])
def test_a_call_that_is_not_whole_is_never_delivered(engine, mock, arguments, finish):
    calls = [{"index": 0, "id": "a", "function": {"name": "save", "arguments": arguments}}]
    mock.answers = [[delta(tool_calls=calls), delta(finish=finish), usage(7, 3), DONE]]
    run = events_of(engine, tools=[{"name": "save"}])[-1].run
    assert run.tool_calls == ()
    assert "unreadable_call" in {notice.code for notice in run.warnings}


@pytest.mark.parametrize(("step", "code"), [(delta(reasoning="Hm"), "cut_in_thought"), (delta("{"), "json_cut")])
def test_a_cut_reply_has_the_notice_that_a_local_one_has(engine, mock, step, code):
    mock.answers = [[step, delta(finish="length"), usage(7, 1), DONE]]
    (notice,) = events_of(engine, settings=Settings(json_schema={}))[-1].run.warnings
    assert (notice.code, notice.field) == (code, "settings.max_tokens")


def test_a_closer_alone_ends_a_thought(engine, mock):
    mock.answers = [saying("Lyon? ", "No.</th", "ink>\n", "Nice")]
    run = events_of(engine)[-1].run
    assert (run.reasoning, run.text) == ("Lyon? No.", "Nice")


def test_after_a_lone_closer_the_model_s_next_thoughts_are_streamed_as_thoughts(engine, mock):
    mock.answers = [saying("Hm", "</think>", "Yes")] * 2 + [saying("Plain")]
    replies = [events_of(engine, CHAT) for _ in range(3)]
    assert ["".join(each.text for each in events if isinstance(each, Delta)) for events in replies[1:]] == [
        "Yes",
        "Plain",
    ]
    assert [(events[-1].run.reasoning, events[-1].run.text) for events in replies] == [("Hm", "Yes")] * 2 + [
        ("", "Plain")
    ]
