"""The History tab's tables and sentences."""

from collections.abc import Sequence

from tokenpace.engine.core.units import count
from tokenpace.engine.history.history import RunFigures
from tokenpace.engine.history.overview import Group, Overview
from tokenpace.engine.history.series import WARM
from tokenpace.ui.web.plots.history import Plotted
from tokenpace.ui.web.plots.palette import COLOURS, Palette
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording import history as phrases

LISTED_GROUPS, PLOTTED_GROUPS = 30, 8
LISTED_RUNS = 25
OPEN_CHANGES, LISTED_CHANGES = 3, 50
_SEVERAL_TARGETS = COLOURS[-1]


def number_groups(overview: Overview, palette: Palette) -> list[Plotted]:
    groups = overview.groups[:LISTED_GROUPS]
    short = wording.short_names({group.key["target"] for group in groups if "target" in group.key})

    def name(group: Group) -> str:
        key = {by: value or f"no {by}" for by, value in group.key.items()}
        if "target" in key:
            key["target"] = short[key["target"]]
        if "machine" in key and len(overview.machines) == 1 and len(key) > 1:
            del key["machine"]
        return " · ".join(key.values()) or "All runs"

    def colour(group: Group) -> str:
        targets = group.distinct("target")
        return palette.colour(*targets) if len(targets) == 1 else _SEVERAL_TARGETS

    # The latest are chosen, but their order should not change with every run.
    groups[:PLOTTED_GROUPS] = sorted(groups[:PLOTTED_GROUPS], key=lambda group: (group.condition != WARM, name(group)))
    return [Plotted(number, name(group), colour(group), group) for number, group in enumerate(groups, 1)]


def render_summary(overview: Overview, total: int, filters: str) -> str:
    shown = count(total, "run") if overview.runs == total else f"{overview.runs:,} of {count(total, 'run')}"
    origin = f"{count(overview.sessions, 'session')} on {count(len(overview.machines), 'machine')}"
    sentences = [
        f'<p class="tp-change" data-slower="{change.slower}">'
        f"{markup.escape(phrases.change_sentence(change, overview))}</p>"
        for change in overview.changes[:LISTED_CHANGES]
    ]
    html = markup.note(f"{shown}, from {origin}. {filters}") + "".join(sentences[:OPEN_CHANGES])
    if more := sentences[OPEN_CHANGES:]:
        earlier = len(overview.changes) - OPEN_CHANGES
        title = count(earlier, "earlier change") + (f": the newest {len(more)}" if earlier > len(more) else "")
        html += f'<details class="tp-sent"><summary>{title}</summary>{"".join(more)}</details>'
    return html


def render_groups(groups: Sequence[Plotted], overview: Overview) -> str:
    rows = [[markup.target_label(f"{g.number}: {g.name}", g.colour), *phrases.group_row(g.group)] for g in groups]
    notes = ["Decode and First token are medians."]
    if any(group.condition != WARM for group in overview.groups):
        notes.append("Runs that are not warm have groups of their own, with hollow marks.")
    if (total := len(overview.groups)) > PLOTTED_GROUPS:
        listed = f" and {LISTED_GROUPS} listed" if total > LISTED_GROUPS else ""
        notes.append(f"Of {total:,} groups, the first {PLOTTED_GROUPS} are plotted{listed}; filter to see the others.")
    if len(overview.machines) > 1:
        names = [phrases.machine_name(machine, overview.machines) for machine in list(overview.machines)[:10]]
        notes.append(f"Machines: {', '.join(names)}.")
    return markup.table(("Group", *phrases.GROUP_COLUMNS), rows, "tp-groups") + markup.note(" ".join(notes))


def render_runs(runs: Sequence[RunFigures], offset: int, total: int, palette: Palette) -> str:
    short, rows = wording.short_names({run.target for run in runs}), []
    for run in runs:
        when, target, *rest = phrases.run_row(run, run.condition)
        buttons = markup.button("Open", "open", run=run.id) + " "
        buttons += "" if run.remote else markup.button("Inspect", "inspect", run=run.id)
        rows.append([markup.Html(buttons), when, markup.target_label(short[target], palette.colour(target)), *rest])
    pages = markup.button("Newer", "page", offset=max(0, offset - LISTED_RUNS)) if offset else ""
    pages += markup.button("Older", "page", offset=offset + LISTED_RUNS) if offset + len(runs) < total else ""
    place = markup.note(f"{offset + 1:,} to {offset + len(runs):,} of {total:,}")
    return markup.table(("", *phrases.RUN_COLUMNS), rows, "tp-tall") + f'<div class="tp-actions">{place}{pages}</div>'
