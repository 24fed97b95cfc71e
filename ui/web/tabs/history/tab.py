"""The History tab."""

from itertools import islice

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.units import count
from tokenpace.engine.history.overview import GROUPINGS
from tokenpace.engine.history.search import search_runs
from tokenpace.ui.web.downloads import export_link
from tokenpace.ui.web.plots import as_plot, distribution_figure, prompt_length_figure, trend_figure
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.history import view
from tokenpace.ui.web.tabs.history.filters import LABELS, READ_ZONE, FilterControls
from tokenpace.ui.web.tabs.history.run import OpenedRun
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, LATEST, Call, Updates, in_browser, on
from tokenpace.ui.web.widgets.page_tab import PageTab
from tokenpace.ui.wording import history as phrases

SEARCHED_RUNS = 5_000  # per search, since each run has to be read whole
_HELP = "Export and Delete take {} runs that match the filters. An export holds their prompts and replies."
_IMPORT_HELP = " Import skips the runs that are here already."
_NO_RUNS = markup.empty("No runs yet", "Send a message in Chat, and its timings appear here.")


def _plot(name: str, title: str, about: str) -> gr.Plot:
    with gr.Column(min_width=340, elem_classes="tp-figure"):
        markup.static(markup.heading(title) + markup.note(about))
        return gr.Plot(label=title, show_label=False, container=False, elem_id=f"tp-{name}")


class HistoryTab:
    def __init__(self, site: Site, tab: PageTab) -> None:
        with gr.Row(elem_classes="tp-toolbar") as toolbar:
            self._summary = markup.panel(elem_id="tp-history-summary")
        self._filters = FilterControls(site, toolbar)
        with toolbar:
            refresh = gr.Button("Refresh", size="sm", scale=0)
        self._problem = markup.panel(markup.waiting("Reading the history"), elem_id="tp-history-problem")
        with gr.Column(visible=False, elem_classes="tp-main") as self._figures:
            with gr.Row():
                first_token = _plot("ttft", "First-token time", "Lower is better. A larger mark had a longer prompt.")
                throughput = _plot("throughput", "Throughput", "Higher is better. The speed after the first token.")
            self._groups = markup.panel(elem_id="tp-groups")
            with gr.Accordion("More rows and plots", open=False):
                label = "A row of the table for each"
                self._by = gr.CheckboxGroup(list(GROUPINGS), value=["target", "machine"], label=label)
                with gr.Row():
                    by_length = _plot("length", "First token by prompt length", "Compare targets at one length.")
                    spread = _plot("distribution", "Spread of throughput", "Quartiles; whiskers hold 9 in 10 runs.")
        self._plots = [first_token, throughput, by_length, spread]
        self._studies = markup.panel(elem_id="tp-studies")
        with gr.Row(elem_classes="tp-toolbar", elem_id="tp-run-search"):
            markup.static(markup.heading("Your runs" if site.public else "Runs"))
            self._search = markup.search_box("Search prompts and replies")
        self._runs = markup.panel(elem_id="tp-runs")
        opened = OpenedRun(site, tab)
        with gr.Accordion("Export and delete" if site.public else "Export, import and delete", open=False):
            transfer = TransferControls(site, self._filters)

        filters = self._filters
        inputs = [self._by, self._search, *filters.inputs]
        drawn = [self._summary, self._figures, self._groups, self._runs, *self._plots]
        shown = in_browser(tab.select, READ_ZONE, outputs=filters.zone_box)
        moved = [change.then for change in transfer.changes]
        after = [listener.then for listener in (shown, filters.cleared, *opened.changes)]
        for events in ([self._by.change, refresh.click, *filters.triggers], *after, *moved):
            on(site, events, self._draw, inputs, drawn, errors=self._problem, labels=LABELS, mode=LATEST)
        on(site, tab.address.opened, self._draw_restored, inputs, drawn, errors=self._problem, labels=LABELS)
        for events in ([filters.fold.expand, refresh.click], *moved):
            on(site, events, filters.offer, [filters.zone_box], filters.lists.values(), mode=LATEST)
        for events in ([tab.select, refresh.click], *moved):
            opened.close_if_deleted_on(events)
        for change in opened.changes:  # an export that was offered may count a deleted run
            on(site, change.then, lambda call: "", outputs=[transfer.status])
        on(site, self._runs.action, self._turn_page, inputs, errors=self._runs, labels=LABELS)
        on(site, self._search.change, self._list_runs, inputs, errors=self._runs, labels=LABELS)
        on(site, [tab.select, refresh.click], _list_studies, errors=self._studies, mode=LATEST)
        on(site, self._studies.action, _turn_or_delete_studies, errors=self._studies)

    def _draw(self, call: Call) -> Updates:
        site, zone, described = call.site, self._filters.zone(call), self._filters.describe(call)
        shared, by = call.engine.shared_history, call[self._by] or ["target"]
        timeline = shared.timeline(by, shared=self._filters.counts_shared(call), **self._filters.read(call))
        total = shared.count() if described else timeline.overview.runs
        if not timeline.overview.runs:
            unmatched = markup.empty("No run matches", f"{described} Clear them to see all {total:,}.")
            nothing = {self._summary: "", self._figures: gr.update(visible=False), self._runs: ""}
            return nothing | {self._problem: unmatched if total else _NO_RUNS}
        palette, overview = site.palette, timeline.overview
        figures = [trend_figure(timeline, "ttft_s", palette, zone), trend_figure(timeline, "decode_tps", palette, zone)]
        figures += [prompt_length_figure(timeline, palette), distribution_figure(timeline, palette)]
        return dict(zip(self._plots, map(as_plot, figures), strict=True)) | {
            self._summary: view.render_summary(timeline, total, described, site.public),
            self._problem: "",
            self._figures: gr.update(visible=True),
            self._groups: view.render_groups(overview, by, palette) + view.render_changes(overview, palette, zone),
            self._runs: self._list_runs(call),
        }

    def _draw_restored(self, call: Call) -> Updates | None:
        """Redraws after a reload has restored a date filter. Unlike the other filters, a date box fires no event."""
        has_dates = any(call[box] for box in self._filters.dates.values())
        return self._draw(call) if call.event.reloaded and has_dates else None

    def _turn_page(self, call: Call) -> str:
        return self._list_runs(call, max(0, int(call.event.offset)))

    def _list_runs(self, call: Call, offset: int = 0) -> str:
        """Lists the visitor's runs that match the filters and the search, from the `offset`-th newest run on."""
        own, words, page = call.engine.history, call.text(self._search), view.LISTED_RUNS
        filters = self._filters.read(call)
        total = own.count(**filters)
        ids = own.page(offset, SEARCHED_RUNS if words else page, **filters)
        found = list(islice(search_runs(own.find, ids, words), page))
        end = offset + (found[-1][0] + 1 if len(found) == page else len(ids))
        if words:
            place = f"{len(found) or 'None'} found among runs {offset + 1:,} to {end:,} of {total:,}."
            newer = markup.button("Newest", "page", offset=0)
        else:
            place = f"{offset + 1:,} to {end:,} of {total:,}."
            newer = markup.button("Newer", "page", offset=max(0, offset - page))
        return view.render_runs([run for _, run in found], call.site.palette) + markup.actions(
            markup.note(place if total else "None here yet."),
            offset > 0 and newer,
            end < total and markup.button("Older", "page", offset=end),
        )


