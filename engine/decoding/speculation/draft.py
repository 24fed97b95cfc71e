"""Proposes tokens with a smaller model that has the same tokenizer."""

import threading
from collections.abc import Iterator

import numpy as np

from tokenpace.engine.decoding.model import LoadedModel

_LEARNING_RATE = 0.1
_LONGEST_REST = 64  # steps
_SMALL_MODEL_OVERHEAD = 1.5  # a small model reads its weights less efficiently than a large one


class DraftModel:
    """Runs the smaller model on the prompt and reply in `tokens`, a list that grows as the reply does."""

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
        """Yields each token with its chance of being right if those before it are. Each takes a step of the draft."""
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
        """Says whether to draft in this step. A draft that does not pay is tried again after ever longer rests."""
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
