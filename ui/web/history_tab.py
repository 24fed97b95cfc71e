"""The History tab."""

from typing import Any

import gradio as gr
import scipy.special  # noqa: F401  Loaded with the server, so that the first drawing does not wait for it.

from tokenpace.engine.errors import StorageError, TokenpaceError
from tokenpace.engine.storage.overview import GROUPINGS
from tokenpace.ui.history_wording import FIGURE_NAMES
from tokenpace.ui.web import history_view as view
from tokenpace.ui.web import markup
from tokenpace.ui.web.figures import first_token_figure, throughput_figure
from tokenpace.ui.web.history_figures import (
    as_plot,
    distribution_figure,
    prompt_length_figure,
    trend_figure,
)
from tokenpace.ui.web.history_filters import FilterControls
from tokenpace.ui.web.history_run import OpenedRun, withheld
from tokenpace.ui.web.history_transfer import TransferControls
from tokenpace.ui.web.inspector import Inspector
from tokenpace.ui.web.markup import QUIET
from tokenpace.ui.web.picker import Values
from tokenpace.ui.web.site import Site

PLOTTED_RUNS = 2000
_LATEST = QUIET | {"trigger_mode": "always_last"}
_RUN_BY_RUN = {"decode_tps": throughput_figure, "ttft_s": first_token_figure}


class HistoryTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site, self._history = site, site.engine.history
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
        with gr.Accordion("Export, import and delete", open=False):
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
        for earlier in (cleared, opened.repeated, opened.deleted, transfer.imported, transfer.deleted):
            earlier.then(self._draw, inputs, drawn, **_LATEST).then(self._offer, set(offered), offered, **_LATEST)
        self._table.action(self._turn_page, inputs, self._table, **QUIET)

    def _draw(self, values: Values) -> list[Any]:
        hidden = withheld(self._site)
        filters: dict[str, Any] = self._filters.read(values) | {"without": hidden}
        palette, figure, described = self._site.palette, values[self._figure], self._filters.describe(values)
        try:
            overview, total = self._history.overview(values[self._by], **filters), self._history.count(without=hidden)
            runs = self._history.figures(PLOTTED_RUNS if values[self._each_run] else view.LISTED_RUNS, **filters)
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
            view.render_summary(overview, total, described),
            view.render_groups(groups, overview),
            view.render_runs(runs[: view.LISTED_RUNS], 0, overview.runs, palette),
            gr.update(value=trend, visible=True, label=label),
            gr.update(value=as_plot(distribution_figure(plotted, figure)), visible=True),
            gr.update(value=as_plot(prompt_length_figure(plotted)), visible=True),
        ]

    def _only(self, message: str) -> list[Any]:
        return [message, "", "", *(gr.update(visible=False) for _ in self._plots)]

    def _offer(self, values: Values) -> Any:
        try:
            return self._filters.offer(self._history.choices(withheld(self._site)), values)
        except StorageError:  # the summary reports it
            return gr.skip()

    def _turn_page(self, values: Values, event: gr.EventData) -> Any:
        if event.action != "page":
            return gr.skip()
        filters: dict[str, Any] = self._filters.read(values) | {"without": withheld(self._site)}
        try:
            total = self._history.count(**filters)
            offset = max(0, min(int(event.offset), total - 1))
            runs = self._history.figures(view.LISTED_RUNS, offset=offset, **filters)
        except TokenpaceError as error:
            return markup.error(error)
        return view.render_runs(runs, offset, total, self._site.palette) if runs else ""
