"""Writes token probabilities in the two shapes that OpenAI's protocol has for them."""

import codecs
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from tokenpace.engine.core.events import Candidate, Choice, Delta, Finished
from tokenpace.ui.api.bodies import Json

FLOOR = -9999.0  # the protocol's stand-in for minus infinity, which JSON lacks


def _logprob(candidate: Candidate) -> float:
    return math.log(candidate.probability) if candidate.probability > 0 else FLOOR


def for_chat(choices: Sequence[Choice]) -> list[Json]:
    def describe(candidate: Candidate) -> Json:
        return {"token": candidate.text, "logprob": _logprob(candidate), "bytes": list(candidate.utf8)}

    return [describe(each.token) | {"top_logprobs": list(map(describe, each.alternatives))} for each in choices]


class TextPosition:
    """Tracks each token's offset in one completion, in characters from the start of its prompt."""

    def __init__(self, offset: int) -> None:
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def logprobs(self, choices: Sequence[Choice]) -> Json:
        """Describes the next tokens. A prompt's first token has no probability."""
        known = [None if math.isnan(choice.token.probability) else choice for choice in choices]
        return {
            "tokens": [choice.token.text for choice in choices],
            "token_logprobs": [_logprob(choice.token) if choice else None for choice in known],
            "top_logprobs": [_top(choice) if choice else None for choice in known],
            "text_offset": [self._pass(choice.token) for choice in choices],
        }

    def _pass(self, token: Candidate) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(token.utf8))
        return start


def _top(choice: Choice) -> dict[str, float]:
    """Maps each alternative's text to its log-probability. If two tokens have the same text, the likelier wins."""
    top: dict[str, float] = {}
    for candidate in (*choice.alternatives, choice.token):
        top.setdefault(candidate.text, _logprob(candidate))
    return top


def cut(choice: Choice, text: str) -> Choice:
    """Returns the same token with another text, for a token of which only a part is shown."""
    return replace(choice, token=replace(choice.token, text=text, utf8=text.encode()))


def spelling(prompt: str, choices: Sequence[Choice]) -> list[Choice]:
    """Returns a prompt's tokens, trimmed of any start token's text or leading space that the tokenizer added."""
    added = sum(len(choice.token.utf8) for choice in choices) - len(prompt.encode())
    spelt = list(choices)
    for place, choice in enumerate(choices):
        if added <= 0:
            break
        spelt[place] = cut(choice, choice.token.utf8[added:].decode(errors="replace"))
        added -= len(choice.token.utf8)
    return spelt


class ShownTokens:
    """Holds back a token's logprob until its text is sent, so that the listed tokens spell exactly the answer."""

    def __init__(self) -> None:
        self._held: deque[tuple[Choice, str]] = deque()
        self._uncovered = 0  # characters that have been sent while their tokens are still held

    def push(self, event: Delta | Finished) -> list[Choice]:
        """Returns the tokens whose text is all sent. On Finished, returns the token that a stop string cut, if any."""
        if isinstance(event, Finished):
            if not (self._held and self._uncovered):
                return []
            choice, text = self._held[0]
            return [cut(choice, text[: self._uncovered])]
        if event.written is not None:
            self._held += [(choice, event.written) for choice in event.choices]
        self._uncovered += len(event.text)
        shown = []
        while self._held and len(self._held[0][1]) <= self._uncovered:
            choice, text = self._held.popleft()
            self._uncovered -= len(text)
            # A token that is part of a character, or follows a broken one, keeps its bytes.
            is_whole = choice.token.text.encode() == choice.token.utf8 and "\ufffd" not in text
            shown.append(cut(choice, text) if is_whole and text != choice.token.text else choice)
        return shown
