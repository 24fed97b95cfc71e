"""The conversation that one page has open, and the reply that is being written and saved for it."""

import logging
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tokenpace.engine.core.errors import Cancelled, InputError, StorageError, TokenpaceError, brief
from tokenpace.engine.core.policy import CHAT
from tokenpace.engine.core.request import Message
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.front import Front
from tokenpace.engine.history.conversations import CHAT_GONE, ChatMessage, ChatSetup, Conversation, Conversations
from tokenpace.ui.web.live import FRAME_S
from tokenpace.ui.web.widgets.transcript import LiveReply

log = logging.getLogger(__name__)
SAVE_WAIT_S = 1
UNWATCHED_S = 15
"""A reply is stopped once its browser has had no page open for this long. A reload takes less time."""


@dataclass(eq=False)
class ChatReply(LiveReply):
    """A reply runs on a thread of its own, so that it goes on and is saved whatever the page shows meanwhile."""

    stream: Stream
    asked: Conversation
    """The chat as it was sent to the model. It replaces `conversation` only if the model replies."""
    conversation: Conversation
    """The chat's current state."""
    stored: list[ChatMessage]
    """The messages that are known to be in the database."""
    sent: Message | None = None
    """The new message, which is put back in the message box if it gets no reply."""
    continued: ChatMessage | None = None
    """The earlier reply that this one continues."""
    owner: str = ""
    """The visitor who asked for the reply."""
    answered: bool = False
    stopped_by_hand: bool = False
    watched_at: float = field(default_factory=time.monotonic)
    listed: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)

    @property
    def chat_is_gone(self) -> bool:
        return isinstance(self.problem, TokenpaceError) and self.problem.code == CHAT_GONE

    def stop(self) -> None:
        self.stopped_by_hand = True
        self.stream.cancel()

    def follow(self, conversations: Conversations) -> None:
        try:
            self._save_question(conversations)
            self._read_stream()
            run = self.run
            if run and (run.token_ids or run.text or run.reasoning or run.finish_reason not in ("error", "cancelled")):
                reply = ChatMessage.of(run, self.continued)
                self.conversation, self.answered = self._with([*self.asked.messages, reply]), True
                self._save(conversations, self.conversation)
            else:
                self.problem, self.run = run.error if run else None, None
        except StorageError as error:
            log.info("A chat was not saved", exc_info=True)
            self.problem = f"This chat was not saved. {error}" if self.answered else error
        except Exception as error:
            log.info("A chat's reply failed", exc_info=True)
            self.problem = error if isinstance(error, TokenpaceError) else brief(error)
        finally:
            self.stream.cancel()
            self.done.set()
            self.listed.set()

    def _save_question(self, conversations: Conversations) -> None:
        """Stores a new message at once. An edit is stored only with its reply, so a failure loses no later turns."""
        try:
            if self.sent or len(self.asked.messages) > len(self.conversation.messages):
                self._save(conversations, self._with(self.asked.messages))
        except StorageError:  # it is tried again with the reply, and reported then
            log.info("A chat's message could not be stored", exc_info=True)
        self.listed.set()

    def _with(self, messages: list[ChatMessage]) -> Conversation:
        return self.conversation.model_copy(update={"setup": self.asked.setup, "messages": messages})

    def _save(self, conversations: Conversations, conversation: Conversation) -> None:
        self.conversation = conversations.save(conversation, over=self.stored)
        self.stored = conversation.messages

    def _read_stream(self) -> None:
        try:
            for events in self.stream.chunks(FRAME_S / 2):
                if not self.started:  # a download goes on even if the page is closed
                    self.watched_at = time.monotonic()
                self.add_events(events)
                if time.monotonic() - self.watched_at > UNWATCHED_S:
                    self.stream.cancel()
        except Cancelled:
            log.debug("A chat's reply was stopped before it began")


