"""The History tab's tables and sentences."""

from collections.abc import Sequence
from datetime import tzinfo
from typing import Literal

import htpy as h
import numpy as np
from markupsafe import Markup

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.units import UNKNOWN, count, format_rate, format_seconds
from tokenpace.engine.history.overview import Overview, RunGroup
from tokenpace.engine.history.search import prompt_start
from tokenpace.engine.history.series import condition_of, marks_in
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.history.timeline import SPREAD, Timeline
from tokenpace.engine.history.timings import Figure
from tokenpace.ui.report.draw import rows_html
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import join
from tokenpace.ui.web.widgets.page_tab import link
from tokenpace.ui.web.widgets.studies import KIND_WORDS, STATE_WORDS, study_link
from tokenpace.ui.wording import history as phrases

LISTED_GROUPS, LISTED_RUNS, LISTED_STUDIES = 30, 15, 8
OPEN_CHANGES, LISTED_CHANGES = 3, 50
_COUNTED_MARKS = ("cold", "cached", "contended")
_SHARED = "The figures are all visitors' together. Only you can open your own runs."


def render_summary(timeline: Timeline, total: int, filters: str, public: bool) -> Markup:
    runs, machines = timeline.overview.runs, len(timeline.overview.machines)
    shown = count(total, "run") if runs == total else f"{runs:,} of {count(total, 'run')}"
    where = f" on {machines:,} machines" if machines > 1 else ""
    notes = [filters, _SHARED * public]
    if hidden := timeline.lines_left_out:
        notes.append(
            f"The {len(timeline.lines)} lines with the newest runs are plotted; filter to see {hidden:,} more."
        )
    about = " ".join(filter(None, notes))
    return join(markup.heading(f"{shown} in {count(timeline.visits, 'visit')}{where}"), about and markup.note(about))


def render_changes(overview: Overview, palette: Palette, zone: tzinfo | None) -> Markup:
    sentences = [
        h.p(".tp-change", data_slower=change.slower)[phrases.change_sentence(change, overview, palette.name, zone)]
        for change in overview.changes[:LISTED_CHANGES]
    ]
    more, earlier = sentences[OPEN_CHANGES:], len(overview.changes) - OPEN_CHANGES
    title = count(earlier, "earlier change") + (f": the newest {len(more)}" if earlier > len(more) else "")
    return join(sentences[:OPEN_CHANGES], markup.fold(title, more) if more else None)


def render_groups(overview: Overview, by: Sequence[str], palette: Palette) -> Markup:
    by = [name for name in by if name != "machine" or len(overview.machines) > 1 or len(by) == 1]

    def key(group: RunGroup, name: str) -> str:
        return markup.target(group.key[name], palette) if name == "target" else group.key[name] or UNKNOWN

    rows = [
        [
            *(key(group, name) for name in by),
            _spread(group, "decode_tps"),
            _spread(group, "ttft_s"),
            _spread(group, "prompt_tokens"),
            f"{group.runs:,}",
            markup.marks(f"{phrases.condition_word(m)}: {n:,}" for m in _COUNTED_MARKS if (n := group.marked(m))),
        ]
        for group in overview.groups[:LISTED_GROUPS]
    ]
    notes = ["Medians, and below each the range of 8 in 10 runs."] * bool(rows)
    if overview.left_out:
        notes.append(f"{phrases.left_out_sentence(overview.left_out)} Tick “Shared” to count them.")
    if (total := len(overview.groups)) > LISTED_GROUPS:
        notes.append(f"These are the {LISTED_GROUPS} of {total:,} rows that ran last; filter to see the others.")
    if several := len(overview.machines) > 1:
        names = [phrases.machine_name(machine, overview.machines) for machine in list(overview.machines)[:10]]
        notes.append(f"Machines: {', '.join(names)}.")
    batches = [
        [join(markup.target(each.target, palette), several and f" on {each.machine[:6]}"), *phrases.batch_row(each)]
        for each in overview.batches[:LISTED_GROUPS]
    ]
    columns = (*map(str.capitalize, by), "Throughput", "First token", "Prompt", "Runs", "Among them")
    return join(
        rows_html(columns, rows) if rows else None,
        markup.note(" ".join(notes)),
        rows_html(("In a batch", *phrases.BATCH_COLUMNS), batches) if batches else None,
    )


def render_studies(studies: Sequence[StudyStatus], offset: int) -> Markup:
    """Lists a page of saved results. `studies` has one more than a page if there are older ones."""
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
    newer = offset > 0 and markup.button("Newer", "page", offset=max(0, offset - LISTED_STUDIES))
    older = len(studies) > LISTED_STUDIES and markup.button("Older", "page", offset=offset + LISTED_STUDIES)
    return markup.heading("Saved results") + (
        rows_html(("Result", "Kind", "When", "Outcome", ""), rows) + markup.actions(newer, older)
        if rows
        else markup.note("Each comparison, batch and measurement is listed here, and opens again with its form.")
    )


def render_runs(runs: Sequence[Run], palette: Palette) -> Markup:
    rows = [
        [
            markup.link(prompt_start(run) or "No prompt", link("History", run.id)),
            markup.moment(run.created_at),
            markup.target(run.target, palette),
            format_seconds(run.ttft_s),
            format_rate(run.decode_tps),
            f"{run.prompt_tokens:,} → {run.completion_tokens:,}",
            phrases.made_by(run),
            render_marks(run),
        ]
        for run in runs
    ]
    columns = ("Prompt", "When", "Target", "First token", "Throughput", "Tokens in → out", "Made by", "Marks")
    return rows_html(columns, rows) if rows else join()


def render_marks(run: Run) -> Markup:
    words = {"contended": f"batch of {run.batch_size}"} if run.batch_size > 1 else {}
    return markup.marks(words.get(mark) or phrases.condition_word(mark) for mark in marks_in(condition_of(run)))


def _spread(group: RunGroup, figure: Figure | Literal["prompt_tokens"]) -> str:
    values = group.values(figure)
    if not len(known := values[~np.isnan(values)]):
        return UNKNOWN
    show = (lambda tokens: count(round(tokens), "token")) if figure == "prompt_tokens" else phrases.FORMATS[figure]
    low, median, high = map(show, np.percentile(known, SPREAD))
    return join(h.b[median], h.small[low != high and f"{low.removesuffix(' ' + high.split()[-1])} to {high}"])
