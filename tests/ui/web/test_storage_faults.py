import sqlite3
from contextlib import closing

from playwright.sync_api import expect

from tests.support import wait_until


def test_a_chat_goes_on_through_a_locked_and_then_a_damaged_database(script, url, visit, engine, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.history.database.LOCK_TIMEOUT_S", 0.25)
    visitor, path = visit(url), engine.home / "tokenpace.db"
    with closing(sqlite3.connect(path, timeout=60)) as other:
        other.execute("BEGIN EXCLUSIVE")
        expect(visitor.ask("One")).to_contain_text("Hello world.")
        expect(visitor.text("This chat was not saved")).to_be_visible()
    path.write_bytes(b"damaged" * 1000)
    visitor.ask("Two")
    (chat,) = wait_until(engine.conversations.list)
    assert len(engine.conversations.open(chat.id).messages) == 4
    visitor.page.reload()
    expect(visitor.text("The history was damaged")).to_be_visible()
