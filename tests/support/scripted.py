"""A backend that writes what a test tells it to, on a clock that the test owns."""

import threading

import numpy as np

from tests.support import tiny
from tokenpace import Runtime


class Script:
    """Stands in for every backend of an Engine. `reply` is a text, or token ids."""

    PREFILL_S, STEP_S = 0.5, 0.125

    def __init__(self, tokenizer):
        self.runtime = Runtime(backend="scripted")
        self.vocab_size = tokenizer.get_vocab_size() + 8
        self.has_cache = self.plain_attention = True
        self.device_memory_bytes = self.rope_switch = None
        self.reply = "Hello world."
        self.now = 0.0
        self.steps = 0
        self.before_step = lambda position: None
        self._tokenizer = tokenizer
        self._position = 0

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

    def reset(self):
        self._position, self._ids = 0, self.ids()

    def forward(self, ids, mask, positions, keep=1):
        self._position = self._position + 1 if ids.shape[1] == 1 and mask.shape[1] > 1 else 0
        self.before_step(self._position)
        self.steps += 1
        self.now += self.STEP_S if self._position else self.PREFILL_S
        logits = np.zeros((len(ids), self.vocab_size), dtype=np.float32)
        logits[:, self._ids[self._position % len(self._ids)]] = 50
        return logits[:, None].repeat(keep, axis=1)

    def keep_rows(self, rows):
        pass

    def peak_device_memory(self):
        return None

    def close(self):
        pass
