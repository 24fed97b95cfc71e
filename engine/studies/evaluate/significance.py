"""What right and wrong answers to the same cases can show, and what they cannot."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.studies.evaluate.results import PairedTest

Outcomes = NDArray[np.int8]
"""For each case, 1 if it passed, 0 if it failed, and UNCHECKED otherwise."""
UNCHECKED = -1
ALPHA = 0.05
POWER = 0.8
NEGLIGIBLE = 0.05
"""A difference in accuracy that is shown to be smaller than this settles nothing either way."""
_Z = 1.959964


def wilson(passed: int, total: int) -> Interval:
    centre, scale = passed + _Z**2 / 2, total + _Z**2
    margin = _Z * math.sqrt(passed * (total - passed) / total + _Z**2 / 4)
    return (centre - margin) / scale if passed else 0.0, (centre + margin) / scale if passed < total else 1.0


def discordant(first: Outcomes, second: Outcomes) -> tuple[int, int, int]:
    """The cases that both have, those that only the first passed, and those that only the second did."""
    both = (first != UNCHECKED) & (second != UNCHECKED)
    return int(both.sum()), int((first > second)[both].sum()), int((first < second)[both].sum())


def paired_tests(pairs: Sequence[tuple[Outcomes, Outcomes]]) -> list[PairedTest]:
    """A family of tests: the chance that any of them calls equals different is ALPHA at most."""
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
    """Bonett and Price's interval, which stays honest when few cases differ."""
    up, down = (gained + 1) / (cases + 2), (lost + 1) / (cases + 2)
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (cases + 2))
    return max(up - down - margin, -1.0), min(up - down + margin, 1.0)


def more_cases(test: PairedTest, tests: int) -> int:
    """If further cases go as these did: enough to find the difference, or to show that it is negligible."""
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
    step = 10 ** max(len(str(more)) - 2, 0)  # it is an estimate
    return math.ceil(more / step) * step
