"""A study's answer, and the one rule by which studies pick a winner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Outcome = Literal["use", "undecided", "reject", "measured", "incomplete"]
"""Only `use` is a recommendation. `measured` reports figures that say nothing of a task, such as speed alone."""

SUCCESS, INCOMPLETE, REQUIREMENT_MISSED = 0, 1, 3
"""The exit statuses of a result. Wrong input has no result, and exits with 2."""

Candidate = TypeVar("Candidate")


@dataclass(frozen=True)
class Verdict:
    """What a study concludes. The headline alone is safe to act on, and nothing after it takes it back."""

    outcome: Outcome
    headline: str
    evidence: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.headline, *self.evidence, *self.next_steps])

    def or_stored(self, text: str) -> "Verdict":
        """Returns this verdict or, for a result that was stored with only a text, that text as a neutral one."""
        return self if self.headline else Verdict("measured", text)


NO_VERDICT = Verdict("measured", "")


def pick_winner(
    ranked: Sequence[Candidate],
    beats: Callable[[Candidate, Candidate], bool],
    as_good: Callable[[Candidate, Candidate], bool],
    cost: Callable[[Candidate], Any],
) -> tuple[Candidate, list[Candidate]]:
    """Returns the cheapest candidate that is as good as the first, and all that no other clearly beats.

    `ranked` has the best first, by what matters most: accuracy in an evaluation, and speed for the advisor.
    """
    best = ranked[0]
    contenders = [each for each in ranked if each is best or not any(beats(other, each) for other in ranked)]
    return min((each for each in contenders if each is best or as_good(each, best)), key=cost), contenders
