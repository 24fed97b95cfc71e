"""A prompt of an exact length, for measurements in which only the length matters."""

import itertools
from bisect import bisect_right

from tokenpace.engine.text.tokenizer import Tokenizer

# Common words, each one token in nearly every vocabulary.
_FILLER = (
    "the old man went down to the sea at first light and saw that the boat was gone so he sat on a rock to think "
    "about what he would tell his son who had come home from the city for the summer and how "
)


def exact_prompt(tokens: int, tokenizer: Tokenizer | None) -> str:
    """Text that is this many tokens long, start token included. With no tokenizer, this many words."""
    words = list(itertools.islice(itertools.cycle(_FILLER.split()), tokens))
    if tokenizer is None:
        return " ".join(words)

    def length(text: str) -> int:
        return len(tokenizer.encode(text, True))

    text = " ".join(words[: bisect_right(range(1, tokens + 1), tokens, key=lambda n: length(" ".join(words[:n])))])
    for piece in (" a", ".", "a", "1"):  # the next word was several tokens long
        while length(text) < length(text + piece) <= tokens:
            text += piece
    return text
