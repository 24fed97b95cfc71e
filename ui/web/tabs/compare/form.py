"""The Compare tab's controls, and the request that they make."""

import json
import logging
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.compare.records import (
    MAX_COLUMNS,
    MIN_COLUMNS,
    VARIANT_LENGTH,
    ComparisonRequest,
    ComparisonResult,
)
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import target_picker
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls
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
                self.sampling = SamplingControls(site, [fold.expand], DEFAULT_MAX_TOKENS, picker=self.picker)
        self.inputs = [*self.picker.inputs, self.system, self.own, *self.sampling.inputs]

    def read(self, values: Values, shared: dict[str, Any], messages: list[Message]) -> tuple[Request, str]:
        """Returns the column's request, and a description of the settings that are its own."""
        own, variant = dict[str, Any](), []
        if values[self.own]:
            own["settings"] = self.sampling.read(values)
            chosen = own["settings"].model_dump(exclude_defaults=True)
            variant.append(", ".join(f"{name} {value}" for name, value in chosen.items()) or "model defaults")
        if (system := values[self.system] or "").strip():
            own["system"] = system
            variant.append(f"system prompt {json.dumps(system, ensure_ascii=False)}")
        request = Request(target=self.picker.read(values), messages=messages, **shared | own)
        return request, ", ".join(variant)[:VARIANT_LENGTH]


class CompareForm:
    """All of the tab's settings. The tab calls each `lay_out_…` method where that part belongs."""

    def __init__(self, site: Site, opened: list[Any]) -> None:
        self._site, self._opened = site, opened

    def lay_out_options(self) -> None:
        counts = [(f"{count} columns", count) for count in range(MIN_COLUMNS, MAX_COLUMNS + 1)]
        self._count = gr.Radio(counts, value=MIN_COLUMNS, label="Columns", elem_id="tp-count", container=False)
        self.blind = gr.Checkbox(label="Blind vote", elem_id="tp-blind", container=False)
        self._together = gr.Checkbox(label="Run together", container=False)

    def lay_out_headers(self) -> None:
        self._columns = [
            ColumnControls(self._site, self._opened, LETTERS[index], start, index < MIN_COLUMNS)
            for index, start in enumerate(named_targets(self._site))
        ]
        self._count.change(
            lambda count: [gr.update(visible=index < count) for index in range(MAX_COLUMNS)],
            self._count,
            [column.box for column in self._columns],
            trigger_mode="always_last",
            **QUIET,
        )

    def lay_out_shared(self) -> None:
        with gr.Accordion("Shared prompt and sampling", open=False) as fold, gr.Row():
            with gr.Column():
                self._raw = gr.Checkbox(label="Raw mode", info="Continue the text, with no template or system prompt")
                self._prompting = PromptControls(self._site, [fold.expand])
            with gr.Column():
                self._sampling = SamplingControls(self._site, [fold.expand], DEFAULT_MAX_TOKENS)

    @property
    def inputs(self) -> list[Any]:
        shared = [self._count, self.blind, self._together, self._raw, *self._prompting.inputs, *self._sampling.inputs]
        return [*shared, *(control for column in self._columns for control in column.inputs)]

    @property
    def changes(self) -> list[Any]:
        """The events after which the columns have other targets."""
        return [self._count.change, *(column.picker.changed for column in self._columns)]

    def describe_targets_after(self, event: Any) -> None:
        """Updates the pickers after the event, since a comparison loads its targets."""
        pickers = [column.picker for column in self._columns]
        event.then(
            lambda *texts: [picker.explain(text) for picker, text in zip(pickers, texts, strict=True)],
            [box for picker in pickers for box in picker.inputs],
            [picker.note for picker in pickers],
            **QUIET,
        )

    def defaults(self) -> dict[Any, Any]:
        pairs = zip(self._columns, default_targets(self._site), strict=True)
        return {box: value for column, target in pairs for box, value in column.picker.show(target).items()}

    def read(
        self, values: Values, question: Message, earlier: ComparisonResult, turn: int, only: int | None = None
    ) -> ComparisonRequest:
        shared = self._prompting.read(values) | {"settings": self._sampling.read(values)}
        if values[self._raw]:
            shared |= {"raw": True, "system": None, "template": None}
        read = [
            column.read(values, shared, [*earlier.conversation(index, turn), question])
            for index, column in enumerate(self._columns[: values[self._count]])
        ]
        return ComparisonRequest(
            requests=[request for request, _ in read],
            variants=[variant for _, variant in read],
            together=values[self._together],
            blind=values[self.blind],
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
    models, first = (
        site.engine.models,
        next((t for t in (*site.targets, site.default_target) if not (t.remote or t.task)), None),
    )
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
