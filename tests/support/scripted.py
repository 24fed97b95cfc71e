"""A backend that writes what a test tells it to, on a clock that the test owns."""

import threading

import numpy as np

from tests.support import tiny
from tokenpace import Runtime
from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.registry import BUILT_IN


class Script(Backend):
    """Stands in for every backend of an Engine. `reply` is a text, or token ids."""

    PREFILL_S, STEP_S = 0.5, 0.125

    def __init__(self, tokenizer):
        self.runtime = Runtime(backend="scripted")
        self.vocab_size = tokenizer.get_vocab_size() + 8
        self.shares_steps, self.chunk_tokens = True, 512
        self.reply = "Hello world."
        self.now = 0.0
        self.steps = 0
        self.before_step = lambda position: None
        self._tokenizer = tokenizer
        self._slots = {}  # the position in the reply, and the reply

    def ids(self):
        if isinstance(self.reply, str):
            return [*self._tokenizer.encode(self.reply, add_special_tokens=False).ids, tiny.EOS]
        return list(self.reply)

    def pause_at(self, position):
        """Two events: the first is set when the model gets there, and the second lets it go on."""
        reached, resume = threading.Event(), threading.Event()

        def pause(at):
            if at == position and not reached.is_set():
                reached.set()
                assert resume.wait(60)

        self.before_step = pause
        return reached, resume

    def step(self, feeds):
        logits = np.zeros((len(feeds), self.vocab_size), dtype=np.float32)
        for row, feed in zip(logits, feeds, strict=True):
            position, ids = self._slots[feed.slot] if feed.start else (0, self.ids())
            position = position + 1 if len(feed.ids) == 1 and feed.start else 0
            self._slots[feed.slot] = position, ids
            row[ids[position % len(ids)]] = 50
        position = min(self._slots[feed.slot][0] for feed in feeds)
        self.before_step(position)
        self.steps += 1
        self.now += self.STEP_S if position else self.PREFILL_S
        return logits.repeat([feed.keep for feed in feeds], axis=0)

    def release(self, slot):
        self._slots.pop(slot, None)

    def close(self):
        pass


def use_backend(monkeypatch, open_backend):
    """Every model is then opened by this function of its ModelFiles."""
    for provider in BUILT_IN:
        monkeypatch.setattr(type(provider), "import_library", lambda self: None)
        monkeypatch.setattr(type(provider), "open", lambda self, files: open_backend(files))
