"""Decides how many tokens to propose.

A proposal is kept only if it is the very token that the sampler then draws, so speculation changes no reply's
distribution, and the random generator advances as it would without.
"""

import threading
from collections.abc import Iterator

from tokenpace.engine.core.run import Speculation
from tokenpace.engine.decoding.speculation.draft import DraftModel
from tokenpace.engine.decoding.speculation.lookup import PromptLookup

MAX_PROPOSALS = 31
_MARGIN = 1.02  # a proposal must promise a gain, as the chances are rough


class Proposer:
    def __init__(self, tokens: list[int], draft: DraftModel | None) -> None:
        self._lookup = PromptLookup(tokens)
        self._draft = draft
        self._drafted = False
        self._proposed = self._accepted = 0

    def propose(self, room: int, cost: float, cancelled: threading.Event) -> list[int]:
        """Up to `room` tokens, each of which adds `cost` to the step."""
        room, draft = min(room, MAX_PROPOSALS), self._draft
        proposals = _worth_checking(self._lookup.proposals(), room, cost)
        self._drafted = False
        if draft and room and len(proposals) < 2 and draft.is_due(pays=draft.hit_rate > cost + draft.cost):
            proposals, self._drafted = _worth_drafting(draft, room, cost, cancelled), True
        return proposals

    def settle(self, proposed: int, accepted: int) -> None:
        self._proposed += proposed
        self._accepted += accepted
        if self._draft and self._drafted:
            for place in range(min(accepted + 1, proposed)):
                self._draft.score(place < accepted)

    def close(self, failed: bool) -> None:
        if self._draft:
            self._draft.close(failed)

    def summary(self) -> Speculation:
        source = f"lookup and {self._draft.name}" if self._draft else "lookup"
        return Speculation(source=source, guessed=self._proposed, accepted=self._accepted)


def _worth_checking(candidates: Iterator[tuple[int, float]], room: int, cost: float) -> list[int]:
    """As many as give the most tokens for the step's time."""
    proposals: list[int] = []
    chance, expected, best_rate, best = 1.0, 1.0, _MARGIN, 0
    for token, if_reached in candidates:
        chance *= if_reached
        if len(proposals) == room or chance <= cost:
            break
        proposals.append(token)
        expected += chance
        if (rate := expected / (1 + cost * len(proposals))) > best_rate:
            best_rate, best = rate, len(proposals)
    return proposals[:best]


def _worth_drafting(draft: DraftModel, room: int, cost: float, cancelled: threading.Event) -> list[int]:
    """Goes on while one more proposal, which takes time to make, should still raise the rate."""
    proposals: list[int] = []
    chance, expected, each = 1.0, 1.0, cost + draft.cost
    for token, if_reached in draft.proposals(cancelled):
        proposals.append(token)
        chance *= if_reached
        expected += chance
        if len(proposals) == room or chance * draft.hit_rate / each <= expected / (1 + each * len(proposals)):
            break
    return proposals
