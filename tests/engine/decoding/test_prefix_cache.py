import threading

import pytest

from tests.support import wait_until
from tokenpace import ContextLengthError, Engine, Finished, Message, Request, Settings, Started
from tokenpace.engine.core.policy import API, BATCH, BENCH, CHAT, COMPARE, GENERATE, LOAD
from tokenpace.engine.serving import scheduler

GREEDY = Settings(temperature=0, max_tokens=8, ignore_eos=True, speculate=False)
STORY = "Once upon a time there was a lighthouse. " * 8


def turns(*texts):
    return [Message(role=("user", "assistant")[n % 2], content=text) for n, text in enumerate(texts)]


@pytest.mark.parametrize("device", ["cpu", "openvino"])
def test_next_turns_regenerations_and_edits_reuse_their_start_and_change_nothing(shared_engine, llama, device):
    def ask(*texts, key=f"reuse on {device}"):
        request = Request(target=f"{llama}@{device}/fp32", messages=turns(*texts), settings=GREEDY, reuse_key=key)
        return shared_engine.generate(request)

    first = ask(STORY)
    assert first.cached_tokens == 0
    following = ask(STORY, "The end", "And then?")
    assert following.cached_tokens >= first.prompt_tokens
    assert following.prefill_tps == (following.prompt_tokens - following.cached_tokens) / following.ttft_s
    assert 0 < ask("Another chat").cached_tokens < 10  # which copies its few tokens, and leaves the first chat whole
    again, edited = ask(STORY, "The end", "And then?"), ask(STORY, "The end", "Why?")
    assert again.cached_tokens == again.prompt_tokens - 1
    assert first.prompt_tokens < edited.cached_tokens < edited.prompt_tokens - 5
    assert following.token_ids == again.token_ids == ask(STORY, "The end", "And then?", key=None).token_ids
    assert edited.token_ids == ask(STORY, "The end", "Why?", key=None).token_ids


def test_nothing_is_reused_across_keys_or_in_a_timed_run(engine, llama):
    def cached(policy=CHAT, **fields):
        request = Request(target=f"{llama}@cpu", prompt=STORY, settings=GREEDY, **fields)
        return list(engine.stream(request, policy=policy))[-1].run.cached_tokens

    assert [cached(), cached(reuse_key="other"), cached(reuse_key=None), cached(reuse_key=None)] == [0] * 4
    assert [cached(policy) for policy in (BENCH, COMPARE, BATCH, LOAD, BENCH)] == [0] * 5
    assert cached() == cached(reuse_key="other") > 0


def test_a_seeded_sample_has_the_very_same_logits_whatever_ran_before(llama):
    settings = Settings(temperature=1, seed=5, max_tokens=12, ignore_eos=True)
    request = Request(target=f"{llama}@cpu/bf16", prompt="q#" * 150, raw=True, settings=settings, logprobs=0)
    with Engine() as engine:
        first, second = (list(engine.stream(request))[-1] for _ in range(2))
        among_others = list(engine.stream_batch([request, request.model_copy(update={"prompt": "a"})], policy=API))
    third = next(event for event in among_others if hasattr(event, "run") and event.index == 0)
    assert (first.run.cached_tokens, second.run.cached_tokens, third.run.batch_size) == (0, 256, 1)
    assert first.choices == second.choices == third.choices


