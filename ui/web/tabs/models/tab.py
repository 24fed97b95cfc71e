"""The Models tab."""

import os
import re
import threading
from collections.abc import Iterator
from typing import Literal

import gradio as gr
import htpy as h

from tokenpace.engine.core.appearance import placement_name, short_name
from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.target import Target
from tokenpace.engine.presets import ModelPreset
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.models import view
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, Call, Updates, in_browser, on
from tokenpace.ui.web.widgets.page_tab import PageTab
from tokenpace.ui.web.widgets.settings import preset_form
from tokenpace.ui.web.widgets.transcript import FollowedStream

_REACHED = {"load": "loaded", "store": "ready", "install": "installed"}
_TO_THE_TOP = "() => scrollTo({ top: 0 })"  # where a model's details open


class ModelOperation(FollowedStream):
    """A download, a load or an installation. It belongs to the server, so it outlives a reload."""

    def __init__(self, action: Literal["load", "store", "install"], subject: str, stream: Stream) -> None:
        """The subject is a target, or the backend to install."""
        self.action, self.subject = action, subject
        self.name = (placement_name if action == "install" else short_name)(subject)
        super().__init__(stream)

    def draw(self) -> str:
        if self.cancelled:
            return markup.waiting("Cancelling, once the step under way has ended")
        bar = markup.progress(self.progress.message.replace(self.subject, self.name), self.progress.fraction or 0.0)
        return _line(bar, markup.button("Cancel", "cancel"))


