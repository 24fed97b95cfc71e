"""The Chat tab."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.conversations import ChatSetup, Conversation
from tokenpace.ui.web.recent import Recent
from tokenpace.ui.web.site import Site, caller_of
from tokenpace.ui.web.tabs.chat.layout import ChatLayout
from tokenpace.ui.web.tabs.chat.log import ShownMessages
from tokenpace.ui.web.tabs.chat.session import ChatReply, ChatSession
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.pictures import read_attached
from tokenpace.ui.web.widgets.transcript import LiveView

log = logging.getLogger(__name__)
Updates = dict[Any, Any]


@dataclass
class _OpenChat:
    """What one page has open."""

    owner: str | None
    session: ChatSession
    shown: ShownMessages
    left: ChatReply | None = None
    """The reply that was stopped when the page turned to this chat."""
    settled: str = ""
    """What was typed for the last reply that ended. A call that was already on its way names it as unanswered."""


class ChatTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._pages = Recent[_OpenChat](lambda chat: chat.session.busy)
        self._address = address = address_of(tab)
        self._ui = ui = ChatLayout(site, address, [address.select, tab.select])
        self._inspector = inspector = Inspector(site, page, [ui.transcript])
        self.picker = ui.picker

        state = {address, ui.message, ui.unanswered, ui.saved.search}
        view = [
            address,
            ui.transcript,
            ui.live,
            ui.problem,
            ui.message,
            ui.pictures,
            ui.unanswered,
            ui.send,
            ui.stop,
            ui.saved.panel,
        ]
        gr.on([ui.message.submit, ui.send.click], self._send, {*state, *ui.setup, ui.pictures}, view, **QUIET)
        ui.transcript.action(self._act, {*state, *ui.setup}, view, **QUIET)
        ui.transcript.stale(self._send_again, state, view, **QUIET)
        ui.stop.click(self._stop, **QUIET)
        self.ended = ui.live.ended(self._end, state, view, **FOLLOW_UP)
        self.ended.then(ui.picker.explain, ui.picker.inputs, ui.picker.note, **QUIET)
        address.opened(self._open, state, view + ui.setup, **FOLLOW_UP)
        ui.new.click(self._new_chat, state, view, **QUIET)
        ui.saved.panel.action(self._delete, state, view, **QUIET)
        branch = inspector.last_branch
        inspector.branched.then(self._adopt_branch, {*state, branch}, [*view, branch], **QUIET)

    def _send(self, values: Values, visitor: gr.Request) -> Updates:
        text, chat = values[self._ui.message] or "", self._pages.get(visitor.session_hash)
        if chat and chat.session.busy and not text.strip():  # Enter, pressed twice
            return {self._ui.problem: ""}

        def start(session: ChatSession, setup: ChatSetup) -> None:
            session.send(text, setup, images=read_attached(values[self._ui.pictures], self._site.image_limits))

        updates = self._begin(values, visitor, start)
        return updates | ({self._ui.message: "", self._ui.pictures: []} if self._ui.live in updates else {})

    def _act(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Updates:
        def start(session: ChatSession, setup: ChatSetup) -> None:
            if event.action == "regenerate":
                session.regenerate(setup)
            elif event.action == "results":
                session.answer_calls([str(result) for result in event.results], setup)
            else:
                session.send(str(event.text), setup, int(event.index) if event.action == "resend" else None)

        return self._begin(values, visitor, start)

    def _begin(self, values: Values, visitor: gr.Request, start: Callable[[ChatSession, ChatSetup], None]) -> Updates:
        try:
            chat = self._current(values, visitor)
            start(chat.session, self._ui.read_setup(values))
        except TokenpaceError as error:
            return self._refusal(error)
        return self._show(chat, toEnd=True, accepted=chat.session.live and chat.session.live.replacing)

    def _stop(self, visitor: gr.Request) -> None:
        if chat := self._pages.get(visitor.session_hash):
            chat.session.stop()

    def _end(self, values: Values, visitor: gr.Request) -> Updates:
        try:
            chat = self._current(values, visitor)
        except TokenpaceError as error:
            return self._refusal(error)
        return self._show_settled(chat, values, visitor)

    def _send_again(self, values: Values, visitor: gr.Request) -> Updates:
        if chat := self._pages.get(visitor.session_hash):
            chat.shown.forget()
        return self._end(values, visitor)

    def _open(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Updates:
        problem: Updates = {}
        try:
            chat = self._switch(visitor, self._find(visitor, str(event.item)))
        except TokenpaceError as error:
            chat = self._switch(visitor, self._new_session(visitor))
            if not (event.reloaded and isinstance(error, InputError)):  # its only message was taken back
                problem = self._refusal(error)
        session = chat.session
        conversation = session.live.draft if session.live else session.conversation
        setup = self._ui.show_setup(conversation.setup) if conversation.messages and not event.reloaded else {}
        return self._show_settled(chat, values, visitor, toEnd=True) | setup | problem

    def _new_chat(self, values: Values, visitor: gr.Request) -> Updates:
        return self._show_settled(self._switch(visitor, self._new_session(visitor)), values, visitor)

    def _delete(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Updates:
        try:
            if writing := self._writing(visitor, str(event.id)):
                writing.finish()  # its reply would otherwise save the chat again
            self._site.engine_for(visitor).conversations.delete(str(event.id))
        except TokenpaceError as error:
            return self._refusal(error)
        if event.id == values[self._address]:
            return self._new_chat(values, visitor)
        return self._saved_list(values, values[self._address], visitor)

    def _adopt_branch(self, values: Values, visitor: gr.Request) -> Updates:
        branch: tuple[str, Run] | None = values[self._inspector.last_branch]
        updates = {self._inspector.last_branch: None}
        if not branch:
            return updates
        try:
            session = self._current(values, visitor).session
            fork = session.fork(*branch)
            if session.busy:  # the reply under way keeps the screen
                return updates | self._saved_list(values, values[self._address], visitor)
            chat = self._switch(visitor, self._new_session(visitor, fork))
        except TokenpaceError as error:
            return updates | self._refusal(error)
        return updates | self._show_settled(chat, values, visitor)

    def _show_settled(self, chat: _OpenChat, values: Values, visitor: gr.Request, **extras: Any) -> Updates:
        """Also gives back what was sent and never answered: to its editor, or else to the message box."""
        ui, reply = self._ui, chat.session.settle()
        ended, chat.left = reply or chat.left, None
        chat.settled = ended.typed if ended else chat.settled
        if reply and not reply.outcome and reply.replacing is not None:
            extras["refused"], unanswered = [reply.replacing, reply.typed], ""
        elif ended:
            unanswered = "" if ended.outcome else ended.typed
        else:  # after a reload or a restart, only the browser knows what was sent
            asked = [message.content for message in chat.session.conversation.messages[-2:] if message.role == "user"]
            unanswered = (
                "" if chat.session.live or values[ui.unanswered] in (*asked, chat.settled) else values[ui.unanswered]
            )
        updates = self._show(chat, **extras)
        if unanswered and unanswered != values[ui.message]:
            updates[ui.message] = "\n".join(filter(None, [unanswered, values[ui.message]]))
        if ended and ended.attached and not ended.outcome:
            updates[ui.pictures] = [image.data_url() for image in ended.attached]
        if reply and reply.problem:
            updates[ui.problem] = markup.error(reply.problem)
        return updates | self._saved_list(values, updates[self._address], visitor)

    def _show(self, chat: _OpenChat, **extras: Any) -> Updates:
        """`extras` go to the transcript's script."""
        ui, live = self._ui, chat.session.live
        shown = live.draft if live else chat.session.conversation
        return {
            self._address: shown.id if shown.messages else "",
            ui.transcript: chat.shown.change_to(shown.messages, chat.session.runs, shown.setup.raw) | extras,
            ui.live: self._live_area(live) if live else "",
            ui.problem: "",
            ui.unanswered: live.typed if live else "",
            ui.send: gr.update(interactive=not live),
            ui.stop: gr.update(visible=bool(live)),
        }

    def _live_area(self, live: ChatReply) -> str:
        view = LiveView(live.draft.setup.raw, self._site.palette)

        def draw() -> str:
            live.watched_at = time.monotonic()
            return view.render(live)

        return self._site.live.open(draw, lambda: not live.done.is_set())

    def _saved_list(self, values: Values, current: str, visitor: gr.Request) -> Updates:
        saved = self._ui.saved
        return {saved.panel: saved.render(values[saved.search], current, visitor)}

    def _refusal(self, error: TokenpaceError) -> Updates:
        log.info("The Chat tab refused a request", exc_info=error)
        return {self._ui.problem: markup.error(error)}

    def _current(self, values: Values, visitor: gr.Request) -> _OpenChat:
        """A page that was left open over a restart goes on with the chat in its address."""
        if chat := self._pages.get(visitor.session_hash):
            return chat
        try:
            return self._switch(visitor, self._find(visitor, str(values[self._address] or "")))
        except InputError:
            log.info("The page's chat was never saved, so a new one starts", exc_info=True)
            return self._switch(visitor, self._new_session(visitor))

    def _find(self, visitor: gr.Request, conversation_id: str) -> ChatSession:
        session = self._new_session(visitor)
        if writing := self._writing(visitor, conversation_id):
            session.join(writing)
        elif conversation_id:
            return self._new_session(visitor, self._site.engine_for(visitor).conversations.open(conversation_id))
        return session

    def _writing(self, visitor: gr.Request, conversation_id: str) -> ChatSession | None:
        """The session, in any of this visitor's pages, that is writing a reply in that conversation."""
        own = (chat.session for chat in self._pages.values() if chat.owner == self._owner(visitor))
        return next((session for session in own if session.busy and session.conversation.id == conversation_id), None)

    def _owner(self, visitor: gr.Request) -> str | None:
        return caller_of(visitor).owner if self._site.public else None

    def _new_session(self, visitor: gr.Request, conversation: Conversation | None = None) -> ChatSession:
        return ChatSession(self._site.engine_for(visitor), conversation)

    def _switch(self, visitor: gr.Request, session: ChatSession) -> _OpenChat:
        before = self._pages.get(visitor.session_hash)
        left = before.session.live if before and before.session.live is not session.live else None
        if before and left:
            before.session.finish()
        shown = before.shown if before else ShownMessages(self._site.palette)
        return self._pages.put(
            visitor.session_hash, _OpenChat(self._owner(visitor), session, shown, left, left.typed if left else "")
        )
