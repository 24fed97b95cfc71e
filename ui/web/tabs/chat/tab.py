"""The Chat tab."""

import logging
import secrets
import time
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import gradio as gr

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.target import Target
from tokenpace.engine.history.conversations import CHAT_GONE, ChatMessage, ChatSetup, Conversation
from tokenpace.ui.web.site import SessionCache, Site
from tokenpace.ui.web.tabs.chat.layout import ChatLayout
from tokenpace.ui.web.tabs.chat.session import ChatReply, ChatSession
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, Call, Updates, on
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.page_tab import NEW_CHAT, PageTab
from tokenpace.ui.web.widgets.transcript import LiveView, render_message

log = logging.getLogger(__name__)


@dataclass
class OpenChat:
    """The chat that one page has open, and the messages that the page has been sent."""

    session: ChatSession
    sent: list[tuple[ChatMessage, bool]] = field(default_factory=list)
    version: str = ""

    def change(self, shown: Conversation, palette: Palette) -> dict[str, Any]:
        """Returns a diff against the page's version `base`: how many messages to keep, and the HTML of the rest."""
        runs, raw = self.session.runs, shown.setup.raw
        wanted = [(message, raw) for message in shown.messages]
        keep = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(self.sent, wanted, strict=False))))
        html = markup.join(
            render_message(message, runs.get(message.run_id or ""), raw, palette, index=index)
            for index, message in enumerate(shown.messages[keep:], keep)
        )
        base, self.version, self.sent = self.version, secrets.token_hex(4), wanted
        return {"base": base, "version": self.version, "keep": keep, "html": html}


