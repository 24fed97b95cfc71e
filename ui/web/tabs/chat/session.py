"""One page's conversation, and the reply that is being written for it."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenpace.engine.core.errors import Cancelled, InputError, StorageError, brief
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.policy import CHAT
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.front import Front
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup, Conversation
from tokenpace.ui.web.frames import FRAME_S
from tokenpace.ui.web.tabs.chat.saving import ChatSaving
from tokenpace.ui.web.widgets.live_reply import LiveReply

log = logging.getLogger(__name__)
SAVE_WAIT_S = 10
UNWATCHED_S = 15
"""A reply that no page has shown for this long is stopped. A reload is back sooner."""


@dataclass
class ChatReply(LiveReply):
    stream: Stream
    draft: Conversation
    """Becomes the conversation only if the reply gets somewhere, so that a failed edit loses nothing."""
    typed: str
    replacing: int | None
    """The place of the message that `typed` is an edit of."""
    attached: tuple[Image, ...] = ()
    outcome: Conversation | None = None
    stopped_by_hand: bool = False
    saved: bool = False
    watched_at: float = field(default_factory=time.monotonic)
    done: threading.Event = field(default_factory=threading.Event)


class ChatSession:
    def __init__(self, engine: Front, conversation: Conversation | None = None) -> None:
        self._engine = engine
        self._lock = threading.RLock()
        self.conversation = conversation or Conversation()
        self._saved = self.conversation.messages
        self.runs: dict[str, Run] = {}
        self.live: ChatReply | None = None
        if conversation:
            self.runs = engine.history.find(m.run_id for m in conversation.messages if m.run_id)

    @property
    def busy(self) -> bool:
        return self.live is not None and not self.live.done.is_set()

    def join(self, other: "ChatSession") -> None:
        """Show the reply that another page asked for: this one before a reload, or a second tab."""
        with other._lock:
            self.conversation, self._saved = other.conversation, other._saved
            self.runs, self.live = dict(other.runs), other.live

    def settle(self) -> ChatReply | None:
        """Takes in the reply, if it has ended, and returns it that once."""
        with self._lock:
            if (live := self.live) is None or self.busy:
                return None
            if live.run:
                self.runs[live.run.id] = live.run
            if live.outcome:
                self.conversation = live.outcome
                self._saved = live.outcome.messages if live.saved else self._saved
            self.live = None
            return live

    def send(self, text: str, setup: ChatSetup, replacing: int | None = None, images: tuple[Image, ...] = ()) -> None:
        """With `replacing`, the text takes that message's place, beside its pictures, and the later ones go."""
        with self._lock:
            self.settle()
            messages = self.conversation.messages[:replacing]
            edited = self.conversation.messages[len(messages) :][:1]
            asked = ChatMessage(role="user", content=text, images=edited[0].images if edited else images)
            if not (text.strip() or asked.images or setup.raw):
                raise InputError("Type a message first.")
            if messages and messages[-1].role == "user":  # it got no reply, and templates want the roles in turn
                before = messages.pop()
                joined = "\n\n".join(filter(None, [before.content, text]))
                asked = ChatMessage(role="user", content=joined, images=before.images + asked.images)
            if asked.content or asked.images or not messages:
                messages.append(asked)
            self._start(messages, setup, text, replacing, images)

    def regenerate(self, setup: ChatSetup) -> None:
        with self._lock:
            self.settle()
            if not (messages := self.conversation.messages):
                raise InputError("There is no reply to regenerate. Send a message first.")
            self._start(messages[:-1] if messages[-1].role == "assistant" else messages, setup, "", None)

    def answer_calls(self, results: Sequence[str], setup: ChatSetup) -> None:
        """Goes on with what the tools returned: one result for each call of the last reply."""
        with self._lock:
            self.settle()
            messages = self.conversation.messages
            calls = messages[-1].tool_calls if messages else ()
            if not calls or len(calls) != len(results):
                raise InputError("These results are not for the last reply's calls. Reload the page.")
            answers = zip(calls, results, strict=True)
            added = [ChatMessage(role="tool", content=result, tool_call_id=call.id) for call, result in answers]
            self._start([*messages, *added], setup, "", None)

    def fork(self, run_id: str, branch: Run) -> Conversation:
        """A new conversation in which the branch takes that run's place. This one is kept as it is."""
        original = self.conversation
        place = next((i for i, message in enumerate(original.messages) if message.run_id == run_id), None)
        if place is None:
            raise InputError("That reply is no longer in this chat. The branch is kept in History.")
        messages = [*original.messages[:place], ChatMessage.of(branch)]
        return self._engine.conversations.save(
            Conversation(setup=original.setup, messages=messages, branch_of=original.id)
        )

    def stop(self) -> None:
        if live := self.live:
            live.stopped_by_hand = True
            live.stream.cancel()

    def finish(self) -> None:
        """Stop, and give what was written the time to be saved."""
        self.stop()
        if (live := self.live) and live.started:
            live.done.wait(SAVE_WAIT_S)

    def _start(
        self,
        messages: list[ChatMessage],
        setup: ChatSetup,
        typed: str,
        replacing: int | None,
        attached: tuple[Image, ...] = (),
    ) -> None:
        if self.busy:
            raise InputError("A reply is being written. Wait for it, or press Stop.")
        draft = self.conversation.model_copy(update={"setup": setup, "messages": messages})
        stream = self._engine.stream(setup.request(messages), policy=CHAT)
        self.live = ChatReply(stream, draft, typed, replacing, attached)
        saving = ChatSaving(self._engine.conversations, self.conversation, self._saved)
        # A thread of its own, so that the reply is saved even if the tab is closed.
        threading.Thread(target=self._follow, args=(self.live, saving), name="tokenpace-chat").start()

    def _follow(self, live: ChatReply, saving: ChatSaving) -> None:
        try:
            saving.keep_question(live.draft)
            _end(live, saving, cancelled=_follow_stream(live))
        except Exception as error:
            log.info("A chat's reply failed, or was not saved", exc_info=True)
            unsaved = isinstance(error, StorageError) and live.run
            live.problem = f"This chat was not saved. {error}" if unsaved else brief(error)
        finally:
            if not live.outcome:
                saving.take_back()
            live.done.set()


def _follow_stream(live: ChatReply) -> bool:
    """Whether it was cancelled."""
    try:
        for events in live.stream.chunks(FRAME_S / 2):
            if not live.started:  # a download may well outlast a visit
                live.watched_at = time.monotonic()
            live.absorb(events)
            if time.monotonic() - live.watched_at > UNWATCHED_S:
                live.stream.cancel()
    except Cancelled:
        return True
    return bool(live.run and live.run.finish_reason == "cancelled")


def _end(live: ChatReply, saving: ChatSaving, cancelled: bool) -> None:
    run = live.run
    if run and (run.token_ids or run.text or run.reasoning or run.finish_reason not in ("error", "cancelled")):
        live.outcome = live.draft.model_copy(update={"messages": [*live.draft.messages, ChatMessage.of(run)]})
        live.outcome, live.saved = saving.keep_reply(live.outcome), True
        return
    live.problem, live.run = run.error if run else None, None
    if cancelled and not live.stopped_by_hand:  # the server is stopping, or the page is gone: no box can take it back
        live.outcome, live.saved = saving.question, saving.question is not None
