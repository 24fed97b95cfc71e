"""Renders a comparison: each message with its row of replies, then the ballot, the figures and the ranking."""

from collections.abc import Callable, Sequence

import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.notices import as_notice
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.units import UNKNOWN, format_rate, format_seconds, format_size
from tokenpace.engine.front import Front
from tokenpace.engine.history.conversations import ChatMessage
from tokenpace.engine.studies.compare.blind import NO_VOTE
from tokenpace.engine.studies.compare.ranking import MIN_VOTES, Standing
from tokenpace.engine.studies.compare.records import ComparedReply, ComparedTurn, ComparisonResult
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.draw import rows_html
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import only_logged
from tokenpace.ui.web.widgets.markup import join
from tokenpace.ui.web.widgets.transcript import LiveView, render_attached, render_message
from tokenpace.ui.wording import common as wording

_COLUMNS = ("Target", "First token", "Throughput", "Total time", "Tokens", "Prompt read at", "Memory", "Disk", "Marks")
_NOT_COUNTED = "Every column ran the same target with the same settings, so your vote was not stored."
_REMOTE = "A remote target's timings include the network. It gives no token times, so it is not in the race."
EMPTY = markup.empty("One message, several models", "Each column answers it in turn. Timings and a race follow.")


class Board:
    """Renders the turns. In a blind round, replies are numbered in the shown order, which hides their columns."""

    def __init__(self, result: ComparisonResult, palette: Palette) -> None:
        self.result, self.palette = result, palette
        self._columns = result.order or range(max(len(turn.replies) for turn in result.turns))

    def label(self, column: int) -> str:
        return f"Reply {self._columns.index(column) + 1}" if self.result.blind else wording.LETTERS[column]

    def last_runs(self) -> dict[int, Run]:
        runs = self.result.turns[-1].runs
        return {column: runs[column] for column in self._columns if column in runs}

    def written(self, running: bool) -> Markup:
        """Renders the finished turns. With `running`, the last turn is left out."""
        turns = self.result.turns[: -1 if running else None]
        rows = (self._written_turn(number, turn) for number, turn in enumerate(turns))
        return join(h.div(".tp-turns", data_blind=self.result.blind)[rows])

    def live(self, study: Study[ComparisonResult]) -> Callable[[], str]:
        number, first = len(self.result.turns) - 1, self.result.turns[-1]
        views = {column: LiveView(first.raw, self.palette) for column in self._columns}
        kept = {column: self._reply(first, column) for column in first.runs}  # on a retry, the other columns' replies

        def draw() -> str:
            turn, progress = (study.latest or self.result).turns[-1], study.status.progress
            if self.result.hidden:
                animated = progress and progress.stage in ("download", "convert")
                state = markup.progress(progress.message, progress.fraction if animated else 0) if progress else ""
                return self._row(turn, [self._cell(number, column, "") for column in self._columns], state)
            cells = [
                self._cell(number, column, kept.get(column) or _growing(views[column], turn.replies[column]))
                for column in range(len(turn.replies))
            ]
            scoring = markup.waiting(progress.message) if progress and progress.stage == "score" else ""
            return self._row(turn, cells, scoring)

        return draw

    def _written_turn(self, number: int, turn: ComparedTurn) -> str:
        result, cells = self.result, []
        retries = number == len(result.turns) - 1 and not result.blind
        for column in self._columns[: len(turn.replies)]:
            retry = markup.button("Retry", "retry", column=column, turn=number) * retries
            cells.append(self._cell(number, column, self._reply(turn, column), retry))
        labels = [self.label(column) for column in range(len(self._columns))]
        partings = [h.p(".tp-parting")[wording.parting(parted, labels)] for parted in turn.partings]
        withheld = (as_notice(each).reworded(f"In at least one column: {each}") for each in turn.withheld_warnings)
        return self._row(turn, cells, join(partings, markup.warnings(withheld)))

    def _reply(self, turn: ComparedTurn, column: int) -> str:
        reply, run = turn.replies[column], turn.replies[column].run
        if reply.problem:
            return markup.error(reply.problem)
        if not (run or reply.answered):
            return markup.note("Not every reply was finished." if self.result.hidden else "Did not answer.")
        offsets = [p.offset for p in turn.partings if column in (p.other, p.index) and p.offset is not None]
        message = ChatMessage(role="assistant", content=reply.text, reasoning=reply.reasoning)
        return render_message(message, run, turn.raw, self.palette, parts_at=min(offsets, default=None))

    def _cell(self, number: int, column: int, body: str, button: str = "") -> str:
        result, reply = self.result, self.result.turns[number].replies[column]
        winner = result.vote.winner if result.vote else None
        chosen = winner is not None and result.order[winner] == column
        notes = [] if result.hidden else [reply.variant and f"Its own {reply.variant}.", self._lacks(number, column)]
        header = h.header[h.b[self.label(column)], chosen and h.span(".tp-chosen")["✓ Your choice"], button]
        return join(h.section(".tp-column", data_chosen=chosen)[header, map(markup.note, filter(None, notes)), body])

    def _lacks(self, number: int, column: int) -> str:
        missed = [
            str(earlier + 1)
            for earlier, turn in enumerate(self.result.turns[:number])
            if column >= len(turn.replies) or not turn.replies[column].answered
        ]
        if not missed:
            return ""
        which = f"turn {missed[0]}" if len(missed) == 1 else f"turns {', '.join(missed[:-1])} and {missed[-1]}"
        return f"It did not see {which}, so it has less of the conversation."

    def _row(self, turn: ComparedTurn, cells: Sequence[str], below: str) -> str:
        question = [render_attached(turn.images, turn.files), turn.prompt and h.p(".tp-question")[turn.prompt]]
        return join(h.div(".tp-turn")[question, h.div(".tp-replies")[cells], below])


def _growing(view: LiveView, reply: ComparedReply) -> str:
    return markup.error(reply.problem) if reply.problem else view.render(reply)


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
    return markup.heading(title) + rows_html(_COLUMNS, rows) + remote


def racers(board: Board) -> list[tuple[str, str, Run]]:
    """Returns the name, colour and run of each local column, for the plot of tokens against time."""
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
    key = markup.note(
        "Bradley-Terry ratings: 400 points more means odds of ten to one. Where intervals overlap, the order is "
        "not settled. Ratings compare only within a group, whose members are connected by votes."
    )
    return heading + rows_html(("Contender", "Rating", "95% interval", "Votes", "Wins", "Group"), rows) + key


def _memory(engine: Front, target: str) -> str:
    with only_logged("A compared target has no memory figure"):  # a public server may not offer it any more, or yet
        return str(engine.footprint(target))
    return UNKNOWN


def _contender(name: str, palette: Palette) -> str:
    """Shows a vote's contender, which is a target followed in brackets by its column's own settings."""
    model, at, rest = name.partition("@")
    placement, space, variant = rest.partition(" ")
    return markup.join(markup.target(model + at + placement, palette), space, variant)
