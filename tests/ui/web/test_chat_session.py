import pytest

from tests.support import wait_until
from tests.support.page import PageClient
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup, Conversation
from tokenpace.ui.web.tabs.chat.session import ChatSession


@pytest.fixture
def say(script, llama):
    def say(chat, text, **options):
        chat.send(text, ChatSetup(target=f"{llama}@cpu"), **options)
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
    assert "ZeroDivisionError" in say(chat, "Uno", replacing=0).problem
    assert (saved_questions(engine), len(chat.conversation.messages)) == ([["One", "Two"]], 4)


def test_two_tabs_on_one_chat_keep_both_continuations(engine, say):
    first = ChatSession(engine)
    say(first, "One")
    second = ChatSession(engine, engine.conversations.open(first.conversation.id))
    say(first, "Left")
    say(second, "Right")
    say(second, "More")
    assert saved_questions(engine) == [["One", "Left"], ["One", "Right", "More"]]
    assert [title.is_branch for title in engine.conversations.list()] == [True, False]


def test_a_late_turn_sends_the_page_no_more_than_an_early_one(script, url):
    client = PageClient(url)
    sizes = []
    for turn in range(25):
        sent = client.fire("Send", values={"Message": f"Question {turn}: " + "why " * 20})
        client.watch(sent)
        sizes.append(len(sent + (answered := client.fire("tp-live", "ended"))))
        assert "Hello world." in answered
    assert sizes[-1] < 1.1 * sizes[1] < 8000


def test_a_message_whose_reply_the_server_lost_comes_back_to_its_box(url):
    assert "Lost\\nTyped since" in PageClient(url).fire(
        "tp-address-chat", "opened", {"Unanswered": "Lost", "Message": "Typed since"}, item="never-saved", reloaded=True
    )


def test_a_chat_that_outgrows_the_context_says_that_it_lost_turns(script, url):
    client = PageClient(url)
    assert "left out" not in client.ask("#" * 9000)
    assert "the oldest 1 turn had to be left out" in client.ask("%" * 9000)


def test_a_message_is_stored_while_its_reply_is_written_and_an_edit_waits_beside_the_chat(engine, script, say, llama):
    chat = ChatSession(engine)
    say(chat, "One")
    steps = [("Two", None, [["One", "Two"]], [["One", "Two"]]), ("Uno", 0, [["One", "Two"], ["Uno"]], [["Uno"]])]
    for text, replacing, meanwhile, afterwards in steps:
        reached, resume = script.pause_at(0)
        chat.send(text, ChatSetup(target=f"{llama}@cpu"), replacing)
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
