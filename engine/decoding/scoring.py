"""Computes a model's logits for tokens that are already known, and describes a token's probability."""

import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.core.errors import Cancelled, ModelError
from tokenpace.engine.core.events import Candidate, Choice
from tokenpace.engine.core.images import Image
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.sampler import Weights
from tokenpace.engine.text.detokenizer import token_bytes, token_text
from tokenpace.engine.text.tokenizer import Tokenizer

# Chunks are short, so that attention reads most of the text from the KV cache, in the precision that decoding uses.
SCORING_CHUNK_TOKENS = 32
ALTERNATIVES = 10


def log_probabilities(logits: Logits) -> Weights:
    """Returns the log-softmax over the last axis, and refuses logits that have overflowed."""
    highest = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(highest).all():
        raise ModelError("The model's output overflowed or is not a number. Try a higher precision.")
    shifted = logits.astype(np.float64) - highest
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def replay(
    model: LoadedModel,
    prompt: Sequence[int],
    reply: Sequence[int],
    cancelled: threading.Event,
    images: Sequence[Image] = (),
) -> Iterator[Logits]:
    """Yields the logits before each token of a reply and after its last, one step at a time as in a plain run."""
    with model.prefix_cache.holding(prompt, spans=model.locate_images(prompt, images)) as slot:
        yield slot.next_logits(cancelled)
        for token in reply:
            slot.append(token)
            yield slot.next_logits(cancelled)


def score(
    model: LoadedModel,
    prompt: Sequence[int],
    reply: Sequence[int],
    cancelled: threading.Event,
    images: Sequence[Image] = (),
) -> Iterator[Logits]:
    """Yields the logits before each token of a reply, in chunks of [tokens, vocabulary]. It is faster than `replay`."""
    if not model.backend.chunk_tokens:
        yield from (logits[None] for logits in replay(model, prompt, reply[:-1], cancelled, images))
        return
    with model.prefix_cache.holding(prompt, spans=model.locate_images(prompt, images)) as slot:
        yield slot.next_logits(cancelled)[None]
        for start in range(0, len(reply) - 1, SCORING_CHUNK_TOKENS):
            if cancelled.is_set():
                raise Cancelled
            ids = reply[start : min(start + SCORING_CHUNK_TOKENS, len(reply) - 1)]
            yield model.backend.step([Feed(slot.number, len(prompt) + start, ids, len(ids), slot.spans)])


def describe_choice(logits: Logits, token: int, tokenizer: Tokenizer, alternatives: int = ALTERNATIVES) -> Choice:
    """Describes a token with its probability, and with the likeliest tokens that could have stood in its place."""
    scores = log_probabilities(logits)

    def candidate(token_id: int) -> Candidate:
        probability = float(np.exp(scores[token_id]))
        return Candidate(token_id, token_text(tokenizer, token_id), probability, token_bytes(tokenizer, token_id))

    best = np.argpartition(-scores, min(alternatives, len(scores) - 1))[:alternatives]
    return Choice(candidate(token), tuple(candidate(int(i)) for i in best[np.argsort(-scores[best])]))


def describe_first_token(token: int, tokenizer: Tokenizer) -> Choice:
    """Describes a prompt's first token, which has no probability because nothing comes before it."""
    return Choice(Candidate(token, token_text(tokenizer, token), math.nan, token_bytes(tokenizer, token)), ())
