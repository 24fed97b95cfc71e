"""The History tab."""

from typing import Any

import gradio as gr
import scipy.special  # noqa: F401  Loaded with the server, so that the first drawing does not wait for it.

from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.history.history import History
from tokenpace.engine.history.overview import GROUPINGS
from tokenpace.engine.hosting.views import SharedFigures
from tokenpace.engine.hosting.visitor import Visitor
from tokenpace.ui.web.plots.history import (
    as_plot,
    distribution_figure,
    prompt_length_figure,
    trend_figure,
)
from tokenpace.ui.web.plots.runs import first_token_figure, throughput_figure
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.history import view
from tokenpace.ui.web.tabs.history.filters import FilterControls
from tokenpace.ui.web.tabs.history.run import OpenedRun, withheld
from tokenpace.ui.web.tabs.history.transfer import TransferControls
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.wording.history import FIGURE_NAMES

PLOTTED_RUNS = 2000
_SHARED = "The figures are all visitors' together. Only you can open your own runs."
_LATEST = QUIET | {"trigger_mode": "always_last"}
_RUN_BY_RUN = {"decode_tps": throughput_figure, "ttft_s": first_token_figure}


class HistoryTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        with gr.Row(elem_classes="tp-toolbar"):
            self._summary = markup.panel(elem_id="tp-history-summary")
            refresh = gr.Button("Refresh", size="md", scale=0)
        with gr.Accordion("Filter, group and choose the figure", open=False):
            with gr.Row():
                self._by = gr.CheckboxGroup(
                    [(f"By {name}", name) for name in GROUPINGS],
                    value=["target", "machine"],
                    label="Group",
                    info="Runs of different conditions are always kept apart",
                    scale=2,
                    min_width=260,
                )
                self._figure = gr.Radio(
                    [(label, name) for name, label in FIGURE_NAMES.items()],
                    value="decode_tps",
                    label="Figure",
                    info="For the trend and the distributions",
                    min_width=260,
                )
                self._each_run = gr.Checkbox(
                    label="Run by run", info=f"The trend has a mark for each of the newest {PLOTTED_RUNS:,} runs"
                )
            self._filters = FilterControls()
        self._groups = markup.panel(elem_id="tp-groups")
        self._plots = []
        with gr.Row():
            for name, label in {
                "throughput": "Trend: median, p10 to p90",
                "distribution": "Distributions: quartiles, p5 to p95",
                "ttft": "First token by prompt length",
            }.items():
                with gr.Column(min_width=320):
                    self._plots.append(gr.Plot(label=label, elem_id=f"tp-{name}"))
        self._table = markup.panel(elem_id="tp-runs")
        opened = OpenedRun(site, page, self._table)
        Inspector(site, page, [self._table])
        with gr.Accordion("Export and delete" if site.public else "Export, import and delete", open=False):
            transfer = TransferControls(site, self._filters)

        inputs = {self._by, self._figure, self._each_run, *self._filters.inputs}
        drawn = [self._summary, self._groups, self._table, *self._plots]
        offered = list(self._filters.lists.values())
        choices = [self._by.change, self._figure.change, self._each_run.change, *self._filters.triggers]
        gr.on(choices, self._draw, inputs, drawn, **_LATEST)
        shown = gr.on([tab.select, refresh.click], self._draw, inputs, drawn, **_LATEST)
        shown.then(self._offer, set(offered), offered, **_LATEST)
        cleared = self._filters.clear.click(
            lambda: [""] * len(self._filters.inputs), None, self._filters.inputs, **QUIET
        )
        for earlier in (cleared, opened.repeated, opened.deleted, *transfer.changes):
            earlier.then(self._draw, inputs, drawn, **_LATEST).then(self._offer, set(offered), offered, **_LATEST)
        self._table.action(self._turn_page, inputs, self._table, **QUIET)

    def _draw(self, values: Values, visitor: gr.Request) -> list[Any]:
        hidden = withheld(self._site)
        filters: dict[str, Any] = self._filters.read(values) | {"without": hidden}
        palette, figure, described = self._site.palette, values[self._figure], self._filters.describe(values)
        shared = self._shared(visitor)
        try:
            overview, total = shared.overview(values[self._by], **filters), shared.count(without=hidden)
            runs = shared.figures(PLOTTED_RUNS, **filters) if values[self._each_run] else []
            table = self._list_runs(visitor, filters, 0, None if self._site.public else overview.runs)
        except TokenpaceError as error:
            return self._only(markup.error(error))
        if not total:
            return self._only(markup.note("No runs yet. Send a message in Chat, and its timings appear here."))
        if not overview.runs:
            return self._only(markup.note(f"No run matches. {described} Clear them to see all {total:,}."))
        groups = view.number_groups(overview, palette)
        plotted = groups[: view.PLOTTED_GROUPS]
        trend = _RUN_BY_RUN[figure](runs, palette) if values[self._each_run] else as_plot(trend_figure(plotted, figure))
        label = "Run by run: only warm runs are joined" if values[self._each_run] else self._plots[0].label
        return [
            view.render_summary(overview, total, described or (_SHARED if self._site.public else "")),
            view.render_groups(groups, overview),
            table,
            gr.update(value=trend, visible=True, label=label),
            gr.update(value=as_plot(distribution_figure(plotted, figure)), visible=True),
            gr.update(value=as_plot(prompt_length_figure(plotted)), visible=True),
        ]

    def _only(self, message: str) -> list[Any]:
        return [message, "", "", *(gr.update(visible=False) for _ in self._plots)]

    def _offer(self, values: Values, visitor: gr.Request) -> Any:
        try:
            return self._filters.offer(self._shared(visitor).choices(withheld(self._site)), values)
        except StorageError:  # the summary reports it
            return gr.skip()

    def _turn_page(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Any:
        if event.action != "page":
            return gr.skip()
        filters: dict[str, Any] = self._filters.read(values) | {"without": withheld(self._site)}
        try:
            return self._list_runs(visitor, filters, int(event.offset))
        except TokenpaceError as error:
            return markup.error(error)

    def _list_runs(self, visitor: gr.Request, filters: dict[str, Any], offset: int, total: int | None = None) -> str:
        own = self._site.engine_for(visitor).history
        total = own.count(**filters) if total is None else total
        offset = max(0, min(offset, total - 1))
        runs, title = (
            own.figures(view.LISTED_RUNS, offset=offset, **filters),
            "Your runs" if self._site.public else "Runs",
        )
        return markup.heading(title) + (
            view.render_runs(runs, offset, total, self._site.palette) if runs else markup.note("None here yet.")
        )

    def _shared(self, visitor: gr.Request) -> History | SharedFigures:
        engine = self._site.engine_for(visitor)
        return engine.shared_history if isinstance(engine, Visitor) else engine.history
