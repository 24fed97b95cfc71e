"""The task that a contender is given, and the timing that it answers with."""

import time
from dataclasses import dataclass, field
from typing import Any


class Unavailable(Exception):
    """A contender cannot run here. The message says why, and the way out."""


@dataclass(frozen=True)
class Task:
    """A greedy reply to write. Peers are given `prompt_ids`; Tokenpace must arrive at the same from `messages`."""

    messages: list[dict[str, str]]
    prompt_ids: list[int]
    tokens: int
    ignore_eos: bool = True
    schema: dict[str, Any] | None = None
    reuses_prompt: bool = False
    """The prompt may come from the contender's cache, because only the decoding after it is timed."""


@dataclass(frozen=True)
class Timing:
    """The times of one turn, each of which is None where the turn does not measure it."""

    first_s: float | None
    tokens_per_s: float | None
    token_ids: list[int] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    total_s: float | None = None


class Arrivals:
    """Times tokens as they reach the caller, from the moment it is made."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self._times: list[float] = []
        self._began = time.perf_counter()

    def add(self, ids: list[int]) -> None:
        self._times += [time.perf_counter() - self._began] * len(ids)
        self.ids += ids

    def timing(self, **facts: Any) -> Timing:
        """Returns the times. Tokens that came with the first belong to the prefill, and do not count in the rate."""
        first, last = self._times[0], self._times[-1]
        later = sum(arrival > first for arrival in self._times)
        return Timing(first, later / (last - first) if later else None, self.ids, facts, last)
