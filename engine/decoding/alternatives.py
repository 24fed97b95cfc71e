"""Describes a token with its probability, and with the likeliest tokens that could have stood in its place."""

import math

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.events import Candidate, Choice
from tokenpace.engine.decoding.scoring import log_probabilities
from tokenpace.engine.text.detokenizer import token_bytes, token_text
from tokenpace.engine.text.tokenizer import Tokenizer

ALTERNATIVES = 10


def describe_choice(logits: Logits, token: int, tokenizer: Tokenizer, alternatives: int = ALTERNATIVES) -> Choice:
    scores = log_probabilities(logits)

    def candidate(token_id: int) -> Candidate:
        probability = float(np.exp(scores[token_id]))
        return Candidate(token_id, token_text(tokenizer, token_id), probability, token_bytes(tokenizer, token_id))

    best = np.argpartition(-scores, min(alternatives, len(scores) - 1))[:alternatives]
    return Choice(candidate(token), tuple(candidate(int(i)) for i in best[np.argsort(-scores[best])]))


def describe_first_token(token: int, tokenizer: Tokenizer) -> Choice:
    """Describes a prompt's first token, which has no probability because nothing comes before it."""
    return Choice(Candidate(token, token_text(tokenizer, token), math.nan, token_bytes(tokenizer, token)), ())
