"""Renders the messages of a conversation, and a reply while it is being written."""

import json
import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.attachments import Attachment
from tokenpace.engine.core.errors import TokenpaceError, brief
from tokenpace.engine.core.events import Delta, Event, Finished, Progress, Refused, Started
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.run import Run, decode_rate
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size
from tokenpace.engine.history.conversations import ChatMessage
from tokenpace.engine.studies.compare.records import ComparedReply
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markdown import GrowingMarkdown, render_markdown, split_thinking
from tokenpace.ui.web.widgets.markup import join
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording.problems import LABELS

log = logging.getLogger(__name__)
STARTING = Progress("resolve", "Starting")
_THUMBNAIL_PIXELS = 360  # for a screen of twice the usual density
_PLACEHOLDER = "\ue000"
_PARTING_MARK = join(h.mark(".tp-part", title="The replies part here"))
_PARTING_MARK_SHIFTS = 8


@dataclass(kw_only=True)
class LiveReply:
    """A reply so far. One thread adds its events, and the page reads it whenever it draws."""

    progress: Progress = STARTING
    started: Started | None = None
    text: str = ""
    reasoning: str = ""
    times_s: tuple[float, ...] = ()
    run: Run | None = None
    problem: TokenpaceError | str | None = None

    def add_events(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Progress():
                    self.progress = event
                case Started():
                    self.started = event
                case Delta():
                    self.text += event.text
                    self.reasoning += event.reasoning
                    self.times_s += event.times_s
                case Finished():
                    self.run = event.run
                case Refused():
                    self.problem = event.error


class FollowedStream(LiveReply):
    """Reads a stream on a thread of its own, so that its work goes on whatever the page shows meanwhile."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream, self.cancelled = stream, False
        self._thread = threading.Thread(target=self._follow, name="tokenpace-followed-stream", daemon=True)
        self._thread.start()

    def is_going(self) -> bool:
        return self._thread.is_alive()

    def cancel(self) -> None:
        self.cancelled = True
        self._stream.cancel()

    def _follow(self) -> None:
        try:
            self.add_events(self._stream)
        except Exception as error:
            log.info("Work that the page had started did not finish", exc_info=True)
            self.problem = error if isinstance(error, TokenpaceError) else brief(error)


class LiveView:
    """Draws one reply again and again as it grows."""

    def __init__(self, raw: bool, palette: Palette) -> None:
        self._raw = raw
        self._palette = palette
        self._thinking, self._answer = GrowingMarkdown(), GrowingMarkdown()

    def render(self, live: LiveReply | ComparedReply) -> Markup:
        started, progress, text, times = live.started, live.progress or STARTING, live.text, live.times_s
        body = None
        if text or live.reasoning:
            thinking, answer = self._thinking.render, self._answer.render
            body = _plain(live.reasoning + text) if self._raw else _body(thinking(live.reasoning), answer(text))
        if started is None:
            fraction = 0 if progress.stage in ("resolve", "wait") else progress.fraction
            so_far = body and h.article(".tp-message.tp-assistant")[body]
            return join(so_far, markup.progress(progress.message, fraction))
        remote = Target.parse(started.target).remote
        reading = "Waiting for the server" if remote else f"Reading the prompt: {count(started.prompt_tokens, 'token')}"
        rate = decode_rate(len(times), times[0], times[-1]) if times else None
        figures = [] if remote else wording.figures(times[0] if times else None, rate, len(times))
        return join(
            h.article(".tp-message.tp-assistant")[
                body or (None if times else markup.waiting(reading)),
                _figures_line(started.target, figures, self._palette),
                markup.warnings(started.warnings),
            ]
        )


def render_message(
    message: ChatMessage,
    run: Run | None,
    raw: bool,
    palette: Palette,
    *,
    index: int | None = None,
    parts_at: int | None = None,
) -> Markup:
    """Renders one message. With an `index` it can be edited or regenerated. `parts_at` marks where replies diverge."""
    in_chat = index is not None
    buttons: list[h.Node] = [markup.button("Copy", "copy")]
    if message.role == "tool":
        body = join(markup.note("The tool's result"), _plain(message.content))
    elif message.role == "user":
        attached = render_attached(message.images, message.files)
        body = join(attached, _plain(message.content) if message.content or not attached else None)
        if in_chat:  # the style sheet shows Ask again, Regenerate and Continue only on the last message
            buttons += [markup.button("Edit", "edit", index=index), markup.button("Ask again", "regenerate")]
    else:
        body = _reply_body(message, run, raw, parts_at) + _calls(message.tool_calls, answerable=in_chat)
        buttons = [
            in_chat and run and _can_continue(run) and markup.button("Continue", "continue"),
            *buttons,
            in_chat and markup.button("Regenerate", "regenerate"),
            not raw and markup.button("Plain text", "plain"),
            run and markup.button("Details", "details"),
        ]
    # As JSON, since a browser would turn the text's carriage returns into newlines.
    text = json.dumps(message.content, ensure_ascii=False)
    return join(
        h.article(class_=f"tp-message tp-{message.role}", data_text=text, tabindex=-1)[
            body, run and run_line(run, palette), markup.actions(buttons), run and _details(run)
        ]
    )


def render_attached(images: Sequence[Image], files: Sequence[Attachment]) -> Markup:
    """Shows a message's pictures and the names of its files. The editor removes one by its `data-part`."""
    parts: list[h.Node] = [
        h.img(src=_thumbnail(image), alt=f"Picture {place + 1}", data_part=f"image {place}")
        for place, image in enumerate(images)
    ]
    parts += [
        h.span(".tp-file", data_part=f"file {place}", title=count(len(file.text), "character"))[file.name]
        for place, file in enumerate(files)
    ]
    warnings = markup.warnings(warning for file in files for warning in file.warnings)
    return join(h.div(".tp-attached")[parts], warnings) if parts else join()


def run_line(run: Run, palette: Palette) -> Markup:
    """Shows a reply's target and speed, and whatever changes how its figures or its text should be read."""
    speeds = wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens)[:-1] + wording.pictures(run)
    if run.reasoning_tokens:
        answered = "" if run.answer_ttft_s is None else f", answer after {format_seconds(run.answer_ttft_s)}"
        speeds.append(f"thought for {count(run.reasoning_tokens, 'token')}{answered}")
    about_text = [] if run.finish_reason == "eos" else [wording.ENDINGS[run.finish_reason]]
    if run.confidence is not None:
        about_text.append(f"{min(run.confidence, 0.99):.0%} sure")
    marks = join(markup.marks(about_text), h.span(".tp-on-demand")[markup.marks(wording.marks(run))])
    return join(
        _figures_line(run.target, speeds, palette, marks),
        run.error and markup.error(run.error),
        markup.warnings(run.warnings),
    )


