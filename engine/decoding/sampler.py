"""The sampler for every backend. As in transformers, the order is penalties, temperature, top-k, top-p, min-p."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.settings import Settings

Ids = NDArray[np.int64]
Weights = NDArray[np.float64]
_LARGEST = 1e38
_BLOCK = 256


class Sampler:
    """Draws the tokens of one request, with a random generator of its own."""

    def __init__(self, settings: Settings, prompt_ids: Iterable[int]) -> None:
        self._settings = settings
        self._random = np.random.default_rng(settings.seed)
        self._seen = set(prompt_ids)
        self._seen_ids = np.fromiter(self._seen, dtype=np.int64)
        self._written: set[int] = set()
        self._offsets = dict(settings.logit_bias or {})

    def sample(self, logits: Logits) -> int:
        ids, weights = self.candidates(logits)
        place = _draw(weights, self._random.random()) if len(weights) > 1 else 0
        return place if ids is None else int(ids[place])

    def remember(self, token: int) -> None:
        settings = self._settings
        if settings.presence_penalty or settings.frequency_penalty:
            cost = settings.frequency_penalty + (0.0 if token in self._written else settings.presence_penalty)
            self._written.add(token)
            self._offsets[token] = self._offsets.get(token, 0.0) - cost
        if self._settings.repetition_penalty != 1 and token not in self._seen:
            self._seen.add(token)
            self._seen_ids = np.append(self._seen_ids, token)

    def candidates(self, logits: Logits) -> tuple[Ids | None, Logits]:
        """Returns the ids that can be drawn (None for all), with weights proportional to their probability."""
        settings = self._settings
        logits = self._adjusted(logits)
        best = logits.argmax()  # NaN, if there is one
        if not np.isfinite(logits[best]):
            raise ModelError("The model's output overflowed or is not a number. Try a higher precision.")
        if not settings.temperature:
            return np.array([best]), np.ones(1, np.float32)
        ids = _top_k(logits, settings.top_k or 0)
        weights = logits if ids is None else logits[ids]
        weights -= logits[best]
        with np.errstate(over="ignore"):
            weights *= np.float32(min(1 / settings.temperature, _LARGEST))
        np.exp(weights, out=weights)
        if 0 < (settings.top_p or 0) < 1 or settings.min_p:
            kept = _likeliest(weights, settings.top_p or 1.0, settings.min_p or 0.0)
            return kept if ids is None else ids[kept], weights[kept]
        return ids, weights

    def _adjusted(self, logits: Logits) -> Logits:
        """Returns a copy of the logits with the penalties and biases applied."""
        logits, penalty = logits.copy(), self._settings.repetition_penalty or 1.0
        if penalty != 1:
            seen = self._seen_ids[self._seen_ids < len(logits)]
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
        if offsets := {token: offset for token, offset in self._offsets.items() if token < len(logits)}:
            logits[list(offsets)] += np.fromiter(offsets.values(), dtype=np.float32)
        return logits


def _top_k(logits: Logits, k: int) -> Ids | None:
    return np.flatnonzero(logits >= np.partition(logits, -k)[-k]) if 0 < k < len(logits) else None


def _likeliest(weights: Logits, top_p: float, min_p: float) -> Ids:
    """Returns the indices that top-p and min-p keep. The largest weight must be 1."""
    if top_p >= 1:
        return (weights >= min_p).nonzero()[0]
    total = float(weights.sum())
    # Sort only the likeliest. The first bound usually keeps enough; weights under the second sum to less than 1 - p.
    for bound in (2e-4, (1 - top_p) * total / len(weights)):
        places = (weights >= bound).nonzero()[0]
        likely = weights[places]
        ranked = np.sort(likely)[::-1]
        last = int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total))
        if last < len(ranked):
            break
    return places[likely >= max(ranked[min(last, len(ranked) - 1)], min_p)]


def _draw(weights: Logits, share: float) -> int:
    """Returns the index at which the running sum passes this share of the total. Summing by blocks first is faster."""
    if len(weights) <= _BLOCK:
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted(share * running[-1], "right"))
    ends = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    block = int(ends.searchsorted(share * ends[-1], "right"))
    before = ends[block - 1] if block else 0.0
    within = (share * ends[-1] - before) / (ends[block] - before)
    return block * _BLOCK + _draw(weights[block * _BLOCK : (block + 1) * _BLOCK], min(within, 1 - 1e-12))
