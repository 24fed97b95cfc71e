"""Shows the run that the History tab's URL names, and can repeat it."""

from collections.abc import Sequence
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.units import format_rate, format_seconds
from tokenpace.ui.report.draw import rows_html
from tokenpace.ui.web.plots import as_plot, race_figure
from tokenpace.ui.web.site import SessionCache, Site
from tokenpace.ui.web.tabs.history.view import render_marks
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, Call, Updates, in_browser, on
from tokenpace.ui.web.widgets.inspector import Inspector
from tokenpace.ui.web.widgets.page_tab import PageTab
from tokenpace.ui.web.widgets.transcript import FollowedStream, run_facts
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording import history as phrases

_REVEAL = "() => setTimeout(() => document.querySelector('#tp-opened h2')?.scrollIntoView({ block: 'start' }), 100)"


class OpenedRun:
    """The card of one run. `changes` are its listeners that can change the history."""

    def __init__(self, site: Site, tab: PageTab) -> None:
        self._site, self._address = site, tab.address
        self._repeats = SessionCache[FollowedStream](FollowedStream.is_going)
        """Running repeats. Each goes on while another run is open, and is shown only under the run that it repeats."""
        with gr.Column(visible=False, elem_id="tp-opened", elem_classes=["tp-card", "tp-main"]) as self._box:
            self._top = markup.panel(elem_id="tp-repeat")
            with gr.Row():
                with gr.Column(min_width=280):
                    self._details = markup.panel()
                with gr.Column(min_width=280):
                    self._facts = markup.panel()
                    self._timeline = gr.Plot(show_label=False, container=False, elem_id="tp-timeline")
            Inspector(site, tab.page, self._top)
        outputs, address = [self._box, self._top, self._details, self._facts, self._timeline], tab.address
        opened = on(site, address.opened, lambda call: self._show(call, str(call.event.item)), (), outputs, mode=EVERY)
        in_browser(opened.then, _REVEAL)
        self.changes = [
            on(site, self._top.action, self._act, outputs=[*outputs, address]),
            on(site, self._top.ended, lambda call: self._show(call, call[address]), [address], outputs, mode=EVERY),
        ]

    def close_if_deleted_on(self, events: Any) -> None:
        def check(call: Call) -> Updates | None:
            run_id = call[self._address]
            return self._closed() if run_id and not call.engine.history.find([run_id]) else None

        on(self._site, events, check, [self._address], [self._box, self._address])

    def _closed(self) -> Updates:
        return {self._box: gr.update(visible=False), self._address: ""}

    def _act(self, call: Call) -> Updates:
        action, run_id = call.event.action, str(call.event.run)
        repeat = self._repeats.get(key := _key(call, run_id))
        try:
            if action == "delete":
                call.engine.history.delete([run_id])
            elif action == "stop" and repeat:
                repeat.cancel()
            elif action == "repeat" and not (repeat and repeat.is_going()):
                self._repeats.put(key, FollowedStream(call.engine.repeat(_find(call, run_id))))
        except TokenpaceError as error:
            return self._show(call, run_id, markup.error(error))
        return self._closed() if action in ("delete", "close") else self._show(call, run_id)

    def _show(self, call: Call, run_id: str, problem: str = "") -> Updates:
        shown = {self._box: gr.update(visible=bool(run_id))}
        if not run_id:
            return shown
        try:
            run = _find(call, run_id)
        except TokenpaceError as error:
            shown[self._top] = _header("Run", [markup.button("Close", "close", run=run_id)]) + markup.error(error)
            return shown | {self._details: "", self._facts: "", self._timeline: gr.update(visible=False)}
        repeat, runs, outcome = self._repeats.get(_key(call, run_id)), [("This run", run)], ""
        going, palette = bool(repeat and repeat.is_going()), call.site.palette
        if repeat and going:  # a constant text, since redrawing would slow the run that is being timed
            outcome = call.site.live.open(
                lambda: markup.waiting("Repeating" if repeat.started else repeat.progress.message), repeat.is_going
            )
        elif repeat and repeat.run:
            runs.append(("Repeat", repeat.run))
            outcome = _render_repeat(runs)
        elif repeat:
            outcome = markup.error(repeat.problem)
        timed = [(name, palette.colour(run.target), each) for name, each in runs if each.token_times_s]
        return shown | {
            self._top: _render_top(run, going, palette) + problem + outcome,
            self._details: _render_texts(run),
            self._facts: _render_facts(run),
            self._timeline: gr.update(value=as_plot(race_figure(timed)), visible=bool(timed)),
        }


def _find(call: Call, run_id: str) -> Run:
    if run := call.engine.history.find([run_id]).get(run_id):
        return run
    raise InputError("This run is not in your history. It may have been deleted.")


def _key(call: Call, run_id: str) -> str:
    return f"{call.caller.owner}:{run_id}"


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
    figures = [*wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens), wording.ENDINGS[run.finish_reason]]
    facts = {
        "When": markup.moment(run.created_at),
        "Made by": phrases.made_by(run),
        "Marks": render_marks(run),
        "Figures": ", ".join(figures),
        **run_facts(run),
        "Machine": phrases.machine_name(machine, {machine: str(run.machine.get("cpu") or "")}),
        "Versions": ", ".join(f"{name} {version}" for name, version in run.versions.items()),
        "Id": f"{run.id}, in session {run.session}",
    }
    return markup.facts(facts)


def _render_repeat(runs: Sequence[tuple[str, Run]]) -> Markup:
    (_, first), (_, again) = runs
    rows = [
        [name, format_seconds(run.ttft_s), format_rate(run.decode_tps), f"{run.completion_tokens:,}", render_marks(run)]
        for name, run in runs
    ]
    same = again.text == first.text
    return markup.join(
        rows_html(("", "First token", "Throughput", "Tokens", "Marks"), rows),
        _problems(again),
        markup.note(f"The repeat ran on this machine, and wrote {'the same' if same else 'another'} reply."),
        not same and _text("Its reply", again.text),
    )


def _problems(run: Run) -> Markup:
    return markup.join(run.error and markup.error(run.error), markup.warnings(run.warnings))


def _text(title: str, text: str) -> Markup:
    return markup.fold(title, markup.preformatted(text), is_open=True)
