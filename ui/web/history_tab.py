"""The History tab."""

from typing import Any

import gradio as gr

from tokenpace.engine.errors import StorageError
from tokenpace.engine.units import count
from tokenpace.ui import wording
from tokenpace.ui.web import markup
from tokenpace.ui.web.figures import first_token_figure, throughput_figure
from tokenpace.ui.web.inspector import Inspector
from tokenpace.ui.web.site import Site

PLOTTED_RUNS = 2000
LISTED_RUNS = 200
_KEY = (
    "Hollow marks are cold runs, the first after loading. Faint marks with a dot shared the device with other work. "
    "A dotted line is a new session."
)


class HistoryTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        with gr.Row(elem_classes="tp-toolbar"):
            batches = gr.Checkbox(
                label="Include batch runs",
                info="From Batch and Quality. They share the device, so each is slower",
                scale=4,
            )
            refresh = gr.Button("Refresh", size="md", scale=0)
        summary = markup.panel()
        with gr.Row():
            with gr.Column(min_width=320):
                first_token = gr.Plot(label="First-token time: lower is better", elem_id="tp-ttft")
            with gr.Column(min_width=320):
                throughput = gr.Plot(label="Throughput: higher is better", elem_id="tp-throughput")
        table = markup.panel(elem_id="tp-runs")
        Inspector(site, page, [table])
        outputs = [summary, first_token, throughput, table]
        gr.on([tab.select, refresh.click, batches.change], self._draw, batches, outputs, **markup.QUIET)

    def _draw(self, with_batches: bool) -> tuple[Any, ...]:
        history, palette, hidden = self._site.engine.history, self._site.palette, gr.update(visible=False)
        try:
            runs, total = history.figures(PLOTTED_RUNS, with_batches), history.count()
        except StorageError as error:
            return markup.error(error), hidden, hidden, ""
        withheld = {run_id for withholder in self._site.withholders for run_id in withholder()}
        runs, total = [run for run in runs if run.id not in withheld], total - len(withheld)
        if not runs:
            way = (
                "Tick “Include batch runs” to see them."
                if total
                else "Send a message in Chat, and its timings appear here."
            )
            return (
                markup.note(f"{'All runs so far are from batches' if total else 'No runs yet'}. {way}"),
                hidden,
                hidden,
                "",
            )
        for run in reversed(runs):  # colours go by first appearance, also for runs made by a command
            palette.colour(run.target)
        rows = [
            [
                row[0],
                markup.target_label(row[1], palette.colour(row[1])),
                *row[2:],
                markup.button("Inspect", "inspect", run=run.id),
            ]
            for run, row in ((run, wording.run_row(run)) for run in runs[:LISTED_RUNS])
        ]
        shown = count(total, "run") if len(runs) == total else f"Showing {len(runs):,} of {count(total, 'run')}"
        more = f"The table has the newest {LISTED_RUNS}. `tokenpace history list --json` gives all."
        return (
            markup.note(f"{shown}, from {count(len({run.session for run in runs}), 'session')}. {_KEY}"),
            gr.update(value=first_token_figure(runs, palette), visible=True),
            gr.update(value=throughput_figure(runs, palette), visible=True),
            markup.table((*wording.RUN_COLUMNS, ""), rows, "tp-tall")
            + (markup.note(more) if len(runs) > LISTED_RUNS else ""),
        )
