"""The list of saved chats: searching, renaming and exporting them."""

import json
import logging
import re
import textwrap
import uuid
from collections.abc import Collection
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.core.request import Message
from tokenpace.engine.history.conversations import Conversation, ConversationTitle
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import link
from tokenpace.ui.web.widgets.kept_forms import UNKEPT
from tokenpace.ui.web.widgets.markup import LATEST, QUIET

log = logging.getLogger(__name__)
PAGE_LENGTH = 30


class SavedChats:
    """The search box and the list. Deleting raises `action`, for the tab to handle, since it may be the open chat."""

    def __init__(self, site: Site, address: gr.HTML) -> None:
        self._site = site
        self.search = gr.Textbox(
            label="Search chats", placeholder="Search chats", container=False, max_lines=1, elem_classes=UNKEPT
        )
        self.panel = gr.HTML(
            js_on_load=markup.behaviour("SavedChats", "action", "manage"),
            apply_default_css=False,
            elem_id="tp-saved",
            file=None,
        )
        inputs = [self.search, address]
        self.search.change(self.render, inputs, self.panel, **LATEST)
        self.panel.manage(self._manage, inputs, self.panel, **QUIET)

    def render(
        self,
        search: str | None,
        current: str | None,
        visitor: gr.Request,
        length: int = PAGE_LENGTH,
        writing: Collection[str] = (),
    ) -> Markup:
        try:
            chats = self._site.engine_for(visitor).conversations.list(search or "", length + 1)
        except StorageError as error:
            log.info("The saved chats could not be listed", exc_info=True)
            return markup.error(error)
        if not chats:
            return markup.note("No chat has these words." if search else "Chats are saved here as you go.")
        older = markup.button("Show older", "older", length=length * 4) if len(chats) > length else ""
        items = [_item(chat, chat.id == current, chat.id in writing) for chat in chats[:length]]
        return markup.join(h.ul(".tp-list")[items], older)

    def _manage(self, search: str, current: str, visitor: gr.Request, event: gr.EventData) -> Any:
        conversations = self._site.engine_for(visitor).conversations
        try:
            if event.action == "older":
                return self.render(search, current, visitor, min(int(event.length), 10**6))
            if event.action == "rename":
                conversations.rename(str(event.id), str(event.name))
                return self.render(search, current, visitor)
            chat = conversations.open(str(event.id))
        except TokenpaceError as error:
            log.info("A saved chat could not be renamed or exported", exc_info=True)
            return markup.error(error) + self.render(search, current, visitor)
        chat = chat.model_copy(update={"setup": self._site.redact(chat.setup)})  # the messages are the visitor's own
        suffix, text = ("json", as_json(chat)) if event.action == "json" else ("md", as_markdown(chat))
        name = "-".join(re.findall(r"\w+", chat.title)) or "chat"
        return gr.update(file={"id": uuid.uuid4().hex, "name": f"{name}.{suffix}", "text": text})


def as_markdown(chat: Conversation) -> str:
    parts = [f"# {chat.title}", f"Last answered by `{chat.setup.target}`."]
    for message in _turns(chat):
        parts += [f"## {message.role.capitalize()}", textwrap.indent(message.reasoning, "> ", lambda line: True)]
        parts += [f"![A picture]({image.data_url()})" for image in message.images]
        parts += [message.content, *(f"Calls `{call.name}` with `{call.arguments}`" for call in message.tool_calls)]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_json(chat: Conversation) -> str:
    """Exports a chat with `messages` and `tools` as the OpenAI API takes them."""
    messages = []
    for message in _turns(chat):
        calls = [call.as_function() for call in message.tool_calls]
        said = message.model_dump(exclude={"images"}) | {"content": message.openai_content()}
        messages.append(said | ({"tool_calls": calls} if calls else {}))
    settings = chat.setup.settings.model_dump(mode="json", exclude_defaults=True)
    exported = {"title": chat.title, "model": chat.setup.target, "settings": settings, "messages": messages}
    tools = {"tools": [tool.as_function() for tool in chat.setup.tools]} if chat.setup.tools else {}
    return json.dumps(exported | tools, ensure_ascii=False, indent=2) + "\n"


def _turns(chat: Conversation) -> list[Message]:
    system = [Message(role="system", content=chat.setup.system)] if chat.setup.system and not chat.setup.raw else []
    return [*system, *(message.as_message().with_files_as_text() for message in chat.messages)]


def _item(chat: ConversationTitle, is_open: bool, writing: bool) -> h.Node:
    marks = markup.marks(["writing"] * writing + ["branch"] * chat.is_branch)
    return h.li(data_id=chat.id, aria_current=str(is_open).lower())[
        h.a(href=link("Chat", chat.id))[h.b[chat.title], h.small[markup.moment(chat.updated_at), " ", marks]],
        h.button(data_action="menu", aria_label="Rename, export or delete")["⋯"],
    ]
