"""What the Batch tab shows, as HTML."""

from collections.abc import Sequence

from markupsafe import Markup, escape

from tokenpace.engine.core.units import count, format_duration, format_rate, format_seconds
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.studies.batch.results import BatchResult
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.tabs.batch.download import download_address
from tokenpace.ui.web.tabs.batch.form import LABELS
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.studies import study_link
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording import remote as remote_wording
from tokenpace.ui.wording.problems import in_page_words

PAGE_ROWS = 25
EMPTY = markup.empty(
    "Run one model over many prompts",
    "Type prompts, one on each line, or choose a file. The replies appear here, and come back as a table to download.",
)
_STATES = {"done": "Finished", "cancelled": "Stopped", "interrupted": "Interrupted", "failed": "Failed"}


def summary(study: Study[BatchResult]) -> str:
    status, result = study.status, study.latest
    if result is None:
        return ""
    sentence = f"{_STATES.get(status.state, 'Running')}: {result.done:,} of {count(result.total, 'result')}"
    sentence += f", {result.failed:,} failed" if result.failed else ""
    facts = [
        count(result.completion_tokens, "token"),
        f"{format_rate(result.tokens_per_second)} over all prompts" if result.tokens_per_second else "",
        format_duration(result.duration_seconds) if result.duration_seconds else "",
        f"{result.resumed:,} results from before it was resumed" if result.resumed else "",
        f"seed {result.seed}",
    ]
    html = markup.verdict(sentence, " · ".join(filter(None, facts))) if status.ended else ""
    line = [f"<span>{escape(status.title)}</span>", markup.moment(status.created_at)]
    if status.ended and result.done and result.output:
        label = f"Download {result.output.suffix[1:].upper()}"
        line.append(f'<a class="tp-download" href="{download_address(study.id)}" download>{escape(label)}</a>')
    html += f'<div class="tp-batch-line">{"".join(line)}</div>' + markup.warnings(result.warnings, LABELS)
    if points := result.by_concurrency:
        html += markup.table(remote_wording.CONCURRENCY_COLUMNS, map(remote_wording.concurrency_row, points))
        html += markup.note(remote_wording.CONCURRENCY_KEY)
    return html


def rows(study: Study[BatchResult], offset: int | None = None, only_failed: bool = False) -> str:
    """Without an offset, the first rows, or the newest while it runs."""
    marks = ["failed"] if only_failed else []
    total = study.items.count(marks=marks)
    if offset is None:
        offset = 0 if study.done else max(0, total - PAGE_ROWS)
    items = [row[0] for row in study.items.page(offset, PAGE_ROWS, marks=marks)]
    if not items:
        return ""
    bar = [
        markup.note(
            f"{'Failed rows' if only_failed else 'Rows'} {offset + 1:,} to {offset + len(items):,} of {total:,}"
        )
    ]
    if study.done:
        kept = "failed" if only_failed else ""
        for label, start in (("Previous", offset - PAGE_ROWS), ("Next", offset + PAGE_ROWS)):
            bar += [markup.button(label, "rows", offset=max(start, 0), only=kept)] if -PAGE_ROWS < start < total else []
        if study.latest and study.latest.failed:
            label, only = ("All rows", "") if only_failed else ("Only the failed", "failed")
            bar.append(markup.button(label, "rows", offset=0, only=only))
    table = markup.table(("No.", "Prompt", "Reply", "Tokens", "Time"), map(_row, items), "tp-batch-rows")
    return f'<div class="tp-batch-line">{"".join(bar)}</div>{table}'


def _row(item: StudyItem) -> list[object]:
    content = item.content
    notes = [in_page_words(content["message"], LABELS)] if content["message"] else []
    if content["finish_reason"] not in (None, "eos", "error"):
        notes.append(f"Ended: {wording.ENDINGS[content['finish_reason']]}")
    reply = escape(content["text"]) + "".join(f'<small data-mark="{item.mark}">{escape(n)}</small>' for n in notes)
    prompt = content["context"]
    return [
        f"{item.row + 1:,}",
        prompt,
        Markup(reply),
        f"{content['length']:,}",
        format_seconds(content["duration_seconds"]),
    ]


def others(statuses: Sequence[StudyStatus]) -> str:
    """A new batch replaces none: the earlier ones stay here, and in History."""
    lines = "".join(
        f"<li>{markup.link(status.title, study_link(status))}<small>{markup.moment(status.created_at)} · "
        f"{_STATES.get(status.state, 'Running')}: {escape(status.outcome)}</small></li>"
        for status in statuses
    )
    return markup.card(f"<ul>{lines}</ul>", "Your other batches") if lines else ""
