"""A conversation as HTML."""

from collections.abc import Sequence

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.run import Run, decode_rate
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import ToolCall
from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size
from tokenpace.engine.history.conversations import ChatMessage
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.live_reply import LiveReply
from tokenpace.ui.web.widgets.markdown import GrowingMarkdown, render_markdown, split_thinking
from tokenpace.ui.web.widgets.markup import escape
from tokenpace.ui.web.widgets.pictures import thumbnails
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording.problems import LABELS

_ASK_AGAIN = markup.button("Ask again", "regenerate")  # shown only for a last message that has no reply
_MARKER = "\ue000"
_PARTING_MARK = '<mark class="tp-part" title="The replies part here"></mark>'


def render_message(
    message: ChatMessage,
    run: Run | None,
    raw: bool,
    palette: Palette,
    *,
    index: int | None = None,
    parts_at: int | None = None,
    anonymous: bool = False,
) -> str:
    """With its `index` it can be edited or regenerated. `parts_at` is a place to mark in a reply."""
    actions, figures, details = [markup.button("Copy", "copy")], "", ""
    if message.role == "tool":
        body = markup.note("The tool's result") + _plain(message.content)
    elif message.role == "user":
        body = thumbnails(message.images) + (_plain(message.content) if message.content or not message.images else "")
        actions += [] if index is None else [markup.button("Edit", "edit", index=index), _ASK_AGAIN]
    else:
        body = _reply_body(message, run, raw, parts_at) + _calls(message.tool_calls, answerable=index is not None)
        actions += [] if raw else [markup.button("Plain text", "plain")]
        actions += [] if index is None else [markup.button("Regenerate", "regenerate")]
        if run and not anonymous:
            figures, details = run_line(run, palette), _details(run)
            actions.append(markup.button("Details", "details"))
    return (
        f'<article class="tp-message tp-{message.role}" data-text="{escape(message.content)}">'
        f'{body}{figures}<div class="tp-actions">{"".join(actions)}</div>{details}</article>'
    )


class LiveView:
    """Draws one reply again and again as it grows."""

    def __init__(self, raw: bool, palette: Palette) -> None:
        self._raw = raw
        self._palette = palette
        self._thinking, self._answer = GrowingMarkdown(), GrowingMarkdown()

    def render(self, live: LiveReply) -> str:
        if live.started is None:
            if live.progress.stage in ("resolve", "wait"):
                return markup.waiting(live.progress.message)
            return markup.progress(live.progress.message, live.progress.fraction)
        started, text, times = live.started, live.text, live.times_s
        remote = Target.parse(started.target).remote
        if not (times or text or live.reasoning):
            reading = f"Reading the prompt: {count(started.prompt_tokens, 'token')}"
            body = markup.waiting("Waiting for the server" if remote else reading)
        elif self._raw:
            body = _plain(live.reasoning + text)
        else:
            body = _folded(self._thinking.render(live.reasoning), self._answer.render(text), bool(text.strip()))
        rate = decode_rate(len(times), times[0], times[-1]) if times else None
        figures = [] if remote else wording.figures(times[0] if times else None, rate, len(times))
        line = _figures_line(started.target, figures, ["cold"] if started.cold else [], self._palette)
        return f'<article class="tp-message tp-assistant">{body}{line}{markup.warnings(started.warnings)}</article>'


def _plain(text: str) -> str:
    return f'<div class="tp-body tp-plain">{escape(text)}</div>'


def _reply_body(message: ChatMessage, run: Run | None, raw: bool, parts_at: int | None) -> str:
    thinking, answer = message.reasoning or (run.reasoning if run else ""), message.content
    if not (thinking or raw or (run and run.reply_format)):  # an older chat has its thoughts in its text
        found, answer = split_thinking(answer, run.prompt if run else "")
        thinking, parts_at = found or "", parts_at if found is None else None
    if not (thinking + answer).strip():
        return "" if message.tool_calls else markup.note("No text was written.")
    if raw:
        return _plain(answer if parts_at is None else _marked_text(answer, parts_at))
    has_answer = bool(answer.strip() or message.tool_calls)
    return _folded(render_markdown(thinking), _marked_markdown(answer, parts_at), has_answer)