class ChatSession:
    """One open conversation. Each way to ask starts a `ChatReply`, and `settle` adds that to the chat when it ends."""

    def __init__(self, engine: Front, conversation: Conversation | None = None, live: ChatReply | None = None) -> None:
        """`live` is a reply in this conversation that was asked for earlier, perhaps by another page."""
        self._engine = engine
        self._lock = threading.RLock()
        self.conversation = conversation or Conversation()
        self._stored = self.conversation.messages
        self._asked_here: ChatReply | None = None
        self.live = live
        run_ids = [message.run_id for message in self.conversation.messages if message.run_id]
        self.runs: dict[str, Run] = engine.history.find(run_ids) if run_ids else {}

    @property
    def busy(self) -> bool:
        return self.live is not None and not self.live.done.is_set()

    @property
    def is_stored(self) -> bool:
        return bool(self._stored) and self._stored == self.conversation.messages

    def settle(self) -> tuple[ChatReply | None, Message | None]:
        """Adds an ended reply to the chat. Returns it, once, with any unanswered message to put back in the box."""
        with self._lock:
            if (live := self.live) is None or self.busy:
                return None, None
            before, self.live = self.conversation, None
            self.conversation, self._stored = live.conversation, live.stored
            if live.run:
                self.runs[live.run.id] = live.run
            refused = live.chat_is_gone or (not live.answered and bool(live.problem or live.stopped_by_hand))
            if not (refused and live.sent and live is self._asked_here):
                return live, None
            self._take_back(before)
            return live, live.sent

    def send(self, message: Message, setup: ChatSetup) -> None:
        with self._lock:
            self.settle()
            self._start(_followed_by(self.conversation.messages, message, setup), setup, sent=message)

    def edit(self, index: int, text: str, removed: Collection[str], setup: ChatSetup) -> None:
        """Replaces a message and drops those after it. `removed` names attachments, as "image 0" or "file 1"."""
        with self._lock:
            self.settle()
            messages = self.conversation.messages
            if not 0 <= index < len(messages):
                raise InputError("That message is not in this chat any more. Reload the page.")
            images = [each for place, each in enumerate(messages[index].images) if f"image {place}" not in removed]
            files = [each for place, each in enumerate(messages[index].files) if f"file {place}" not in removed]
            edited = Message(role="user", content=text, images=images, files=files)
            self._start(_followed_by(messages[:index], edited, setup), setup)

    def regenerate(self, setup: ChatSetup, continuing: bool = False) -> None:
        """Writes the last reply again, or with `continuing` continues it from where it ended."""
        with self._lock:
            self.settle()
            if not (messages := self.conversation.messages):
                raise InputError("There is no reply to regenerate. Send a message first.")
            last = messages[-1] if messages[-1].role == "assistant" else None
            self._start(messages[:-1] if last else messages, setup, continued=last if continuing else None)

    def answer_calls(self, results: Sequence[str], setup: ChatSetup) -> None:
        """Continues the chat with the tools' results: one for each call of the last reply."""
        with self._lock:
            self.settle()
            messages = self.conversation.messages
            calls = messages[-1].tool_calls if messages else ()
            if not calls or len(calls) != len(results):
                raise InputError("These results are not for the last reply's calls. Reload the page.")
            answers = zip(calls, results, strict=True)
            added = [ChatMessage(role="tool", content=result, tool_call_id=call.id) for call, result in answers]
            self._start([*messages, *added], setup)

    def fork(self, run_id: str, branch: Run) -> Conversation:
        """Saves a copy of the conversation that ends with `branch` in place of that run. The original is kept."""
        original = self.conversation
        place = next((i for i, message in enumerate(original.messages) if message.run_id == run_id), None)
        if place is None or run_id not in self.runs:
            raise InputError("That reply is not in this chat any more. The branch is kept in History.")
        replaced = original.messages[place]
        start = ChatMessage(role="assistant", content=replaced.content.removesuffix(self.runs[run_id].text))
        messages = [*original.messages[:place], ChatMessage.of(branch, start)]
        return self._engine.conversations.save(
            Conversation(setup=original.setup, messages=messages, branch_of=original.id)
        )

    def _start(
        self,
        messages: list[ChatMessage],
        setup: ChatSetup,
        sent: Message | None = None,
        continued: ChatMessage | None = None,
    ) -> None:
        if self.busy:
            raise InputError("A reply is being written. Wait for it, or press Stop.")
        stream = self._engine.stream(setup.request(messages, continued), policy=CHAT)
        asked = self.conversation.model_copy(update={"setup": setup, "messages": messages})
        self.live = self._asked_here = live = ChatReply(stream, asked, self.conversation, self._stored, sent, continued)
        if continued:
            live.text, live.reasoning = continued.content, continued.reasoning
        threading.Thread(target=live.follow, args=[self._engine.conversations], name="tokenpace-chat").start()
        live.listed.wait(SAVE_WAIT_S)

    def _take_back(self, before: Conversation) -> None:
        """Removes an unanswered message from the stored chat."""
        asked, self.conversation = self.conversation, before
        try:
            if asked.id == before.id and before.messages:
                self._engine.conversations.save(before, over=self._stored)
            else:
                self._engine.conversations.delete(asked.id)
            self._stored = before.messages
        except TokenpaceError:
            log.info("A chat's unanswered message stays stored", exc_info=True)


def _followed_by(messages: Sequence[ChatMessage], message: Message, setup: ChatSetup) -> list[ChatMessage]:
    """Appends the user's message. It is merged with an unanswered one, since templates need alternating roles."""
    if not (message.content.strip() or message.images or message.files or setup.raw):
        raise InputError("Type a message first.")
    earlier = list(messages)
    parts: list[ChatMessage | Message] = [earlier.pop()] if earlier and earlier[-1].role == "user" else []
    parts.append(message)
    joined = ChatMessage(
        role="user",
        content="\n\n".join(part.content for part in parts if part.content),
        images=tuple(image for part in parts for image in part.images),
        files=tuple(file for part in parts for file in part.files),
    )
    return [*earlier, joined] if joined.content or joined.images or joined.files or not earlier else earlier
