import time

import pytest

from tests.support import tiny, wait_until
from tests.support.scripted import use_backend
from tokenpace import Delta, Engine, Progress, Request, Settings
from tokenpace.engine.core.policy import BENCH, CHAT


def ask(target, tokens):
    return Request(target=target, prompt="Hi", settings=Settings(max_tokens=tokens))


def queued(engine, count):
    wait_until(lambda: sum(len(s._waiting) + len(s._running) for s in engine._local._schedulers.values()) == count)


def last_run(stream):
    return list(stream)[-1].run


@pytest.mark.parametrize(("precision", "steps", "together"), [("fp32", 100, 2), ("bf16", 105, 1)])
def test_a_newcomer_does_not_wait_for_a_long_reply(script, llama, precision, steps, together):
    script.reply = [40]
    reached, resume = script.pause_at(10)
    with Engine(clock=lambda: script.now) as engine:
        list(engine.models.load(f"{llama}@cpu/{precision}"))
        long = engine.stream(ask(f"{llama}@cpu/fp32", 100))
        assert reached.wait(60)
        short = engine.stream(ask(f"{llama}@cpu/{precision}", 5))
        queued(engine, 2)
        resume.set()
        short, long = last_run(short), last_run(long)
    assert (short.queue_s, short.completion_tokens, long.completion_tokens, script.steps) == (0.125, 5, 100, steps)
    assert (short.contended, long.contended, short.batch_size) == (True, True, together)


def test_a_timed_run_has_the_device_to_itself_and_keeps_its_place(script, llama):
    script.reply = [40]
    reached, resume = script.pause_at(1)
    with Engine(clock=lambda: script.now) as engine:
        streams = []
        for policy in (CHAT, BENCH, CHAT):
            streams.append(engine.stream(ask(f"{llama}@cpu", 5), policy=policy))
            assert reached.wait(60)
            queued(engine, len(streams))
        places = [next(e.message for e in s if isinstance(e, Progress) and e.stage == "wait") for s in streams[1:]]
        resume.set()
        runs = [last_run(stream) for stream in streams]
    assert places == [
        "Waiting for other replies: number 1 in the queue",
        "Waiting for a timed run: number 2 in the queue",
    ]
    assert [(run.queue_s, run.total_s, run.batch_size) for run in runs] == [(0, 1, 1), (0.5, 1, 1), (1.5, 1, 1)]


@pytest.mark.parametrize("limit", ["replies", "memory"])
def test_a_request_that_would_harm_the_others_waits(script, llama, monkeypatch, limit):
    script.reply = [40]
    reached, resume = script.pause_at(1)
    with Engine() as engine:
        weights_alone = engine.models.check(str(llama)).choose("cpu", "fp32").memory_bytes
    if limit == "replies":
        monkeypatch.setattr("tokenpace.engine.serving.scheduler.MAX_BATCHED_SEQUENCES", 1)
    with Engine(clock=lambda: script.now, memory_budget=weights_alone if limit == "memory" else None) as engine:
        first = engine.stream(ask(f"{llama}@cpu/fp32", 5))
        assert reached.wait(60)
        second = engine.stream(ask(f"{llama}@cpu/fp32", 5))
        queued(engine, 2)
        resume.set()
        first, second = last_run(first), last_run(second)
    assert (first.total_s, second.queue_s, second.batch_size) == (1, 0.5, 1)


@pytest.mark.parametrize("device", ["cpu", "openvino"])
def test_replies_that_share_steps_are_those_written_alone(shared_engine, llama, device):
    prompts = ["Hello", "The quick brown fox # " * 40, "Once upon a time"]
    settings = Settings(temperature=0, max_tokens=24)
    streams = [
        shared_engine.stream(Request(target=f"{llama}@{device}/fp32", prompt=prompt, raw=True, settings=settings))
        for prompt in prompts
    ]
    assert [last_run(stream).token_ids for stream in streams] == [tiny.reference_ids(llama, p, 24)[1] for p in prompts]


def test_a_model_is_loaded_beside_a_running_reply_without_stopping_it(script, engine, roomy_llama, monkeypatch):
    script.reply = [40]
    script.before_step = lambda position: time.sleep(0.005)
    long = engine.stream(ask(f"{roomy_llama}@cpu/fp32", 16000))
    next(event for event in long if isinstance(event, Delta))

    def load_while_it_writes(files):
        steps = script.steps
        wait_until(lambda: script.steps > steps + 3)
        return script

    use_backend(monkeypatch, load_while_it_writes)
    short = engine.generate(ask(f"{roomy_llama}@cpu/bf16", 2))
    long.cancel()
    assert (short.completion_tokens, short.load_s > 0, last_run(long).finish_reason) == (2, True, "cancelled")
