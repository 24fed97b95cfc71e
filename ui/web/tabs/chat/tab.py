"""The Chat tab."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gradio as gr

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.target import Target
from tokenpace.engine.history.conversations import CHAT_GONE, ChatMessage, ChatSetup, Conversation
from tokenpace.ui.web.site import SessionCache, Site, Updates, Values, caller_of
from tokenpace.ui.web.tabs.chat.layout import ChatLayout, ShownMessages
from tokenpace.ui.web.tabs.chat.session import ChatReply, ChatSession
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import NEW_CHAT, address_of
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.transcript import LiveView

log = logging.getLogger(__name__)


@dataclass
class _OpenChat:
    """The chat that one page has open, and the messages that the page has been sent."""

    session: ChatSession
    shown: ShownMessages


class _OwnedReply(NamedTuple):
    owner: str
    reply: ChatReply


class ChatTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._pages = SessionCache[_OpenChat](lambda chat: chat.session.busy)
        self._replies = SessionCache[_OwnedReply](lambda owned: not owned.reply.done.is_set())
        """Every reply that is being written, or has ended while no page showed its chat."""
        self._address = address = address_of(tab)
        self._ui = ui = ChatLayout(site, address, [address.select, tab.select])
        self._inspector = inspector = Inspector(site, page, [ui.transcript])

        box, state = ui.composer, {address, ui.saved.search}
        view = [address, ui.transcript, ui.live, ui.problem, box.attached, box.send, box.stop, ui.saved.panel]
        gr.on(box.triggers, self._send, {*state, *ui.setup, *box.inputs}, view, **QUIET)
        ui.transcript.action(self._act, {*state, *ui.setup}, view, **QUIET)
        ui.transcript.stale(self._send_again, state, view, **QUIET)
        box.stop.click(self._stop, **QUIET)
        self.ended = ui.live.ended(self._end, state, view, **FOLLOW_UP)
        self.ended.then(ui.picker.explain, ui.picker.inputs, ui.picker.note, **QUIET)
        ui.transcript.look(self._catch_up, state, view, **QUIET)
        turning = {*state, *ui.setup, ui.other_forms}, [*view, *ui.setup, ui.other_forms]
        address.opened(self._open, *turning, **FOLLOW_UP)
        ui.new.click(self._new_chat, *turning, **QUIET)
        ui.saved.panel.action(self._delete, *turning, **QUIET)
        branch = inspector.last_branch
        inspector.branched.then(self._adopt_branch, {*state, branch}, [*view, branch], **QUIET)
        box.count_with(self._next_request, [address, *ui.setup], [ui.transcript.change, ui.picker.changed])

    def _send(self, values: Values, visitor: gr.Request) -> Updates:
        box, chat = self._ui.composer, self._pages.get(visitor.session_hash)
        live = chat.session.live if chat and chat.session.busy else None
        if live and (values[box.message] or "") in ("", live.sent and live.sent.content):  # Enter, pressed twice
            return {self._ui.problem: ""}
        updates = self._begin(values, visitor, lambda session, setup: session.send(box.read(values), setup))
        return updates | (box.taken(values) if self._ui.live in updates else {})

    def _act(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Updates:
        def start(session: ChatSession, setup: ChatSetup) -> None:
            match event.action:
                case "regenerate" | "continue":
                    session.regenerate(setup, continuing=event.action == "continue")
                case "results":
                    session.answer_calls([str(result) for result in event.results], setup)
                case "resend":
                    session.edit(int(event.index), str(event.text), list(event.removed), setup)
                case _:
                    session.send(Message(role="user", content=str(event.text)), setup)

        return self._begin(values, visitor, start)

    def _begin(self, values: Values, visitor: gr.Request, start: Callable[[ChatSession, ChatSetup], None]) -> Updates:
        try:
            chat = self._current(values, visitor)
            start(chat.session, self._ui.read_setup(values))
        except TokenpaceError as error:
            return self._refusal(error)
        if live := chat.session.live:
            self._replies.put(str(id(live)), _OwnedReply(caller_of(visitor).owner, live))
        return self._show(chat, values, visitor, toEnd=True) | {self._ui.problem: ""}

    def _next_request(self, values: Values, visitor: gr.Request, message: Message) -> list[Request]:
        messages = self._current(values, visitor).session.conversation.messages
        asked = ChatMessage(role="user", content=message.content, files=message.files)
        earlier = messages[:-1] if messages and messages[-1].role == "user" else messages
        return [self._ui.read_setup(values).request([*earlier, asked])]

    def _stop(self, visitor: gr.Request) -> None:
        if (chat := self._pages.get(visitor.session_hash)) and (live := chat.session.live):
            live.stop()

    def _end(self, values: Values, visitor: gr.Request) -> Updates:
        try:
            return self._show_settled(self._current(values, visitor), values, visitor)
        except TokenpaceError as error:
            return self._refusal(error)

    def _send_again(self, values: Values, visitor: gr.Request) -> Updates:
        if chat := self._pages.get(visitor.session_hash):
            chat.shown.forget()
        return self._end(values, visitor)

    def _catch_up(self, values: Values, visitor: gr.Request) -> Any:
        """Shows what another tab has done to this chat, when the window is looked at again."""
        chat = self._pages.get(visitor.session_hash)
        if not chat or chat.session.live:
            return gr.skip()
        problem, before = {}, chat.session
        try:
            found = self._find(visitor, before.conversation.id) if before.is_stored else before
        except TokenpaceError as error:
            found, problem = (self._session(visitor) if error.code == CHAT_GONE else before), self._refusal(error)
        unchanged = not found.live and found.conversation.messages == before.conversation.messages
        if unchanged or before.live or chat.session is not before:  # or a message was sent meanwhile
            return self._saved_list(values, self._open_id(visitor), visitor)
        chat.session = found
        return self._show_settled(chat, values, visitor) | problem

    def _open(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Updates:
        item, problem = str(event.item), {self._ui.problem: ""}
        try:
            if item.startswith(NEW_CHAT):
                return self._new_chat(values, visitor, Target.parse(item.removeprefix(NEW_CHAT)))
            session = self._find(visitor, item)
        except TokenpaceError as error:
            session = self._session(visitor)
            if not (event.reloaded and error.code == CHAT_GONE):
                problem = self._refusal(error)
        opened = session.live.asked if session.live else session.conversation
        setup = {}
        if not event.reloaded:
            setup = self._ui.swap_setup(values, self._open_id(visitor), opened if opened.messages else None)
        return problem | self._show_settled(self._switch(visitor, session), values, visitor, toEnd=True) | setup

    def _new_chat(self, values: Values, visitor: gr.Request, target: Target | None = None) -> Updates:
        # A task brings its own prompt and settings, and refuses any others.
        blank = Conversation(setup=ChatSetup(target=str(target))) if target and target.task else None
        setup = self._ui.swap_setup(values, self._open_id(visitor), blank)
        setup |= self._ui.picker.show(target) if target else {}
        return (
            self._show(self._switch(visitor, self._session(visitor)), values, visitor) | setup | {self._ui.problem: ""}
        )

    def _delete(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Updates:
        try:
            if reply := self._reply_in(visitor, str(event.id)):
                reply.stop()
            self._site.engine_for(visitor).conversations.delete(str(event.id))
        except TokenpaceError as error:
            return self._refusal(error)
        if event.id == values[self._address]:
            return self._new_chat(values, visitor)
        return self._saved_list(values, values[self._address], visitor)

    def _adopt_branch(self, values: Values, visitor: gr.Request) -> Updates:
        branch: tuple[str, Run] | None = values[self._inspector.last_branch]
        updates = {self._inspector.last_branch: None}
        try:
            if branch:
                fork = self._current(values, visitor).session.fork(*branch)
                updates |= self._show(self._switch(visitor, self._session(visitor, fork)), values, visitor)
        except TokenpaceError as error:
            updates |= self._refusal(error)
        return updates

    def _show_settled(self, chat: _OpenChat, values: Values, visitor: gr.Request, **extras: Any) -> Updates:
        """Draws the chat with its reply if that has ended, and gives back a message that got none."""
        reply, unanswered = chat.session.settle()
        updates = self._ui.composer.given_back(unanswered) if unanswered else {}
        if reply:
            updates[self._ui.problem] = markup.error(reply.problem) if reply.problem else ""
            self._replies.pop(str(id(reply)))
            if reply.chat_is_gone:
                chat.session = self._session(visitor)
        return self._show(chat, values, visitor, **extras) | updates

    def _show(self, chat: _OpenChat, values: Values, visitor: gr.Request, **extras: Any) -> Updates:
        """Draws the chat as it stands. `extras` go to the transcript's script."""
        ui, live = self._ui, chat.session.live
        shown = live.asked if live else chat.session.conversation
        chat_id = (live.conversation if live else shown).id if shown.messages else ""
        change = chat.shown.change_to(shown.messages, chat.session.runs, shown.setup.raw)
        return self._saved_list(values, chat_id, visitor) | {
            self._address: chat_id,
            ui.transcript: change | extras | {"chat": chat_id, "busy": bool(live)},
            ui.live: self._live_area(live, visitor),
            ui.composer.send: gr.update(interactive=not live),
            ui.composer.stop: gr.update(visible=bool(live)),
        }

    def _live_area(self, shown: ChatReply | None, visitor: gr.Request) -> str:
        """Follows the open chat's reply. It also keeps alive those in this person's other chats, until one ends."""
        replies = [*self._running(visitor), *([shown] if shown else [])]
        view = LiveView(bool(shown and shown.asked.setup.raw), self._site.palette)

        def draw() -> str:
            for reply in replies:
                reply.watched_at = time.monotonic()
            return view.render(shown) if shown else ""

        return self._site.live.open(draw, lambda: not any(each.done.is_set() for each in replies)) if replies else ""

    def _saved_list(self, values: Values, current: str, visitor: gr.Request) -> Updates:
        saved, writing = self._ui.saved, {reply.conversation.id for reply in self._running(visitor)}
        return {saved.panel: saved.render(values[saved.search], current, visitor, writing=writing)}

    def _refusal(self, error: TokenpaceError) -> Updates:
        log.info("The Chat tab refused a request", exc_info=error)
        return {self._ui.problem: markup.error(error)}

    def _current(self, values: Values, visitor: gr.Request) -> _OpenChat:
        """Returns the page's chat. A page that the server has forgotten goes on with the chat in its address."""
        if chat := self._pages.get(visitor.session_hash):
            return chat
        try:
            return self._switch(visitor, self._find(visitor, str(values[self._address] or "")))
        except InputError:
            log.info("The page's chat is not stored, so a new one starts", exc_info=True)
            return self._switch(visitor, self._session(visitor))

    def _open_id(self, visitor: gr.Request) -> str:
        chat = self._pages.get(visitor.session_hash)
        return (
            chat.session.conversation.id if chat and (chat.session.live or chat.session.conversation.messages) else ""
        )

    def _find(self, visitor: gr.Request, chat_id: str) -> ChatSession:
        engine = self._site.engine_for(visitor)
        reply = self._reply_in(visitor, chat_id)
        if reply and (not reply.done.is_set() or reply.stored != reply.conversation.messages):  # the database is behind
            return ChatSession(engine, reply.conversation, reply)
        stored = engine.conversations.open(chat_id) if chat_id else None
        unseen = reply if reply and stored and stored.messages == reply.stored else None
        return ChatSession(engine, stored, unseen)

    def _running(self, visitor: gr.Request) -> list[ChatReply]:
        owner = caller_of(visitor).owner
        return [each.reply for each in self._replies.values() if each.owner == owner and not each.reply.done.is_set()]

    def _reply_in(self, visitor: gr.Request, chat_id: str) -> ChatReply | None:
        """Returns the latest reply in that chat. On a private server, all browsers share the chats."""
        owner, public = caller_of(visitor).owner, self._site.public
        replies = (each.reply for each in reversed(self._replies.values()) if each.owner == owner or not public)
        return next((reply for reply in replies if reply.conversation.id == chat_id), None)

    def _session(self, visitor: gr.Request, conversation: Conversation | None = None) -> ChatSession:
        return ChatSession(self._site.engine_for(visitor), conversation)

    def _switch(self, visitor: gr.Request, session: ChatSession) -> _OpenChat:
        before = self._pages.get(visitor.session_hash)
        shown = before.shown if before else ShownMessages(self._site.palette)
        return self._pages.put(visitor.session_hash, _OpenChat(session, shown))
