"""Shows the run that the History tab's address names, and repeats it."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size
from tokenpace.ui.web.plots.runs import as_plot, race_figure
from tokenpace.ui.web.site import SessionCache, Site, Updates, caller_of
from tokenpace.ui.web.tabs.history.view import render_marks
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.transcript import LiveReply, describe_settings
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording import history as phrases

log = logging.getLogger(__name__)
_REVEAL = "() => setTimeout(() => document.querySelector('#tp-opened h2')?.scrollIntoView({ block: 'start' }), 100)"


class Repeat:
    """A run that is being repeated. It goes on whichever run is opened meanwhile, and shows only under its own."""

    def __init__(self, stream: Stream) -> None:
        self.live, self.going, self.cancel = LiveReply(), True, stream.cancel
        threading.Thread(target=self._follow, args=[stream], name="tokenpace-repeat").start()

    def _follow(self, stream: Stream) -> None:
        try:
            self.live.add_events(stream)
        except TokenpaceError as error:
            log.info("A repeat did not start", exc_info=True)
            self.live.problem = error
        finally:
            self.going = False

    def draw(self) -> str:
        """Draws a line that stays the same while the run is being timed."""
        return markup.waiting("Repeating" if self.live.started else self.live.progress.message)


class OpenedRun:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site, self._address = site, address_of(tab)
        self._repeats = SessionCache[Repeat](lambda repeat: repeat.going)
        with gr.Column(visible=False, elem_id="tp-opened", elem_classes=["tp-card", "tp-main"]) as self._box:
            self._top = markup.live_panel(elem_id="tp-repeat")
            with gr.Row():
                with gr.Column(min_width=280):
                    self._details = markup.panel()
                with gr.Column(min_width=280):
                    self._facts = markup.panel()
                    self._timeline = gr.Plot(show_label=False, container=False, elem_id="tp-timeline")
            Inspector(site, page, [self._top])
        self._outputs = outputs = [self._box, self._top, self._details, self._facts, self._timeline]
        self._address.opened(self._open, None, outputs, **FOLLOW_UP).then(None, js=_REVEAL, **QUIET)
        acted = self._top.action(self._act, None, [*outputs, self._address], **QUIET)
        self.changes = [acted, self._top.ended(self._show, self._address, outputs, **FOLLOW_UP)]

    def check_on(self, triggers: Sequence[Any], events: Sequence[Any]) -> None:
        """Closes the opened run if it has been deleted, at each of the `triggers` and after each of the `events`."""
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
            return shown | {
                self._top: top,
                self._details: "",
                self._facts: "",
                self._timeline: gr.update(visible=False),
            }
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
            self._details: _render_texts(run),
            self._facts: _render_facts(run),
            self._timeline: gr.update(value=as_plot(race_figure(timed)), visible=bool(timed)),
        }


def _key(visitor: gr.Request, run_id: str) -> str:
    return f"{caller_of(visitor).owner}:{run_id}"


def _header(title: str, buttons: Sequence[str]) -> Markup:
    return markup.join(h.header[markup.heading(title), markup.actions(buttons)])


def _render_top(run: Run, repeating: bool, palette: Palette) -> Markup:
    label, action = ("Stop repeating", "stop") if repeating else ("Repeat with its settings", "repeat")
    buttons = [
        markup.button(label, action, run=run.id),
        markup.button("Inspect tokens", "inspect", run=run.id) if run.token_ids else "",
        markup.button("Delete this run", "delete", run=run.id, confirm=phrases.deletion_question(1)),
        markup.button("Close", "close", run=run.id),
    ]
    return _header(markup.target(run.target, palette), buttons)


def _render_texts(run: Run) -> Markup:
    texts = {"Prompt": run.prompt, **({"Thinking": run.reasoning} if run.reasoning else {}), "Reply": run.text}
    return markup.join(_problems(run), (_text(title, text) for title, text in texts.items()))


def _render_facts(run: Run) -> Markup:
    machine = str(run.machine.get("id") or "")
    prompt = f"{count(run.prompt_tokens, 'token')}, {run.cached_tokens:,} reused"
    return markup.facts(
        {
            "Target": run.target,
            "When": markup.moment(run.created_at),
            "Made by": phrases.made_by(run),
            "Marks": render_marks(run),
            "Figures": ", ".join(wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens)),
            "Prompt": f"{prompt}, {format_rate(run.prefill_tps)}",
            "Time": f"{format_seconds(run.total_s)}, {wording.ENDINGS[run.finish_reason]}",
            "Before that": f"{format_seconds(run.queue_s)} waiting, {format_seconds(run.load_s or 0)} loading",
            "Peak memory": format_size(run.peak_memory_bytes),
            "Settings": describe_settings(run),
            "Runtime": run.runtime.summary() or run.runtime.backend,
            "Machine": phrases.machine_name(machine, {machine: str(run.machine.get("cpu") or "")}),
            "Versions": ", ".join(f"{name} {version}" for name, version in run.versions.items()),
            "Id": f"{run.id}, in session {run.session}",
        }
    )


def _render_repeat(runs: Sequence[tuple[str, Run]]) -> Markup:
    (_, first), (_, again) = runs
    rows = [
        [name, format_seconds(run.ttft_s), format_rate(run.decode_tps), f"{run.completion_tokens:,}", render_marks(run)]
        for name, run in runs
    ]
    same = again.text == first.text
    return markup.join(
        markup.table(("", "First token", "Throughput", "Tokens", "Marks"), rows),
        _problems(again),
        markup.note(f"The repeat ran on this machine, and wrote {'the same' if same else 'another'} reply."),
        not same and _text("Its reply", again.text),
    )


def _problems(run: Run) -> Markup:
    return markup.join(run.error and markup.error(run.error), markup.warnings(run.warnings))


def _text(title: str, text: str) -> Markup:
    return markup.fold(title, markup.preformatted(text), is_open=True)