def _can_continue(run: Run) -> bool:
    """Says whether an unfinished reply can be continued. Under a schema it cannot: the JSON would start again."""
    unfinished = run.finish_reason in ("length", "cancelled", "error")
    return unfinished and not run.tool_calls and run.settings.json_schema is None


@lru_cache(maxsize=8)
def _thumbnail(image: Image) -> str:
    return image.thumbnail_url(_THUMBNAIL_PIXELS)


def _plain(text: str) -> Markup:
    return join(h.div(".tp-body.tp-plain")[text])


def _body(thinking: Markup, answer: Markup, answered: bool = False) -> Markup:
    """The reasoning stays open until there is an answer, so that a reply is never blank."""
    fold = thinking and h.details(".tp-fold.tp-think", open=not (answer or answered))[h.summary["Thinking"], thinking]
    return join(h.div(".tp-body")[fold, answer])


def _reply_body(message: ChatMessage, run: Run | None, raw: bool, parts_at: int | None) -> Markup:
    thinking, answer = message.reasoning or (run.reasoning if run else ""), message.content
    if not (thinking or raw or (run and run.reply_format)):  # a stored chat can have its thoughts in its text
        found, answer = split_thinking(answer, run.prompt if run else "")
        thinking, parts_at = found or "", parts_at if found is None else None
    if not (thinking + answer).strip():
        return join() if message.tool_calls else markup.note("No text was written.")
    if raw:
        return _plain(answer if parts_at is None else join(answer[:parts_at], _PARTING_MARK, answer[parts_at:]))
    return _body(render_markdown(thinking), _marked_markdown(answer, parts_at), bool(message.tool_calls))


def _marked_markdown(text: str, offset: int | None) -> Markup:
    """Marks where the replies diverge: at the offset, or as near as does not change the Markdown, or else in front."""
    html = render_markdown(text)
    if offset is None:
        return html
    earlier_lines = [place for place in range(offset, 0, -1) if text[place : place + 1] == "\n"][:_PARTING_MARK_SHIFTS]
    for place in [*range(offset, offset + _PARTING_MARK_SHIFTS), *earlier_lines] * (_PLACEHOLDER not in text):
        before, found, after = render_markdown(text[:place] + _PLACEHOLDER + text[place:]).partition(_PLACEHOLDER)
        if found and before + after == html and before.rfind("<") < before.rfind(">"):
            return before + _PARTING_MARK + after
    return _PARTING_MARK + html


def _calls(calls: Sequence[ToolCall], answerable: bool) -> Markup:
    shown = [h.div(".tp-call")[h.b[f"Calls {call.name}"], h.pre[call.arguments]] for call in calls]
    boxes = [h.label[f"Result of {call.name}", h.textarea(rows=2, data_draft=f"result {call.id}")] for call in calls]
    form = h.form(".tp-results")[boxes, h.button(".tp-action")["Send results"]]
    return join(shown, form if calls and answerable else None)


def _figures_line(target: str, figures: Sequence[str], palette: Palette, marks: h.Node = None) -> Markup:
    return join(h.div(".tp-figures")[markup.target(target, palette), [h.span[figure] for figure in figures], marks])


def run_facts(run: Run) -> dict[str, h.Node]:
    """Returns what a reply's Details and an opened run in History both list."""
    settings = run.settings.model_dump(exclude_defaults=True)
    read = count(run.prompt_tokens - run.cached_tokens, "token")
    return {
        "Model": run.target,
        "Chosen because": run.chosen_because,
        "Prompt": f"{read} read at {format_rate(run.prefill_tps)}",
        "Reply": f"{count(run.completion_tokens, 'token')} in {format_seconds(run.total_s)}",
        "Shortcuts": ", ".join(wording.shortcuts(run)),
        "Before that": f"{format_seconds(run.queue_s)} waiting, {format_seconds(run.load_s or 0)} loading",
        "Runtime": ": ".join(filter(None, [run.runtime.device_name, run.runtime.summary()])) or run.runtime.backend,
        "Peak memory": f"{format_size(peak)}, with all that was loaded" if (peak := run.peak_memory_bytes) else "",
        "Settings": ", ".join(f"{LABELS.get(name, name)} {value}" for name, value in settings.items()),
    }


def _details(run: Run) -> Markup:
    """Lists a reply's other figures. The prompt holds every earlier turn, so the inspector fetches it on demand."""
    prompt = markup.button("Exact prompt", "inspect", run=run.id, part="prompt")
    tokens = markup.button("Inspect tokens", "inspect", run=run.id) if run.token_ids else None
    return join(h.div(".tp-details", hidden=True)[markup.facts(run_facts(run)), markup.actions(prompt, tokens)])