def _marked_text(text: str, offset: int) -> markup.Html:
    return markup.Html(escape(text[:offset]) + _PARTING_MARK + escape(text[offset:]))


def _marked_markdown(text: str, offset: int | None) -> str:
    html = render_markdown(text)
    if offset is None:
        return html
    # The mark goes through the renderer as a character. If that changes the Markdown, show plain text.
    before, found, after = render_markdown(text[:offset] + _MARKER + text[offset:]).partition(_MARKER)
    if _MARKER not in text and found and before + after == html and before.rfind("<") < before.rfind(">"):
        return before + _PARTING_MARK + after
    return f'<p class="tp-plain">{_marked_text(text, offset)}</p>'


def _calls(calls: Sequence[ToolCall], answerable: bool) -> str:
    shown = "".join(
        f'<div class="tp-call"><b>Calls {escape(call.name)}</b><pre>{escape(call.arguments)}</pre></div>'
        for call in calls
    )
    if not (calls and answerable):
        return shown
    boxes = "".join(f'<label>Result of {escape(call.name)}<textarea rows="2"></textarea></label>' for call in calls)
    return f'{shown}<form class="tp-results">{boxes}<button class="tp-action">Send results</button></form>'


def _folded(thinking_html: str, answer_html: str, has_answer: bool) -> str:
    """Reasoning stays open until there is an answer, so that a reply is never blank."""
    fold = ""
    if thinking_html:
        state = "" if has_answer else " open"
        fold = f'<details class="tp-think"{state}><summary>Thinking</summary>{thinking_html}</details>'
    return f'<div class="tp-body">{fold}{answer_html}</div>'


def _figures_line(target: str, figures: Sequence[str], marks: Sequence[str], palette: Palette) -> str:
    numbers = "".join(f"<span>{escape(figure)}</span>" for figure in figures)
    return f'<div class="tp-figures">{markup.target(target, palette)}{numbers}{markup.marks(marks)}</div>'


def run_line(run: Run, palette: Palette) -> str:
    """Its name, first token and speed, and whatever changes how they or the text should be read."""
    speeds = wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens)[:-1] + wording.pictures(run)
    if run.reasoning_tokens:
        answered = "" if run.answer_ttft_s is None else f", answer after {format_seconds(run.answer_ttft_s)}"
        speeds.append(f"thought for {count(run.reasoning_tokens, 'token')}{answered}")
    ending = [] if run.finish_reason == "eos" else [wording.ENDINGS[run.finish_reason]]
    problems = (markup.error(run.error) if run.error else "") + markup.warnings(run.warnings)
    return _figures_line(run.target, speeds, wording.marks(run) + ending, palette) + problems


def _details(run: Run) -> str:
    """Without the prompt, which holds every earlier turn: the inspector fetches it when it is asked for."""
    used = run.settings.model_dump(exclude_defaults=True)
    facts = {
        "Model": run.target,
        "Chosen because": run.chosen_because,
        "Prompt": f"{count(run.prompt_tokens - run.cached_tokens, 'token')} read at {format_rate(run.prefill_tps)}",
        "Reply": f"{count(run.completion_tokens, 'token')} in {format_seconds(run.total_s)}",
        "Shortcuts": ", ".join(wording.shortcuts(run)),
        "Before that": f"{format_seconds(run.queue_s)} waiting, {format_seconds(run.load_s or 0)} loading",
        "Runtime": ": ".join(filter(None, [run.runtime.device_name, run.runtime.summary()])),
        "Peak memory": f"{format_size(run.peak_memory_bytes)}, with all that was loaded"
        if run.peak_memory_bytes
        else "",
        "Settings": ", ".join(f"{LABELS.get(name, name)} {value}" for name, value in used.items()),
    }
    rows = "".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in facts.items() if value)
    buttons = markup.button("Exact prompt", "inspect", run=run.id, part="prompt")
    if run.token_ids:
        buttons = markup.Html(buttons + markup.button("Inspect tokens", "inspect", run=run.id))
    return f'<div class="tp-details" hidden><dl>{rows}</dl><div class="tp-actions">{buttons}</div></div>'
