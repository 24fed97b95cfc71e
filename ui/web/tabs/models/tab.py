"""The Models tab."""

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.core.machine import process_memory
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.units import format_size
from tokenpace.engine.presets import ModelPreset
from tokenpace.ui.web.site import Cancellations, Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import TargetPicker, Values
from tokenpace.ui.web.widgets.preset_form import preset_form
from tokenpace.ui.wording import common as wording


class ModelsTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._models = site.engine.models
        self._running = Cancellations()
        self._inventory = markup.panel(elem_id="tp-inventory")
        gr.HTML(markup.heading("Add a model"))
        self._picker = picker = TargetPicker(site, [tab.select], remote=False)
        with gr.Row():
            check = gr.Button("Will it fit?", size="md")
            convert = gr.Button("Download and convert", size="md")
            load = gr.Button("Load", size="md", variant="primary")
            self._cancel = gr.Button("Cancel", size="md", variant="stop", visible=False)
        self._status = markup.panel(elem_id="tp-model-status")
        tokenizer = gr.Textbox(label="Tokenizer", info="The base model, for an export that has none", max_lines=1)
        self._tokenizer = tokenizer
        inputs = {*picker.inputs, tokenizer}
        preset_form(site, "model", list(inputs), self._preset)

        tab.select(self._list, None, self._inventory, **QUIET)
        self._inventory.action(self._unload_or_remove, None, self._inventory, **QUIET)
        check.click(self._check, inputs, self._status, **QUIET)
        for button, work in ((convert, self._convert), (load, self._load)):
            done = button.click(work, inputs, [self._status, self._cancel], **QUIET)
            done.then(self._list, None, self._inventory, **QUIET).then(
                picker.explain, picker.inputs, picker.note, **QUIET
            )
        self._cancel.click(self._running.cancel, **QUIET)
        page.unload(self._running.cancel)

    def _list(self) -> str:
        residents, colour = self._models.loaded(), self._site.palette.colour
        loaded = [
            [
                markup.target_label(str(r.target), colour(str(r.target))),
                format_size(r.memory_bytes),
                format_size(r.measured_bytes),
                r.runtime,
                markup.button("Unload", "unload", name=r.target),
            ]
            for r in residents
        ]
        stored = []
        for model in self._models.stored():
            shared = " Other programs share this download." if model.kind == "download" else ""
            remove = markup.button(
                "Remove", "remove", folder=model.folder, confirm=f"Remove {model.name} from disk?{shared}"
            )
            stored.append([*wording.stored_row(model), remove])
        memory = (
            f"Tokenpace is using {format_size(process_memory())} of memory. Loaded models share a budget of "
            f"{format_size(self._models.memory_budget)}; the one used longest ago makes room for a new one."
        )
        return "".join(
            [
                markup.heading("Loaded"),
                markup.table(("Target", "Memory, estimated", "Measured", "Runtime", ""), loaded)
                if loaded
                else markup.note("Nothing is loaded. A model loads when it is first used."),
                markup.note(memory),
                markup.heading("Stored"),
                markup.table((*wording.STORED_COLUMNS, ""), stored)
                if stored
                else markup.note("Nothing is stored. Add a model below, or send a message in Chat."),
                markup.warnings(self._site.engine.presets.load().problems),
            ]
        )

    def _unload_or_remove(self, event: gr.EventData) -> Iterator[str]:
        yield markup.progress("Waiting for any reply that is being written") + self._list()
        problem = ""
        try:
            if event.action == "unload":
                self._models.unload(event.name)
            else:
                for stored in self._models.stored():
                    if str(stored.folder) == event.folder:
                        self._models.remove(stored)
        except TokenpaceError as error:
            problem = markup.error(error)
        yield problem + self._list()

    def _check(self, values: Values) -> Iterator[str]:
        yield markup.progress("Looking the model up")
        try:
            check = self._models.check(self._picker.read(values).model)
        except TokenpaceError as error:
            yield markup.error(error)
        else:
            yield markup.note(wording.check_summary(check)) + markup.table(
                wording.OPTION_COLUMNS, wording.option_rows(check)
            )

    def _convert(self, values: Values, visitor: gr.Request) -> Iterator[tuple[str, Any]]:
        yield from self._follow(self._models.convert, values, visitor, "is stored")

    def _load(self, values: Values, visitor: gr.Request) -> Iterator[tuple[str, Any]]:
        yield from self._follow(self._models.load, values, visitor, "is loaded")

    def _follow(
        self, start: Callable[..., Stream], values: Values, visitor: gr.Request, result: str
    ) -> Iterator[tuple[str, Any]]:
        try:
            target = self._picker.read(values)
            stream = start(str(target), tokenizer=values[self._tokenizer].strip() or None)
            with self._running.of(visitor, stream.cancel):
                for *_, event in stream.chunks(0.2):
                    if isinstance(event, Progress):
                        yield markup.progress(event.message, event.fraction), gr.update(visible=True)
            outcome = markup.note(f"{target.model} {result}.")
        except Cancelled:
            outcome = markup.note("Cancelled.")
        except TokenpaceError as error:
            outcome = markup.error(error)
        yield outcome, gr.update(visible=False)

    def _preset(self, values: Values) -> ModelPreset:
        known = self._site.engine.presets.load().model(self._picker.read(values).model)
        tokenizer = values[self._tokenizer].strip() or known.tokenizer
        return ModelPreset(model=self._models.full_name(known.model), template=known.template, tokenizer=tokenizer)
