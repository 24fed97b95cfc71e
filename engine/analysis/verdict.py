"""A study's answer, the requirements that a candidate can miss, and the one rule by which studies pick a winner."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from tokenpace.engine.core.units import format_size

Outcome = Literal["use", "undecided", "reject", "measured", "incomplete"]
"""Only `use` is a recommendation. `measured` only reports figures, such as speed, that cannot justify one."""

SUCCESS, INCOMPLETE, REQUIREMENT_MISSED = 0, 1, 3
"""The exit statuses of a result. Wrong input has no result, and exits with 2."""

Candidate = TypeVar("Candidate")
_UNKNOWN_FACTOR = 10.0
"""A figure that could not be measured counts as this many times over its limit."""


@dataclass(frozen=True)
class Verdict:
    """What a study concludes. The headline alone must be safe to act on, and the evidence must not contradict it."""

    outcome: Outcome
    headline: str
    evidence: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.headline, *self.evidence, *self.next_steps])

    @property
    def exit_status(self) -> int:
        return {"incomplete": INCOMPLETE, "reject": REQUIREMENT_MISSED}.get(self.outcome, SUCCESS)

    def with_evidence(self, *sentences: str) -> "Verdict":
        return replace(self, evidence=(*self.evidence, *sentences))

    def or_stored(self, text: str) -> "Verdict":
        """Returns this verdict. If it is empty, as in a result stored without one, `text` becomes a neutral verdict."""
        return self if self.headline else Verdict("measured", text)


NO_VERDICT = Verdict("measured", "")


def pick_winner(
    ranked: Sequence[Candidate],
    beats: Callable[[Candidate, Candidate], bool],
    as_good: Callable[[Candidate, Candidate], bool],
    cost: Callable[[Candidate], Any],
) -> tuple[Candidate, list[Candidate]]:
    """Returns the cheapest candidate that is as good as the best, and all the candidates that none clearly beats.

    `ranked` has the best first, by what matters most: accuracy in an evaluation, and speed for the advisor.
    """
    best = ranked[0]
    contenders = [each for each in ranked if each is best or not any(beats(other, each) for other in ranked)]
    return min((each for each in contenders if each is best or as_good(each, best)), key=cost), contenders


@dataclass(frozen=True)
class Miss:
    """A requirement that is not met."""

    name: str
    text: str
    """A clause for a sentence, such as "memory 1.06 GB is over the limit of 1.00 GB"."""
    factor: float
    """How many times too large or too small the figure is."""
    advice: str = ""


def at_most(
    name: str, label: str, value: float | None, limit: float | None, show: Callable[[float], str], advice: str = ""
) -> list[Miss]:
    """Returns one Miss if a figure is over its limit or unknown, and none if it is within the limit or has no limit."""
    if limit is None or (value is not None and value <= limit):
        return []
    if value is None:
        return [Miss(name, f"{label} could not be measured against the limit of {show(limit)}", _UNKNOWN_FACTOR)]
    text = f"{label} {show(value)} is over the limit of {show(limit)}"
    return [Miss(name, text, value / limit if limit else _UNKNOWN_FACTOR, advice and advice.format(show(value)))]


def within_memory(value: int | None, limit: float | None) -> list[Miss]:
    return at_most("memory", "memory", value, limit, format_size, "Allow {} of memory, or try a lower precision.")


def at_least_accurate(accuracy: float, least: float | None) -> list[Miss]:
    if not least or accuracy >= least:
        return []
    text = f"accuracy {accuracy:.1%} is under the minimum of {least:.1%}"
    return [Miss("accuracy", text, least / max(accuracy, 0.01))]


def shortfall(misses: Iterable[Miss]) -> float:
    """Returns the total size of these misses on a log scale, so twice a maximum counts the same as half a minimum."""
    return sum(math.log(max(miss.factor, 1)) for miss in misses)
