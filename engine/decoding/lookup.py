"""Prompt lookup (n-gram) speculation: proposes what followed the same tokens in the prompt, this reply or others."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

KEPT_REPLIES, KEPT_REPLY_TOKENS, KEPT_EXAMPLE_TOKENS = 64, 1024, 8192
BETWEEN_TEXTS = -1
_PLACES_TRIED = 16
# Maps a match's least length to the initial chance that its next token is right. Each reply then updates the chances.
_PRIORS = {8: 0.85, 5: 0.65, 3: 0.45, 2: 0.25}
_LONGEST = max(_PRIORS)
_LEARNING_RATE = 0.1


class IndexedText:
    """A growing list of tokens, with an index from each bigram to the positions that come right after it."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._after_pair: dict[tuple[int, ...], list[int]] = {}
        self._indexed = 2

    def places_after(self, pair: tuple[int, ...], end: int) -> list[int]:
        """Returns the last few positions before `end` that come right after `pair`. `end` must never decrease."""
        for place in range(self._indexed, end):
            if self.tokens[place] != BETWEEN_TEXTS:
                self._after_pair.setdefault((self.tokens[place - 2], self.tokens[place - 1]), []).append(place)
        self._indexed = max(self._indexed, end)
        return self._after_pair.get(pair, [])[-_PLACES_TRIED:]


class EarlierReplies:
    """Texts to propose tokens from: a model's latest replies, each private to a key, and its tasks' examples."""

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


class Match(NamedTuple):
    """The `length` tokens before `place` in a text are the same as the last ones of the reply."""

    length: int
    text: IndexedText
    place: int


class Lookup:
    """Proposes tokens for one reply from n-gram matches. It learns their hit rate from every token, proposed or not."""

    def __init__(self, tokens: list[int], others: Sequence[IndexedText] = ()) -> None:
        self._own, self._others = IndexedText(tokens), others
        self._rates = {(is_own, band): rate for band, rate in _PRIORS.items() for is_own in (True, False)}
        self._seen = len(tokens)
        self._match: Match | None = None

    def next_after(self, proposed: Sequence[int]) -> tuple[int, float] | None:
        """Returns the token that would follow those proposed so far, and its chance of being right if they are."""
        self._catch_up()
        match, recent = self._match, self._own.tokens[-_LONGEST:]
        for token in proposed:
            recent.append(token)
            if match and self._token_at(match, proposed) == token:
                match = Match(match.length + 1, match.text, match.place + 1)
            else:
                match = self._best_match(recent)
        following = self._token_at(match, proposed) if match else None
        return None if match is None or following is None else (following, self._rates[self._kind(match)])

    def _catch_up(self) -> None:
        tokens = self._own.tokens
        while self._seen < len(tokens):
            match, right = self._match, False
            if match and (expected := self._token_at(match, ())) is not None:
                right, kind = expected == tokens[self._seen], self._kind(match)
                self._rates[kind] += _LEARNING_RATE * (right - self._rates[kind])
            self._seen += 1
            if match and right and match.length >= _LONGEST:  # A long match is extended without a new search.
                self._match = match._replace(place=match.place + 1)
            else:
                self._match = self._best_match(tokens[max(0, self._seen - _LONGEST) : self._seen])

    def _best_match(self, recent: list[int]) -> Match | None:
        """Finds the longest match for a suffix of `recent`. In a tie it takes the latest."""
        best = None
        for text in (*self._others, self._own):
            for place in text.places_after(tuple(recent[-2:]), self._seen if text is self._own else len(text.tokens)):
                reach = min(place, len(recent), _LONGEST)
                length = next((n for n in range(2, reach) if text.tokens[place - 1 - n] != recent[-1 - n]), reach)
                if not best or length >= best.length:
                    best = Match(length, text, place)
        return best

    def _token_at(self, match: Match, proposed: Sequence[int]) -> int | None:
        tokens = match.text.tokens
        if match.place < len(tokens):
            return None if tokens[match.place] == BETWEEN_TEXTS else tokens[match.place]
        # A match that runs past the end of the reply continues into the tokens proposed so far.
        return proposed[match.place - len(tokens)] if match.text is self._own else None

    def _kind(self, match: Match) -> tuple[bool, int]:
        return match.text is self._own, next(band for band in _PRIORS if match.length >= band)
