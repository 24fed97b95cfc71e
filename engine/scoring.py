"""A model's logits for tokens that are already known."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.errors import Cancelled, ModelError
from tokenpace.engine.sampler import Logits, Weights
from tokenpace.engine.sequences import Sequences

# Short, so that attention reads most of the text from the KV cache, in the precision that decoding uses.
SCORING_CHUNK_TOKENS = 32


def log_probabilities(logits: Logits) -> Weights:
    """Over the last axis."""
    highest = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(highest).all():
        raise ModelError("The model's output overflowed or is not a number. Try a higher precision.")
    shifted = logits.astype(np.float64) - highest
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def replay(
    backend: Backend, prompt: Sequence[int], reply: Sequence[int], cancelled: threading.Event
) -> Iterator[Logits]:
    """The logits before each token of the reply, and after its last.

    These are the very steps that wrote the reply, so the numbers are the same even in a lossy precision.
    """
    sequences = Sequences(backend, [list(prompt)], use_cache=True)
    yield sequences.next_logits(cancelled)[0]
    for token in reply:
        sequences.extend([0], [token])
        yield sequences.next_logits(cancelled)[0]


def score(
    backend: Backend, prompt: Sequence[int], reply: Sequence[int], cancelled: threading.Event
) -> Iterator[Logits]:
    """The logits before each token of the reply, [tokens, vocabulary], a chunk at a time. Quicker than `replay`."""
    if not backend.plain_attention:
        yield from (logits[None] for logits in replay(backend, prompt, reply[:-1], cancelled))
        return
    yield Sequences(backend, [list(prompt)], use_cache=True).next_logits(cancelled)
    ids = np.array([[*prompt, *reply[:-1]]], dtype=np.int64)
    for start in range(len(prompt), ids.shape[1], SCORING_CHUNK_TOKENS):
        if cancelled.is_set():
            raise Cancelled
        end = min(start + SCORING_CHUNK_TOKENS, ids.shape[1])
        mask, positions = np.ones((1, end), dtype=np.int64), np.arange(start, end)[None]
        yield backend.forward(ids[:, start:end], mask, positions, keep=end - start)[0]
