"""The Compare tab's controls, and the request that they make."""

import json
import logging
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.compare import records
from tokenpace.engine.studies.compare.records import MAX_COLUMNS, MIN_COLUMNS, ComparisonRequest, ComparisonResult
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets.calls import Call, Updates, on
from tokenpace.ui.web.widgets.picker import is_local, target_picker
from tokenpace.ui.web.widgets.settings import PromptControls, SamplingControls
from tokenpace.ui.wording.common import LETTERS

log = logging.getLogger(__name__)
PAUSE_S = 1.0


class ColumnControls:
    """A column's header: its target, and its own system prompt and settings."""

    def __init__(self, site: Site, opened: list[Any], letter: str, start: Target, visible: bool) -> None:
        with gr.Column(min_width=0, visible=visible, elem_classes="tp-head", elem_id=f"tp-setup-{letter}") as self.box:
            self.picker = target_picker(site, opened, start, f"Model {letter}")
            with gr.Accordion("Own prompt and settings", open=False) as fold:
                self.system = gr.Textbox(label="Own system prompt", placeholder="Empty: the shared one", lines=2)
                self.own = gr.Checkbox(label="Own sampling settings", elem_classes="tp-own")
                self.sampling = SamplingControls(site, [fold.expand], self.picker)
        self.inputs = [*self.picker.inputs, self.system, self.own, *self.sampling.inputs]

    def read(self, call: Call, shared: dict[str, Any], messages: list[Message]) -> tuple[Request, str]:
        """Returns the column's request, and a description of the settings that are its own."""
        own, variant = dict[str, Any](), []
        if call[self.own]:
            own["settings"] = self.sampling.read(call)
            chosen = own["settings"].model_dump(exclude_defaults=True)
            variant.append(", ".join(f"{name} {value}" for name, value in chosen.items()) or "model defaults")
        if (system := call[self.system] or "").strip():
            own["system"] = system
            variant.append(f"system prompt {json.dumps(system, ensure_ascii=False)}")
        request = Request(target=self.picker.read(call), messages=messages, **shared | own)
        return request, ", ".join(variant)[: records.VARIANT_LENGTH]


class CompareForm:
    """All of the tab's settings. The tab calls each `lay_out_…` method where that part belongs."""

    def __init__(self, site: Site, opened: list[Any]) -> None:
        self._site, self._opened = site, opened

    def lay_out_options(self) -> None:
        counts = [(f"{count} columns", count) for count in range(MIN_COLUMNS, MAX_COLUMNS + 1)]
        self.count = gr.Radio(counts, value=MIN_COLUMNS, label="Columns", elem_id="tp-count", container=False)
        self.blind = gr.Checkbox(label="Blind vote", elem_id="tp-blind", container=False)
        self._together = gr.Checkbox(label="Run together", container=False)

    def lay_out_headers(self) -> None:
        self.columns = [
            ColumnControls(self._site, self._opened, LETTERS[index], start, index < MIN_COLUMNS)
            for index, start in enumerate(named_targets(self._site))
        ]
        on(self._site, self.count.change, self._show_columns, [self.count], [column.box for column in self.columns])

    def _show_columns(self, call: Call) -> list[Any]:
        return [gr.update(visible=index < call[self.count]) for index in range(MAX_COLUMNS)]

    def lay_out_shared(self) -> None:
        with gr.Accordion("Shared prompt and sampling", open=False) as fold, gr.Row():
            with gr.Column():
                self._raw = gr.Checkbox(label="Raw mode", info="Continue the text, with no template or system prompt")
                self._prompting = PromptControls(self._site, [fold.expand])
            with gr.Column():
                self._sampling = SamplingControls(self._site, [fold.expand])

    @property
    def inputs(self) -> list[Any]:
        """The order matters: a stored form tells controls with the same label apart by it."""
        shared = [self.count, self.blind, self._together, self._raw, *self._prompting.inputs, *self._sampling.inputs]
        return [*shared, *(control for column in self.columns for control in column.inputs)]

    def defaults(self) -> Updates:
        pairs = zip(self.columns, default_targets(self._site), strict=True)
        return {box: value for column, target in pairs for box, value in column.picker.show(target).items()}

    def read(
        self, call: Call, question: Message, earlier: ComparisonResult, turn: int, only: int | None = None
    ) -> ComparisonRequest:
        shared = self._prompting.read(call) | {"settings": self._sampling.read(call)}
        if call[self._raw]:
            shared |= {"raw": True, "system": None, "template": None}
        read = [
            column.read(call, shared, [*earlier.conversation(index, turn), question])
            for index, column in enumerate(self.columns[: call[self.count]])
        ]
        return ComparisonRequest(
            requests=[request for request, _ in read],
            variants=[variant for _, variant in read],
            together=call[self._together],
            blind=call[self.blind],
            pause_s=PAUSE_S,
            turn=turn,
            only=only,
        )


def named_targets(site: Site) -> list[Target]:
    """Returns a target for each column from those that the server was started with, without looking any model up."""
    return ((site.targets or [site.default_target]) * MAX_COLUMNS)[:MAX_COLUMNS]


def default_targets(site: Site) -> list[Target]:
    """Returns the named targets, then those that are ready to load, then those that need no conversion."""
    if site.public:
        return named_targets(site)
    models, first = site.engine.models, next(filter(is_local, [*site.targets, site.default_target]), None)
    chosen, options = list(site.targets), {}
    try:
        if first:
            check = models.check(first.model)
            options = {option: option.target in check.stored for option in check.options}
            chosen = [check.choose(t.device, t.precision).target if t == first else t for t in chosen]
            options = {(own := check.choose(first.device, first.precision)): options[own]} | options
        others = [pair for model in models.known() for pair in models.ready(model).items() if pair[1]]
        others = [pair for pair in others if not models.is_encoder(pair[0].target.model)]
    except TokenpaceError:  # each picker reports it
        log.info("The default targets could not be looked up", exc_info=True)
        return named_targets(site)
    options |= dict(sorted(others, key=lambda pair: pair[0].memory_bytes or 0))
    usable = [option for option, ready in options.items() if not option.problem and (ready or not option.converts)]
    # Someone made each conversion on purpose, so those are the likeliest to be wanted.
    usable.sort(key=lambda option: (not options[option], not option.converts))
    found = list(dict.fromkeys([*chosen, *(option.target for option in usable)]))
    return (found * MAX_COLUMNS)[:MAX_COLUMNS] or named_targets(site)
