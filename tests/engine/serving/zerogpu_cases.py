"""Run by test_zerogpu.py in a process of their own, since `spaces` patches torch for good."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from tests.support import wait_until
from tests.support.zerogpu import pretend
from tokenpace import Cancelled, Delta, Engine, Finished, ModelError, Request, Settings


@pytest.fixture(scope="module")
def scheduler():
    return pretend()


@pytest.fixture(scope="module")
def space(scheduler, tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("space")) as engine:
        yield engine


@pytest.fixture
def ask(roomy_llama):
    def ask(tokens=8, precision="fp32", **fields):
        settings = Settings(max_tokens=tokens, ignore_eos=True, temperature=0.8, seed=3, logit_bias={5: 1.0})
        return Request(target=f"{roomy_llama}@cpu/{precision}", prompt="Hi", settings=settings, **fields)

    return ask


def finish(stream):
    return next(event for event in stream if isinstance(event, Finished))


def under_way(stream):
    next(event for event in stream if isinstance(event, Delta))
    return stream


def test_a_reply_is_written_in_the_fork_and_stored_here(space, scheduler, ask, monkeypatch):
    from gradio.context import LocalContext

    assert scheduler.asked("startup-report")
    space.devices()
    with socket.create_server(("127.0.0.1", 0)) as server:
        near, far = socket.create_connection(server.getsockname()), server.accept()[0]
    LocalContext.request.set(SimpleNamespace(headers=type("Headers", (dict,), {})({"x-ip-token": "a.e30.c"})))
    events = list(space.stream(ask(owner="ann")))
    LocalContext.request.set(None)
    run = events[-1].run
    assert "".join(event.text for event in events if isinstance(event, Delta)) == run.text
    assert (run.completion_tokens, run.cold, run.session, run.owner) == (8, True, space.session, "ann")
    assert [stored.id for stored in space.history.list()] == [run.id]
    assert int(scheduler.asked("allow")[0]["pid"]) != os.getpid() and not space.models.loaded()
    assert scheduler.asked("schedule")[0]["token"] == "a.e30.c"

    far.close()  # the fork, which is still there, must not hold it open
    near.settimeout(30)
    assert near.recv(1) == b""

    assert not list(space.stream(ask()))[-1].run.cold
    monkeypatch.setattr("tokenpace.engine.serving.zerogpu.is_lent", lambda target: False)
    assert space.generate(ask()).token_ids == run.token_ids
    assert len(space.models.unload()) == 1


def test_the_other_features_go_there_too(space, ask):
    run = space.generate(ask())
    assert len(finish(space.inspect(run)).choices) == 8
    assert finish(space.branch(run, 2, 9)).run.token_ids[:3] == [*run.token_ids[:2], 9]
    assert finish(space.repeat(run)).run.token_ids == run.token_ids
    for stream in (space.compare([ask(), ask()]), space.stream_batch([ask(), ask()])):
        assert sorted(event.index for event in stream if isinstance(event, Finished)) == [0, 1]
    assert not space.models.loaded()


def test_stop_keeps_the_text_and_gives_the_gpu_back(space, scheduler, ask):
    stream = under_way(space.stream(ask(16000)))
    stream.cancel()
    run = finish(stream).run
    assert (run.finish_reason, 0 < run.completion_tokens < 16000) == ("cancelled", True)
    wait_until(lambda: len(scheduler.asked("release")) == len(scheduler.asked("schedule")))


def test_stop_ends_the_wait_for_a_gpu(space, scheduler, ask):
    asked, runs = len(scheduler.asked("schedule")), space.history.count()
    scheduler.free.clear()
    stream = space.stream(ask())
    wait_until(lambda: len(scheduler.asked("schedule")) > asked)
    stream.cancel()
    with pytest.raises(Cancelled):
        list(stream)
    scheduler.free.set()
    wait_until(lambda: len(scheduler.asked("release")) > asked)
    assert space.history.count() == runs


def test_each_failure_is_explained_and_the_next_reply_comes(space, scheduler, ask, monkeypatch):
    with pytest.raises(ValueError, match="context"):
        space.generate(ask().model_copy(update={"prompt": "x y " * 20000}))
    with pytest.raises(ModelError, match="one reply at a time"):
        list(space.models.load(ask().target.replace("@cpu", "@cuda")))
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="GPU limit"):
        patch.setattr(scheduler, "has_quota", False)
        space.generate(ask())
    stream = under_way(space.stream(ask(16000)))
    forks = {int(allowed["pid"]) for allowed in scheduler.asked("allow")}  # any of them may have been reused
    for child in psutil.Process().children():
        if child.pid in forks:
            child.kill()
    with pytest.raises(ModelError, match="aborted"):
        list(stream)
    assert space.generate(ask()).finish_reason == "length"


def test_a_reply_ends_before_the_loan_does(space, ask, monkeypatch):
    monkeypatch.setattr(space.router.local, "_seconds", 0)
    try:
        run = space.generate(ask(16000))
        said = run.warnings[-1]
    except ModelError as error:  # it had not begun
        said = str(error)
    assert "that ran out" in said
