"""Computes a model's logits for tokens that are already known, without sampling any."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.errors import Cancelled, ModelError
from tokenpace.engine.core.images import Image
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.sampler import Weights

# Short, so that attention reads most of the text from the KV cache, in the precision that decoding uses.
SCORING_CHUNK_TOKENS = 32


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
    slot = model.prefix_cache.open(prompt, spans=model.locate_images(prompt, images))
    try:
        yield slot.next_logits(cancelled)
        for token in reply:
            slot.append(token)
            yield slot.next_logits(cancelled)
    finally:
        model.prefix_cache.close(slot)


def score(
    model: LoadedModel,
    prompt: Sequence[int],
    reply: Sequence[int],
    cancelled: threading.Event,
    images: Sequence[Image] = (),
) -> Iterator[Logits]:
    """Yields the logits before each token of a reply in chunks of [tokens, vocabulary]. `replay` is slower."""
    if not model.backend.chunk_tokens:
        yield from (logits[None] for logits in replay(model, prompt, reply[:-1], cancelled, images))
        return
    slot = model.prefix_cache.open(prompt, spans=model.locate_images(prompt, images))
    try:
        yield slot.next_logits(cancelled)[None]
        for start in range(0, len(reply) - 1, SCORING_CHUNK_TOKENS):
            if cancelled.is_set():
                raise Cancelled
            ids = reply[start : min(start + SCORING_CHUNK_TOKENS, len(reply) - 1)]
            yield model.backend.step([slot.known_feed(len(prompt) + start, ids)])
    finally:
        model.prefix_cache.close(slot)
