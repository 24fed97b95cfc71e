"""The one decode loop: any backend, one reply or a batch of them."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.errors import Cancelled, ModelError, brief
from tokenpace.engine.reply import Reply
from tokenpace.engine.sampler import Ids, Logits

# Stop is seen between chunks, and a long prompt's activations stay small.
PREFILL_CHUNK_TOKENS = 512


class _Sequences:
    """A batch's tokens, padded on the left so that every row ends in the same column."""

    def __init__(self, backend: Backend, prompts: Sequence[list[int]], use_cache: bool) -> None:
        width = max(len(prompt) for prompt in prompts)
        self._backend = backend
        self._use_cache = use_cache and backend.has_cache
        self._ids = np.array([[0] * (width - len(prompt)) + prompt for prompt in prompts], dtype=np.int64)
        self._padding = np.array([[width - len(prompt)] for prompt in prompts], dtype=np.int64)
        self._read = 0  # columns that the backend's state already holds

    def next_logits(self, cancelled: threading.Event) -> Logits:
        rows, width = self._ids.shape
        if not self._use_cache:
            self._read = 0
        if not self._read:
            self._backend.reset()
        chunked = self._use_cache and self._backend.plain_attention
        step = max(1, PREFILL_CHUNK_TOKENS // rows) if chunked else width
        while not cancelled.is_set():
            start, end = self._read, min(self._read + step, width)
            positions = np.arange(end) - self._padding  # [rows, end], negative on padding
            mask = (positions >= 0).astype(np.int64)
            logits = self._backend.forward(self._ids[:, start:end], mask, positions[:, start:].clip(0))
            self._read = end
            if end == width:
                return logits
        raise Cancelled

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        """Go on with these rows only, each with its new token."""
        if len(rows) < len(self._ids):
            kept: Ids = np.array(rows, dtype=np.int64)
            self._ids, self._padding = self._ids[kept], self._padding[kept]
            if self._use_cache:
                self._backend.keep_rows(kept)
        self._ids = np.column_stack([self._ids, tokens])


def decode(
    backend: Backend,
    replies: Sequence[Reply],
    elapsed_s: Callable[[], float],
    cancelled: threading.Event,
    on_step: Callable[[list[Reply]], None],
) -> None:
    """Run every reply to its end. After each step, `on_step` gets the replies that have just ended."""
    active = list(replies)
    sequences = _Sequences(backend, [reply.prompt.ids for reply in active], active[0].settings.kv_cache)
    while active:
        try:
            logits = sequences.next_logits(cancelled)
            tokens = [_advance(reply, row, elapsed_s) for reply, row in zip(active, logits, strict=True)]
            rows = [row for row, reply in enumerate(active) if reply.finish_reason is None]
            if rows:
                sequences.extend(rows, [tokens[row] for row in rows])
        except Exception as error:
            for reply in (reply for reply in active if reply.finish_reason is None):
                if isinstance(error, Cancelled):
                    reply.finish("cancelled")
                else:
                    reply.finish("error", f"The model failed: {brief(error)}")
        on_step([reply for reply in active if reply.finish_reason is not None])
        active = [reply for reply in active if reply.finish_reason is None]
    backend.reset()


def _advance(reply: Reply, logits: Logits, elapsed_s: Callable[[], float]) -> int:
    try:
        token = reply.sampler.sample(logits)
    except ModelError as error:  # this row's numbers are bad; the others may be fine
        reply.finish("error", str(error))
        return 0
    reply.accept(token, elapsed_s())
    return token
