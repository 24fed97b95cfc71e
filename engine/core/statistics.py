"""Summaries and confidence intervals of repeated measurements."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

Interval = tuple[float, float]
CONFIDENCE = 0.95
UNSTEADY_VARIATION = 0.2
MIN_REPEATS = 3
"""With two repeats a 95% interval is 25 standard errors wide, which says nothing."""


@dataclass(frozen=True)
class Summary:
    count: int
    median: float | None = None
    mean: float | None = None
    p90: float | None = None
    ci95: Interval | None = None
    """The mean's 95% interval by Student's t, or `None` with fewer than two values."""
    variation: float | None = None
    """The sample standard deviation as a share of the mean."""
    p95: float | None = None

    @property
    def unsteady(self) -> bool:
        return self.variation is not None and self.variation > UNSTEADY_VARIATION


@dataclass(frozen=True)
class Ratio:
    """The ratio of two geometric means."""

    value: float
    interval: Interval | None
    """The ratio's confidence interval, or `None` if there are too few values."""

    @property
    def supported(self) -> bool:
        """Whether the interval excludes 1 by more than a rounding error."""
        return self.interval is not None and (self.interval[0] > 1 + 1e-9 or self.interval[1] < 1 - 1e-9)


def percentile(values: Iterable[float | None], rank: float) -> float | None:
    """Returns the interpolated percentile of the values that are not `None`."""
    known = [value for value in values if value is not None]
    return float(np.percentile(known, rank)) if known else None


def summarize(values: Iterable[float | None], requests: Sequence[float | None] | None = None) -> Summary:
    """Summarises the values that are not `None`. Percentiles come from the per-request `requests`, if given."""
    known = [value for value in values if value is not None]
    if not known:
        return Summary(0)
    median, p90, p95 = (percentile(requests or known, rank) for rank in (50, 90, 95))
    mean = fmean(known)
    if len(known) == 1:
        return Summary(1, median, mean, p90, p95=p95)
    deviation = float(np.std(known, ddof=1))
    margin = _t(len(known) - 1, CONFIDENCE) * deviation / math.sqrt(len(known))
    variation = deviation / mean if mean else None
    return Summary(len(known), median, mean, p90, (mean - margin, mean + margin), variation, p95)


def ratio(a: Sequence[float], b: Sequence[float], *, paired: bool = False, confidence: float = CONFIDENCE) -> Ratio:
    """Estimates a / b for positive values, by a paired t interval on their logarithms or by Welch's."""
    samples = [np.log(a) - np.log(b)] if paired else [np.log(a), -np.log(b)]
    centre = float(sum(sample.mean() for sample in samples))
    if min(map(len, samples)) < 2:
        return Ratio(math.exp(centre), None)
    variances = [float(sample.var(ddof=1)) / len(sample) for sample in samples]
    spread = sum(variance**2 / (len(sample) - 1) for variance, sample in zip(variances, samples, strict=True))
    margin = _t(sum(variances) ** 2 / spread, confidence) * math.sqrt(sum(variances)) if spread else 0.0
    margin = min(margin, 100.0)  # so that exp() cannot overflow
    return Ratio(math.exp(centre), (math.exp(centre - margin), math.exp(centre + margin)))


def _t(degrees_of_freedom: float, confidence: float) -> float:
    from scipy.special import stdtrit  # scipy.stats takes a second to import

    return float(stdtrit(degrees_of_freedom, (1 + confidence) / 2))
