"""One visitor's conversation, and the reply that is being written for it."""

import threading
from dataclasses import dataclass, field

from tokenpace.engine.core.errors import Cancelled, InputError, StorageError, brief
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.engine import Engine
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup, Conversation, ConversationTitle
from tokenpace.engine.hosting.visitor import Visitor
from tokenpace.ui.web.widgets.live_reply import LiveReply

SAVE_WAIT_S = 10


@dataclass
class ChatReply(LiveReply):
    stream: Stream
    draft: Conversation
    """Becomes the conversation only if the reply gets somewhere, so that a failed edit loses nothing."""
    typed: str
    done: threading.Event = field(default_factory=threading.Event)


class ChatSession:
    def __init__(self, engine: Engine | Visitor, conversation: Conversation | None = None) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self.conversation = conversation or Conversation()
        self._saved = self.conversation.messages
        self.runs: dict[str, Run] = {}
        self.live: ChatReply | None = None
        if conversation:
            self.runs = engine.history.find(m.run_id for m in conversation.messages if m.run_id)

    @property
    def busy(self) -> bool:
        return self.live is not None and not self.live.done.is_set()

    def send(self, text: str, setup: ChatSetup, replacing: int | None = None) -> None:
        """With `replacing`, the text takes that message's place and the later ones go."""
        if not text.strip() and not setup.raw:
            raise InputError("Type a message first.")
        earlier = self.conversation.messages[:replacing]
        self._start([*earlier, ChatMessage(role="user", content=text)] if text or not earlier else earlier, setup, text)

    def regenerate(self, setup: ChatSetup) -> None:
        if len(self.conversation.messages) < 2:
            raise InputError("There is no reply to regenerate. Send a message first.")
        self._start(self.conversation.messages[:-1], setup, "")

    def fork(self, run_id: str, branch: Run) -> Conversation | None:
        """A new conversation in which the branch takes that run's place. This one is kept as it is."""
        messages = self.conversation.messages
        place = next((i for i, message in enumerate(messages) if message.run_id == run_id), None)
        if place is None:
            return None
        reply = ChatMessage(role="assistant", content=branch.text, run_id=branch.id)
        fork = Conversation(setup=self.conversation.setup, messages=[*messages[:place], reply])
        self._engine.conversations.save(fork)
        return fork

    def saved_titles(self) -> list[ConversationTitle]:
        return self._engine.conversations.list()

    def stop(self) -> None:
        if self.live:
            self.live.stream.cancel()

    def finish(self) -> None:
        """Stop, and give what was written the time to be saved."""
        if live := self.live:
            live.stream.cancel()
            if live.started:
                live.done.wait(SAVE_WAIT_S)

    def _start(self, messages: list[ChatMessage], setup: ChatSetup, typed: str) -> None:
        draft = Conversation(id=self.conversation.id, setup=setup, messages=messages)
        request = setup.request(messages)
        with self._lock:
            if self.busy:
                raise InputError("A reply is being written. Wait for it, or press Stop.")
            self.live = ChatReply(self._engine.stream(request, kind="chat"), draft, typed)
            # A thread of its own, so that the reply is saved even if the tab is closed.
            threading.Thread(target=self._follow, args=(self.live,), name="tokenpace-chat").start()

    def _follow(self, live: ChatReply) -> None:
        try:
            for events in live.stream.chunks():
                live.absorb(events)
            if (
                live.run
                and not (live.run.token_ids or live.run.text)
                and live.run.finish_reason in ("error", "cancelled")
            ):
                live.problem, live.run = live.run.error, None
            if live.run:
                self.runs[live.run.id] = live.run
                reply = ChatMessage(role="assistant", content=live.run.text, run_id=live.run.id)
                self.conversation = live.draft.model_copy(update={"messages": [*live.draft.messages, reply]})
                self.conversation = self._engine.conversations.save(self.conversation, over=self._saved)
                self._saved = self.conversation.messages
        except Cancelled:
            pass
        except StorageError as error:
            live.problem = f"This chat was not saved. {error}" if live.run else str(error)
        except Exception as error:
            live.problem = brief(error)
        finally:
            live.done.set()
