"""The Chat tab's controls, and the settings that each chat keeps in them."""

import json
import secrets
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import gradio as gr
import htpy as h

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup, Conversation
from tokenpace.ui.web.site import Site, Updates, Values
from tokenpace.ui.web.tabs.chat.saved import SavedChats
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.composer import Composer
from tokenpace.ui.web.widgets.kept_forms import named_fields
from tokenpace.ui.web.widgets.picker import target_picker
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls
from tokenpace.ui.web.widgets.transcript import render_message

PROMPTS_TO_TRY = {
    "Explain": "Explain in three sentences why the sky is blue.",
    "Write code": "Write a Python function that checks whether a word is a palindrome.",
    "Rewrite": "Rewrite this politely: Send me the report now, you are late again.",
    "List ideas": "Give me five names for a bakery by the sea.",
}
EXAMPLE_TOOL = '[{"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}]'
KEPT_FORMS = 20
_NEW = "new"


class ChatLayout:
    def __init__(self, site: Site, address: gr.HTML, opened: list[Any]) -> None:
        with gr.Row(elem_id="tp-chat"):
            with gr.Row(elem_id="tp-bar"):
                self.picker = target_picker(site, opened)
                switches = markup.join(
                    h.button(".tp-action", type="button", data_panel=name.lower())[name]
                    for name in ("Chats", "Settings")
                )
                gr.HTML(switches, js_on_load=markup.behaviour("Chat"), apply_default_css=False, elem_id="tp-switches")
            with gr.Column(elem_id="tp-middle"):
                with gr.Column(elem_id="tp-log"):
                    self.transcript = _transcript_area()
                    self.live = markup.live_panel(elem_id="tp-live")
                self.problem = markup.panel(elem_id="tp-problem")
                self.composer = Composer(site, "Message", "Type a message", "Send", "Stop", elem_id="tp-compose")
            with gr.Column(elem_id="tp-chats"):
                self.new = gr.Button("New chat", size="md", elem_id="tp-new")
                self.saved = SavedChats(site, address)
            with gr.Column(elem_id="tp-settings"):
                self._prompting = PromptControls(site, opened, folded=True)
                self._sampling = SamplingControls(
                    site, opened, DEFAULT_MAX_TOKENS, speculates=True, picker=self.picker, saveable=True
                )
                with gr.Accordion("Tool calls", open=False):
                    about = "The model may ask for these. Nothing is run: you type each result"
                    self._tools = gr.Textbox(label="Tools", info=about, placeholder=EXAMPLE_TOOL, lines=5)
                self._raw = gr.Checkbox(label="Raw mode", info="Continue the text, with no template or system prompt")
        self.setup = [*self.picker.inputs, self._raw, self._tools, *self._prompting.inputs, *self._sampling.inputs]
        self.other_forms = gr.Textbox("{}", label="Other chats' settings", container=False, elem_classes="tp-hidden")
        """Holds the settings as they were left in each chat, sent or not, so that they outlive a reload."""

    def read_setup(self, values: Values) -> ChatSetup:
        return ChatSetup(
            target=str(self.picker.read(values)),
            raw=values[self._raw],
            tools=_read_tools(values[self._tools] or ""),
            settings=self._sampling.read(values),
            **self._prompting.read(values),
        )

    def swap_setup(self, values: Values, left_id: str, opened: Conversation | None) -> Updates:
        """Puts the form aside for the chat that is left, and shows that of the `opened` chat, or that for new chats."""
        fields, kept = named_fields(self.setup), json.loads(values[self.other_forms] or "{}")
        form, forms = {name: values[control] for name, control in fields.items()}, kept.get("forms", {})
        for key in filter(None, [left_id, "" if kept.get("reopened") else _NEW]):
            forms.pop(key, None)
            forms[key] = form
        forms = dict(list(forms.items())[-KEPT_FORMS:]) | {_NEW: forms.get(_NEW, form)}
        if opened and opened.id not in forms:
            shown = self._show_setup(opened.setup)
        else:
            wanted = forms[opened.id if opened else _NEW]
            shown = {
                control: wanted[name] for name, control in fields.items() if wanted.get(name, form[name]) != form[name]
            }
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


class ShownMessages:
    """Remembers which messages one page has been sent, so that it is only sent what changed."""

    def __init__(self, palette: Palette) -> None:
        self._palette = palette
        self._shown: list[tuple[ChatMessage, bool]] = []
        self._version = ""

    def forget(self) -> None:
        self._shown = []

    def change_to(self, messages: Sequence[ChatMessage], runs: Mapping[str, Run], raw: bool) -> dict[str, Any]:
        wanted = [(message, raw) for message in messages]
        keep = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(self._shown, wanted, strict=False))))
        html = markup.join(
            render_message(message, runs.get(message.run_id or ""), raw, self._palette, index=index)
            for index, message in enumerate(messages[keep:], keep)
        )
        base, self._version, self._shown = self._version, secrets.token_hex(4), wanted
        return {"base": base, "version": self._version, "keep": keep, "html": html}


def _transcript_area() -> gr.HTML:
    """Adds the area for the messages. Its value is a change from `ShownMessages`."""
    prompts = [h.button(type="button", data_prompt=text)[h.b[title], text] for title, text in PROMPTS_TO_TRY.items()]
    invitation = markup.empty(
        "Ask anything", "Attach a file if you like. Every reply is timed, and plotted in History."
    )
    return gr.HTML(
        html_template=markup.join(h.div(".tp-messages"), h.div(".tp-start")[invitation, h.div[prompts]]),
        js_on_load=markup.behaviour("Transcript", "stale", "look") + markup.PANEL_JS,
        apply_default_css=False,
        elem_id="tp-transcript",
    )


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