class ModelsTab:
    """Finds, loads and removes models. The tab's URL names the model whose details are open."""

    def __init__(self, site: Site, tab: PageTab) -> None:
        self._site, self._models, self._guide = site, site.engine.models, site.engine.guide
        self._operation: ModelOperation | None = None
        self._starting = threading.Lock()
        self._address = tab.address
        with gr.Row(elem_classes="tp-toolbar"):
            how = "Search the Hub, or type an id or a folder"
            self._words = markup.search_box("Search for a model", how, min_width=160)
            search = gr.Button("Search", size="md", scale=0, min_width=90)
        self._status = markup.panel(elem_id="tp-model-status", elem_classes="tp-models-part")
        with gr.Row():
            with gr.Column(scale=5, min_width=320, elem_classes="tp-main"):
                self._details = markup.panel(elem_id="tp-model-details", elem_classes="tp-models-part")
                self._found = markup.panel(elem_id="tp-model-search", elem_classes="tp-models-part")
                self._good = markup.panel(markup.waiting("Looking at this machine"), elem_id="tp-good-models")
            with gr.Column(scale=2, min_width=300, elem_classes="tp-side"):
                self._inventory = markup.panel(elem_id="tp-inventory")
                self._servers = markup.panel(view.servers(None), elem_id="tp-servers")
                with gr.Accordion("For an export with no tokenizer", open=False):
                    self._tokenizer = gr.Textbox("", label="Tokenizer", info="Its base model", max_lines=1)
                preset_form(site, "model", [self._address, self._tokenizer], self._preset)

        address, state = tab.address, [self._status, self._inventory, self._details, self._good]
        on(site, tab.select, self._show, [address], state, errors=self._details, mode=EVERY)
        ended = on(site, self._status.ended, self._show, [address], state, errors=self._details, mode=EVERY)
        on(site, ended.then, self._search_again, [self._words, self._found], errors=self._found, mode=EVERY)
        for events, handler in ((address.opened, self._open), ([search.click, self._words.submit], self._search)):
            on(site, events, handler, [self._words], [address, self._details], errors=self._found, mode=EVERY)
        in_browser(address.opened, _TO_THE_TOP, mode=EVERY)
        outputs = [*state, self._servers, address]
        for panel in (*state, self._found, self._servers):
            on(site, panel.action, self._act, [address, self._tokenizer], outputs, errors=self._details, mode=EVERY)

    def _show(self, call: Call) -> Iterator[Updates]:
        """Draws the recommended models last, since the first detection of the machine's devices takes seconds."""
        yield self._refresh(call[self._address])
        yield self._recommend()

    def _refresh(self, opened: str) -> Updates:
        models, site = self._models, self._site
        status = self._operation_status()  # first, so that the inventory is never older than the status
        inventory = view.inventory(models.loaded(), models.stored(), models.memory_budget, site.palette)
        inventory += view.additions(models.installable(), models.elsewhere())
        problems = markup.warnings(site.presets().problems)
        details = {self._details: self._describe(opened)} if opened else {}
        return {self._status: status, self._inventory: inventory + problems} | details

    def _recommend(self) -> Updates:
        return {self._good: view.outlooks("Good models", self._guide.recommended(), *self._present())}

    def _present(self) -> tuple[set[str], dict[str, Target]]:
        """Returns the models that are on disk, and the target of each that is loaded."""
        loaded = {resident.target.model: resident.target for resident in self._models.loaded()}
        return {stored.model for stored in self._models.stored()}, loaded

    def _describe(self, model: str) -> str:
        try:
            check = self._models.check(model)
        except TokenpaceError as error:
            return markup.error(error)
        return view.details(check, self._guide.speeds(check.model), [each.target for each in self._models.loaded()])

    def _open(self, call: Call) -> Iterator[Updates]:
        if model := str(call.event.item):
            yield {self._details: markup.waiting("Looking the model up")}
            yield {self._details: self._describe(model)}
        elif not self._is_a_model(call.text(self._words)):  # a reload has restored the search box
            yield from self._search(call)

    def _search(self, call: Call) -> Iterator[Updates]:
        cleared = {self._address: "", self._details: "", self._found: ""}
        if not (words := call.text(self._words)):
            yield cleared
        elif self._is_a_model(words):
            yield {self._details: markup.waiting("Looking the model up")}
            yield cleared | {self._address: words, self._details: self._describe(words)}
        else:
            yield cleared | {self._found: markup.waiting("Searching the Hub")}
            yield {self._found: self._hits(words)}

    def _search_again(self, call: Call) -> str | None:
        """Redraws the hits of a search, one of which may just have been loaded."""
        words = call.text(self._words)
        return self._hits(words) if call[self._found] and words and not self._is_a_model(words) else None

    def _is_a_model(self, words: str) -> bool:
        """Returns whether the words name a model or a folder, which is then never sent to the Hub's search."""
        return bool(re.search(r"[/\\:]|\.gguf$", words)) or words in self._site.presets().models or os.path.isdir(words)  # noqa: PTH112

    def _hits(self, words: str) -> str:
        if not (found := self._guide.search(words)):
            return markup.empty("No model that Tokenpace can run has that name", "Try fewer or other words.")
        return view.outlooks(f"On the Hub: {words}", found, *self._present())

    def _act(self, call: Call) -> Iterator[Updates]:
        event, said = call.event, markup.join()
        try:
            match event.action:
                case "close":
                    yield {self._address: "", self._details: ""}
                    return
                case "dismiss":
                    self._forget_ended()
                case "servers":
                    yield {self._servers: markup.waiting("Looking for Ollama and LM Studio")}
                    yield {self._servers: view.servers(self._site.engine.find_servers())}
                    return
                case "cancel" if self._operation:
                    self._operation.cancel()
                case "load" | "store" | "install":
                    yield {self._status: markup.waiting("Starting")}
                    self._start(event.action, event.name, call.text(self._tokenizer) or None)
                case "unload" | "remove":
                    yield {self._status: markup.waiting("Waiting for any reply that is being written")}
                    self._forget_ended()
                    outcome = self._unload(event.name) if event.action == "unload" else self._remove(event.folder)
                    said = markup.note(outcome)
        except TokenpaceError as error:
            said = markup.error(error)
        updates = self._refresh(call[self._address])
        going = self._operation and self._operation.is_going()
        yield updates | {self._status: said + updates[self._status] if going or not said else _line(said)}
        if event.action in ("remove", "unload"):
            yield self._recommend()

    def _start(self, action: Literal["load", "store", "install"], subject: str, tokenizer: str | None) -> None:
        models = self._models
        if action != "install":
            wanted = Target.parse_local(subject)
            subject = str(models.check(wanted.model).choose(wanted.device, wanted.precision).target)
        with self._starting:
            if (earlier := self._operation) and earlier.is_going():
                raise InputError(f"{earlier.name} is still being prepared. Wait, or cancel it.")
            if action == "install":
                stream = models.install(subject)
            else:
                stream = (models.load if action == "load" else models.convert)(subject, tokenizer=tokenizer)
            self._operation = ModelOperation(action, subject, stream)

    def _unload(self, target: str) -> str:
        return f"{short_name(target)} {'was unloaded' if self._models.unload(target) else 'is not loaded'}."

    def _remove(self, folder: str) -> str:
        for stored in self._models.stored():
            if str(stored.folder) == folder:
                self._models.remove(stored)
                return f"{short_name(stored.name)} was removed from disk."
        return "That is no longer on disk."

    def _forget_ended(self) -> None:
        with self._starting:
            if self._operation and not self._operation.is_going():
                self._operation = None

    def _operation_status(self) -> str:
        """Shows the latest operation. Its outcome is read from what is loaded and stored, so it cannot go stale."""
        if (operation := self._operation) is None:
            return ""
        if operation.is_going():
            return self._site.live.open(operation.draw, operation.is_going)
        if operation.problem and not isinstance(operation.problem, Cancelled):
            return _line(markup.error(operation.problem))
        subject, name, state = operation.subject, operation.name, _REACHED[operation.action]
        if not self._has_reached(operation):
            return _line(markup.note(f"Cancelled: {name} is not {state}.")) if operation.cancelled else ""
        chat = operation.action == "load" and view.chat_button(subject, "Chat with it")
        return _line([markup.note(f"{name} is {state}."), chat])

    def _has_reached(self, operation: ModelOperation) -> bool:
        if operation.action == "install":
            return operation.subject not in self._models.installable()
        target = Target.recorded(operation.subject)
        if operation.action == "load":
            return any(resident.target == target for resident in self._models.loaded())
        return any(ready and option.target == target for option, ready in self._models.ready(target.model).items())

    def _preset(self, call: Call) -> ModelPreset:
        if not call[self._address]:
            raise InputError("Open a model first: click its name, or type its id or folder above.")
        known = self._site.presets().model(call[self._address])
        tokenizer = call.text(self._tokenizer) or known.tokenizer
        return ModelPreset(model=self._models.full_name(known.model), template=known.template, tokenizer=tokenizer)


def _line(content: h.Node, button: str = markup.button("Dismiss", "dismiss")) -> str:
    return markup.join(h.div(".tp-model-line")[content, button])
