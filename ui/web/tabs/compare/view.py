"""A comparison as HTML. In blind mode, nothing here may depend on which column is which."""

from collections.abc import Callable, Sequence

from tokenpace.engine.core.run import Run
from tokenpace.engine.history.conversations import ChatMessage
from tokenpace.engine.studies.compare.ranking import MIN_VOTES, Standing
from tokenpace.ui.web.plots.palette import Palette
from tokenpace.ui.web.tabs.compare.session import CompareSession
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.transcript import LiveView, render_transcript
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording.common import LETTERS

EMPTY = markup.note("Send a message, and each column answers it. Timings and a race chart follow.")
_REMOTE = "A remote target's timings include the network. It gives no token times, so it is not in the race chart."


def live_drawer(session: CompareSession, palette: Palette) -> Callable[[], str]:
    if session.hidden:
        return lambda: _blind_progress(session)
    question = ChatMessage(role="user", content=session.prompt)
    # What is already written is drawn once.
    earlier = [_transcript(session, index, palette, [question]) for index in session.order]
    views = [LiveView(session.columns[index].setup.raw, palette) for index in session.order]

    def draw() -> str:
        lives = (session.columns[index].live for index in session.order)
        tails = (
            markup.error(live.problem) if live.problem else view.render(live)
            for view, live in zip(views, lives, strict=True)
        )
        progress = session.progress
        replaying = markup.progress(progress.message) if progress and progress.stage == "score" else ""
        return _grid([before + tail for before, tail in zip(earlier, tails, strict=True)]) + replaying

    return draw


def render_columns(session: CompareSession, palette: Palette) -> str:
    if not session.columns:
        return EMPTY
    cells = []
    for index in session.order:
        column = session.columns[index]
        ending = (
            ""
            if column.live.run
            else markup.error(column.live.problem)
            if column.live.problem
            else markup.note("Did not run.")
        )
        cells.append(_transcript(session, index, palette) + ending)
    if not session.hidden:
        return _grid(cells) + (markup.note(session.notice) if session.notice else "")
    choices = {f"{LETTERS[place]} is better": place for place in range(len(cells))}
    verdicts = {**choices, "Tie": "tie", "Both are bad" if len(cells) == 2 else "All are bad": "all bad"}
    buttons = "".join(markup.button(label, "vote", choice=choice) for label, choice in verdicts.items())
    warnings = {warning for column in session.columns if column.live.run for warning in column.live.run.warnings}
    unattributed = markup.warnings(f"In at least one column: {warning}" for warning in sorted(warnings))
    return f'{_grid(cells)}{unattributed}<div class="tp-vote">{buttons}</div>'


def shown_runs(session: CompareSession) -> dict[str, Run]:
    """Letter → the last turn's run; none until a blind comparison is revealed."""
    runs = (session.columns[index].live.run for index in session.order)
    return {} if session.hidden else {letter: run for letter, run in zip(LETTERS, runs, strict=False) if run}


def render_results(session: CompareSession, palette: Palette) -> str:
    runs = shown_runs(session)
    if not runs:
        return ""
    labels = [LETTERS[session.order.index(index)] for index in range(len(session.columns))]
    partings = "".join(
        f'<p class="tp-parting">{markup.escape(wording.parting(p, labels))}</p>' for p in session.partings
    )
    rows = [
        [markup.target_label(f"{letter}: {run.target}", palette.colour(run.target)), *wording.comparison_row(run)]
        for letter, run in runs.items()
    ]
    remote = markup.note(_REMOTE) if any(run.remote for run in runs.values()) else ""
    return partings + markup.table(wording.COMPARISON_COLUMNS, rows) + remote


def render_ranking(standings: Sequence[Standing]) -> str:
    if not standings:
        return markup.note("No votes yet. Tick “Blind”, compare two different targets and vote.")
    rows = [
        [
            standing.contender,
            "too few votes" if standing.rating is None else f"{standing.rating:.0f}",
            f"{standing.interval[0]:.0f} to {standing.interval[1]:.0f}" if standing.interval else f"needs {MIN_VOTES}",
            standing.votes,
            standing.wins,
            standing.group,
        ]
        for standing in standings
    ]
    return markup.table(("Contender", "Rating", "95% interval", "Votes", "Wins", "Group"), rows) + markup.note(
        "Bradley-Terry ratings: 400 points more means odds of ten to one. Where intervals overlap, the order is not "
        "settled. Ratings compare only within a group, whose members are connected by votes."
    )


def _blind_progress(session: CompareSession) -> str:
    progress = session.progress
    if progress and progress.stage in ("download", "convert"):
        return markup.progress(progress.message, progress.fraction)
    return markup.waiting("Writing. The replies appear together, since their speed would give them away.")


def _transcript(session: CompareSession, index: int, palette: Palette, pending: Sequence[ChatMessage] = ()) -> str:
    column = session.columns[index]
    messages, runs = [*column.messages, *pending], session.runs
    offsets = [p.offset for p in session.partings if index in (p.other, p.index) and p.offset is not None]
    parts_at = min(offsets) if offsets and not (session.hidden or pending) else None
    return (
        render_transcript(
            messages, runs, column.setup.raw, palette, editable=False, parts_at=parts_at, anonymous=session.hidden
        )
        if messages
        else ""
    )


def _grid(cells: Sequence[str]) -> str:
    columns = "".join(
        f'<section class="tp-column"><h3>{letter}</h3><div class="tp-scroll"><div>{cell}</div></div></section>'
        for letter, cell in zip(LETTERS, cells, strict=False)
    )
    return f'<div class="tp-columns">{columns}</div>'
