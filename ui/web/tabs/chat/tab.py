"""The Chat tab."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.target import Target
from tokenpace.engine.history.conversations import ChatSetup, Conversation
from tokenpace.ui.web.recent import Recent
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.chat.session import ChatSession
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.offer_picker import target_picker
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls
from tokenpace.ui.web.widgets.transcript import EMPTY_CHAT, LiveView, render_conversation_list, render_transcript

_FOLLOW_JS = (Path(__file__).parents[2] / "static/follow.js").read_text(encoding="utf-8").partition("\n")[2]
# For each tab of the browser, so that a reload finds its chat and a new tab starts a new one.
_REMEMBER_JS = "(id) => { try { sessionStorage.setItem('tokenpace-chat', id); } catch {} }"
_RECALL_JS = "() => { try { return sessionStorage.getItem('tokenpace-chat') ?? ''; } catch { return ''; } }"
RELOAD_WAIT_S = 3
Updates = dict[Any, Any]


class ChatTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._sessions = Recent[ChatSession](lambda chat: chat.busy)
        self._lay_out(page, [page.load, tab.select])
        self._connect(page)

    def _lay_out(self, page: gr.Blocks, opened: list[Any]) -> None:
        with gr.Row():
            with gr.Column(scale=5, min_width=320, elem_classes="tp-main"):
                self.picker = target_picker(self._site, opened)
                with gr.Column(elem_id="tp-log"):
                    self._transcript = markup.panel(EMPTY_CHAT, elem_id="tp-transcript")
                    self._live = markup.live_panel(elem_id="tp-live")
                self._problem = markup.panel(elem_id="tp-problem")
                with gr.Row(elem_classes="tp-compose"):
                    self._message = gr.Textbox(
                        label="Message",
                        placeholder="Type a message. Shift+Enter adds a line.",
                        container=False,
                        max_lines=8,
                        autofocus=True,
                        scale=8,
                    )
                    self._send = gr.Button("Send", variant="primary", min_width=80)
                    self._stop = gr.Button("Stop", variant="stop", min_width=80, visible=False)
                self._inspector = Inspector(self._site, page, [self._transcript])
            with gr.Column(scale=2, min_width=320):
                self._new = gr.Button("New chat", size="md")
                with gr.Accordion("Saved chats"):
                    self._saved = markup.panel(elem_id="tp-saved")
                with gr.Accordion("Prompt", open=False):
                    self._raw = gr.Checkbox(
                        label="Raw mode", info="Continue the text, with no template or system prompt"
                    )
                    self._prompting = PromptControls(self._site, opened)
                with gr.Accordion("Sampling", open=False):
                    self._sampling = SamplingControls(self._site, opened, DEFAULT_MAX_TOKENS, guesses_unasked=True)
        # Kept in the browser, so that a page left open over a restart goes on with its chat.
        self._conversation_id = gr.Textbox(visible=False)

    def _connect(self, page: gr.Blocks) -> None:
        setup = [*self.picker.inputs, self._raw, *self._prompting.inputs, *self._sampling.inputs]
        inputs = {*setup, self._message, self._conversation_id}
        view = [
            self._transcript,
            self._live,
            self._problem,
            self._message,
            self._send,
            self._stop,
            self._saved,
            self._conversation_id,
        ]
        gr.on([self._message.submit, self._send.click], self._send_message, inputs, view, **QUIET)
        self._transcript.action(self._redo, inputs, view, **QUIET)
        self.ended = self._live.ended(self._end, [self._message, self._conversation_id], view, **FOLLOW_UP)
        self.ended.then(self.picker.explain, self.picker.inputs, self.picker.note, **QUIET)
        self._stop.click(self._stop_reply, **QUIET)
        for switched in (
            self.ended,
            self._inspector.branched.then(
                self._adopt_branch, self._inspector.last_branch, [*view, self._inspector.last_branch], **QUIET
            ),
            self._new.click(self._new_chat, None, view, **QUIET),
            self._saved.action(self._open_or_delete, None, view + setup, **QUIET),
            page.load(self._recall, self._conversation_id, view + setup, js=_RECALL_JS, **QUIET),
        ):
            switched.then(None, self._conversation_id, js=_REMEMBER_JS, **QUIET)
        page.load(None, js=_FOLLOW_JS)
        page.unload(self._leave)

    def _send_message(self, values: Values, visitor: gr.Request) -> Updates:
        return self._begin(values, visitor, lambda chat, setup: chat.send(values[self._message], setup), clear=True)

    def _redo(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Updates:
        if event.action == "regenerate":
            return self._begin(values, visitor, ChatSession.regenerate)
        updates = self._begin(values, visitor, lambda chat, setup: chat.send(event.text, setup, int(event.index)))
        refused = self._transcript not in updates
        return updates | ({self._message: event.text} if refused and not values[self._message] else {})

    def _begin(
        self, values: Values, visitor: gr.Request, start: Callable[[ChatSession, ChatSetup], None], clear: bool = False
    ) -> Updates:
        try:
            chat = self._session(visitor, values[self._conversation_id])
            setup = ChatSetup(
                target=str(self.picker.read(values)),
                raw=values[self._raw],
                settings=self._sampling.read(values),
                **self._prompting.read(values),
            )
            start(chat, setup)
        except TokenpaceError as error:
            return {self._problem: markup.error(error)}
        live, view = chat.live, LiveView(setup.raw, self._site.palette)
        assert live
        return {
            self._transcript: render_transcript(live.draft.messages, chat.runs, setup.raw, self._site.palette, False),
            self._live: self._site.live.open(lambda: view.render(live), lambda: not live.done.is_set()),
            self._problem: "",
            self._send: gr.update(visible=False),
            self._stop: gr.update(visible=True),
            **({self._message: ""} if clear else {}),
        }

    def _end(self, typing: str, conversation_id: str, visitor: gr.Request) -> Updates:
        chat = self._sessions.get(visitor.session_hash)
        if chat is None:  # the connection dropped, which stopped and saved the reply
            return self._show(self._session(visitor, conversation_id))
        if chat.live is None or chat.busy:
            return gr.skip()
        live = chat.live
        updates = self._show(chat, live.problem)
        if live.run is None and live.typed:
            updates[self._message] = f"{live.typed}\n{typing}" if typing not in ("", None, live.typed) else live.typed
        return updates

    def _show(self, chat: ChatSession, problem: str | None = None) -> Updates:
        conversation = chat.conversation
        return {
            self._transcript: render_transcript(
                conversation.messages, chat.runs, conversation.setup.raw, self._site.palette
            ),
            self._live: "",
            self._problem: markup.error(problem) if problem else "",
            self._send: gr.update(visible=True),
            self._stop: gr.update(visible=False),
            self._saved: self._saved_chats(chat),
            self._conversation_id: conversation.id,
        }

    def _adopt_branch(self, branch: tuple[str, Run] | None, visitor: gr.Request) -> Updates:
        chat = self._session(visitor, "")
        try:
            fork = chat.fork(*branch) if branch and not chat.busy else None
            return (self._show(self._switch(visitor, fork)) if fork else {}) | {self._inspector.last_branch: None}
        except StorageError as error:
            return {self._problem: markup.error(error)}

    def _saved_chats(self, chat: ChatSession) -> str:
        try:
            return render_conversation_list(chat.saved_titles(), chat.conversation.id)
        except StorageError as error:
            return markup.error(error)

    def _stop_reply(self, visitor: gr.Request) -> None:
        if chat := self._sessions.get(visitor.session_hash):
            chat.stop()

    def _new_chat(self, visitor: gr.Request) -> Updates:
        return self._show(self._switch(visitor, None))

    def _open_or_delete(self, visitor: gr.Request, event: gr.EventData) -> Updates:
        engine, current = self._site.engine_for(visitor), self._session(visitor, "")
        is_current = current.conversation.id == event.id
        try:
            if is_current:
                current.finish()  # its last reply would otherwise be saved over what comes next
            if event.action == "delete":
                engine.conversations.delete(str(event.id))
                return self._new_chat(visitor) if is_current else {self._saved: self._saved_chats(current)}
            chat = self._switch(visitor, engine.conversations.open(str(event.id)))
        except TokenpaceError as error:
            return {self._problem: markup.error(error)}
        return self._show_with_setup(chat)

    def _recall(self, conversation_id: str, visitor: gr.Request) -> Updates:
        """A reload stops the reply under way, whose text is saved a moment later."""
        for earlier in self._sessions.values():
            if earlier.conversation.id == conversation_id and earlier.live:
                earlier.live.done.wait(RELOAD_WAIT_S)
        chat = self._session(visitor, conversation_id)
        return self._show_with_setup(chat) if chat.conversation.messages else self._show(chat)

    def _show_with_setup(self, chat: ChatSession) -> Updates:
        setup = chat.conversation.setup
        return {
            **self._show(chat),
            **self.picker.show(Target.parse(setup.target)),
            **self._prompting.show(setup.system, setup.template, setup.tokenizer),
            **self._sampling.show(setup.settings),
            self._raw: setup.raw,
        }

    def _session(self, visitor: gr.Request, conversation_id: str) -> ChatSession:
        if chat := self._sessions.get(visitor.session_hash):
            return chat
        with contextlib.suppress(TokenpaceError):  # it has no reply yet, and so was never saved
            if conversation_id:
                return self._switch(visitor, self._site.engine_for(visitor).conversations.open(conversation_id))
        return self._switch(visitor, None)

    def _switch(self, visitor: gr.Request, conversation: Conversation | None) -> ChatSession:
        chat = ChatSession(self._site.engine_for(visitor), conversation)
        self._leave(visitor)
        return self._sessions.put(visitor.session_hash, chat)

    def _leave(self, visitor: gr.Request) -> None:
        if chat := self._sessions.get(visitor.session_hash):
            chat.finish()
            self._sessions.pop(visitor.session_hash)
