import pytest

from tests.support import wait_until
from tokenpace import Message, Settings
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup, Conversation
from tokenpace.ui.web.tabs.chat.session import ChatSession


def start(chat, text, setup, replacing=None):
    if replacing is None:
        chat.send(Message(role="user", content=text), setup)
    else:
        chat.edit(replacing, text, (), setup)


@pytest.fixture
def say(script, llama):
    def say(chat, text, replacing=None):
        start(chat, text, ChatSetup(target=f"{llama}@cpu"), replacing)
        wait_until(lambda: not chat.busy)
        return chat.settle()

    return say


def saved_questions(engine):
    chats = [engine.conversations.open(title.id) for title in engine.conversations.list()]
    return sorted([message.content for message in chat.messages[::2]] for chat in chats)


def test_an_edit_that_writes_nothing_loses_no_turn(engine, script, say):
    chat = ChatSession(engine)
    say(chat, "One")
    say(chat, "Two")
    script.before_step = lambda position: 1 / 0
    assert "ZeroDivisionError" in say(chat, "Uno", replacing=0)[0].problem
    assert (saved_questions(engine), len(chat.conversation.messages)) == ([["One", "Two"]], 4)


@pytest.mark.slow
def test_two_tabs_on_one_chat_keep_both_continuations(engine, say):
    first = ChatSession(engine)
    say(first, "One")
    second = ChatSession(engine, engine.conversations.open(first.conversation.id))
    say(first, "Left")
    say(second, "Right")
    say(second, "More")
    assert saved_questions(engine) == [["One", "Left"], ["One", "Right", "More"]]
    assert [title.is_branch for title in engine.conversations.list()] == [True, False]


def test_a_chat_that_was_deleted_elsewhere_is_not_saved_again(engine, say):
    chat = ChatSession(engine)
    say(chat, "One")
    engine.conversations.delete(chat.conversation.id)
    reply, given_back = say(chat, "Two")
    assert (reply.chat_is_gone, given_back.content, saved_questions(engine)) == (True, "Two", [])


def test_a_refused_message_is_given_back_and_not_stored(engine, say):
    chat = ChatSession(engine)
    say(chat, "One")
    reply, given_back = say(chat, "#" * 9000)
    assert (reply.problem.code, given_back.content) == ("context_length_exceeded", "#" * 9000)
    say(chat, "Two")
    assert saved_questions(engine) == [["One", "Two"]]


@pytest.mark.parametrize("raw", [False, True])
def test_a_cut_reply_goes_on_in_the_same_message(engine, script, llama, raw):
    chat, setup = ChatSession(engine), ChatSetup(target=f"{llama}@cpu", raw=raw, settings=Settings(max_tokens=3))
    for step in (lambda: start(chat, "One", setup), lambda: chat.regenerate(setup, continuing=True)):
        step()
        wait_until(lambda: not chat.busy)
    second, first = engine.history.list()
    assert second.prompt.endswith(first.text), "the model did not read the reply so far as its own, open turn"
    assert [m.content for m in engine.conversations.open(chat.conversation.id).messages] == [
        "One",
        first.text + second.text,
    ]


def test_a_message_is_stored_while_its_reply_is_written_and_an_edit_only_once_it_has_one(engine, script, say, llama):
    chat = ChatSession(engine)
    say(chat, "One")
    steps = [("Two", None, [["One", "Two"]], [["One", "Two"]]), ("Uno", 0, [["One", "Two"]], [["Uno"]])]
    for text, replacing, meanwhile, afterwards in steps:
        reached, resume = script.pause_at(0)
        start(chat, text, ChatSetup(target=f"{llama}@cpu"), replacing)
        assert reached.wait(60)
        wait_until(lambda: saved_questions(engine) == meanwhile)  # noqa: B023
        resume.set()
        wait_until(lambda: not chat.busy)
        assert saved_questions(engine) == afterwards


def test_a_message_that_a_kill_left_unanswered_is_asked_again_or_joined_by_the_next(engine, say, llama):
    def reopened():
        left = Conversation(messages=[ChatMessage(role="user", content="One")])
        return ChatSession(engine, engine.conversations.save(left))

    say(reopened(), "Two")
    (chat := reopened()).regenerate(ChatSetup(target=f"{llama}@cpu"))
    wait_until(lambda: not chat.busy)
    assert saved_questions(engine) == [["One"], ["One\n\nTwo"]]
    assert len(engine.conversations.open(chat.conversation.id).messages) == 2
