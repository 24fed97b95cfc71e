"""One run, opened from the History tab's table."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size
from tokenpace.engine.history.series import condition_of
from tokenpace.ui.web.plots.history import as_plot, timeline_figure
from tokenpace.ui.web.site import Cancellations, Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.live_reply import LiveReply
from tokenpace.ui.web.widgets.markup import QUIET, escape
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording import history as phrases

SHOWN_CHARACTERS = 20_000
_REVEAL = "() => document.getElementById('tp-opened')?.scrollIntoView({ block: 'nearest' })"


def withheld(site: Site) -> set[str]:
    return {run_id for withholder in site.withholders for run_id in withholder()}


class OpenedRun:
    def __init__(self, site: Site, page: gr.Blocks, table: gr.HTML) -> None:
        self._site = site
        self._running = Cancellations()
        self._id = gr.State()
        with gr.Column(visible=False, elem_id="tp-opened", elem_classes="tp-inspector") as self._box:
            with gr.Row(elem_classes="tp-toolbar"):
                self._repeat = gr.Button("Repeat with its settings", size="sm", variant="primary")
                self._stop = gr.Button("Stop repeating", size="sm", variant="stop", visible=False)
                close = gr.Button("Close the run", size="sm")
            self._status = markup.panel(elem_id="tp-repeat")
            with gr.Row():
                with gr.Column(min_width=280):
                    self.details = markup.panel()
                with gr.Column(min_width=280):
                    self._timeline = gr.Plot(label="Token timeline", elem_id="tp-timeline")
        outputs = [self._id, self._box, self._status, self.details, self._timeline]
        table.action(self._open, None, outputs, **QUIET).then(None, js=_REVEAL, **QUIET)
        outputs = [self._status, self._timeline, self._repeat, self._stop]
        self.repeated = self._repeat.click(self._run_again, self._id, outputs, **QUIET)
        self.deleted = self.details.action(self._delete, None, [self._box, self._status], **QUIET)
        self._stop.click(self._running.cancel, **QUIET)
        close.click(self._close, None, self._box, **QUIET)
        page.unload(self._running.cancel)

    def _find(self, run_id: str, visitor: gr.Request) -> Run:
        run = self._site.engine_for(visitor).history.find([run_id]).get(run_id)
        if run is None or run_id in withheld(self._site):
            raise InputError("This run is no longer in the history. Press Refresh.")
        return run

    def _open(self, visitor: gr.Request, event: gr.EventData) -> Any:
        if event.action != "open":
            return gr.skip()
        try:
            run = self._find(event.run, visitor)
        except TokenpaceError as error:
            return event.run, gr.update(visible=True), markup.error(error), "", gr.update(visible=False)
        return run.id, gr.update(visible=True), "", _render(run), self._plot([("This run", run)])

    def _close(self, visitor: gr.Request) -> Any:
        self._running.cancel(visitor)
        return gr.update(visible=False)

    def _delete(self, visitor: gr.Request, event: gr.EventData) -> tuple[Any, str]:
        try:
            self._site.engine_for(visitor).history.delete({event.run} - withheld(self._site))
        except TokenpaceError as error:
            return gr.skip(), markup.error(error)
        return gr.update(visible=False), ""

    def _run_again(self, run_id: str, visitor: gr.Request) -> Iterator[tuple[Any, ...]]:
        live, shown, plot = LiveReply(), "", gr.skip()
        try:
            run = self._find(run_id, visitor)
            stream = self._site.engine_for(visitor).repeat(run)
            with self._running.of(visitor, stream.cancel):
                for events in stream.chunks(0.2):  # nothing is redrawn while the run is being timed
                    live.absorb(events)
                    if (status := markup.waiting("Repeating" if live.started else live.progress.message)) != shown:
                        yield (shown := status), gr.skip(), gr.update(visible=False), gr.update(visible=True)
            if live.run is None:
                raise Cancelled
            shown, plot = _render_repeat(run, live.run), self._plot([("This run", run), ("Repeat", live.run)])
        except Cancelled:
            shown = markup.note("Cancelled.")
        except TokenpaceError as error:
            shown = markup.error(error)
        yield shown, plot, gr.update(visible=True), gr.update(visible=False)

    def _plot(self, runs: list[tuple[str, Run]]) -> Any:
        if not (timed := [(name, run) for name, run in runs if run.token_times_s]):
            return gr.update(visible=False)
        colour = self._site.palette.colour(timed[0][1].target)
        return gr.update(value=as_plot(timeline_figure(timed, colour)), visible=True)


def _render(run: Run) -> str:
    machine = str(run.machine.get("id") or "")
    facts = {
        "Target": run.target,
        "When": f"{run.created_at.astimezone():%Y-%m-%d %H:%M:%S}, session {run.session}",
        "Kind": f"{run.kind}{f': {run.workload}' if run.workload else ''}; {condition_of(run)}",
        "Figures": ", ".join(wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens)),
        "Prefill": f"{count(run.prompt_tokens, 'token')}, {run.cached_tokens:,} reused, {format_rate(run.prefill_tps)}",
        "Time": f"{format_seconds(run.total_s)}, {wording.ENDINGS[run.finish_reason]}",
        "Before that": f"{format_seconds(run.queue_s)} waiting, {format_seconds(run.load_s)} loading",
        "Peak memory": format_size(run.peak_memory_bytes),
        "Settings": ", ".join(f"{k} {v}" for k, v in run.settings.model_dump(exclude_defaults=True).items()),
        "Runtime": run.runtime.summary() or run.runtime.backend,
        "Machine": phrases.machine_name(machine, {machine: str(run.machine.get("cpu") or "")}),
        "Versions": ", ".join(f"{name} {version}" for name, version in run.versions.items()),
        "Id": run.id,
    }
    rows = "".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in facts.items())
    return (
        (markup.error(run.error) if run.error else "")
        + markup.warnings(run.warnings)
        + f'<div class="tp-sent"><dl>{rows}</dl>{_text("Prompt", run.prompt)}{_text("Reply", run.text)}</div>'
        + markup.button("Delete this run", "delete", run=run.id, confirm=phrases.deletion_question(1))
    )


def _render_repeat(run: Run, again: Run) -> str:
    rows = [
        [name, *phrases.run_row(each, condition_of(each))[2:-1]]
        for name, each in (("This run", run), ("Repeat", again))
    ]
    same = again.text == run.text
    return (
        markup.table(("", *phrases.RUN_COLUMNS[2:-1]), rows)
        + (markup.error(again.error) if again.error else "")
        + markup.warnings(again.warnings)
        + markup.note(f"The repeat ran on this machine, and wrote {'the same' if same else 'another'} reply.")
        + ("" if same else f'<div class="tp-sent">{_text("Its reply", again.text)}</div>')
    )


def _text(title: str, text: str) -> str:
    cut = markup.note(f"The first {SHOWN_CHARACTERS:,} characters. An export has all.") * (len(text) > SHOWN_CHARACTERS)
    # A browser drops the first newline in <pre>, so one is given to it.
    return f"<details open><summary>{title}</summary><pre>\n{escape(text[:SHOWN_CHARACTERS])}</pre>{cut}</details>"
