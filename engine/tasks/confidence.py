"""Turns an answer's raw score into a calibrated probability, and shows what abstaining below a threshold gains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenpace.engine.core.validation import Validated

_MIN_SLOPE = 0.01  # above zero, so that calibration never changes which answer is the surer one


class Calibration(Validated):
    """Platt scaling: the chance that an answer is right is sigmoid(slope × score + intercept)."""

    slope: float = 1.0
    intercept: float = 0.0

    def confidence(self, score: float) -> float:
        return math.exp(-np.logaddexp(0, -(self.slope * score + self.intercept)))


def log_odds(probability: float) -> float:
    probability = min(max(probability, 1e-30), 1 - 1e-12)
    return math.log(probability / (1 - probability))


def calibrate(scores: Sequence[float], passed: Sequence[bool]) -> Calibration:
    """Fits the calibration to held-out answers. Platt's smoothed targets keep a small sample from giving certainty."""
    from scipy.optimize import minimize

    x, right = np.asarray(scores, float), np.asarray(passed, bool)
    targets = np.where(right, (right.sum() + 1) / (right.sum() + 2), 1 / ((~right).sum() + 2))

    def cross_entropy(line: np.ndarray) -> float:
        odds = line[0] * x + line[1]
        return float(np.mean(np.logaddexp(0, odds) - targets * odds))

    slope, intercept = minimize(cross_entropy, [_MIN_SLOPE, 0.0], bounds=[(_MIN_SLOPE, None), (None, None)]).x.tolist()
    return Calibration(slope=slope, intercept=intercept)


@dataclass(frozen=True)
class Coverage:
    """What a task gets right if it answers only at this confidence or above."""

    threshold: float
    answered: float
    """The share of all cases that the task answers at this threshold."""
    accuracy: float


def coverage_curve(confidences: Sequence[float], passed: Sequence[bool]) -> list[Coverage]:
    """Returns a point for each distinct confidence, from the surest answers to all of them."""
    order = np.argsort(confidences)[::-1]
    ranked, right = np.asarray(confidences)[order], np.cumsum(np.asarray(passed)[order])
    ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    return [Coverage(float(ranked[end]), (end + 1) / len(order), int(right[end]) / (end + 1)) for end in ends.tolist()]
