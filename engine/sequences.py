"""Feeding tokens to a backend, step by step."""

import threading
from collections.abc import Sequence

import numpy as np

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.errors import Cancelled
from tokenpace.engine.sampler import Ids, Logits

# Stop is seen between chunks, and a long prompt's activations stay small.
PREFILL_CHUNK_TOKENS = 512


class Sequences:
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
        switch = self._backend.rope_switch
        if not self._use_cache or (switch and self._read <= switch < width):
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
                return logits[:, -1]
        raise Cancelled

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        """Go on with these rows only, each with its new token."""
        if len(rows) < len(self._ids):
            kept: Ids = np.array(rows, dtype=np.int64)
            self._ids, self._padding = self._ids[kept], self._padding[kept]
            if self._use_cache:
                self._backend.keep_rows(kept)
        self._ids = np.column_stack([self._ids, tokens])