class ChatTab:
    def __init__(self, site: Site, tab: PageTab) -> None:
        self._pages = SessionCache[OpenChat](lambda chat: chat.session.busy)
        self._replies = SessionCache[ChatReply](lambda reply: not reply.done.is_set())
        """Every reply that is being written, or has ended while no page showed its chat."""
        self._address, self._ui = tab.address, ChatLayout(site, tab)
        self._inspector = Inspector(site, tab.page, self._ui.transcript)
        ui, box, branch = self._ui, self._ui.composer, self._inspector.last_branch
        view = [tab.address, ui.transcript, ui.live, box.attached, box.send, box.stop, ui.saved.panel]
        forms = [*ui.setup, ui.other_forms]

        def redraw_on(events: Any, handler: Any, inputs: Any = (), outputs: Any = (), mode: str | None = None) -> Any:
            inputs = [tab.address, ui.saved.search, *inputs]
            return on(site, events, handler, inputs, [*view, *outputs], errors=ui.problem, mode=mode)

        redraw_on(box.triggers, self._send, [*ui.setup, *box.inputs])
        redraw_on(ui.transcript.action, self._act, ui.setup)
        redraw_on(ui.transcript.stale, self._send_all_messages)
        redraw_on(ui.transcript.look, self._catch_up)
        redraw_on(tab.address.opened, self._open, forms, forms, EVERY)
        redraw_on(ui.new.click, self._new_chat, forms, forms)
        redraw_on(ui.saved.panel.action, self._delete, forms, forms)
        redraw_on(self._inspector.branched.then, self._adopt_branch, [branch], [branch])
        self.ended = redraw_on(ui.live.ended, self._show_settled, mode=EVERY)
        ui.picker.redraw_on(self.ended.then)
        on(site, box.stop.click, self._stop)
        box.count_with(self._next_request, [tab.address, *ui.setup], [ui.transcript.change, ui.picker.changed])

    def _send(self, call: Call) -> Updates:
        box, session = self._ui.composer, self._chat(call).session
        live = session.live if session.busy else None
        if live and (call[box.message] or "") in ("", live.sent and live.sent.content):  # Enter, pressed twice
            return {self._ui.problem: ""}
        session.send(box.read(call), self._ui.read_setup(call))
        return self._show_started(session, call) | box.taken(call)

    def _act(self, call: Call) -> Updates:
        session, setup, event = self._chat(call).session, self._ui.read_setup(call), call.event
        match event.action:
            case "regenerate" | "continue":
                session.regenerate(setup, continuing=event.action == "continue")
            case "results":
                session.answer_calls([str(result) for result in event.results], setup)
            case "resend":
                session.edit(int(event.index), str(event.text), list(event.removed), setup)
            case _:
                session.send(Message(role="user", content=str(event.text)), setup)
        return self._show_started(session, call)

    def _next_request(self, call: Call, message: Message) -> list[Request]:
        messages = self._chat(call).session.conversation.messages
        asked = ChatMessage(role="user", content=message.content, files=message.files)
        earlier = messages[:-1] if messages and messages[-1].role == "user" else messages
        return [self._ui.read_setup(call).request([*earlier, asked])]

    def _stop(self, call: Call) -> None:
        if (chat := self._pages.get(call.page_id)) and (live := chat.session.live):
            live.stop()

    def _send_all_messages(self, call: Call) -> Updates:
        """Resends the whole transcript to a page that missed a diff, and so cannot apply the next."""
        self._chat(call).sent = []
        return self._show_settled(call)

    def _catch_up(self, call: Call) -> Updates | None:
        """Shows what another browser tab has done to this chat, when this window regains the focus."""
        chat = self._pages.get(call.page_id)
        if not chat or chat.session.live:
            return None
        problem, before = {}, chat.session
        try:
            found = self._find(call, before.conversation.id) if before.is_stored else before
        except TokenpaceError as error:
            found, problem = (ChatSession(call.engine) if error.code == CHAT_GONE else before), self._refusal(error)
        unchanged = not found.live and found.conversation.messages == before.conversation.messages
        if unchanged or before.live or chat.session is not before:  # or a message was sent meanwhile
            return self._saved_list(call, self._open_id(call))
        chat.session = found
        return self._show_settled(call) | problem

    def _open(self, call: Call) -> Updates:
        item, reloaded, problem = str(call.event.item), call.event.reloaded, {self._ui.problem: ""}
        try:
            if item.startswith(NEW_CHAT):
                return self._new_chat(call, Target.parse(item.removeprefix(NEW_CHAT)))
            session = self._find(call, item)
        except TokenpaceError as error:
            session = ChatSession(call.engine)
            if not (reloaded and error.code == CHAT_GONE):
                problem = self._refusal(error)
        opened = session.live.asked if session.live else session.conversation
        setup = {} if reloaded else self._ui.swap_setup(call, self._open_id(call), opened if opened.messages else None)
        self._switch(call, session)
        return problem | self._show_settled(call, to_end=True) | setup

    def _new_chat(self, call: Call, target: Target | None = None) -> Updates:
        # A task brings its own prompt and settings, and refuses any others.
        blank = Conversation(setup=ChatSetup(target=str(target))) if target and target.task else None
        setup = self._ui.swap_setup(call, self._open_id(call), blank)
        setup |= self._ui.picker.show(target) if target else {}
        self._switch(call, ChatSession(call.engine))
        return self._show(call) | setup | {self._ui.problem: ""}

    def _delete(self, call: Call) -> Updates:
        chat_id = str(call.event.id)
        if reply := self._reply_in(call, chat_id):
            reply.stop()
        call.engine.conversations.delete(chat_id)
        return self._new_chat(call) if chat_id == call[self._address] else self._saved_list(call, call[self._address])

    def _adopt_branch(self, call: Call) -> Updates | None:
        branch: tuple[str, Run] | None = call[self._inspector.last_branch]
        if not branch:
            return None
        self._switch(call, ChatSession(call.engine, self._chat(call).session.fork(*branch)))
        return self._show(call) | {self._inspector.last_branch: None}

    def _show_started(self, session: ChatSession, call: Call) -> Updates:
        if live := session.live:
            live.owner = call.caller.owner
            self._replies.put(str(id(live)), live)
        return self._show(call, to_end=True) | {self._ui.problem: ""}

    def _show_settled(self, call: Call, to_end: bool = False) -> Updates:
        """Draws the chat with its reply if that has ended, and puts an unanswered message back in the box."""
        reply, unanswered = self._chat(call).session.settle()
        updates = self._ui.composer.given_back(unanswered) if unanswered else {}
        if reply:
            updates[self._ui.problem] = markup.error(reply.problem) if reply.problem else ""
            self._replies.pop(str(id(reply)))
            if reply.chat_is_gone:
                self._switch(call, ChatSession(call.engine))
        return self._show(call, to_end) | updates

    def _show(self, call: Call, to_end: bool = False) -> Updates:
        """Draws the page's chat. With `to_end`, the page scrolls to its last message."""
        ui, chat = self._ui, self._chat(call)
        live = chat.session.live
        shown = live.asked if live else chat.session.conversation
        chat_id = (live.conversation if live else shown).id if shown.messages else ""
        change = chat.change(shown, call.site.palette) | {"chat": chat_id, "busy": bool(live), "toEnd": to_end}
        return self._saved_list(call, chat_id) | {
            self._address: chat_id,
            ui.transcript: change,
            ui.live: self._live_area(live, call),
            ui.composer.send: gr.update(interactive=not live),
            ui.composer.stop: gr.update(visible=bool(live)),
        }

    def _live_area(self, shown: ChatReply | None, call: Call) -> str:
        """Streams the open chat's reply. It also keeps this user's replies in other chats alive, until any ends."""
        replies = [*self._running(call), *([shown] if shown else [])]
        view = LiveView(bool(shown and shown.asked.setup.raw), call.site.palette)

        def draw() -> str:
            for reply in replies:
                reply.watched_at = time.monotonic()
            return view.render(shown) if shown else ""

        return call.site.live.open(draw, lambda: not any(each.done.is_set() for each in replies)) if replies else ""

    def _saved_list(self, call: Call, current: str) -> Updates:
        writing = {reply.conversation.id for reply in self._running(call)}
        return {self._ui.saved.panel: self._ui.saved.render(call, current, writing=writing)}

    def _refusal(self, error: TokenpaceError) -> Updates:
        return {self._ui.problem: markup.error(error)}

    def _chat(self, call: Call) -> OpenChat:
        """Returns the page's chat. If the server has evicted the page, it reopens the chat in the page's URL."""
        if chat := self._pages.get(call.page_id):
            return chat
        try:
            return self._switch(call, self._find(call, str(call[self._address] or "")))
        except InputError:
            log.info("The page's chat is not stored, so a new one starts", exc_info=True)
            return self._switch(call, ChatSession(call.engine))

    def _switch(self, call: Call, session: ChatSession) -> OpenChat:
        chat = self._pages.get(call.page_id) or self._pages.put(call.page_id, OpenChat(session))
        chat.session = session
        return chat

    def _open_id(self, call: Call) -> str:
        """Returns the id of the page's chat, which is empty until it has a message."""
        session = chat.session if (chat := self._pages.get(call.page_id)) else None
        return session.conversation.id if session and (session.live or session.conversation.messages) else ""

    def _find(self, call: Call, chat_id: str) -> ChatSession:
        reply = self._reply_in(call, chat_id)
        if reply and (not reply.done.is_set() or reply.stored != reply.conversation.messages):  # the database is behind
            return ChatSession(call.engine, reply.conversation, reply)
        stored = call.engine.conversations.open(chat_id) if chat_id else None
        unseen = reply if reply and stored and stored.messages == reply.stored else None
        return ChatSession(call.engine, stored, unseen)

    def _running(self, call: Call) -> list[ChatReply]:
        return [each for each in self._replies.values() if each.owner == call.caller.owner and not each.done.is_set()]

    def _reply_in(self, call: Call, chat_id: str) -> ChatReply | None:
        """Returns the latest reply in that chat. On a private server, all browsers share the chats."""
        replies = [each for each in self._replies.values() if each.owner == call.caller.owner or not call.site.public]
        return next((reply for reply in reversed(replies) if reply.conversation.id == chat_id), None)
