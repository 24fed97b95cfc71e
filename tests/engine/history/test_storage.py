import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.support.runs import make_run, store
from tokenpace import Engine, InputError, Request, Settings, StorageError
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup, Conversation
from tokenpace.engine.history.schema import REVISION, metadata

pytestmark = pytest.mark.places("disk", "bucket", "postgres")

AWKWARD = "'); DROP TABLE runs; -- \0 今天 %_"


def test_migrations_arrive_at_the_schema(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENPACE_HOME", str(tmp_path / "a b%?#"))
    with Engine() as engine, engine._database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert MigrationContext.configure(connection).get_current_heads() == (REVISION,)


def test_runs_and_conversations_outlive_the_engine(script, llama):
    script.reply = AWKWARD
    setup = ChatSetup(system=AWKWARD, settings=Settings(seed=2**63 - 1, stop_tokens=[[1, 2]]))
    with Engine() as engine:
        run = engine.generate(Request(target=f"{llama}@cpu", prompt=AWKWARD, settings=setup.settings))
        conversation = Conversation(setup=setup, messages=[ChatMessage(role="user", content=AWKWARD)])
        engine.conversations.save(conversation)
        conversation.messages.append(ChatMessage(role="assistant", content=run.text, run_id=run.id))
        engine.conversations.save(conversation)
    with Engine() as engine:
        assert engine.history.list() == engine.history.list(target="@CPU") == [run]
        assert engine.history.list(target="%") == []
        assert [title.id for title in engine.conversations.list()] == [conversation.id]
        assert engine.conversations.open(conversation.id) == conversation
        engine.conversations.delete(conversation.id)
        with pytest.raises(InputError, match="no longer exists"):
            engine.conversations.open(conversation.id)


def test_a_database_from_a_newer_release_is_refused():
    with Engine() as engine, engine._database.transaction() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with Engine() as later, pytest.raises(StorageError, match="newer Tokenpace"):
        later.history.list()
    assert "newer Tokenpace" in later.storage.notice


def test_a_nul_in_a_filter_or_an_id_is_just_text(engine):
    store(engine.history, [make_run(workload="a\0b")])
    assert engine.history.count() == 1
    assert engine.history.list(session="s1\0x") == []
    assert engine.history.find(["\0"]) == {}
    with pytest.raises(InputError, match="no longer exists"):
        engine.conversations.open("\0")


def test_a_refused_record_does_not_count_as_an_outage(engine):
    (run,) = store(engine.history, [make_run()])
    with pytest.raises(StorageError, match="refused this record"):
        engine.history.add(run)
    assert engine.storage.notice is None


def test_many_threads_begin_a_database_together(engine):
    runs = [make_run(n, session=f"s{n % 3}") for n in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(engine.history.add, runs))
    assert engine.history.list() == runs[::-1]


@pytest.mark.places("disk", "postgres")
def test_replicas_that_save_one_chat_at_once_lose_no_turn():
    def go_on(number):
        start.wait(60)
        turns = [ChatMessage(role="user", content=str(number))]
        return replicas[number].conversations.save(Conversation(id=chat, messages=turns), over=[])

    start = threading.Barrier(4)
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        replicas = [stack.enter_context(Engine()) for _ in range(4)]
        for chat in "abcde":  # the first round also migrates at once
            saved = list(pool.map(go_on, range(4)))
            assert [replicas[0].conversations.open(each.id) for each in saved] == saved
            assert sum(each.id == chat for each in saved) == 1


@pytest.mark.places("disk", "postgres")
def test_a_write_behind_our_own_is_not_taken_for_a_locked_database(engine, monkeypatch):
    engine.history.count()
    monkeypatch.setattr("tokenpace.engine.history.database.LOCK_TIMEOUT_S", 0.001)
    with ThreadPoolExecutor(1) as pool:
        with engine._database.transaction(write=True):
            adding = pool.submit(engine.history.add, make_run())
            assert not wait([adding], timeout=0.3).done
        adding.result()
    assert engine.history.count() == 1


@pytest.mark.places("disk", "bucket")
@pytest.mark.skipif(os.name != "posix", reason="Windows keeps a user's folders private by itself")
def test_the_data_folder_is_private_and_an_open_one_is_closed(home):
    def open_to_others():
        return [path.name for path in (home, *home.iterdir()) if path.stat().st_mode & 0o077]

    with Engine() as engine:
        store(engine.history, [make_run()])
    assert open_to_others() == []
    (home / "config.toml").touch(), (home / "studies").mkdir()
    for path in (home, *home.iterdir()):
        path.chmod(0o755)
    Engine().close()
    assert open_to_others() == []


@pytest.mark.places("disk")
@pytest.mark.skipif(os.name != "posix", reason="Windows keeps a user's folders private by itself")
def test_a_folder_that_all_users_share_stays_open_and_our_files_in_it_do_not(home):
    home.mkdir(), home.chmod(0o1777)
    with Engine() as engine:
        store(engine.history, [make_run()])
    assert home.stat().st_mode & 0o777 == 0o777
    assert [path.name for path in home.iterdir() if path.stat().st_mode & 0o077] == []


@pytest.mark.places("disk", "bucket")
def test_a_deleted_text_leaves_the_file_whatever_sqlite_was_built_with(home, engine):
    def as_some_builds_do(connection, record):
        connection.execute("PRAGMA secure_delete = OFF")

    sa.event.listen(engine._database.storage.engine, "connect", as_some_builds_do)
    _, secret = store(engine.history, [make_run(), make_run(text="zebra7 " * 2000)])
    assert b"zebra7" in (home / "tokenpace.db").read_bytes()
    engine.history.delete([secret.id])
    assert b"zebra7" not in (home / "tokenpace.db").read_bytes()
