from datetime import UTC, datetime

import pytest

from tokenpace import InputError
from tokenpace.engine.history.conversations import ChatMessage, Conversation, ConversationTitle
from tokenpace.engine.history.schema import conversations


def chat(question, answer="Yes"):
    return Conversation(
        messages=[ChatMessage(role="user", content=question), ChatMessage(role="assistant", content=answer)]
    )


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("STRASSE köln", ["Köln?"]),
        ("下雨", ["Rain"]),
        ("100%", ["Rain"]),
        ("_", []),
        ("role", []),
        (" ", ["Rain", "Köln?"]),
    ],
)
def test_a_search_finds_all_its_words_in_any_message_and_any_case(engine, search, found):
    engine.conversations.save(chat("Köln?", "Die Straße"))
    engine.conversations.save(chat("Rain", "今天下雨, 100%"))
    assert [title.title for title in engine.conversations.list(search)] == found
    assert [title.title for title in engine.conversations.list(search, limit=1)] == found[:1]


def test_a_name_outlives_later_turns_and_is_its_owners_to_give(engine):
    anns = engine.conversations.of("ann")
    opened = anns.save(chat("First words"))
    anns.rename(opened.id, " Trip\0  plans ")
    anns.save(opened, over=opened.messages)
    assert [title.title for title in anns.list("plans")] == ["Trip plans"]
    with pytest.raises(InputError, match="no longer exists"):
        engine.conversations.of("bob").rename(opened.id, "Mine")
    with pytest.raises(InputError, match="at most 200"):
        anns.rename(opened.id, "x" * 201)
    anns.rename(opened.id, "")
    assert anns.open(opened.id).title == "First words"


def test_a_chat_as_the_first_release_stored_it_opens_and_is_found(engine):
    setup = {"target": "m@cpu/fp32", "system": None, "raw": False, "template": None, "tokenizer": None}
    messages = [{"role": "user", "content": "Old question", "run_id": None}]
    content = {"setup": setup | {"settings": {"top_k": 5, "stop": []}}, "messages": messages}
    with engine._database.transaction() as connection:
        row = {"id": "old", "updated_at": datetime(2026, 1, 2, tzinfo=UTC), "title": "Old question", "content": content}
        connection.execute(conversations.insert(), row)
    assert engine.conversations.list("QUESTION") == [
        ConversationTitle("old", "Old question", datetime(2026, 1, 2, tzinfo=UTC), is_branch=False)
    ]
    assert engine.conversations.open("old").setup.settings.top_k == 5
