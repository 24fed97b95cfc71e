"""The token inspector: any reply, token by token, with what the model could have written instead."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.choices import Choice
from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.core.events import Finished
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.units import format_seconds
from tokenpace.ui.web.site import Cancellations, Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.live_reply import LiveReply
from tokenpace.ui.web.widgets.markup import QUIET, escape
from tokenpace.ui.web.widgets.transcript import LiveView, run_line
from tokenpace.ui.wording import common as wording

REDRAW_S = 0.2
SLOWEST_SHADE = 3.0  # times the reply's median step
_JS = (Path(__file__).parents[1] / "static/inspector.js").read_text(encoding="utf-8")


class Inspector:
    """Opens when an Inspect button in one of `panels` is pressed, and does nothing until then."""

    def __init__(self, site: Site, page: gr.Blocks, panels: Sequence[gr.HTML]) -> None:
        self._site = site
        self._running = Cancellations()
        view = gr.HTML(js_on_load=_JS, apply_default_css=False)
        self.last_branch = gr.State()
        """The id of the run that was branched from, and the new run."""
        for panel in panels:
            panel.inspect(self._inspect, None, view, **QUIET)
        self.branched = view.branch(self._branch, None, [view, self.last_branch], **QUIET)
        view.dismiss(self._close, None, view, **QUIET)
        page.unload(self._running.cancel)

    def _inspect(self, visitor: gr.Request, event: gr.EventData) -> Iterator[str]:
        for html, _ in self._follow(visitor, event.run, self._site.engine_for(visitor).inspect):
            yield html

    def _branch(self, visitor: gr.Request, event: gr.EventData) -> Iterator[tuple[str, Any]]:
        def start(run: Run) -> Stream:
            return self._site.engine_for(visitor).branch(run, int(event.position), int(event.token))

        for html, run in self._follow(visitor, event.run, start):
            yield html, run and (event.run, run)

    def _close(self, visitor: gr.Request) -> str:
        self._running.cancel(visitor)
        return ""

    def _follow(
        self, visitor: gr.Request, run_id: str, start: Callable[[Run], Stream]
    ) -> Iterator[tuple[str, Run | None]]:
        palette = self._site.palette
        live, view = LiveReply(), LiveView(True, palette)
        try:
            run = self._site.engine_for(visitor).history.find([run_id]).get(run_id)
            if run is None:
                raise InputError("This run is not in the history, so it cannot be replayed. Generate it again.")
            stream = start(run)
            with self._running.of(visitor, stream.cancel):
                for events in stream.chunks(REDRAW_S):
                    live.absorb(events)
                    if not isinstance(last := events[-1], Finished):
                        yield _frame(view.render(live), "Cancel"), None
                    elif last.run.id != run_id and last.run.finish_reason == "cancelled":
                        raise Cancelled
                    else:
                        yield _frame(run_line(last.run, palette) + render_tokens(last.run, last.choices)), last.run
        except Cancelled:
            yield "", None
        except TokenpaceError as error:
            yield _frame(markup.error(error)), None


def _frame(content: str, way_out: str = "Close") -> str:
    top = f"<header>{markup.heading('Token inspector')}{markup.button(way_out, 'close')}</header>"
    return f'<section class="tp-inspector" data-by="probability">{top}{content}</section>'


def render_tokens(run: Run, choices: Sequence[Choice]) -> str:
    if not choices:
        return markup.note("This reply has no tokens.")
    steps = [after - before for before, after in zip([0.0, *run.token_times_s], run.token_times_s, strict=False)]
    usual = statistics.median(steps) or 1.0
    tokens = []
    for position, (choice, step_s) in enumerate(zip(choices, steps, strict=True)):
        token = choice.token
        took = format_seconds(step_s) + (", with the prompt" if position == 0 else "")
        about = f"Token {position + 1}, “{wording.visible(token.text)}”: {wording.percent(token.probability)}, {took}"
        options = [
            [option.token_id, wording.visible(option.text), wording.percent(option.probability), option == token]
            for option in choice.alternatives
        ]
        slowness = min(1.0, max(0.0, (step_s / usual - 1) / (SLOWEST_SHADE - 1)))
        text = wording.visible(token.text) + "\n" * token.text.count("\n")
        tokens.append(
            f'<span class="tp-token" role="button" tabindex="{0 if position == 0 else -1}" '
            f'style="--doubt:{1 - token.probability:.2f};--slowness:{slowness:.2f}" '
            f'data-choice="{escape(json.dumps({"about": about, "options": options}))}">{escape(text)}</span>'
        )
    switches = "".join(markup.button(f"By {name}", "colour", colouring=name) for name in ("probability", "time"))
    return (
        f'<div class="tp-actions">{switches}</div>'
        + markup.note(
            f"Stronger colour is less likely, or slower (full at {SLOWEST_SHADE:g} times the usual step). Point at a "
            "token, click to hold it, or use the arrow keys and Enter. Choose an alternative to continue from there."
        )
        + f'<div class="tp-inspected"><div class="tp-tokens">{"".join(tokens)}</div>'
        f'<div class="tp-alternatives" data-run="{escape(run.id)}" aria-live="polite"></div></div>'
    )
