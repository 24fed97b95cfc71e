"""The Chat tab's controls, and the settings that each chat keeps in them."""

import json

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.history.conversations import ChatSetup, Conversation
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.chat.saved import SavedChats
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, Updates
from tokenpace.ui.web.widgets.composer import Composer
from tokenpace.ui.web.widgets.page_tab import PageTab, named_fields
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
        """Puts the form aside for the chat that is left, and shows that of the `opened` chat, or that for new chats."""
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
