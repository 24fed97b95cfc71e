"""Speculative decoding: tokens are proposed ahead, so that one step can check several.

They are forced by a JSON schema, copied from other text, or written by a draft model. A proposal is accepted only if
the sampler then draws that same token. So speculation changes no reply's distribution, and the random generator
advances as it would without speculation.
"""

import itertools
import threading
from collections.abc import Iterator

import numpy as np

from tokenpace.engine.core.run import Speculation
from tokenpace.engine.decoding.lookup import Lookup
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.steering import Constraint

MAX_PROPOSALS = 31
_LEARNING_RATE = 0.1
_LONGEST_REST = 64  # steps
_SMALL_MODEL_OVERHEAD = 1.5  # a small model reads its weights less efficiently than a large one
_MARGIN = 1.02  # Speculation must promise at least this speed-up, since the estimated chances are rough.


class DraftModel:
    """Proposes tokens with a smaller model of the same tokenizer. `tokens` is the prompt, and grows with the reply."""

    def __init__(self, model: LoadedModel, of: LoadedModel, tokens: list[int], reuse_key: str | None) -> None:
        self.name = str(model.target)
        self.cost = _SMALL_MODEL_OVERHEAD * model.disk_bytes / of.disk_bytes
        """The time that drafting one token takes, as a share of the larger model's step."""
        self.hit_rate = 0.6
        self._model = model
        self._tokens = tokens
        self._reuse_key = reuse_key
        self._slot = model.prefix_cache.open(tokens, reuse_key)
        self._agreed = len(tokens)
        self._width = min(model.backend.vocab_size or 2**31, of.backend.vocab_size or 2**31)
        self._rest, self._next_rest = 0, 2

    def proposals(self, cancelled: threading.Event) -> Iterator[tuple[int, float]]:
        """Yields draft tokens, each with its chance of acceptance if all before it are accepted. Each costs a step."""
        slot, tokens = self._slot, self._tokens
        while self._agreed < min(len(slot.tokens), len(tokens) - 1):
            if slot.tokens[self._agreed] != tokens[self._agreed]:
                break
            self._agreed += 1
        slot.rewind(self._agreed)
        slot.tokens += tokens[self._agreed :]
        while len(slot.tokens) < (self._model.context_length or 2**31) and max(slot.tokens[slot.read :]) < self._width:
            logits = slot.next_logits(cancelled)[: self._width]
            token = int(logits.argmax())
            if not np.isfinite(logits[token]):
                return
            confidence = 1 / float(np.exp(logits - logits[token]).sum())
            slot.append(token)
            yield token, (confidence + self.hit_rate) / 2

    def is_due(self, pays: bool) -> bool:
        """Says whether to draft in this step. While drafting does not pay, it is retried with exponential backoff."""
        if pays:
            self._rest, self._next_rest = 0, 2
        elif self._rest:
            self._rest -= 1
            return False
        else:
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
        return True

    def score(self, right: bool) -> None:
        self.hit_rate += _LEARNING_RATE * (right - self.hit_rate)

    def close(self, failed: bool) -> None:
        self._model.prefix_cache.close(self._slot, None if failed else self._reuse_key)


class Proposer:
    """Chooses the proposals for one reply. Without a lookup and a draft, it proposes only what a schema dictates."""

    def __init__(self, lookup: Lookup | None, draft: DraftModel | None) -> None:
        self._lookup, self._draft = lookup, draft
        self.guesses = lookup is not None
        self._drafted = self._followed_schema = False
        self._proposed = self._accepted = 0

    def propose(self, room: int, cost: float, schema: Constraint | None, cancelled: threading.Event) -> list[int]:
        """Returns up to `room` tokens, each of which adds `cost` to the step. It may advance the schema."""
        room, draft = min(room, MAX_PROPOSALS), self._draft
        proposals = _worth_checking(self._candidates(schema, self._lookup), room, cost)
        self._drafted = False
        if draft and room and len(proposals) < 2 and draft.is_due(pays=draft.hit_rate > cost + draft.cost):
            proposals, self._drafted = _worth_drafting(draft, room, cost, cancelled), True
        return proposals

    def dictated(self, room: int, schema: Constraint | None) -> list[int]:
        """Returns only the tokens that the schema forces. They are rarely rejected, so they pay even in a batch."""
        self._drafted = False
        return [token for token, _ in itertools.islice(self._candidates(schema, None), min(room, MAX_PROPOSALS))]

    def settle(self, proposed: int, accepted: int) -> None:
        """Records how many of a step's proposals were accepted, and updates the draft's hit rate."""
        self._proposed += proposed
        self._accepted += accepted
        if self._draft and self._drafted:
            for place in range(min(accepted + 1, proposed)):
                self._draft.score(place < accepted)

    def close(self, failed: bool) -> None:
        if self._draft:
            self._draft.close(failed)

    def summary(self) -> Speculation | None:
        sources = [self._followed_schema and "schema", self._lookup and "lookup", self._draft and self._draft.name]
        source = " and ".join(name for name in sources if name)
        return Speculation(source=source, guessed=self._proposed, accepted=self._accepted) if source else None

    def _candidates(self, schema: Constraint | None, lookup: Lookup | None) -> Iterator[tuple[int, float]]:
        """Yields tokens from the schema or the lookup, each with its chance of acceptance if all before it are."""
        self._followed_schema |= schema is not None
        proposed: list[int] = []
        while candidate := (schema and schema.dictated_token()) or (lookup and lookup.next_after(proposed)):
            token = candidate[0]
            # The reply ends with the token that completes its JSON, so the model never needs to read that one.
            if schema and (not schema.try_advance(token) or schema.complete):
                return
            proposed.append(token)
            yield candidate


def _worth_checking(candidates: Iterator[tuple[int, float]], room: int, cost: float) -> list[int]:
    """Returns the prefix of the candidates that gives the most expected tokens per unit of time."""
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
    """Drafts tokens for as long as the next one's chance of being accepted is worth the time to draft it."""
    proposals: list[int] = []
    chance, expected, each = 1.0, 1.0, cost + draft.cost
    for token, if_reached in draft.proposals(cancelled):
        proposals.append(token)
        chance *= if_reached
        expected += chance
        if len(proposals) == room or chance * draft.hit_rate / each <= expected / (1 + each * len(proposals)):
            break
    return proposals
