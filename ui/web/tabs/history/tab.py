"""The History tab."""

import logging
from itertools import islice
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.history.overview import GROUPINGS
from tokenpace.engine.history.search import search_runs
from tokenpace.ui.web.plots.history import distribution_figure, prompt_length_figure, trend_figure
from tokenpace.ui.web.plots.runs import as_plot
from tokenpace.ui.web.site import Site, Updates, Values
from tokenpace.ui.web.tabs.history import view
from tokenpace.ui.web.tabs.history.filters import LABELS, READ_ZONE, FilterControls
from tokenpace.ui.web.tabs.history.run import OpenedRun
from tokenpace.ui.web.tabs.history.transfer import TransferControls
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.markup import LATEST, QUIET

log = logging.getLogger(__name__)
SEARCHED_RUNS = 5_000  # at a time, since each has to be read whole
_NO_RUNS = markup.empty("No runs yet", "Send a message in Chat, and its timings appear here.")


def _plot(name: str, title: str, about: str) -> gr.Plot:
    with gr.Column(min_width=340, elem_classes="tp-figure"):
        gr.HTML(markup.heading(title) + markup.note(about), js_on_load=None, apply_default_css=False)
        return gr.Plot(label=title, show_label=False, container=False, elem_id=f"tp-{name}")


class HistoryTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        with gr.Row(elem_classes="tp-toolbar") as toolbar:
            self._summary = markup.panel(elem_id="tp-history-summary")
        self._filters = FilterControls(toolbar)
        with toolbar:
            refresh = gr.Button("Refresh", size="sm", scale=0)
        self._problem = markup.panel(markup.waiting("Reading the history"), elem_id="tp-history-problem")
        with gr.Column(visible=False, elem_classes="tp-main") as self._figures:
            with gr.Row():
                self._first_token = _plot(
                    "ttft", "First-token time", "Lower is better. A larger mark had a longer prompt."
                )
                self._throughput = _plot(
                    "throughput", "Throughput", "Higher is better. The speed after the first token."
                )
            self._groups = markup.panel(elem_id="tp-groups")
            with gr.Accordion("More rows and plots", open=False):
                self._by = gr.CheckboxGroup(
                    list(GROUPINGS), value=["target", "machine"], label="A row of the table for each"
                )
                with gr.Row():
                    self._by_length = _plot("length", "First token by prompt length", "Compare targets at one length.")
                    self._spread = _plot(
                        "distribution", "Spread of throughput", "Quartiles; whiskers hold 9 in 10 runs."
                    )
        self._studies = markup.panel(elem_id="tp-studies")
        with gr.Row(elem_classes="tp-toolbar", elem_id="tp-run-search"):
            markup.panel(markup.heading("Your runs" if site.public else "Runs"))
            words = "Search prompts and replies"
            self._search = gr.Textbox(label=words, placeholder=words, container=False, max_lines=1)
        self._runs = markup.panel(elem_id="tp-runs")
        opened = OpenedRun(site, page, tab)
        with gr.Accordion("Export and delete" if site.public else "Export, import and delete", open=False):
            transfer = TransferControls(site, self._filters)
        self._connect(tab, refresh, opened, transfer)

    def _connect(self, tab: gr.Tab, refresh: gr.Button, opened: OpenedRun, transfer: TransferControls) -> None:
        filters = self._filters
        inputs = {self._by, self._search, *filters.inputs}
        drawn = [self._summary, self._problem, self._figures, self._groups, self._runs]
        drawn += [self._first_token, self._throughput, self._by_length, self._spread]
        shown = tab.select(None, None, filters.zone_box, js=READ_ZONE, **QUIET)
        gr.on([self._by.change, refresh.click, *filters.triggers], self._draw, inputs, drawn, **LATEST)
        address_of(tab).opened(self._draw_restored, inputs, drawn, **QUIET)
        for earlier in (shown, filters.cleared, *opened.changes, *transfer.changes):
            earlier.then(self._draw, inputs, drawn, **LATEST)
        offered = list(filters.lists.values())
        gr.on([filters.fold.expand, refresh.click], self._offer, {filters.zone_box}, offered, **LATEST)
        for change in transfer.changes:
            change.then(self._offer, {filters.zone_box}, offered, **LATEST)
        opened.check_on([tab.select, refresh.click], transfer.changes)
        for change in opened.changes:  # an export that was offered may count a deleted run
            change.then(lambda: "", None, transfer.status, **QUIET)
        self._runs.action(self._turn_page, inputs, self._runs, **QUIET)
        self._search.change(self._list_runs, inputs, self._runs, **LATEST)
        gr.on([tab.select, refresh.click], self._list_studies, None, self._studies, **LATEST)
        self._studies.action(self._act_on_studies, None, self._studies, **QUIET)

    def _draw(self, values: Values, visitor: gr.Request) -> Updates:
        site, zone, described = self._site, self._filters.zone(values), self._filters.describe(values)
        shared, by = site.engine_for(visitor).shared_history, values[self._by] or ["target"]
        try:
            filters = self._filters.read(values)
            timeline = shared.timeline(by, shared=self._filters.counts_shared(values), **filters)
            total = shared.count() if described else timeline.overview.runs
        except TokenpaceError as error:
            log.info("The history could not be drawn", exc_info=True)
            return {self._problem: markup.error(error, LABELS)}
        if not timeline.overview.runs:
            unmatched = markup.empty("No run matches", f"{described} Clear them to see all {total:,}.")
            nothing = {self._summary: "", self._figures: gr.update(visible=False), self._runs: ""}
            return nothing | {self._problem: unmatched if total else _NO_RUNS}
        palette, overview = site.palette, timeline.overview
        return {
            self._summary: view.render_summary(timeline, total, described, site.public),
            self._problem: "",
            self._figures: gr.update(visible=True),
            self._first_token: as_plot(trend_figure(timeline, "ttft_s", palette, zone)),
            self._throughput: as_plot(trend_figure(timeline, "decode_tps", palette, zone)),
            self._by_length: as_plot(prompt_length_figure(timeline, palette)),
            self._spread: as_plot(distribution_figure(timeline, palette)),
            self._groups: view.render_groups(overview, by, palette) + view.render_changes(overview, palette, zone),
            self._runs: self._list_runs(values, visitor),
        }

    def _draw_restored(self, values: Values, visitor: gr.Request, event: gr.EventData) -> Any:
        """Redraws after a reload has restored a date. Unlike the other filters, a date raises no event for that."""
        has_dates = any(values[box] for box in self._filters.dates.values())
        return self._draw(values, visitor) if event.reloaded and has_dates else gr.skip()

    def _offer(self, values: Values, visitor: gr.Request) -> Any:
        try:
            choices = self._site.engine_for(visitor).shared_history.choices()
        except StorageError:  # drawing reports it
            log.info("The filters' choices could not be read", exc_info=True)
            return gr.skip()
        return self._filters.offer(choices, values, self._site.palette)

    def _turn_page(self, values: Values, visitor: gr.Request, event: gr.EventData) -> str:
        return self._list_runs(values, visitor, max(0, int(event.offset)))

    def _list_runs(self, values: Values, visitor: gr.Request, offset: int = 0) -> str:
        """Lists the visitor's runs that match the filters and the search, from the `offset`-th newest run on."""
        own, words, page = (
            self._site.engine_for(visitor).history,
            (values[self._search] or "").strip(),
            view.LISTED_RUNS,
        )
        try:
            filters = self._filters.read(values)
            total = own.count(**filters)
            ids = own.page(offset, SEARCHED_RUNS if words else page, **filters)
            found = list(islice(search_runs(own.find, ids, words), page))
        except TokenpaceError as error:
            log.info("The runs could not be listed", exc_info=True)
            return markup.error(error, LABELS)
        end = offset + (found[-1][0] + 1 if len(found) == page else len(ids))
        if words:
            place = f"{len(found) or 'None'} found among runs {offset + 1:,} to {end:,} of {total:,}."
            newer = markup.button("Newest", "page", offset=0)
        else:
            place = f"{offset + 1:,} to {end:,} of {total:,}."
            newer = markup.button("Newer", "page", offset=max(0, offset - page))
        return view.render_runs([run for _, run in found], self._site.palette) + markup.actions(
            markup.note(place if total else "None here yet."),
            offset > 0 and newer,
            end < total and markup.button("Older", "page", offset=end),
        )

    def _list_studies(self, visitor: gr.Request, offset: int = 0) -> str:
        try:
            studies = self._site.engine_for(visitor).studies.list(limit=view.LISTED_STUDIES + 1, offset=offset)
        except TokenpaceError as error:
            log.info("The studies could not be listed", exc_info=True)
            return markup.error(error)
        return view.render_studies(studies, offset)

    def _act_on_studies(self, visitor: gr.Request, event: gr.EventData) -> str:
        if event.action == "page":
            return self._list_studies(visitor, max(0, int(event.offset)))
        try:
            self._site.engine_for(visitor).studies.delete(str(event.study))
        except TokenpaceError as error:
            log.info("A study could not be deleted", exc_info=True)
            return self._list_studies(visitor) + markup.error(error)
        return self._list_studies(visitor)