def _list_studies(call: Call, offset: int = 0) -> str:
    return view.render_studies(call.engine.studies.list(limit=view.LISTED_STUDIES + 1, offset=offset), offset)


def _turn_or_delete_studies(call: Call) -> str:
    if call.event.action == "page":
        return _list_studies(call, max(0, int(call.event.offset)))
    try:
        call.engine.studies.delete(str(call.event.study))
    except TokenpaceError as error:
        return _list_studies(call) + markup.error(error)
    return _list_studies(call)


class TransferControls:
    """Exports, imports and deletes runs. `changes` are its listeners that can change the history."""

    def __init__(self, site: Site, filters: FilterControls) -> None:
        self._filters = filters
        markup.static(markup.note(_HELP.format("your own") if site.public else _HELP.format("the") + _IMPORT_HELP))
        with gr.Row():
            export = gr.Button("Export runs", size="md")
            if not site.public:
                self._upload = gr.UploadButton("Import runs", size="md", file_count="multiple", elem_id="tp-import")
            delete = gr.Button("Delete runs…", size="md")
        self.status = status = markup.panel(elem_id="tp-transfer")
        self._counted = gr.State()  # the ids that the confirmation counted, so that only those runs are deleted
        on(site, export.click, self._offer_export, filters.inputs, errors=status, labels=LABELS)
        on(site, delete.click, self._ask, filters.inputs, [self._counted], errors=status, labels=LABELS)
        self.changes = [on(site, status.action, self._answer, [self._counted], [self._counted], errors=status)]
        if not site.public:
            uploaded = on(site, self._upload.upload, lambda call: markup.waiting("Importing"), outputs=[status])
            self.changes.append(on(site, uploaded.then, self._import, [self._upload], errors=status, mode=EVERY))

    def _offer_export(self, call: Call) -> str:
        filters = self._filters.read(call)
        if not (runs := call.engine.history.count(**filters)):
            return markup.note("No run matches, so there is nothing to export.")
        return markup.actions(markup.link_button(f"Download {count(runs, 'run')}", export_link(filters), download=True))

    def _import(self, call: Call) -> str:
        return markup.note(phrases.import_summary(call.site.engine.history.merge(*call[self._upload] or ())))

    def _ask(self, call: Call) -> Updates:
        if not (ids := call.engine.history.ids(**self._filters.read(call))):
            return {self.status: markup.note("No run matches, so there is nothing to delete."), self._counted: []}
        whole = "your" if call.site.public else "the"
        scope = self._filters.describe(call) or f"No filter is set, so this is {whole} whole history."
        question = markup.warnings([f"{phrases.deletion_question(len(ids))} {scope}"])
        answers = markup.button(f"Delete {count(len(ids), 'run')}", "delete"), markup.button("Keep them", "keep")
        return {self.status: question + markup.actions(answers), self._counted: ids}

    def _answer(self, call: Call) -> Updates:
        deleted = call.engine.history.delete(call[self._counted] or ()) if call.event.action == "delete" else 0
        outcome = f"Deleted {count(deleted, 'run')}." if deleted else "Nothing was deleted."
        return {self.status: markup.note(outcome), self._counted: []}
