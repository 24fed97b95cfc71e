"""Blind votes on an evaluation's replies. Each button carries the marks so far, so the server keeps no state."""

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.studies.evaluate.records import EvalReport
from tokenpace.engine.studies.evaluate.votes import Ballot, cast_vote, next_ballot
from tokenpace.engine.studies.studies import Studies
from tokenpace.ui.web.widgets import markup

ACTIONS = ("start-voting", "mark", "vote", "stop-voting")


def invitation(result: EvalReport) -> Markup | None:
    """Returns the button that starts the voting, if there is anything left to vote on."""
    if not (result.takes_votes and result.complete and len(result.votes) < result.case_count):
        return None
    label = "Go on voting" if result.votes else "Vote on the replies"
    why = "You see the replies without their models' names and mark the good ones. Your votes decide the verdict."
    return markup.card([markup.note(why), markup.actions(markup.button(label, "start-voting"))], "Judge for yourself")


def after(event: gr.EventData, studies: Studies, study_id: str) -> Markup | None:
    """Acts on one of the ballot's buttons, and returns the ballot to show, or `None` when the voting is over."""
    if event.action == "stop-voting":
        return None
    case, good = (_numbers(getattr(event, name, "")) for name in ("case", "good"))
    if event.action == "vote" and case:
        cast_vote(studies, study_id, case[0], good)
    if (ballot := next_ballot(studies, study_id)) is None:
        return None
    # Another tab may have voted on the marked case meanwhile, and its marks must not pass to the next one.
    return _draw(ballot, set(good) if event.action == "mark" and case == [ballot.case] else set())


def _numbers(text: object) -> list[int]:
    return [int(word) for word in str(text).split() if word.isdecimal() and len(word) < 10]


def _draw(ballot: Ballot, good: set[int]) -> Markup:
    def button(label: str, action: str, marks: set[int], pressed: bool | None = None) -> Markup:
        return markup.button(label, action, pressed, case=ballot.case, good=" ".join(map(str, sorted(marks))))

    def reply(place: int, text: str) -> h.Node:
        toggle = button(f"Reply {place + 1} is good{' ✓' * (place in good)}", "mark", good ^ {place}, place in good)
        return markup.card([markup.preformatted(text or "(nothing)"), markup.actions(toggle)])

    vote = button("Save my vote" if good else "None is good", "vote", good)
    return markup.join(
        h.div(".tp-ballot")[
            markup.heading(f"Which replies are good? Case {ballot.voted + 1:,} of {ballot.total:,}"),
            markup.preformatted(ballot.prompt),
            ballot.reference and markup.note(f"Expected: {ballot.reference}"),
            h.div(".tp-ballot-replies")[[reply(*each) for each in enumerate(ballot.replies)]],
            markup.actions(vote, markup.button("Stop and see the verdict", "stop-voting")),
        ]
    )
