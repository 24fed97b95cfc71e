"""Token probabilities, in the two shapes that the protocol has for them."""

import codecs
import math
from collections.abc import Sequence

from tokenpace.engine.core.choices import Candidate, Choice
from tokenpace.ui.api.shapes import Alternative, ChatLogprobs, TextLogprobs, TokenLogprob

FLOOR = -9999.0  # the protocol's stand-in for minus infinity, which JSON lacks


def _logprob(candidate: Candidate) -> float:
    return math.log(candidate.probability) if candidate.probability > 0 else FLOOR


def for_chat(choices: Sequence[Choice]) -> ChatLogprobs:
    def describe(candidate: Candidate) -> Alternative:
        return Alternative(token=candidate.text, logprob=_logprob(candidate), bytes=list(candidate.utf8))

    content = [
        TokenLogprob(**dict(describe(choice.token)), top_logprobs=[describe(other) for other in choice.alternatives])
        for choice in choices
    ]
    return ChatLogprobs(content=content, refusal=None)


class TextPosition:
    """Follows one reply. Offsets count characters from the start of its prompt."""

    def __init__(self, prompt: str) -> None:
        self._offset = len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def logprobs(self, choices: Sequence[Choice]) -> TextLogprobs:
        return TextLogprobs(
            tokens=[choice.token.text for choice in choices],
            token_logprobs=[_logprob(choice.token) for choice in choices],
            top_logprobs=[{c.text: _logprob(c) for c in (*choice.alternatives, choice.token)} for choice in choices],
            text_offset=[self._pass(choice.token) for choice in choices],
        )

    def _pass(self, token: Candidate) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(token.utf8))
        return start
