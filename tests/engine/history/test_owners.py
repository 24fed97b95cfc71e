import pytest

from tests.support.runs import make_run, store
from tokenpace import InputError, StorageError
from tokenpace.engine.history.conversations import ChatMessage, Conversation

ANN, BOB = "a" * 64, "b" * 64


def test_owners_stay_apart_in_every_place(engine):
    history, chats = engine.history, engine.conversations
    _, anns, bobs = store(history, [make_run(n, owner=owner) for n, owner in enumerate([None, ANN, BOB])])
    for scope, expected in [({"owner": ANN}, [anns]), ({"of_visitors": True}, [bobs, anns])]:
        assert history.list(**scope) == expected
        assert history.overview(**scope).runs == len(history.page(0, 9, **scope)) == len(expected)
        assert history.choices(**scope).targets == [anns.target]
    chat = chats.of(ANN).save(Conversation(messages=[ChatMessage(role="user", content="Mine")]))
    with pytest.raises(InputError):
        chats.of(BOB).open(chat.id)
    with pytest.raises(StorageError):
        chats.of(BOB).save(Conversation(id=chat.id))
    chats.of(BOB).delete(chat.id)
    assert (chats.of(ANN).open(chat.id), chats.of(BOB).list()) == (chat, [])
