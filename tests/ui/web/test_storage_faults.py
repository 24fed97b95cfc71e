import sqlite3
from contextlib import closing

import pytest

from tests.support import wait_until
from tests.support.page import PageClient


@pytest.mark.slow
def test_a_chat_goes_on_through_a_locked_and_then_a_damaged_database(script, url, engine, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.history.database.LOCK_TIMEOUT_S", 0.25)
    client, path = PageClient(url), engine.home / "tokenpace.db"
    client.fire("New chat")
    with closing(sqlite3.connect(path, timeout=60)) as other:
        other.execute("BEGIN EXCLUSIVE")
        shown = client.ask("One")
    assert "Hello world." in shown
    assert "This chat was not saved" in shown
    path.write_bytes(b"damaged" * 1000)
    client.ask("Two")
    (chat,) = wait_until(engine.conversations.list)
    assert len(engine.conversations.open(chat.id).messages) == 4
    assert "The history was damaged" in client.ask("Three")
