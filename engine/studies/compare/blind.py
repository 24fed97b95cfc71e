"""Hides which target wrote which reply in a blind round, and takes the vote that ends it."""

from collections.abc import Callable
from dataclasses import replace

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.policy import COMPARE
from tokenpace.engine.history.history import History
from tokenpace.engine.history.votes import Vote
from tokenpace.engine.studies.compare.records import ComparedReply, ComparedTurn, ComparisonResult
from tokenpace.engine.studies.studies import Studies
from tokenpace.engine.studies.study import Study

NO_VOTE = "no vote"


def shown(result: ComparisonResult) -> ComparisonResult:
    """Returns what the user may see. Before the vote, that is only the shuffled texts of finished turns."""
    if not result.hidden:
        return result
    whole = len(result.turns) - (not result.ready_for_vote)
    turns = (
        _anonymous(turn, result.order)
        if number < whole
        else ComparedTurn(turn.prompt, (ComparedReply(),) * len(turn.replies), images=turn.images, files=turn.files)
        for number, turn in enumerate(result.turns)
    )
    return replace(result, turns=tuple(turns), order=tuple(sorted(result.order)))


def outcome(result: ComparisonResult) -> str:
    if result.vote is None:
        return "blind, and waits for your vote" if result.ready_for_vote else "blind"
    if result.vote.winner is None:
        return {"tie": "you voted for a tie", "all bad": "you found all bad"}[result.vote.verdict]
    return f"you chose {short_name(result.turns[-1].runs[result.order[result.vote.winner]].target)}"


def vote(
    studies: Studies,
    history: History,
    add_vote: Callable[[Vote], None],
    study_id: str,
    choice: int | str,
    owner: str | None = None,
) -> Study[ComparisonResult]:
    """Ends a round and shows the names. `choice` is a place in the shown order, "tie", "all bad" or "no vote"."""
    revealed = []

    def reveal(result: object) -> ComparisonResult:
        if not isinstance(result, ComparisonResult) or not result.hidden:
            raise InputError("There is nothing to vote on: the names are shown already.")
        cast = None if choice == NO_VOTE else _vote_on(result, choice)
        revealed.append(replace(result, hidden=False, ready_for_vote=False, vote=cast))
        return revealed[0]

    study = studies.amend(study_id, reveal)
    if revealed[0].vote and revealed[0].vote_counts:
        add_vote(revealed[0].vote)
    release_runs(revealed[0], history, owner)
    return study


def release_runs(result: ComparisonResult, history: History, owner: str | None) -> None:
    for turn in result.turns:
        for run in turn.runs.values():
            history.add(run.model_copy(update={"kind": COMPARE.kind, "owner": owner}))


def _anonymous(turn: ComparedTurn, order: tuple[int, ...]) -> ComparedTurn:
    shuffled = (turn.replies[column] for column in order)
    replies = tuple(ComparedReply(text=r.text, reasoning=r.reasoning, answered=r.answered) for r in shuffled)
    warnings = sorted({warning for run in turn.runs.values() for warning in run.warnings})
    return ComparedTurn(
        turn.prompt, replies, turn.raw, withheld_warnings=tuple(warnings), images=turn.images, files=turn.files
    )


def _vote_on(result: ComparisonResult, choice: int | str) -> Vote:
    if not result.ready_for_vote:
        raise InputError("Not every reply is finished. Resume the round, or show the names without voting.")
    if choice not in (*range(len(result.order)), "tie", "all bad"):
        raise InputError("Vote for one of the replies, for a tie, or that all are bad.")
    turn = result.turns[-1]
    sides = [(turn.runs[column], turn.replies[column].variant) for column in result.order]
    return Vote(
        contenders=[f"{run.target} ({variant})" if variant else run.target for run, variant in sides],
        run_ids=[run.id for run, _ in sides],
        **({"verdict": "win", "winner": choice} if isinstance(choice, int) else {"verdict": choice}),
    )
