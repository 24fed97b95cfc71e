"""The History tab's tables and sentences."""

from collections.abc import Sequence
from datetime import tzinfo
from typing import Literal

import numpy as np

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.units import UNKNOWN, count, format_rate, format_seconds
from tokenpace.engine.history.history import RunFigures
from tokenpace.engine.history.overview import Overview, RunGroup
from tokenpace.engine.history.series import marks_in
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.history.timeline import SPREAD, Timeline
from tokenpace.engine.history.timings import Figure
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import link
from tokenpace.ui.web.widgets.studies import KIND_WORDS, STATE_WORDS, study_link
from tokenpace.ui.wording import history as phrases

LISTED_GROUPS, LISTED_RUNS, LISTED_STUDIES = 30, 15, 8
OPEN_CHANGES, LISTED_CHANGES = 3, 50
_COUNTED_MARKS = ("cold", "cached", "contended")
_SHARED = "The figures are all visitors' together. Only you can open your own runs."


def render_summary(timeline: Timeline, total: int, filters: str, public: bool) -> str:
    runs, machines = timeline.overview.runs, len(timeline.overview.machines)
    shown = count(total, "run") if runs == total else f"{runs:,} of {count(total, 'run')}"
    where = f" on {machines:,} machines" if machines > 1 else ""
    left_out = timeline.lines_left_out
    notes = [filters, _SHARED * public]
    if left_out:
        notes.append(
            f"The {len(timeline.lines)} lines with the newest runs are plotted; filter to see {left_out:,} more."
        )
    about = " ".join(filter(None, notes))
    return markup.heading(f"{shown} in {count(timeline.visits, 'visit')}{where}") + markup.note(about) * bool(about)


def render_changes(overview: Overview, palette: Palette, zone: tzinfo | None) -> str:
    sentences = [
        f'<p class="tp-change" data-slower="{change.slower}">'
        f"{markup.escape(phrases.change_sentence(change, overview, palette.name, zone))}</p>"
        for change in overview.changes[:LISTED_CHANGES]
    ]
    html = "".join(sentences[:OPEN_CHANGES])
    if more := sentences[OPEN_CHANGES:]:
        earlier = len(overview.changes) - OPEN_CHANGES
        title = count(earlier, "earlier change") + (f": the newest {len(more)}" if earlier > len(more) else "")
        html += f'<details class="tp-sent"><summary>{title}</summary>{"".join(more)}</details>'
    return html


def render_groups(overview: Overview, by: Sequence[str], palette: Palette) -> str:
    by = [name for name in by if name != "machine" or len(overview.machines) > 1 or len(by) == 1]

    def key(group: RunGroup, name: str) -> str:
        return markup.target(group.key[name], palette) if name == "target" else group.key[name] or UNKNOWN

    rows = [
        [
            *(key(group, name) for name in by),
            f"{group.runs:,}",
            _spread(group, "ttft_s"),
            _spread(group, "prompt_tokens"),
            _spread(group, "decode_tps"),
            markup.marks(f"{phrases.condition_word(m)}: {n:,}" for m in _COUNTED_MARKS if (n := group.marked(m))),
        ]
        for group in overview.groups[:LISTED_GROUPS]
    ]
    notes = ["Medians, and below each the range of 8 in 10 runs."]
    if (total := len(overview.groups)) > LISTED_GROUPS:
        notes.append(f"These are the {LISTED_GROUPS} of {total:,} rows that ran last; filter to see the others.")
    if len(overview.machines) > 1:
        names = [phrases.machine_name(machine, overview.machines) for machine in list(overview.machines)[:10]]
        notes.append(f"Machines: {', '.join(names)}.")
    columns = (*map(str.capitalize, by), "Runs", "First token", "Prompt", "Throughput", "Among them")
    return markup.table(columns, rows) + markup.note(" ".join(notes))


def render_studies(studies: Sequence[StudyStatus], offset: int) -> str:
    """`studies` has one more than a page if there are older ones."""
    rows = [
        [
            markup.link(study.title, study_link(study)),
            KIND_WORDS.get(study.kind, study.kind),
            markup.moment(study.created_at),
            " ".join(filter(None, [STATE_WORDS[study.state], study.outcome])),
            markup.button("Delete", "delete", study=study.id, confirm=f"Delete “{study.title}”? Its runs stay."),
        ]
        for study in studies[:LISTED_STUDIES]
    ]
    return markup.heading("Saved results") + (
        markup.table(("Result", "Kind", "When", "Outcome", ""), rows)
        + _pages(offset, LISTED_STUDIES, len(studies) > LISTED_STUDIES)
        if rows
        else markup.note("Each comparison, batch and measurement is listed here, and opens again with its form.")
    )


def render_runs(runs: Sequence[RunFigures], offset: int, total: int, palette: Palette) -> str:
    rows = [
        [
            markup.Html(f'<a class="tp-link" href="{link("History", run.id)}">{markup.moment(run.created_at)}</a>'),
            markup.target(run.target, palette),
            format_seconds(run.ttft_s),
            format_rate(run.decode_tps),
            f"{run.prompt_tokens:,} → {run.completion_tokens:,}",
            f"{run.kind}: {run.workload}" if run.workload else run.kind,
            render_marks(run.condition, run.batch_size),
        ]
        for run in runs
    ]
    columns = ("When", "Target", "First token", "Throughput", "Tokens in → out", "Made by", "Marks")
    place = markup.note(f"{offset + 1:,} to {offset + len(runs):,} of {total:,}. A run's time opens it.")
    return markup.table(columns, rows) + _pages(offset, LISTED_RUNS, offset + len(runs) < total, place)


def render_marks(condition: str, batch_size: int) -> markup.Html:
    words = {"contended": f"batch of {batch_size}"} if batch_size > 1 else {}
    return markup.marks(words.get(mark) or phrases.condition_word(mark) for mark in marks_in(condition))


def _spread(group: RunGroup, figure: Figure | Literal["prompt_tokens"]) -> str:
    values = group.values(figure)
    if not len(known := values[~np.isnan(values)]):
        return UNKNOWN
    show = (lambda tokens: count(round(tokens), "token")) if figure == "prompt_tokens" else phrases.FORMATS[figure]
    low, median, high = map(show, np.percentile(known, SPREAD))
    span = "" if low == high else f"{low.partition(' token')[0]} to {high.partition(' token')[0]}"
    return markup.Html(f"<b>{median}</b><small>{span}</small>")


def _pages(offset: int, size: int, has_older: bool, place: str = "") -> str:
    newer = markup.button("Newer", "page", offset=max(0, offset - size)) if offset else ""
    older = markup.button("Older", "page", offset=offset + size) if has_older else ""
    return f'<div class="tp-actions">{place}{newer}{older}</div>'
