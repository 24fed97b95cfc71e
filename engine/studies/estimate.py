"""How long a study will still take."""

import time
from collections.abc import Callable
from dataclasses import replace

from tokenpace.engine.core.events import Progress
from tokenpace.engine.core.units import format_duration

_PREPARATION = ("resolve", "download", "convert", "wait", "load")  # their pace says nothing of what follows
MIN_WATCHED_S = 2.0


class Estimate:
    """From the pace at which a stage's fraction has grown."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.words = ""
        """Such as " · about 2 min left"; empty until it is known."""
        self._clock = clock
        self._since = (0.0, 0.0)
        self._stage, self._fraction = "", 0.0

    def added_to(self, progress: Progress) -> Progress:
        """Work that says how long it has left knows better, and its words are kept."""
        if progress.message.endswith(" left"):
            self.words = " · " + progress.message.rpartition(" · ")[2]
            return progress
        if (fraction := progress.fraction) is None or progress.stage in _PREPARATION:
            return progress
        now = self._clock()
        if progress.stage != self._stage or fraction < self._fraction:
            self._since = now, fraction
        self._stage, self._fraction = progress.stage, fraction
        seconds, gained = now - self._since[0], fraction - self._since[1]
        known = seconds >= MIN_WATCHED_S and gained > 0 and fraction < 1
        self.words = f" · about {format_duration(seconds * (1 - fraction) / gained)} left" if known else ""
        return replace(progress, message=progress.message + self.words)
