import contextlib
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import wait_until
from tests.support.runs import make_run, store
from tokenpace import Engine, Message, Request, StorageError
from tokenpace.engine.history import database
from tokenpace.engine.history.conversations import ChatSetup
from tokenpace.ui.web.tabs.chat.session import ChatSession

pytestmark = pytest.mark.places("disk", "bucket")
PAGE = 4096


@pytest.fixture
def ask(engine, script, llama):
    def ask(prompt="Hi"):
        run = engine.generate(Request(target=f"{llama}@cpu", prompt=prompt))
        assert run.text == "Hello world."
        return run

    return ask


@contextlib.contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_on_a_full_disk_chat_goes_on_and_nothing_stored_is_lost(engine, ask, llama):
    first, chat = ask(), ChatSession(engine)
    with files_limited_to(PAGE):
        assert "not stored" in ask().warnings[0]
        for turn in (1, 2):
            chat.send(Message(role="user", content="Hi"), ChatSetup(target=f"{llama}@cpu"))
            assert chat.live.done.wait(60)
            reply, _ = chat.settle()
            assert "not saved" in reply.problem
            assert len(chat.conversation.messages) == 2 * turn
        assert engine.history.list() == [first]
        assert "disk is full" in engine.storage.notice
    last, (newest, *held, oldest) = ask(), engine.history.list()
    assert (newest, oldest, [run.warnings for run in held]) == (last, first, [[]] * 3)
    assert engine.storage.notice is None


def test_a_run_that_waits_is_stored_with_no_further_request(engine, ask, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.history.backlog.RETRY_S", 0.02)
    engine.history.count()
    with files_limited_to(PAGE):
        run = ask()
    assert "stored once the database works" in run.warnings[0]
    assert wait_until(engine.history.ids) == [run.id]


@pytest.mark.places("disk")
@pytest.mark.parametrize("garbage", ['{"text": "cut', b"\xff\xfe\xfd", "[]", '{"text": 5}'])
def test_one_garbled_row_is_named_and_the_rest_are_kept(home, engine, caplog, garbage):
    newest, garbled, oldest = store(engine.history, [make_run(2), make_run(1), make_run(0)])
    with contextlib.closing(sqlite3.connect(home / "tokenpace.db")) as other, other:
        other.execute("UPDATE runs SET details = ?, series = NULL WHERE id = ?", (garbage, garbled.id))
    assert engine.history.list() == [newest, oldest]
    assert engine.history.find([garbled.id, oldest.id]) == {oldest.id: oldest}
    assert engine.history.export("all.jsonl") == 2
    assert garbled.id[:8] in engine.storage.notice and caplog.text.count(garbled.id) == 1
    assert (engine.history.delete([garbled.id]), engine.storage.notice) == (1, None)


def test_a_database_that_could_not_be_made_is_made_later(engine):
    with files_limited_to(PAGE), pytest.raises(StorageError, match="disk is full"):
        engine.history.count()
    assert store(engine.history, [make_run()]) == engine.history.list()


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_only_the_first_reply_waits_for_a_lock(home, engine, ask, monkeypatch, lock):
    with Engine() as earlier:
        (first,) = store(earlier.history, [make_run()])
    with contextlib.closing(sqlite3.connect(home / "tokenpace.db")) as other:
        other.execute(f"BEGIN {lock}")
        monkeypatch.setattr(database, "LOCK_TIMEOUT_S", 0.01)
        assert "holds its lock" in ask().warnings[0]
        monkeypatch.setattr(database, "LOCK_TIMEOUT_S", 3600)
        assert "holds its lock" in ask().warnings[0]
        assert "holds its lock" in engine.storage.notice and str(home) not in engine.storage.notice
    assert [ask(), first] == engine.history.list()[::3]
    assert engine.storage.notice is None
    assert not list(home.glob("*damaged*"))


@pytest.mark.parametrize(
    "spoil", [lambda _: b"not a database" * 100, lambda data: data[: 3 * PAGE + 9]], ids=["replaced", "cut"]
)
def test_a_damaged_file_is_kept_beside_a_new_one(home, engine, ask, caplog, spoil):
    with Engine() as earlier:
        store(earlier.history, [make_run()])
    path = home / "tokenpace.db"
    path.write_bytes(damaged := spoil(path.read_bytes()))
    assert [ask()] == engine.history.list()
    (kept,) = home.glob("tokenpace.damaged-*.db")
    assert kept.read_bytes() == damaged
    assert kept.name in engine.storage.notice and kept.name in caplog.text


@pytest.mark.places("disk")
def test_damage_that_many_meet_at_once_is_set_aside_once(home, engine, ask):
    def add(run):
        with contextlib.suppress(StorageError):
            engine.history.add(run)
            return run.id

    ask()
    (home / "tokenpace.db").write_bytes(b"\xff" * PAGE)
    with ThreadPoolExecutor(8) as pool:
        stored = set(pool.map(add, [make_run() for _ in range(24)])) - {None}
    assert stored and stored == set(engine.history.ids())
    assert [path.read_bytes() for path in home.glob("*damaged*")] == [b"\xff" * PAGE]


def test_a_file_that_was_removed_is_made_again(home, engine, ask):
    ask()
    (home / "tokenpace.db").unlink()
    assert [ask()] == engine.history.list()


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("sound")) as engine:
        store(engine.history, [make_run(n) for n in range(8)])
    return (engine.home / "tokenpace.db").read_bytes()


@pytest.mark.slow
@pytest.mark.places("disk")
@given(data=st.data(), junk=st.sampled_from([b"\0", b"\xff", b"x"]), size=st.sampled_from([1, 60, PAGE]))
@settings(max_examples=40)
def test_no_damage_is_a_crash_or_loses_the_file(tmp_path, sound, data, junk, size):
    start = data.draw(st.integers(0, len(sound) // PAGE - 1)) * PAGE + data.draw(st.sampled_from([0, 8, 3000, 4000]))
    damaged = sound[:start] + junk * size + sound[start + size :]
    with Engine(tmp_path / uuid.uuid4().hex) as engine:
        (engine.home / "tokenpace.db").write_bytes(damaged)
        try:
            engine.history.add(make_run())
        except StorageError:
            assert damaged in [path.read_bytes() for path in engine.home.glob("*.db")]
        if kept := list(engine.home.glob("*damaged*.db")):
            assert [path.read_bytes() for path in kept] == [damaged]
            assert store(engine.history, [make_run()])[0] in engine.history.list()


@pytest.mark.places("disk")
def test_runs_that_still_wait_at_the_end_can_be_imported_later(home, script, llama, caplog, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.history.database.LOCK_TIMEOUT_S", 0.01)
    with contextlib.ExitStack() as stack, Engine() as engine:
        engine.history.count()
        stack.enter_context(contextlib.closing(sqlite3.connect(home / "tokenpace.db"))).execute("BEGIN IMMEDIATE")
        run = engine.generate(Request(target=f"{llama}@cpu", prompt="Hi"))
    (file,) = home.glob("unsaved-runs-*.jsonl")
    assert f"history import {file}" in caplog.text
    with Engine() as engine:
        engine.history.merge(file)
        assert engine.history.ids() == [run.id]
