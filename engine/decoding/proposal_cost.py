"""Learns from the steps as they run what checking a proposed token costs on this machine."""

_LEARNING_RATE = 0.1
# The cost drifts back to the expected one. Otherwise noise could stop all speculation, and never be corrected.
_FORGETTING_RATE = 0.002


class ProposalCost:
    """What each proposed token adds to a step, as a share of a step without any."""

    def __init__(self, expected: float) -> None:
        self.expected = expected
        """The backend's own figure. A seeded reply goes by this one, so that it takes the same steps every time."""
        self.share = expected
        self._plain_s: float | None = None

    def observe(self, proposals: int, seconds: float) -> None:
        if not proposals:
            # One slow step, such as a cold one, must not make proposals look free for long.
            self._plain_s = seconds if self._plain_s is None else min(seconds, 1.05 * self._plain_s)
            self.share += _FORGETTING_RATE * (self.expected - self.share)
        elif self._plain_s:
            measured = min(max((seconds / self._plain_s - 1) / proposals, 0.02), 1.5)
            self.share += _LEARNING_RATE * (measured - self.share)
