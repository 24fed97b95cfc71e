"""Asks for blind votes on an evaluation's replies, in the terminal."""

import re
import sys
import textwrap
from typing import TYPE_CHECKING, Any

from tokenpace.engine.core.errors import InputError
from tokenpace.ui.cli.output import follow_study, say

if TYPE_CHECKING:
    from tokenpace.engine.studies.studies import Studies
    from tokenpace.engine.studies.study import Study


def voted_on(studies: "Studies", study: "Study[Any]") -> "Study[Any]":
    """Waits for an evaluation that has just begun, asks for votes, and returns it with those counted."""
    from tokenpace.engine.studies.evaluate.votes import votable

    try:
        votable(study)
    except InputError:
        studies.delete(study.id)
        raise
    if not follow_study(study).complete:
        return study
    ask_for_votes(studies, study.id)
    return studies.open(study.id)


def ask_for_votes(studies: "Studies", study_id: str) -> None:
    """Shows one case after another until all have a vote or the person stops. Each vote is saved at once."""
    from tokenpace.engine.studies.evaluate.votes import cast_vote, next_ballot

    while ballot := next_ballot(studies, study_id):
        say(f"\nCase {ballot.voted + 1:,} of {ballot.total:,}\n{_quoted(ballot.prompt)}")
        if ballot.reference:
            say(f"Expected\n{_quoted(ballot.reference)}")
        for number, reply in enumerate(ballot.replies, 1):
            say(f"Reply {number}\n{_quoted(reply or '(nothing)')}")
        if (good := _read_vote(len(ballot.replies))) is None:
            return
        cast_vote(studies, study_id, ballot.case, good)


def _read_vote(replies: int) -> list[int] | None:
    numbers = [str(number) for number in range(1, replies + 1)]
    while True:
        say("Which are good? Type their numbers, 0 for none, or q to stop: ", end="")
        line = sys.stdin.readline()
        words = re.findall(r"[^\s,]+", line.lower())
        if not line or words == ["q"]:
            return None
        if words == ["0"] or (words and set(words) <= set(numbers)):
            return [numbers.index(word) for word in words if word != "0"]


def _quoted(text: str) -> str:
    """Marks every line, so that a reply cannot pass for a heading or for another reply."""
    return textwrap.indent(text, "  | ", lambda line: True)
