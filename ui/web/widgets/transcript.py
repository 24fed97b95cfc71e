"""A conversation as HTML."""

from collections.abc import Mapping, Sequence

from tokenpace.engine.core.run import Run, decode_rate
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size
from tokenpace.engine.history.conversations import ChatMessage, ConversationTitle
from tokenpace.ui.web.plots.palette import Palette
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.live_reply import LiveReply
from tokenpace.ui.web.widgets.markdown import GrowingMarkdown, render_markdown, split_thinking
from tokenpace.ui.web.widgets.markup import escape
from tokenpace.ui.wording import common as wording

_MARKER = "\ue000"
_PARTING_MARK = '<mark class="tp-part" title="The replies part here"></mark>'
EMPTY_CHAT = '<p class="tp-empty">Send a message to begin. Every reply is timed, and plotted under History.</p>'


def render_transcript(
    messages: Sequence[ChatMessage],
    runs: Mapping[str, Run],
    raw: bool,
    palette: Palette,
    editable: bool = True,
    parts_at: int | None = None,
    anonymous: bool = False,
) -> str:
    """`parts_at` is a place to mark in the last reply."""
    parts = []
    for index, message in enumerate(messages):
        actions = [markup.button("Copy", "copy")]
        if message.role == "user":
            body, about = _plain(message.content), ""
            actions += [markup.button("Edit", "edit", index=index)] if editable else []
        else:
            run = runs.get(message.run_id or "")
            is_last = index == len(messages) - 1
            body = _marked_body(message.content, run.prompt if run else "", raw, parts_at if is_last else None)
            run = None if anonymous else run
            about = _about(run, palette) if run else ""
            actions += [markup.button("Regenerate", "regenerate")] if is_last and editable else []
            actions += [markup.button("Inspect tokens", "inspect", run=run.id)] if run and run.token_ids else []
        parts.append(
            f'<article class="tp-message tp-{message.role}" data-text="{escape(message.content)}">'
            f'{body}{about}<div class="tp-actions">{"".join(actions)}</div></article>'
        )
    return "".join(parts) or EMPTY_CHAT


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


def render_conversation_list(titles: Sequence[ConversationTitle], current: str) -> str:
    items = []
    for chat in titles:
        question = f"Delete “{chat.title}”? Its runs stay in History."
        reopen = markup.button(chat.title, "open", id=chat.id)
        delete = markup.button("Delete", "delete", id=chat.id, confirm=question)
        items.append(f'<li aria-current="{str(chat.id == current).lower()}">{reopen}{delete}</li>')
    return f'<ul class="tp-list">{"".join(items)}</ul>' if items else markup.note("Chats are saved here as you go.")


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
    badges = "".join(f'<span class="tp-mark" title="{wording.MARK_HELP.get(m, "")}">{m}</span>' for m in marks)
    return f'<div class="tp-figures">{markup.target_label(target, palette.colour(target))}{numbers}{badges}</div>'


def run_line(run: Run, palette: Palette) -> str:
    figures = wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens)
    problems = (markup.error(run.error) if run.error else "") + markup.warnings(run.warnings)
    return _figures_line(run.target, figures, wording.marks_and_ending(run), palette) + problems


def _about(run: Run, palette: Palette) -> str:
    settings = ", ".join(f"{name} {value}" for name, value in run.settings.model_dump(exclude_defaults=True).items())
    facts = {
        "Prompt": f"{count(run.prompt_tokens - run.cached_tokens, 'token')} read at {format_rate(run.prefill_tps)}",
        "Time": f"{format_seconds(run.total_s)} to the last token",
        "Before that": f"{format_seconds(run.queue_s)} waiting, {format_seconds(run.load_s)} loading",
        "Runtime": ": ".join(filter(None, [run.runtime.device_name, run.runtime.summary()])),
        "Peak memory": format_size(run.peak_memory_bytes),
        "Settings": settings,
    }
    rows = "".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in facts.items())
    return (
        run_line(run, palette)
        # A browser drops the first newline in <pre>, so one is given to it.
        + '<details class="tp-sent"><summary>Exact prompt and details</summary>'
        + f"<pre>\n{escape(run.prompt)}</pre><dl>{rows}</dl></details>"
    )
