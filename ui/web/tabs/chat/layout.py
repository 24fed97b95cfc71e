"""The Chat tab's controls: the transcript, the settings that each chat keeps, and the list of saved chats."""

import json
import re
import textwrap
import uuid
from collections.abc import Collection
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.errors import InputError, StorageError, TokenpaceError
from tokenpace.engine.core.request import Message
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.history.conversations import ChatSetup, Conversation, ConversationTitle
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, Updates, on
from tokenpace.ui.web.widgets.composer import Composer
from tokenpace.ui.web.widgets.page_tab import PageTab, link, named_fields
from tokenpace.ui.web.widgets.picker import target_picker
from tokenpace.ui.web.widgets.settings import PromptControls, SamplingControls

PROMPTS_TO_TRY = {
    "Explain": "Explain in three sentences why the sky is blue.",
    "Write code": "Write a Python function that checks whether a word is a palindrome.",
    "Rewrite": "Rewrite this politely: Send me the report now, you are late again.",
    "List ideas": "Give me five names for a bakery by the sea.",
}
EXAMPLE_TOOL = '[{"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}]'
KEPT_FORMS = 20
_NEW = "new"
_PANELS = ("Chats", "Settings")
LISTED_CHATS = 30


class ChatLayout:
    """Lays out the tab, and reads and shows the settings of a chat."""

    def __init__(self, site: Site, tab: PageTab) -> None:
        with gr.Row(elem_id="tp-chat"):
            with gr.Row(elem_id="tp-bar"):
                self.picker = target_picker(site, tab.shown)
                switches = [h.button(".tp-action", type="button", data_panel=name.lower())[name] for name in _PANELS]
                markup.widget("Chat", [], switches, elem_id="tp-switches")
            with gr.Column(elem_id="tp-middle"):
                with gr.Column(elem_id="tp-log"):
                    self.transcript = _transcript_area()
                    self.live = markup.panel(elem_id="tp-live")
                self.problem = markup.panel(elem_id="tp-problem")
                self.composer = Composer(site, "Message", "Type a message", "Send", "Stop", elem_id="tp-compose")
            with gr.Column(elem_id="tp-chats"):
                self.new = gr.Button("New chat", size="md", elem_id="tp-new")
                self.saved = SavedChats(site, tab.address)
            with gr.Column(elem_id="tp-settings"):
                self._prompting = PromptControls(site, tab.shown, folded=True)
                self._sampling = SamplingControls(site, tab.shown, self.picker, in_chat=True)
                with gr.Accordion("Tool calls", open=False):
                    about = "The model may ask for these. Nothing is run: you type each result"
                    self._tools = gr.Textbox(label="Tools", info=about, placeholder=EXAMPLE_TOOL, lines=5)
                self._raw = gr.Checkbox(label="Raw mode", info="Continue the text, with no template or system prompt")
        self.setup = [*self.picker.inputs, self._raw, self._tools, *self._prompting.inputs, *self._sampling.inputs]
        self.other_forms = markup.hidden_box("Other chats' settings", "{}")
        """Holds the settings as they were left in each chat, sent or not, so that they outlive a reload."""

    def read_setup(self, call: Call) -> ChatSetup:
        return ChatSetup(
            target=str(self.picker.read(call)),
            raw=call[self._raw],
            tools=_read_tools(call[self._tools] or ""),
            settings=self._sampling.read(call),
            **self._prompting.read(call),
        )

    def swap_setup(self, call: Call, left_id: str, opened: Conversation | None) -> Updates:
        """Saves the settings form of the chat that is left, and shows the form of the `opened` chat or of a new one."""
        fields, kept = named_fields(self.setup), json.loads(call[self.other_forms] or "{}")
        form, forms = {name: call[control] for name, control in fields.items()}, kept.get("forms", {})
        for key in filter(None, [left_id, "" if kept.get("reopened") else _NEW]):
            forms.pop(key, None)
            forms[key] = form
        forms = dict(list(forms.items())[-KEPT_FORMS:]) | {_NEW: forms.get(_NEW, form)}
        if opened and opened.id not in forms:
            shown = self._show_setup(opened.setup)
        else:
            wanted = forms[opened.id if opened else _NEW]
            shown = {fields[name]: value for name, value in wanted.items() if form.get(name, value) != value}
        return shown | {self.other_forms: json.dumps({"forms": forms, "reopened": bool(opened)})}

    def _show_setup(self, setup: ChatSetup) -> Updates:
        tools = [tool.model_dump() for tool in setup.tools]
        return {
            **self.picker.show(Target.recorded(setup.target)),
            **self._prompting.show(setup.system, setup.template, setup.tokenizer),
            **self._sampling.show(setup.settings),
            self._raw: setup.raw,
            self._tools: json.dumps(tools, ensure_ascii=False, indent=1) if tools else "",
        }


