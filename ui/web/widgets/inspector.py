"""The inspector: any reply's exact prompt, or its tokens with what the model could have written instead."""

import codecs
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.core.events import Candidate, Choice, Finished
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.units import count, format_seconds
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, on
from tokenpace.ui.web.widgets.transcript import LiveReply, LiveView, run_line
from tokenpace.ui.wording import common as wording

REDRAW_S = 0.2
SLOWEST_SHADE = 3.0  # times the reply's median step
_Utf8 = codecs.getincrementaldecoder("utf-8")


class Inspector:
    """A dialog that opens when an Inspect button in the `panel` is pressed."""

    def __init__(self, site: Site, page: gr.Blocks, panel: gr.HTML) -> None:
        self._running: dict[Stream, str] = {}
        """The page id of each running replay or branch, so that Cancel stops only that page's work."""
        dialog = h.dialog(".tp-inspector", data_by="probability")
        view = markup.widget("Inspector", ["branch", "dismiss"], dialog, elem_classes="tp-floating")
        self.last_branch = gr.State()
        """Holds the id of the run that was branched from, and the new run."""
        on(site, panel.inspect, self._inspect, outputs=[view])
        self.branched = on(site, view.branch, self._branch, outputs=[view, self.last_branch])
        on(site, view.dismiss, self._close, outputs=[view])
        page.unload(self._cancel)

    def _inspect(self, call: Call) -> Iterator[str]:
        if getattr(call.event, "part", "") == "prompt":
            yield _exact_prompt(call)
        else:
            yield from (html for html, _ in self._follow(call, call.engine.inspect))

    def _branch(self, call: Call) -> Iterator[tuple[str, Any]]:
        position, token = int(call.event.position), int(call.event.token)
        for html, branch in self._follow(call, lambda run: call.engine.branch(run, position, token)):
            yield html, branch and (call.event.run, branch)

    def _close(self, call: Call) -> str:
        self._cancel(call.request)
        return ""

    def _cancel(self, request: gr.Request) -> None:
        for stream, page_id in self._running.copy().items():
            if page_id == request.session_hash:
                stream.cancel()

    def _follow(self, call: Call, start: Callable[[Run], Stream]) -> Iterator[tuple[str, Run | None]]:
        """Yields (dialog HTML, None) while a replay or a branch is written, and at the end (dialog HTML, run)."""
        palette, stream = call.site.palette, None
        live, view = LiveReply(), LiveView(True, palette)
        try:
            stream = start(_run_of(call))
            self._running[stream] = call.page_id
            for events in stream.chunks(REDRAW_S):
                live.add_events(events)
                if not isinstance(last := events[-1], Finished):
                    yield _frame(view.render(live), "Cancel"), None
                elif last.run.id != call.event.run and last.run.finish_reason == "cancelled":
                    raise Cancelled
                else:
                    yield _frame(run_line(last.run, palette) + render_tokens(last.run, last.choices)), last.run
        except Cancelled:
            yield "", None
        except TokenpaceError as error:
            yield _frame(markup.error(error)), None
        finally:
            if stream:
                stream.cancel()
                del self._running[stream]


def _run_of(call: Call) -> Run:
    if run := call.engine.history.find([call.event.run]).get(call.event.run):
        return run
    raise InputError("This reply's run is no longer in History, so it cannot be inspected. Generate it again.")


def _exact_prompt(call: Call) -> str:
    try:
        run = _run_of(call)
    except TokenpaceError as error:
        return _frame(markup.error(error), title="Exact prompt")
    read = f"The {count(run.prompt_tokens, 'token')} that the model read"
    source = markup.note("As it was sent to the server" if run.remote else read)
    return _frame([source, markup.preformatted(run.prompt)], title="Exact prompt")


def _frame(content: h.Node, way_out: str = "Close", title: str = "Token inspector") -> str:
    return markup.join(h.header[markup.heading(title), markup.button(way_out, "close")], content)


def _name(candidate: Candidate, unfinished: bytes) -> str:
    """Returns the text that a token adds, given the bytes of an `unfinished` character before it."""
    decoder = _Utf8("replace")
    text = wording.visible(decoder.decode(unfinished + candidate.utf8))
    rest = decoder.getstate()[0]
    return f"{text} [a character's start: {rest.hex(' ').upper()}]".lstrip() if rest else text


def render_tokens(run: Run, choices: Sequence[Choice]) -> str:
    if not choices:
        return markup.note("This reply has no tokens.")
    steps = [after - before for before, after in zip([0.0, *run.token_times_s], run.token_times_s, strict=False)]
    usual = statistics.median(steps) or 1.0
    tokens, decoder = [], _Utf8("replace")
    for position, (choice, step_s) in enumerate(zip(choices, steps, strict=True)):
        token, unfinished = choice.token, decoder.getstate()[0]
        took = format_seconds(step_s) + (", with the prompt" if position == 0 else "")
        about = f"Token {position + 1}, “{_name(token, unfinished)}”: {wording.percent(token.probability)}, {took}"
        options = [
            [option.token_id, _name(option, unfinished), wording.percent(option.probability), option == token]
            for option in choice.alternatives
        ]
        slowness = min(1.0, max(0.0, (step_s / usual - 1) / (SLOWEST_SHADE - 1)))
        written = decoder.decode(token.utf8)  # a character that spans tokens is shown on the last of them
        text = wording.visible(written) + "\n" * written.count("\n")
        style = f"--doubt:{1 - token.probability:.2f};--slowness:{slowness:.2f}"
        data = json.dumps({"about": about, "options": options})
        tabindex = -1 if position else 0
        tokens.append(h.span(".tp-token", role="button", tabindex=tabindex, style=style, data_choice=data)[text])
    alternatives = h.div(".tp-alternatives", data_run=run.id, aria_live="polite")
    return markup.join(
        markup.actions(markup.button(f"By {name}", "colour", colouring=name) for name in ("probability", "time")),
        markup.note(
            f"Stronger colour is less likely, or slower (full at {SLOWEST_SHADE:g} times the usual step). Point at a "
            "token, click to hold it, or use the arrow keys and Enter. Choose an alternative to continue from there."
        ),
        h.div(".tp-inspected")[h.div(".tp-tokens")[tokens], alternatives],
    )
