"""Keeps the texts, besides a reply's own prompt, that speculative decoding may copy from."""

from collections import deque
from collections.abc import Callable, Hashable
from functools import lru_cache

KEPT_REPLIES, KEPT_REPLY_TOKENS, KEPT_EXAMPLE_TOKENS = 64, 1024, 8192
BETWEEN_TEXTS = -1
_PLACES_TRIED = 16


class IndexedText:
    """A list of tokens, with the places that follow each pair of them. The list may grow."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._after_pair: dict[tuple[int, ...], list[int]] = {}
        self._indexed = 2

    def places_after(self, pair: tuple[int, ...], end: int) -> list[int]:
        """Returns the latest places before `end` that follow this pair. `end` never goes back."""
        for place in range(self._indexed, end):
            if self.tokens[place] != BETWEEN_TEXTS:
                self._after_pair.setdefault((self.tokens[place - 2], self.tokens[place - 1]), []).append(place)
        self._indexed = max(self._indexed, end)
        return self._after_pair.get(pair, [])[-_PLACES_TRIED:]


class EarlierReplies:
    """A model's latest replies, each under the key of those who may copy from it, and the examples of its tasks."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._replies: deque[tuple[Hashable, IndexedText]] = deque(maxlen=KEPT_REPLIES)
        self._examples = lru_cache(maxsize=8)(self._index_examples)

    def remember(self, key: Hashable, tokens: list[int]) -> None:
        self._replies.append((key, IndexedText(tokens[:KEPT_REPLY_TOKENS])))

    def texts_for(self, key: Hashable | None, examples: tuple[str, ...]) -> list[IndexedText]:
        """Returns the examples, and then the replies that were kept under this key, oldest first."""
        own = [text for kept_under, text in self._replies if kept_under == key]
        return [self._examples(examples), *own] if examples else own

    def _index_examples(self, examples: tuple[str, ...]) -> IndexedText:
        tokens: list[int] = []
        for example in examples:
            if len(tokens) < KEPT_EXAMPLE_TOKENS:
                tokens += [*self._encode(example), BETWEEN_TEXTS]
        return IndexedText(tokens[:KEPT_EXAMPLE_TOKENS])
