"""What a contender is asked to do, and what it answers."""

import time
from dataclasses import dataclass, field
from typing import Any


class Unavailable(Exception):
    """A contender cannot run here. The message says why, and the way out."""


@dataclass(frozen=True)
class Task:
    """A greedy reply. Peers are given `prompt_ids`; Tokenpace must arrive at the same from `messages`."""

    messages: list[dict[str, str]]
    prompt_ids: list[int]
    tokens: int
    ignore_eos: bool = True


@dataclass(frozen=True)
class Timing:
    first_s: float | None
    tokens_per_s: float | None
    token_ids: list[int] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)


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
        """What came with the first token belongs to the prefill, and is not counted in the rate."""
        first, last = self._times[0], self._times[-1]
        later = sum(arrival > first for arrival in self._times)
        return Timing(first, later / (last - first) if later else None, self.ids, facts)
