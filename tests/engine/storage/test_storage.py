import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tokenpace import Engine, InputError, Request, Settings, StorageError
from tokenpace.engine.storage.conversations import ChatMessage, ChatSetup, Conversation
from tokenpace.engine.storage.database import Database
from tokenpace.engine.storage.schema import metadata

AWKWARD = "'); DROP TABLE runs; -- \0 今天 %_"


def test_migrations_arrive_at_the_schema(tmp_path):
    with Database(tmp_path / "a b%?#" / "t.db").transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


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


def test_a_damaged_database_is_kept_and_the_reply_goes_on(home, engine, script, llama):
    home.mkdir()
    (home / "tokenpace.db").write_bytes(b"not a database" * 100)
    run = engine.generate(Request(target=f"{llama}@cpu", prompt="Hi"))
    assert run.text == "Hello world."
    assert "not stored" in run.warnings[0]
    assert (home / "tokenpace.db").read_bytes() == b"not a database" * 100


def test_a_database_from_a_newer_release_is_refused(home, engine):
    engine.history.count()
    with closing(sqlite3.connect(home / "tokenpace.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with Engine() as later, pytest.raises(StorageError, match="newer Tokenpace"):
        later.history.list()