def _transcript_area() -> gr.HTML:
    """Adds the area for the messages. Its value says which messages changed: see `OpenChat.change`."""
    prompts = [h.button(type="button", data_prompt=text)[h.b[title], text] for title, text in PROMPTS_TO_TRY.items()]
    how = "Attach a file if you like. Every reply is timed, and plotted in History."
    area = [h.div(".tp-messages"), h.div(".tp-start")[markup.empty("Ask anything", how), h.div[prompts]]]
    return markup.widget("Transcript", ["stale", "look", "action", "inspect"], area, elem_id="tp-transcript")


def _read_tools(text: str) -> tuple[Tool, ...]:
    """Reads one tool or a list of them, each bare or wrapped as the OpenAI API has it."""
    try:
        typed = json.loads(text) if text.strip() else []
        entries = typed if isinstance(typed, list) else [typed]
        return tuple(Tool(**entry.get("function", entry)) for entry in map(dict, entries))
    except InputError as error:
        raise InputError(f"a tool's {error}", field="tools") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"write them as JSON, such as {EXAMPLE_TOOL}", field="tools") from error


class SavedChats:
    """Lists, searches, renames and exports saved chats. The tab handles deleting, since that may close its chat."""

    def __init__(self, site: Site, address: gr.HTML) -> None:
        self._address = address
        self.search = markup.search_box("Search chats", elem_classes=markup.UNKEPT)
        self.panel = markup.widget("SavedChats", ["action", "manage"], "${value}", elem_id="tp-saved", file=None)
        inputs = [self.search, address]
        on(site, self.search.change, lambda call: self.render(call, call[address]), inputs, [self.panel])
        on(site, self.panel.manage, self._manage, inputs, [self.panel])

    def render(self, call: Call, current: str, length: int = LISTED_CHATS, writing: Collection[str] = ()) -> Markup:
        """Lists the chats that match the search. `current` is the open chat's id; `writing` has busy chats' ids."""
        search = call[self.search] or ""
        try:
            chats = call.engine.conversations.list(search, length + 1)
        except StorageError as error:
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
            return markup.error(error) + self.render(call, current)
        chat = chat.model_copy(update={"setup": call.site.redact(chat.setup)})  # the messages are the visitor's own
        suffix, text = ("json", _as_json(chat)) if event.action == "json" else ("md", _as_markdown(chat))
        name = "-".join(re.findall(r"\w+", chat.title)) or "chat"
        return gr.update(file={"id": uuid.uuid4().hex, "name": f"{name}.{suffix}", "text": text})


def _as_markdown(chat: Conversation) -> str:
    parts = [f"# {chat.title}", f"Last answered by `{chat.setup.target}`."]
    for message in _turns(chat):
        parts += [f"## {message.role.capitalize()}", textwrap.indent(message.reasoning, "> ", lambda line: True)]
        parts += [f"![A picture]({image.data_url()})" for image in message.images]
        parts += [message.content, *(f"Calls `{call.name}` with `{call.arguments}`" for call in message.tool_calls)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _as_json(chat: Conversation) -> str:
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
