"""One run, opened by its address, and its repeat."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

import gradio as gr

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size
from tokenpace.engine.history.series import condition_of
from tokenpace.ui.web.plots.runs import as_plot, race_figure
from tokenpace.ui.web.recent import Recent
from tokenpace.ui.web.site import Site, caller_of
from tokenpace.ui.web.tabs.history.view import render_marks
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.live_reply import LiveReply
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET, escape
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording import history as phrases
from tokenpace.ui.wording.problems import LABELS

log = logging.getLogger(__name__)
Updates = dict[Any, Any]
SHOWN_CHARACTERS = 20_000
_REVEAL = "() => setTimeout(() => document.querySelector('#tp-opened h2')?.scrollIntoView({ block: 'center' }), 100)"


class Repeat:
    """It goes on whichever run is opened meanwhile, and is shown only under its own."""

    def __init__(self, stream: Stream) -> None:
        self.live, self.going, self.cancel = LiveReply(), True, stream.cancel
        threading.Thread(target=self._follow, args=[stream], name="tokenpace-repeat").start()

    def _follow(self, stream: Stream) -> None:
        try:
            self.live.absorb(stream)
        except TokenpaceError as error:
            log.info("A repeat did not start", exc_info=True)
            self.live.problem = str(error)
        finally:
            self.going = False

    def draw(self) -> str:
        """Nothing changes while the run is being timed."""
        return markup.waiting("Repeating" if self.live.started else self.live.progress.message)


class OpenedRun:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site, self._address = site, address_of(tab)
        self._repeats = Recent[Repeat](lambda repeat: repeat.going)
        with gr.Column(visible=False, elem_id="tp-opened", elem_classes=["tp-card", "tp-main"]) as self._box:
            self._top = markup.live_panel(elem_id="tp-repeat")
            with gr.Row():
                with gr.Column(min_width=280):
                    self._details = markup.panel()
                with gr.Column(min_width=280):
                    self._timeline = gr.Plot(show_label=False, container=False, elem_id="tp-timeline")
            Inspector(site, page, [self._top])
        self._outputs = outputs = [self._box, self._top, self._details, self._timeline]
        self._address.opened(self._open, None, outputs, **FOLLOW_UP).then(None, js=_REVEAL, **QUIET)
        acted = self._top.action(self._act, None, [*outputs, self._address], **QUIET)
        self.changes = [acted, self._top.ended(self._show, self._address, outputs, **FOLLOW_UP)]

    def check_on(self, triggers: Sequence[Any], events: Sequence[Any]) -> None:
        """Closes the run at each of these, if it has been deleted."""
        arguments = (self._check, self._address, [self._box, self._address])
        gr.on(triggers, *arguments, **QUIET)
        for event in events:
            event.then(*arguments, **QUIET)

    def _check(self, run_id: str, visitor: gr.Request) -> Any:
        try:
            gone = run_id and not self._site.engine_for(visitor).history.find([run_id])
        except TokenpaceError:  # the tab reports it
            log.info("The opened run could not be read", exc_info=True)
            return gr.skip()
        return self._closed() if gone else gr.skip()

    def _closed(self) -> Updates:
        return {self._box: gr.update(visible=False), self._address: ""}

    def _open(self, visitor: gr.Request, event: gr.EventData) -> Updates:
        return self._show(str(event.item), visitor)

    def _act(self, visitor: gr.Request, event: gr.EventData) -> Updates:
        engine, run_id = self._site.engine_for(visitor), str(event.run)
        repeat = self._repeats.get(key := _key(visitor, run_id))
        try:
            if event.action == "delete":
                engine.history.delete([run_id])
            elif event.action == "stop" and repeat:
                repeat.cancel()
            elif event.action == "repeat" and not (repeat and repeat.going):
                self._repeats.put(key, Repeat(engine.repeat(self._find(run_id, visitor))))
        except TokenpaceError as error:
            log.info("An action on a run was refused", exc_info=True)
            return self._show(run_id, visitor, markup.error(error))
        return self._closed() if event.action in ("delete", "close") else self._show(run_id, visitor)

    def _find(self, run_id: str, visitor: gr.Request) -> Run:
        if run := self._site.engine_for(visitor).history.find([run_id]).get(run_id):
            return run
        raise InputError("This run is not in your history. It may have been deleted.")

    def _show(self, run_id: str, visitor: gr.Request, problem: str = "") -> Updates:
        if not run_id:
            return {self._box: gr.update(visible=False)}
        palette, shown = self._site.palette, {self._box: gr.update(visible=True)}
        try:
            run = self._find(run_id, visitor)
        except TokenpaceError as error:
            log.info("A run could not be opened", exc_info=True)
            top = _header("Run", [markup.button("Close", "close", run=run_id)]) + markup.error(error)
            return shown | {self._top: top, self._details: "", self._timeline: gr.update(visible=False)}
        repeat, runs, outcome = self._repeats.get(_key(visitor, run_id)), [("This run", run)], ""
        going = bool(repeat and repeat.going)
        if repeat and going:
            outcome = self._site.live.open(repeat.draw, lambda: repeat.going)
        elif repeat and repeat.live.run:
            runs.append(("Repeat", repeat.live.run))
            outcome = _render_repeat(runs)
        elif repeat:
            outcome = markup.error(repeat.live.problem)
        timed = [(name, palette.colour(run.target), each) for name, each in runs if each.token_times_s]
        return shown | {
            self._top: _render_top(run, going, palette) + problem + outcome,
            self._details: _render(run),
            self._timeline: gr.update(value=as_plot(race_figure(timed)), visible=bool(timed)),
        }


def _key(visitor: gr.Request, run_id: str) -> str:
    return f"{caller_of(visitor).owner}:{run_id}"


def _header(title: str, buttons: Sequence[str]) -> str:
    return f'<header>{markup.heading(title)}<div class="tp-actions">{"".join(buttons)}</div></header>'


def _render_top(run: Run, repeating: bool, palette: Palette) -> str:
    label, action = ("Stop repeating", "stop") if repeating else ("Repeat with its settings", "repeat")
    buttons = [
        markup.button(label, action, run=run.id),
        markup.button("Inspect tokens", "inspect", run=run.id) if run.token_ids else "",
        markup.button("Delete this run", "delete", run=run.id, confirm=phrases.deletion_question(1)),
        markup.button("Close", "close", run=run.id),
    ]
    return _header(markup.target(run.target, palette), buttons)


def _render(run: Run) -> str:
    machine = str(run.machine.get("id") or "")
    used = run.settings.model_dump(exclude_defaults=True)
    facts = {
        "Target": run.target,
        "When": markup.moment(run.created_at),
        "Made by": f"{run.kind}: {run.workload}" if run.workload else run.kind,
        "Marks": render_marks(condition_of(run), run.batch_size),
        "Figures": ", ".join(wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens)),
        "Prompt": f"{count(run.prompt_tokens, 'token')}, {run.cached_tokens:,} reused, {format_rate(run.prefill_tps)}",
        "Time": f"{format_seconds(run.total_s)}, {wording.ENDINGS[run.finish_reason]}",
        "Before that": f"{format_seconds(run.queue_s)} waiting, {format_seconds(run.load_s or 0)} loading",
        "Peak memory": format_size(run.peak_memory_bytes),
        "Settings": ", ".join(f"{LABELS.get(name, name)} {value}" for name, value in used.items()),
        "Runtime": run.runtime.summary() or run.runtime.backend,
        "Machine": phrases.machine_name(machine, {machine: str(run.machine.get("cpu") or "")}),
        "Versions": ", ".join(f"{name} {version}" for name, version in run.versions.items()),
        "Id": f"{run.id}, in session {run.session}",
    }
    thoughts = _text("Thinking", run.reasoning) if run.reasoning else ""
    rows = "".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in facts.items() if value)
    return (
        (markup.error(run.error) if run.error else "")
        + markup.warnings(run.warnings)
        + f'<div class="tp-sent">{_text("Prompt", run.prompt)}{thoughts}{_text("Reply", run.text)}<dl>{rows}</dl></div>'
    )


def _render_repeat(runs: Sequence[tuple[str, Run]]) -> str:
    (_, first), (_, again) = runs
    rows = [
        [
            name,
            format_seconds(run.ttft_s),
            format_rate(run.decode_tps),
            f"{run.completion_tokens:,}",
            render_marks(condition_of(run), run.batch_size),
        ]
        for name, run in runs
    ]
    same = again.text == first.text
    return (
        markup.table(("", "First token", "Throughput", "Tokens", "Marks"), rows)
        + (markup.error(again.error) if again.error else "")
        + markup.warnings(again.warnings)
        + markup.note(f"The repeat ran on this machine, and wrote {'the same' if same else 'another'} reply.")
        + ("" if same else f'<div class="tp-sent">{_text("Its reply", again.text)}</div>')
    )


def _text(title: str, text: str) -> str:
    cut = markup.note(f"The first {SHOWN_CHARACTERS:,} characters. An export has all.") * (len(text) > SHOWN_CHARACTERS)
    # A browser drops the first newline in <pre>, so one is given to it.
    return f"<details open><summary>{title}</summary><pre>\n{escape(text[:SHOWN_CHARACTERS])}</pre>{cut}</details>"
