"""Proposes tokens by copying what followed the same words earlier in the prompt or the reply."""

import itertools
from collections.abc import Iterator

# For a match of at least this many tokens, how often the copy is right until this reply shows otherwise.
_PRIORS = {8: 0.85, 5: 0.65, 3: 0.45, 2: 0.25}
_LONGEST = max(_PRIORS)
_LEARNING_RATE = 0.1
_PLACES_TRIED = 16


class PromptLookup:
    """Follows a list of tokens that grows. It scores itself on every token, proposed or not, which costs no step."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._after_pair: dict[tuple[int, int], list[int]] = {}
        self._indexed = 2
        self._rates = dict(_PRIORS)
        self._place = self._length = 0  # of the token that would come next, and of the match before it
        self._seen = len(tokens)

    def proposals(self) -> Iterator[tuple[int, float]]:
        """Each token, with its chance of being right if those before it are."""
        self._catch_up()
        if self._length:
            period = len(self._tokens) - self._place  # a copy that reaches its own start goes round again
            for ahead in itertools.count():
                yield self._tokens[self._place + ahead % period], self._rates[_band(self._length + ahead)]

    def _catch_up(self) -> None:
        tokens = self._tokens
        while self._seen < len(tokens):
            right = self._length and tokens[self._place] == tokens[self._seen]
            if self._length:
                band = _band(self._length)
                self._rates[band] += _LEARNING_RATE * (bool(right) - self._rates[band])
            self._seen += 1
            if right and self._length >= _LONGEST:
                self._place += 1
            else:
                self._length, self._place = self._best_match(self._seen)

    def _best_match(self, end: int) -> tuple[int, int]:
        tokens = self._tokens
        for place in range(self._indexed, end):
            self._after_pair.setdefault((tokens[place - 2], tokens[place - 1]), []).append(place)
        self._indexed = max(self._indexed, end)

        def length(place: int) -> int:
            reach = min(place, _LONGEST)
            return next((n for n in range(2, reach) if tokens[place - 1 - n] != tokens[end - 1 - n]), reach)

        places = self._after_pair.get((tokens[end - 2], tokens[end - 1]), [])[-_PLACES_TRIED:]
        return max(((length(place), place) for place in places), default=(0, 0))


def _band(length: int) -> int:
    return next(band for band in _PRIORS if length >= band)
