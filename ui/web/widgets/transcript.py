"""A conversation as HTML."""

from collections.abc import Mapping, Sequence

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.run import Run, decode_rate
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size
from tokenpace.engine.history.conversations import ChatMessage
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.live_reply import LiveReply
from tokenpace.ui.web.widgets.markdown import GrowingMarkdown, render_markdown, split_thinking
from tokenpace.ui.web.widgets.markup import escape
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording.problems import LABELS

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
    if message.role == "user":
        body = _plain(message.content)
        actions += [] if index is None else [markup.button("Edit", "edit", index=index)]
    else:
        body = _marked_body(message.content, run.prompt if run else "", raw, parts_at)
        actions += [] if raw else [markup.button("Plain text", "plain")]
        actions += [] if index is None else [markup.button("Regenerate", "regenerate")]
        if run and not anonymous:
            figures, details = run_line(run, palette), _details(run)
            actions.append(markup.button("Details", "details"))
    return (
        f'<article class="tp-message tp-{message.role}" data-text="{escape(message.content)}">'
        f'{body}{figures}<div class="tp-actions">{"".join(actions)}</div>{details}</article>'
    )


def render_transcript(
    messages: Sequence[ChatMessage],
    runs: Mapping[str, Run],
    raw: bool,
    palette: Palette,
    editable: bool = False,
    parts_at: int | None = None,
    anonymous: bool = False,
) -> str:
    """`parts_at` is a place to mark in the last reply."""
    return "".join(
        render_message(
            message,
            runs.get(message.run_id or ""),
            raw,
            palette,
            index=index if editable else None,
            parts_at=parts_at if index == len(messages) - 1 else None,
            anonymous=anonymous,
        )
        for index, message in enumerate(messages)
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
        if not (times or text):
            reading = f"Reading the prompt: {count(started.prompt_tokens, 'token')}"
            body = markup.waiting("Waiting for the server" if remote else reading)
        elif self._raw:
            body = _plain(text)
        else:
            thinking, answer = split_thinking(text, started.prompt)
            thinking_html = None if thinking is None else self._thinking.render(thinking)
            body = _folded(thinking_html, self._answer.render(answer), has_answer=bool(answer.strip()))
        rate = decode_rate(len(times), times[0], times[-1]) if times else None
        figures = [] if remote else wording.figures(times[0] if times else None, rate, len(times))
        line = _figures_line(started.target, figures, ["cold"] if started.cold else [], self._palette)
        return f'<article class="tp-message tp-assistant">{body}{line}{markup.warnings(started.warnings)}</article>'


def _plain(text: str) -> str:
    return f'<div class="tp-body tp-plain">{escape(text)}</div>'


def _marked_body(text: str, prompt: str, raw: bool, offset: int | None) -> str:
    body = _reply_body(text, prompt, raw)
    if offset is None:
        return body
    # The mark goes through the renderer as a character. If that changes the Markdown, show plain text.
    marked = _reply_body(text[:offset] + _MARKER + text[offset:], prompt, raw)
    before, found, after = marked.partition(_MARKER)
    if _MARKER not in text and found and before + after == body and before.rfind("<") < before.rfind(">"):
        return before + _PARTING_MARK + after
    return _plain(markup.Html(escape(text[:offset]) + _PARTING_MARK + escape(text[offset:])))


def _reply_body(text: str, prompt: str, raw: bool) -> str:
    if not text.strip():
        return markup.note("No text was written.")
    if raw:
        return _plain(text)
    thinking, answer = split_thinking(text, prompt)
    if thinking is not None and not (thinking + answer).strip():
        return _plain(text)
    thinking_html = None if thinking is None else render_markdown(thinking)
    return _folded(thinking_html, render_markdown(answer), has_answer=bool(answer.strip()))


def _folded(thinking_html: str | None, answer_html: str, has_answer: bool) -> str:
    """Reasoning stays open until there is an answer, so that a reply is never blank."""
    fold = ""
    if thinking_html is not None:
        state = "" if has_answer else " open"
        fold = f'<details class="tp-think"{state}><summary>Thinking</summary>{thinking_html}</details>'
    return f'<div class="tp-body">{fold}{answer_html}</div>'


def _figures_line(target: str, figures: Sequence[str], marks: Sequence[str], palette: Palette) -> str:
    numbers = "".join(f"<span>{escape(figure)}</span>" for figure in figures)
    return f'<div class="tp-figures">{markup.target(target, palette)}{numbers}{markup.marks(marks)}</div>'


def run_line(run: Run, palette: Palette) -> str:
    """Its name, first token and speed, and whatever changes how they or the text should be read."""
    speeds = wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens)[:-1]
    ending = [] if run.finish_reason == "eos" else [wording.ENDINGS[run.finish_reason]]
    problems = (markup.error(run.error) if run.error else "") + markup.warnings(run.warnings)
    return _figures_line(run.target, speeds, wording.marks(run) + ending, palette) + problems


def _details(run: Run) -> str:
    """Without the prompt, which holds every earlier turn: the inspector fetches it when it is asked for."""
    used = run.settings.model_dump(exclude_defaults=True)
    facts = {
        "Model": run.target,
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
