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
from tokenpace.ui.web.widgets.calls import Call, on
from tokenpace.ui.web.widgets.page_tab import link

log = logging.getLogger(__name__)
PAGE_LENGTH = 30


class SavedChats:
    """The search box and the list. Deleting raises `action`, for the tab to handle, since it may be the open chat."""

    def __init__(self, site: Site, address: gr.HTML) -> None:
        self._address = address
        self.search = markup.search_box("Search chats", elem_classes=markup.UNKEPT)
        self.panel = markup.widget("SavedChats", ["action", "manage"], "${value}", elem_id="tp-saved", file=None)
        inputs = [self.search, address]
        on(site, self.search.change, lambda call: self.render(call, call[address]), inputs, [self.panel])
        on(site, self.panel.manage, self._manage, inputs, [self.panel])

    def render(self, call: Call, current: str, length: int = PAGE_LENGTH, writing: Collection[str] = ()) -> Markup:
        """Lists the chats that match the search. `current` is open, and in those of `writing` a reply is under way."""
        search = call[self.search] or ""
        try:
            chats = call.engine.conversations.list(search, length + 1)
        except StorageError as error:
            log.info("The saved chats could not be listed", exc_info=True)
            return markup.error(error)
        if not chats:
            return markup.note("No chat has these words." if search else "Chats are saved here as you go.")
        older = markup.button("Show older", "older", length=length * 4) if len(chats) > length else ""
        items = [_item(chat, chat.id == current, chat.id in writing) for chat in chats[:length]]
        return markup.join(h.ul(".tp-list")[items], older)

    def _manage(self, call: Call) -> Any:
        conversations, event, current = call.engine.conversations, call.event, call[self._address]
        try:
            if event.action == "older":
                return self.render(call, current, min(int(event.length), 10**6))
            if event.action == "rename":
                conversations.rename(str(event.id), str(event.name))
                return self.render(call, current)
            chat = conversations.open(str(event.id))
        except TokenpaceError as error:
            log.info("A saved chat could not be renamed or exported", exc_info=True)
            return markup.error(error) + self.render(call, current)
        chat = chat.model_copy(update={"setup": call.site.redact(chat.setup)})  # the messages are the visitor's own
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
