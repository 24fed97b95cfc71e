"""The Chat tab's controls, and where they stand."""

from typing import Any

import gradio as gr

from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.target import Target
from tokenpace.engine.history.conversations import ChatSetup
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.chat.log import transcript_area
from tokenpace.ui.web.tabs.chat.saved import SavedChats
from tokenpace.ui.web.tabs.chat.tools import EXAMPLE, read_tools, write_tools
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.picker import Values, target_picker
from tokenpace.ui.web.widgets.pictures import attachments
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls

_SWITCHES = (
    '<button type="button" class="tp-action" data-panel="chats">Chats</button>'
    '<button type="button" class="tp-action" data-panel="settings">Settings</button>'
)


class ChatLayout:
    def __init__(self, site: Site, address: gr.HTML, opened: list[Any]) -> None:
        with gr.Row(elem_id="tp-chat"):
            with gr.Row(elem_id="tp-bar"):
                self.picker = target_picker(site, opened)
                gr.HTML(_SWITCHES, js_on_load=markup.script("chat.js"), apply_default_css=False, elem_id="tp-switches")
            with gr.Column(elem_id="tp-middle"):
                self._lay_out_conversation(site)
            with gr.Column(elem_id="tp-chats"):
                self.new = gr.Button("New chat", size="md", elem_id="tp-new")
                self.saved = SavedChats(site, address)
            with gr.Column(elem_id="tp-settings"):
                self._prompting = PromptControls(site, opened, folded=True)
                self._sampling = SamplingControls(
                    site, opened, DEFAULT_MAX_TOKENS, guesses_unasked=True, picker=self.picker, saveable=True
                )
                with gr.Accordion("Tool calls", open=False):
                    about = "The model may ask for these. Nothing is run: you type each result"
                    self._tools = gr.Textbox(label="Tools", info=about, placeholder=EXAMPLE, lines=5)
                self._raw = gr.Checkbox(label="Raw mode", info="Continue the text, with no template or system prompt")
        self.setup = [*self.picker.inputs, self._raw, self._tools, *self._prompting.inputs, *self._sampling.inputs]

    def _lay_out_conversation(self, site: Site) -> None:
        with gr.Column(elem_id="tp-log"):
            self.transcript = transcript_area()
            self.live = markup.live_panel(elem_id="tp-live")
        self.problem = markup.panel(elem_id="tp-problem")
        with gr.Row(elem_id="tp-compose"):
            self.pictures = attachments(site.image_limits)
            self.message = gr.Textbox(
                label="Message", placeholder="Type a message", container=False, max_lines=8, autofocus=True
            )
            # Send keeps its place, so that the second half of a double click does not land on Stop.
            self.stop = gr.Button("Stop", variant="stop", visible=False)
            self.send = gr.Button("Send", variant="primary")
        self.unanswered = gr.Textbox(label="Unanswered", container=False, elem_classes="tp-hidden")
        """What was sent and has no reply yet. The browser keeps it, so it outlives even a restart of the server."""

    def read_setup(self, values: Values) -> ChatSetup:
        return ChatSetup(
            target=str(self.picker.read(values)),
            raw=values[self._raw],
            tools=tuple(read_tools(values[self._tools] or "")),
            settings=self._sampling.read(values),
            **self._prompting.read(values),
        )

    def show_setup(self, setup: ChatSetup) -> dict[Any, Any]:
        return {
            **self.picker.show(Target.recorded(setup.target)),
            **self._prompting.show(setup.system, setup.template, setup.tokenizer),
            **self._sampling.show(setup.settings),
            self._raw: setup.raw,
            self._tools: write_tools(setup.tools),
        }
