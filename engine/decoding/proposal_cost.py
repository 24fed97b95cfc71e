"""What a proposal costs on this machine, learnt from the steps as they run."""

_LEARNING_RATE = 0.1
_FORGETTING_RATE = 0.002  # else a cost that noise has inflated would stop all speculation, and never be corrected


class ProposalCost:
    def __init__(self, expected: float) -> None:
        self.expected = self.share = expected
        """What each proposal adds to a step, as a share of a step without any."""
        self._plain_s: float | None = None

    def observe(self, proposals: int, seconds: float) -> None:
        if not proposals:
            # One slow step, such as a cold one, must not make proposals look free for long.
            self._plain_s = seconds if self._plain_s is None else min(seconds, 1.05 * self._plain_s)
            self.share += _FORGETTING_RATE * (self.expected - self.share)
        elif self._plain_s:
            measured = min(max((seconds / self._plain_s - 1) / proposals, 0.02), 1.5)
            self.share += _LEARNING_RATE * (measured - self.share)
