"""Renders a comparison's turns: each message once, and a row of replies under it."""

from collections.abc import Callable, Sequence

import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.notices import as_notice
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.conversations import ChatMessage
from tokenpace.engine.studies.compare.records import ComparedReply, ComparedTurn, ComparisonResult
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import join
from tokenpace.ui.web.widgets.transcript import LiveReply, LiveView, render_attached, render_message
from tokenpace.ui.wording import common as wording

EMPTY = markup.empty("One message, several models", "Each column answers it in turn. Timings and a race follow.")


class Board:
    """In a blind round the replies are numbered as they are shown, and nothing depends on which column is which."""

    def __init__(self, result: ComparisonResult, palette: Palette) -> None:
        self.result, self.palette = result, palette
        self._columns = result.order or range(max(len(turn.replies) for turn in result.turns))

    def label(self, column: int) -> str:
        return f"Reply {self._columns.index(column) + 1}" if self.result.blind else wording.LETTERS[column]

    def last_runs(self) -> dict[int, Run]:
        runs = self.result.turns[-1].runs
        return {column: runs[column] for column in self._columns if column in runs}

    def written(self, running: bool) -> Markup:
        """Renders the turns, without one that is still being written."""
        turns = self.result.turns[: -1 if running else None]
        rows = (self._written_turn(number, turn) for number, turn in enumerate(turns))
        return join(h.div(".tp-turns", data_blind=self.result.blind)[rows])

    def live(self, study: Study[ComparisonResult]) -> Callable[[], str]:
        number, first = len(self.result.turns) - 1, self.result.turns[-1]
        views = {column: LiveView(first.raw, self.palette) for column in self._columns}
        kept = {column: self._reply(first, column) for column in first.runs}  # a retry's neighbours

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
            return self._row(
                turn, cells, markup.waiting(progress.message) if progress and progress.stage == "score" else ""
            )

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
    if reply.problem:
        return markup.error(reply.problem)
    live = LiveReply(
        started=reply.started, text=reply.text, reasoning=reply.reasoning, times_s=reply.times_s, run=reply.run
    )
    live.progress = reply.progress or live.progress
    return view.render(live)
