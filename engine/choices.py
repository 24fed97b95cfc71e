"""What a model could have written at one step."""

from dataclasses import dataclass

import numpy as np

from tokenpace.engine.sampler import Logits
from tokenpace.engine.scoring import log_probabilities
from tokenpace.engine.text.detokenizer import token_bytes, token_text
from tokenpace.engine.text.tokenizer import Tokenizer

ALTERNATIVES = 10


@dataclass(frozen=True, slots=True)
class Candidate:
    token_id: int
    text: str
    probability: float
    """The model's own, before temperature, penalty and cut-offs."""
    utf8: bytes = b""
    """The token's bytes, which may be part of a character."""


@dataclass(frozen=True, slots=True)
class Choice:
    token: Candidate
    alternatives: tuple[Candidate, ...]
    """The likeliest tokens, best first. The token that was written is among them if it is one of them."""


def describe_choice(logits: Logits, token: int, tokenizer: Tokenizer, alternatives: int = ALTERNATIVES) -> Choice:
    scores = log_probabilities(logits)

    def candidate(token_id: int) -> Candidate:
        probability = float(np.exp(scores[token_id]))
        return Candidate(token_id, token_text(tokenizer, token_id), probability, token_bytes(tokenizer, token_id))

    best = np.argpartition(-scores, min(alternatives, len(scores) - 1))[:alternatives]
    return Choice(candidate(token), tuple(candidate(int(i)) for i in best[np.argsort(-scores[best])]))
