"""The Batch tab's controls, and the batch that they describe."""

from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.units import format_size
from tokenpace.engine.studies.batch.spec import DEFAULT_BATCH_SIZE, DEFAULT_BATCH_TOKENS, UNCONDITIONAL_SAMPLES, Batch
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets.picker import Values, target_picker
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls

LABELS = {
    "prompts": "Prompts",
    "column": "Prompt column",
    "chat": "Apply the chat template",
    "samples": "Replies to each prompt",
    "batch_size": "Batch size",
    "concurrency": "Requests at once",
}
_CHAT = {"Automatic": "auto", "On": True, "Off": False}
_TABLE, _WHOLE_TABLE, _JSONL = "CSV", "CSV with every detail", "JSONL"
_NO_INPUT = (
    "Type some prompts or choose a file. To let the model write freely, tick “Sample from no prompt” in Options."
)


class BatchForm:
    def __init__(self, site: Site, opened: list[Any]) -> None:
        limits = site.hosting.limits
        upload = f"; up to {format_size(limits.upload_bytes)}" if site.public else ""
        self.picker = target_picker(site, opened)
        self._prompts = gr.Textbox(
            label=LABELS["prompts"],
            info="One on each line" + (f". Up to {limits.batch_replies:,} results in all" if site.public else ""),
            lines=4,
            max_lines=8,
        )
        self.file = gr.File(label=f"Or a file: text, CSV, Excel, JSON{upload}", elem_id="tp-batch-file")
        self.start = gr.Button("Run batch", variant="primary")
        with gr.Accordion("Options", open=False):
            self._chat = gr.Radio(
                list(_CHAT),
                value="Automatic",
                label=LABELS["chat"],
                info="Automatic asks an instruct model, and lets any other continue the text",
            )
            self._format = gr.Radio(
                [_TABLE, _WHOLE_TABLE, _JSONL], value=_TABLE, label="Results as", info="Your file's columns are kept"
            )
            self._column = _box("column", "The column or key that holds the prompts", "found by its name")
            self._samples = _box(
                "samples", "Each has a seed of its own", f"1, or {UNCONDITIONAL_SAMPLES} with no prompt"
            )
            self._size = _box("batch_size", "Prompts that are decoded together", str(DEFAULT_BATCH_SIZE))
            self._concurrency = _box(
                "concurrency",
                "On a remote target. Several, such as 1, 2, 4, share out the prompts",
                "the batch size",
                visible=not site.public and bool(site.engine.endpoints),
            )
            self._unprompted = gr.Checkbox(label="Sample from no prompt", info="The model starts from nothing")
        with gr.Accordion("System prompt and template", open=False):
            self._prompting = PromptControls(site, opened)
        with gr.Accordion("Sampling", open=False):
            self._sampling = SamplingControls(site, opened, DEFAULT_BATCH_TOKENS, picker=self.picker)
        self.inputs = [self._prompts, self.file, self._chat, self._format, self._column, self._samples, self._size]
        self.inputs += [self._concurrency, self._unprompted]
        self.inputs += [*self.picker.inputs, *self._prompting.inputs, *self._sampling.inputs]

    def read(self, values: Values) -> Batch:
        def typed(box: gr.Textbox) -> str | None:
            return (values[box] or "").strip() or None

        lines = [line.strip() for line in (values[self._prompts] or "").split("\n") if line.strip()]
        file = values[self.file]
        if file and lines:
            raise InputError("There are typed prompts and a file. Clear one of them.")
        if values[self._unprompted] and (file or lines):
            raise InputError("“Sample from no prompt” is ticked in Options. Untick it, or clear the prompts.")
        if not (file or lines or values[self._unprompted]):
            raise InputError(_NO_INPUT)
        chat, shape = _CHAT.get(values[self._chat], "auto"), values[self._format]
        name = Path(file).name.partition(".")[0][:100] if file else "prompts" if lines else "samples"
        return Batch(
            target=self.picker.read(values),
            prompts=lines or None,
            file=file,
            column=typed(self._column),
            output=f"{name or 'prompts'}.results.{'jsonl' if shape == _JSONL else 'csv'}",
            brief=shape == _TABLE,
            batch_size=typed(self._size) or DEFAULT_BATCH_SIZE,
            concurrency=typed(self._concurrency),
            samples=typed(self._samples),
            chat=chat,
            raw=chat is False,
            settings=self._sampling.read(values),
            **self._prompting.read(values),
        )


def _box(field: str, info: str, default: str, visible: bool = True) -> gr.Textbox:
    return gr.Textbox(label=LABELS[field], info=info, placeholder=default, max_lines=1, visible=visible)