def test_ended_sequences_are_kept_within_bounds(engine, llama, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.decoding.prefix_cache.KEPT_SEQUENCES", 2)

    def cached(key):
        return engine.generate(
            Request(target=f"{llama}@cpu", prompt="Hi", settings=GREEDY, reuse_key=key)
        ).cached_tokens

    assert [bool(cached(key)) for key in "abacab"] == [False, False, True, False, True, False]


def questions(llama, device="cpu", max_tokens=8, **fields):
    settings = GREEDY.replace(max_tokens=max_tokens)
    return [
        Request(target=f"{llama}@{device}/fp32", system=STORY * 2, prompt=prompt, settings=settings, **fields)
        for prompt in ("Who?", "Where is it?", "Why?", "Why?")
    ]


def runs_of(stream):
    return [event.run for event in sorted((e for e in stream if isinstance(e, Finished)), key=lambda e: e.index)]


@pytest.mark.parametrize("max_tokens", [1, 8])
@pytest.mark.parametrize("device", ["cpu", "openvino"])
def test_requests_that_run_together_read_their_shared_start_once(shared_engine, llama, device, max_tokens):
    shared, alone = (
        runs_of(shared_engine.stream_batch(questions(llama, device, max_tokens, reuse_key=key)))
        for key in (f"together on {device}, {max_tokens}", None)
    )
    unread = [run.prompt_tokens - run.cached_tokens for run in shared]
    assert unread[0] == shared[0].prompt_tokens > 300 and max(unread[1:]) < 32
    assert [run.token_ids for run in shared] == [run.token_ids for run in alone]


def test_running_requests_share_nothing_across_keys(engine, llama):
    requests = [each.model_copy(update={"reuse_key": str(n)}) for n, each in enumerate(questions(llama))]
    assert [run.cached_tokens for run in runs_of(engine.stream_batch(requests))] == [0] * 4


def test_a_request_goes_on_when_the_one_that_it_waits_for_is_stopped(engine, llama, monkeypatch):
    first, second, *_ = questions(llama)
    expected, step = engine.generate(second.model_copy(update={"reuse_key": None})), scheduler.step
    joined = threading.Event()

    def stop_the_leader(model, sequences):
        if len(sequences) == 2 and not joined.is_set():
            step(model, sequences)  # which reads only a part of what the two share
            sequences[0].cancelled.set()
            joined.set()
        if joined.is_set():
            step(model, sequences)

    monkeypatch.setattr(scheduler, "step", stop_the_leader)
    leader = engine.stream(first)
    next(event for event in leader if isinstance(event, Started))
    run = engine.generate(second)
    assert (runs_of(leader)[0].finish_reason, run.cached_tokens, run.token_ids) == (
        "cancelled",
        256,
        expected.token_ids,
    )


def test_a_timed_run_does_not_wait_for_the_prefix_of_a_paused_reply(engine, llama, monkeypatch):
    timed, later, *_ = questions(llama, reuse_key="shared")
    expected, step = engine.generate(timed.model_copy(update={"reuse_key": None})), scheduler.step
    (queue_owner,) = engine._local._schedulers.values()
    joined = threading.Event()

    def end_the_first_once_the_later_has_joined(model, sequences):
        if len(sequences) == 2 and not joined.is_set():
            sequences[0].cancelled.set()  # this step reads only a part of the later one's prompt
            joined.set()
        if joined.is_set():
            step(model, sequences)

    monkeypatch.setattr(scheduler, "step", end_the_first_once_the_later_has_joined)
    streams = []
    for request, policy in ((Request(target=timed.target, prompt="Hi"), CHAT), (timed, BENCH), (later, CHAT)):
        streams.append(engine.stream(request, policy=policy))
        wait_until(lambda: joined.is_set() or len(queue_owner._queue) == len(streams))
    (run,), (resumed,) = runs_of(streams[1]), runs_of(streams[2])
    assert (run.cached_tokens, run.token_ids) == (256, expected.token_ids)
    assert resumed.completion_tokens == 8


@pytest.mark.parametrize("policy", [CHAT, GENERATE, API, BATCH, COMPARE], ids=lambda policy: policy.kind)
def test_only_the_pages_chat_drops_old_turns(script, engine, llama, policy):
    request = Request(target=f"{llama}@cpu", messages=turns(*[STORY] * 20, "Who?"), settings=GREEDY)
    if policy is CHAT:
        (run,) = runs_of(engine.stream(request, policy=policy))
        assert "turns_dropped" in [warning.code for warning in run.warnings]
    else:
        with pytest.raises(ContextLengthError):
            list(engine.stream(request, policy=policy))
