"""A Bradley-Terry ranking from blind votes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.history.votes import Vote

MIN_VOTES = 10
# Without a prior, a contender that has never lost would be infinitely strong.
PRIOR_DEVIATION = 3.0
POINTS_PER_LOGIT = 400 / math.log(10)
AVERAGE_RATING = 1000


@dataclass(frozen=True)
class Standing:
    """One contender's place in the ranking."""

    contender: str
    votes: int
    wins: int
    group: int
    """Contenders that are linked by a chain of votes share a group. Ratings are comparable only within a group."""
    rating: float | None
    """A lead of 400 points means odds of ten to one. It is None until two of the group have enough votes."""
    interval: Interval | None


def rank(votes: Sequence[Vote]) -> list[Standing]:
    votes = [vote for vote in votes if len(set(vote.contenders)) > 1]
    seen = Counter(name for vote in votes for name in set(vote.contenders))
    wins = Counter(vote.contenders[vote.winner] for vote in votes if vote.winner is not None)
    standings = []
    for group, names in enumerate(_connected(votes), 1):
        strengths, information = _fit(names, [vote for vote in votes if vote.contenders[0] in names])
        rated = [place for place, name in enumerate(names) if seen[name] >= MIN_VOTES]
        estimates = _ratings(strengths, information, rated) if len(rated) > 1 else {}
        for place, name in enumerate(names):
            standings.append(Standing(name, seen[name], wins[name], group, *estimates.get(place, (None, None))))
    return sorted(standings, key=lambda s: (s.group, s.rating is None, -(s.rating or 0), s.contender))


def _connected(votes: Sequence[Vote]) -> list[list[str]]:
    groups: list[set[str]] = []
    for vote in votes:
        met = set(vote.contenders)
        groups = [g for g in groups if not g & met] + [met.union(*(g for g in groups if g & met))]
    return sorted((sorted(group) for group in groups), key=lambda names: (-len(names), names))


def _duels(vote: Vote) -> Iterator[tuple[str, str, float, float]]:
    """Splits a vote into pairs: two contenders, the first one's score, and a weight that makes the vote count once."""
    places = range(len(vote.contenders))
    if vote.winner is None:
        pairs, outcome = list(itertools.combinations(places, 2)), 0.5
    else:
        pairs, outcome = [(vote.winner, other) for other in places if other != vote.winner], 1.0
    return ((vote.contenders[a], vote.contenders[b], outcome, 1 / len(pairs)) for a, b in pairs)


def _fit(names: list[str], votes: Sequence[Vote]) -> tuple[np.ndarray, np.ndarray]:
    """Fits the strengths in logits by Newton's method, and returns them with the Fisher information."""
    firsts, seconds, *numbers = zip(*(duel for vote in votes for duel in _duels(vote)), strict=True)
    outcomes, weights = np.array(numbers)
    design = (np.array(firsts)[:, None] == names) * 1.0 - (np.array(seconds)[:, None] == names)  # duels × contenders
    strengths, prior = np.zeros(len(names)), np.eye(len(names)) / PRIOR_DEVIATION**2
    for _ in range(100):
        expected = 1 / (1 + np.exp(-design @ strengths))
        information = design.T @ (design * (weights * expected * (1 - expected))[:, None]) + prior
        step = np.linalg.solve(information, design.T @ (weights * (outcomes - expected)) - prior @ strengths)
        strengths += step.clip(-1, 1)
        if np.abs(step).max() < 1e-9:
            break
    return strengths, information


def _ratings(strengths: np.ndarray, information: np.ndarray, rated: list[int]) -> dict[int, tuple[float, Interval]]:
    """Returns each rating with the interval of its distance from the mean, since votes fix only differences.

    That mean is weighted by how much is known of each contender. In a plain mean, the doubt about one newcomer would
    widen everyone's interval.
    """
    known = np.diag(information)[rated]
    to_field = np.eye(len(rated)) - known / known.sum()
    covariance = np.linalg.inv(information)[np.ix_(rated, rated)]
    margins = 1.96 * POINTS_PER_LOGIT * np.sqrt(np.diag(to_field @ covariance @ to_field.T))
    ratings = AVERAGE_RATING + POINTS_PER_LOGIT * (strengths[rated] - strengths[rated].mean())
    return {
        place: (rating, (rating - margin, rating + margin))
        for place, rating, margin in zip(rated, ratings.tolist(), margins.tolist(), strict=True)
    }
