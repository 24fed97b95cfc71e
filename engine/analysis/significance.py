"""Tests of whether a difference in accuracy or in speed is more than chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenpace.engine.core.statistics import CONFIDENCE, MIN_REPEATS, Interval, Ratio, ratio

Outcomes = NDArray[np.int8]
"""An array that has 1 for each case that passed, 0 for each that failed, and UNCHECKED for the rest."""
UNCHECKED = -1
ALPHA = 0.05
POWER = 0.8
NEGLIGIBLE = 0.05
"""Two accuracies count as equal if the whole 95% interval of their difference is within this much of zero."""
WIDEST_USEFUL = 4
"""The ratio of an interval's ends from which it is too wide to report, as from half as fast to twice as fast."""
_Z = 1.959964


@dataclass(frozen=True)
class PairedTest:
    """A comparison of two sets of answers to the same cases."""

    cases: int
    gained: int
    """The number of cases that only the first set got right."""
    lost: int
    p_value: float
    """The exact McNemar test's p-value, adjusted by Holm's method for all the tests that were made with it."""
    ci95: Interval
    """The 95% confidence interval of the first set's accuracy minus the second's."""
    significant: bool

    @property
    def clearly_better(self) -> bool:
        return self.significant and self.gained > self.lost

    @property
    def negligible(self) -> bool:
        return max(map(abs, self.ci95)) <= NEGLIGIBLE

    def swapped(self) -> "PairedTest":
        low, high = self.ci95
        return PairedTest(self.cases, self.lost, self.gained, self.p_value, (-high, -low), self.significant)


def wilson(passed: int, total: int) -> Interval:
    centre, scale = passed + _Z**2 / 2, total + _Z**2
    margin = _Z * math.sqrt(passed * (total - passed) / total + _Z**2 / 4)
    return (centre - margin) / scale if passed else 0.0, (centre + margin) / scale if passed < total else 1.0


def discordant(first: Outcomes, second: Outcomes) -> tuple[int, int, int]:
    """Returns how many cases both scored, how many only the first passed, and how many only the second passed."""
    both = (first != UNCHECKED) & (second != UNCHECKED)
    return int(both.sum()), int((first > second)[both].sum()), int((first < second)[both].sum())


def paired_tests(pairs: Sequence[tuple[Outcomes, Outcomes]]) -> list[PairedTest]:
    """Runs McNemar's test on each pair. Holm's correction keeps the family-wise error rate within ALPHA."""
    from scipy.special import bdtr  # scipy.stats takes a second to import

    counts = [discordant(*pair) for pair in pairs]
    exact = [min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5))) for _, gained, lost in counts]
    adjusted, highest = {}, 0.0
    for rank, index in enumerate(np.argsort(exact).tolist()):
        adjusted[index] = highest = max(highest, min(1.0, exact[index] * (len(exact) - rank)))
    return [
        PairedTest(*count, adjusted[index], _difference(*count), adjusted[index] <= ALPHA)
        for index, count in enumerate(counts)
    ]


def _difference(cases: float, gained: float, lost: float) -> Interval:
    """Returns Bonett and Price's 95% interval for a difference in accuracy, which holds even if few cases differ."""
    up, down = (gained + 1) / (cases + 2), (lost + 1) / (cases + 2)
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (cases + 2))
    return max(up - down - margin, -1.0), min(up - down + margin, 1.0)


def more_cases(test: PairedTest, tests: int) -> int:
    """Estimates how many more cases like these would find the difference, or show that it is negligible."""
    from scipy.special import ndtri

    differing, gap = (test.gained + test.lost) / test.cases, abs(test.gained - test.lost) / test.cases
    needed = math.inf
    if gap:  # Connor's sample size for McNemar's test, with a continuity correction
        spread = ndtri(1 - ALPHA / 2 / tests) * math.sqrt(differing) + ndtri(POWER) * math.sqrt(differing - gap**2)
        needed = max((spread / gap) ** 2 + 1 / gap, math.log2(2 * tests / ALPHA) / gap)
    if gap < NEGLIGIBLE:
        size = float(test.cases)
        while max(map(abs, _difference(size, *(n * size / test.cases for n in (test.gained, test.lost))))) > NEGLIGIBLE:
            size *= 1.02
            if size > needed:
                break
        needed = min(needed, size)
    more = max(math.ceil(needed) - test.cases, 1)
    step = 10 ** max(len(str(more)) - 2, 0)  # an estimate deserves only two significant digits
    return math.ceil(more / step) * step


def slowdown(
    figure: str, own: Sequence[float | None], other: Sequence[float | None], paired: bool = False, comparisons: int = 1
) -> Ratio:
    """Returns how many times slower `own` is than `other`, with no interval if the repeats are too few or noisy.

    The interval widens with `comparisons` (Bonferroni's correction), since picking the best of several tests each pair.
    """
    above, below = (other, own) if figure.endswith("_tps") else (own, other)
    both = [(x, y) for x, y in zip(above, below, strict=False) if x and y]
    paired = paired and bool(both)
    xs, ys = zip(*both, strict=True) if paired else (tuple(filter(None, above)), tuple(filter(None, below)))
    found = ratio(xs, ys, paired=paired, confidence=1 - (1 - CONFIDENCE) / comparisons)
    if found.interval is None or min(len(xs), len(ys)) < MIN_REPEATS:
        return Ratio(found.value, None)
    low, high = found.interval
    return found if found.supported or high / low < WIDEST_USEFUL else Ratio(found.value, None)
