"""Decides how many tokens to guess.

A guess is kept only if it is the very token that the sampler then draws, so guessing changes no reply's
distribution, and the random generator advances as it would without.
"""

import threading
from collections.abc import Iterator

from tokenpace.engine.core.run import Speculation
from tokenpace.engine.decoding.speculation.draft import Draft
from tokenpace.engine.decoding.speculation.lookup import Lookup

MAX_GUESSES = 11
_MARGIN = 1.02  # a guess must promise a gain, as the chances are rough


class Guesser:
    def __init__(self, tokens: list[int], draft: Draft | None) -> None:
        self._lookup = Lookup(tokens)
        self._draft = draft
        self._drafted = False
        self._guessed = self._accepted = 0

    def guess(self, room: int, cost: float, cancelled: threading.Event) -> list[int]:
        """Up to `room` tokens, each of which adds `cost` to the step."""
        room, draft = min(room, MAX_GUESSES), self._draft
        guesses = _worth_checking(self._lookup.guesses(), room, cost)
        self._drafted = False
        if draft and room and len(guesses) < 2 and draft.is_due(pays=draft.hit_rate > cost + draft.cost):
            guesses, self._drafted = _worth_drafting(draft, room, cost, cancelled), True
        return guesses

    def settle(self, guessed: int, accepted: int) -> None:
        self._guessed += guessed
        self._accepted += accepted
        if self._draft and self._drafted:
            for place in range(min(accepted + 1, guessed)):
                self._draft.score(place < accepted)

    def close(self, failed: bool) -> None:
        if self._draft:
            self._draft.close(failed)

    def summary(self) -> Speculation:
        source = f"lookup and {self._draft.name}" if self._draft else "lookup"
        return Speculation(source=source, guessed=self._guessed, accepted=self._accepted)


def _worth_checking(candidates: Iterator[tuple[int, float]], room: int, cost: float) -> list[int]:
    """As many as give the most tokens for the step's time."""
    guesses: list[int] = []
    chance, expected, best_rate, best = 1.0, 1.0, _MARGIN, 0
    for token, if_reached in candidates:
        chance *= if_reached
        if len(guesses) == room or chance <= cost:
            break
        guesses.append(token)
        expected += chance
        if (rate := expected / (1 + cost * len(guesses))) > best_rate:
            best_rate, best = rate, len(guesses)
    return guesses[:best]


def _worth_drafting(draft: Draft, room: int, cost: float, cancelled: threading.Event) -> list[int]:
    """Goes on while one more guess, which takes time to make, should still raise the rate."""
    guesses: list[int] = []
    chance, expected, each = 1.0, 1.0, cost + draft.cost
    for token, if_reached in draft.guesses(cancelled):
        guesses.append(token)
        chance *= if_reached
        expected += chance
        if len(guesses) == room or chance * draft.hit_rate / each <= expected / (1 + each * len(guesses)):
            break
    return guesses
