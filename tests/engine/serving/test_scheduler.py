"""Who waits for whom. The scripted backend steps only when a test lets it, so no test depends on real time."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny, wait_until
from tests.support.scripted import use_backend
from tokenpace import Cancelled, Delta, Engine, ModelError, Progress, Request, Settings
from tokenpace.engine.core.devices import SYSTEM_MEMORY
from tokenpace.engine.core.policy import BENCH, CHAT, EVALUATE
from tokenpace.engine.core.stream import Job
from tokenpace.engine.serving.pool import ModelPool
from tokenpace.engine.serving.scheduler import Scheduler
from tokenpace.engine.serving.work import Work, as_stages

ENDLESS = 16_000


def ask(target, tokens):
    return Request(target=target, prompt="Hi", settings=Settings(max_tokens=tokens))


def queued(engine, count):
    wait_until(lambda: sum(len(each._queue) for each in engine._local._schedulers.values()) == count, 20)


def last_run(stream):
    return list(stream)[-1].run


def loaded(engine):
    return [resident.target.precision for resident in engine.models.loaded()]


def size_of(model, precision="fp32"):
    with Engine() as engine:
        return engine.models.check(str(model)).choose("cpu", precision).memory_bytes


@pytest.fixture
def endless(script, roomy_llama):
    """Starts a reply that takes over a minute, and returns its stream once it is writing."""
    script.reply, script.before_step = [40], lambda position: time.sleep(0.005)

    def start(engine):
        stream = engine.stream(ask(f"{roomy_llama}@cpu/fp32", ENDLESS))
        next(event for event in stream if isinstance(event, Delta))
        return stream

    return start


def assert_still_writing(stream):
    stream.cancel()
    assert last_run(stream).finish_reason == "cancelled", "something waited for the whole of the long reply"


@pytest.fixture
def held_load(script, monkeypatch):
    """Makes loads in bf16 hang. The first event says that one has begun, and the second lets it end."""
    begun, may_end = threading.Event(), threading.Event()

    def load(files):
        if files.precision.name == "bf16":
            begun.set()
            assert may_end.wait(30), "something waited for a load that it does not need"
        return script

    use_backend(monkeypatch, load)
    yield begun, may_end
    may_end.set()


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


def test_a_timed_run_keeps_its_place_and_pauses_the_reply_that_overtook_it(script, llama):
    script.reply = [40]
    reached, resume = script.pause_at(1)
    with Engine(clock=lambda: script.now) as engine:
        streams = []
        for policy, tokens in ((CHAT, 5), (BENCH, 5), (CHAT, 20)):
            streams.append(engine.stream(ask(f"{llama}@cpu", tokens), policy=policy))
            assert reached.wait(60)
            queued(engine, len(streams))
        place = next(e.message for e in streams[1] if isinstance(e, Progress) and e.stage == "wait")
        resume.set()
        _, timed, later = (last_run(stream) for stream in streams)
    assert place == "Waiting for other replies: number 1 in the queue"
    assert (timed.total_s, timed.batch_size) == (1, 1), "the timed run shared the device"
    assert timed.queue_s == 0.875, "the timed run waited for more than the reply that came before it"
    assert later.queue_s == 0.125, "the later reply did not join at the next step"
    assert (later.completion_tokens, later.contended) == (20, True)
    assert later.token_times_s[3] - later.token_times_s[2] == 1.125, "it was not paused for the timed run"


def test_a_reply_that_waits_for_a_timed_run_is_told_so(script, engine, llama):
    reached, resume = script.pause_at(1)
    with engine.stream(ask(f"{llama}@cpu", 5), policy=BENCH):
        assert reached.wait(60)
        behind = engine.stream(ask(f"{llama}@cpu", 5))
        place = next(e.message for e in behind if isinstance(e, Progress) and e.stage == "wait")
        resume.set()
    assert place == "Waiting for a timed run: number 1 in the queue"


def test_a_short_request_does_not_wait_for_the_reply_that_an_evaluation_waits_for(engine, endless, roomy_llama):
    long, target = endless(engine), f"{roomy_llama}@cpu/fp32"
    case = engine.stream(ask(target, 2), policy=EVALUATE)
    queued(engine, 2)
    assert engine.generate(ask(target, 1)).completion_tokens == 1
    assert_still_writing(long)
    assert last_run(case).batch_size == 1


def test_a_preload_neither_waits_for_a_reply_nor_holds_up_the_next(engine, endless, roomy_llama):
    long, target = endless(engine), f"{roomy_llama}@cpu/fp32"
    list(engine.models.load(target))
    assert engine.generate(ask(target, 1)).batch_size == 2
    assert_still_writing(long)


@pytest.mark.parametrize("by", ["load", "reply", "timed run"])
def test_a_cancelled_load_returns_at_once_and_stalls_no_reply(engine, llama, held_load, by):
    (begun, may_end), other = held_load, f"{llama}@cpu/bf16"
    list(engine.models.load(f"{llama}@cpu/fp32"))
    policy = BENCH if by == "timed run" else CHAT
    loading = engine.models.load(other) if by == "load" else engine.stream(ask(other, 2), policy=policy)
    assert begun.wait(60)
    assert engine.generate(ask(f"{llama}@cpu/fp32", 2)).contended, "a load was under way"
    loading.cancel()
    with pytest.raises(Cancelled):
        list(loading)
    assert engine.generate(ask(f"{llama}@cpu/fp32", 2)).completion_tokens == 2
    timed = engine.stream(ask(f"{llama}@cpu/fp32", 2), policy=BENCH)
    place = next(e.message for e in timed if isinstance(e, Progress) and e.stage == "wait")
    may_end.set()
    list(timed)
    assert place.startswith("Waiting for a model to load")
    assert ("bf16" in loaded(engine)) == (by != "load"), "only a cancelled Load gives up its model"


def test_closing_does_not_wait_for_a_load_and_frees_it_later(llama, script, held_load):
    (begun, may_end), closed = held_load, threading.Event()
    script.close = closed.set
    with Engine() as engine:
        loading = engine.models.load(f"{llama}@cpu/bf16")
        assert begun.wait(60)
    with pytest.raises(Cancelled):
        list(loading)
    assert not closed.is_set()
    may_end.set()
    assert closed.wait(20), "the abandoned model was never freed"


@pytest.mark.parametrize("method", ["_find_obstacle", "_finish_load", "_start", "_step"])
def test_a_fault_in_the_scheduler_fails_one_request_and_no_later_one(script, engine, llama, monkeypatch, method):
    real, faults = getattr(Scheduler, method), [RuntimeError("a fault")]

    def failing_once(*arguments):
        if faults:
            raise faults.pop()
        return real(*arguments)

    monkeypatch.setattr(Scheduler, method, failing_once)
    with pytest.raises(RuntimeError, match="a fault"):
        engine.generate(ask(f"{llama}@cpu", 2))
    assert engine.generate(ask(f"{llama}@cpu", 2)).completion_tokens == 2


def test_unloading_waits_only_for_the_replies_of_that_model(engine, endless, roomy_llama):
    list(engine.models.load(f"{roomy_llama}@cpu/bf16"))
    long = endless(engine)
    assert len(engine.models.unload(f"{roomy_llama}@cpu/bf16")) == 1
    with ThreadPoolExecutor() as threads:
        unloading = threads.submit(engine.models.unload)
        queued(engine, 2)
        assert engine.generate(ask(f"{roomy_llama}@cpu/fp32", 1)).completion_tokens == 1
        assert not unloading.done(), "a model was unloaded under a running reply"
        assert_still_writing(long)
    assert loaded(engine) == []


def test_a_timed_run_that_needs_the_memory_of_a_later_reply_lets_it_end(script, llama):
    script.reply = [40]
    reached, resume = script.pause_at(1)
    with Engine(memory_budget=int(1.4 * size_of(llama))) as engine:
        streams = []
        for policy, precision, tokens in ((CHAT, "fp32", 5), (BENCH, "bf16", 5), (CHAT, "fp32", 20)):
            streams.append(engine.stream(ask(f"{llama}@cpu/{precision}", tokens), policy=policy))
            assert reached.wait(60)
            queued(engine, len(streams))
        resume.set()
        _, timed, later = (last_run(stream) for stream in streams)
        assert loaded(engine) == ["bf16"]
    assert (timed.completion_tokens, later.completion_tokens, later.batch_size) == (5, 20, 2)


def test_a_running_reply_holds_memory_for_the_tokens_that_its_template_adds(script, engine, llama):
    def reserved(template):
        reached, resume = script.pause_at(1)
        stream = engine.stream(ask(f"{llama}@cpu", 5).model_copy(update={"template": template}))
        assert reached.wait(60)
        (work,) = engine._local._schedulers["system"]._running()
        resume.set()
        return work.kv_cache_bytes, last_run(stream).prompt_tokens + 5

    (small, few), (large, many) = (reserved("word " * count + "{{ messages[0].content }}") for count in (1, 40))
    assert large / small == pytest.approx(many / few)


def test_a_study_frees_its_own_models_and_none_that_is_in_use(script, llama):
    with Engine(memory_budget=int(1.7 * size_of(llama))) as engine:
        local, job = engine._local, Job()
        engine.generate(ask(f"{llama}@cpu/bf16", 1))
        for precision in ("bf16", "fp16"):
            list(engine.stream(ask(f"{llama}@cpu/{precision}", 1), policy=BENCH))
        local.make_room(job, local.placer.place(job, f"{llama}@cpu/fp32"))
        assert loaded(engine) == ["bf16"], "the study's own model makes room"
        list(engine.stream(ask(f"{llama}@cpu/fp32", 1), policy=BENCH))
        engine.models.release(str(llama))
        assert loaded(engine) == ["bf16"], "release keeps what a person has used"
        engine.generate(ask(f"{llama}@cpu/fp16", 1))
        with pytest.raises(ModelError, match=r"Unload .*bf16, .*fp16, which is in use"):
            local.make_room(job, local.placer.place(job, f"{llama}@cpu/fp32"))
        assert loaded(engine) == ["bf16", "fp16"]


def test_replies_go_on_during_a_memory_measurement_and_timed_runs_wait(script, engine, llama):
    target, job, (begun, may_end) = f"{llama}@cpu", Job(), (threading.Event(), threading.Event())
    list(engine.models.load(target))
    placed = engine._local.placer.place(job, target)
    with ThreadPoolExecutor() as threads:
        measuring = threads.submit(
            engine._local.run_in_background, job, placed, lambda: begun.set() or may_end.wait(30), 0
        )
        assert begun.wait(60)
        timed = engine.stream(ask(target, 2), policy=BENCH)
        queued(engine, 2)
        assert engine.generate(ask(target, 2)).completion_tokens == 2
        assert engine.history.count() == 1, "a run was timed during the measurement"
        may_end.set()
    assert measuring.result() is True
    assert last_run(timed).completion_tokens == 2


@pytest.mark.parametrize("limit", ["replies", "memory"])
def test_a_request_that_would_harm_the_others_waits(script, llama, monkeypatch, limit):
    script.reply = [40]
    reached, resume = script.pause_at(1)
    if limit == "replies":
        monkeypatch.setattr("tokenpace.engine.serving.scheduler.MAX_BATCHED_SEQUENCES", 1)
    with Engine(clock=lambda: script.now, memory_budget=size_of(llama) if limit == "memory" else None) as engine:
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


def test_a_model_is_loaded_beside_a_running_reply_without_stopping_it(
    script, engine, endless, roomy_llama, monkeypatch
):
    long = endless(engine)

    def load_while_it_writes(files):
        steps = script.steps
        wait_until(lambda: script.steps > steps + 3)
        return script

    use_backend(monkeypatch, load_while_it_writes)
    short = engine.generate(ask(f"{roomy_llama}@cpu/bf16", 2))
    assert (short.completion_tokens, short.load_s > 0) == (2, True)
    assert_still_writing(long)


def test_a_result_is_freed_without_waiting_for_the_garbage_collector():
    scheduler = Scheduler(ModelPool(SYSTEM_MEMORY, 0), time.perf_counter)
    gc.disable()
    try:
        result = weakref.ref(scheduler.run(Job(), Work(as_stages(set), "scoring")))
        scheduler.close()  # its thread has then let go of the work
        assert result() is None
    finally:
        gc.enable()
