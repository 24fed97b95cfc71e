"""Renders what stands below a comparison's replies: the ballot, the figures and the ranking."""

import logging
from collections.abc import Sequence

import htpy as h

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.units import UNKNOWN, format_rate, format_seconds, format_size
from tokenpace.engine.front import Front
from tokenpace.engine.studies.compare.blind import NO_VOTE
from tokenpace.engine.studies.compare.ranking import MIN_VOTES, Standing
from tokenpace.ui.web.tabs.compare.board import Board
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.wording import common as wording

log = logging.getLogger(__name__)
_COLUMNS = ("Target", "First token", "Throughput", "Total time", "Tokens", "Prompt read at", "Memory", "Disk", "Marks")
_NOT_COUNTED = "Every column ran the same target with the same settings, so your vote was not stored."
_REMOTE = "A remote target's timings include the network. It gives no token times, so it is not in the race."


def render_ballot(board: Board) -> str:
    result = board.result
    if not result.blind:
        return ""
    if not result.hidden:
        failed = any(reply.failed for reply in result.turns[-1].replies)
        why = "A column failed, so there is no vote." if failed else "No vote was stored."
        if result.vote:
            why = "Your vote is stored." if result.vote_counts else _NOT_COUNTED
        return markup.note(f"{why} The next message starts a new comparison.")
    choices: dict[str, object] = {}
    if result.ready_for_vote:
        choices = {f"{board.label(column)} is better": place for place, column in enumerate(result.order)}
        choices |= {"Tie": "tie", "Both are bad" if len(result.order) == 2 else "All are bad": "all bad"}
    choices["Show names without voting"] = NO_VOTE
    buttons = (markup.button(label, "vote", choice=choice) for label, choice in choices.items())
    return markup.join(h.div(".tp-vote")[buttons])


def render_figures(board: Board, engine: Front) -> str:
    runs = board.last_runs()
    if not runs:
        return ""
    rows = [
        [
            markup.join(f"{board.label(column)}: ", markup.target(run.target, board.palette)),
            format_seconds(run.ttft_s),
            format_rate(run.decode_tps),
            format_seconds(run.total_s),
            f"{run.completion_tokens:,}",
            format_rate(run.prefill_tps),
            _memory(engine, run.target),
            format_size(run.model_disk_bytes),
            markup.marks(wording.marks_and_ending(run)),
        ]
        for column, run in runs.items()
    ]
    remote = markup.note(_REMOTE) if any(run.remote for run in runs.values()) else ""
    title = "The last turn, in figures" if len(board.result.turns) > 1 else "In figures"
    return markup.heading(title) + markup.table(_COLUMNS, rows) + remote


def racing(board: Board) -> list[tuple[str, str, Run]]:
    return [
        (f"{board.label(column)}: {board.palette.name(run.target)}", board.palette.colour(run.target), run)
        for column, run in board.last_runs().items()
        if not run.remote
    ]


def render_ranking(standings: Sequence[Standing], palette: Palette) -> str:
    heading = markup.heading("Ranking from blind votes")
    if not standings:
        return heading + markup.note("No votes yet. Tick “Blind vote”, compare two models and vote.")
    rows = [
        [
            _contender(standing.contender, palette),
            "too few votes" if standing.rating is None else f"{standing.rating:.0f}",
            f"{standing.interval[0]:.0f} to {standing.interval[1]:.0f}" if standing.interval else f"needs {MIN_VOTES}",
            standing.votes,
            standing.wins,
            standing.group,
        ]
        for standing in standings
    ]
    return (
        heading
        + markup.table(("Contender", "Rating", "95% interval", "Votes", "Wins", "Group"), rows)
        + markup.note(
            "Bradley-Terry ratings: 400 points more means odds of ten to one. Where intervals overlap, the order is "
            "not settled. Ratings compare only within a group, whose members are connected by votes."
        )
    )


def _memory(engine: Front, target: str) -> str:
    try:
        return str(engine.footprint(target))
    except TokenpaceError:  # a public server may no longer offer it, or not yet
        log.info("A compared target has no memory figure", exc_info=True)
        return UNKNOWN


def _contender(name: str, palette: Palette) -> str:
    """Shows a vote's contender, which is a target followed in brackets by its column's own settings."""
    model, at, rest = name.partition("@")
    placement, space, variant = rest.partition(" ")
    return markup.join(markup.target(model + at + placement, palette), space, variant)
