"""The rows that need this version's internals: the bandwidth limit, and the time that is not the model's."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.peers.caller import Caller
from benchmarks.peers.task import Task, Timing, Unavailable
from tokenpace import Target
from tokenpace.engine.decoding import model as decoding_model
from tokenpace.engine.measures.bandwidth import bytes_per_token, measure_bandwidth
from tokenpace.engine.models import loading


class Tokenpace(Caller):
    def limit(self, task: Task) -> Timing:
        """The speed if a token cost only the reading of its weights and KV cache, at the bandwidth of this moment."""
        if self._last is None or self._last.completion_tokens != task.tokens:
            self.run(task)
        assert self._last
        source = self._engine.router.local.placer.library.find(Target.parse(self._target).model)
        bandwidth, size = measure_bandwidth(), bytes_per_token(source, self._last)
        if not bandwidth or not size:
            raise Unavailable("unknown: too little memory is free, or the model does not read all of its weights")
        return Timing(None, bandwidth / size, facts={"bytes_per_s": bandwidth, "bytes_per_token": size})


class Replay:
    """Stands before any backend: notes its answers during one reply, and then repeats them at once."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.answers: list[Any] = []
        self.again: Iterator[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._backend, name)
        return partial(self._answer, real) if name == "step" else real

    def _answer(self, real: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self.again is not None:
            return next(self.again)
        answer = real(*arguments, **options)
        self.answers.append(copy.deepcopy(answer))
        return answer


class WithoutModel(Tokenpace):
    """Everything but the model's step. The seed is fixed, so the recorded logits stay those of the reply."""

    _recorded: Timing | None = None

    def sample(self, task: Task) -> Timing:
        settings: dict[str, Any] = {"temperature": 0.8, "top_k": 0, "top_p": 0.95, "repetition_penalty": 1.1, "seed": 1}
        if self._recorded is None:
            with mock.patch.object(decoding_model, "open_backend", self._wrap(loading.open_backend)):
                self._recorded = self.run(task, **settings)
        self._replay.again = iter(self._replay.answers)
        timing = self.run(task, **settings)
        assert self._last
        self._engine.history.delete([self._last.id])  # its speed is not the model's
        if timing.token_ids != self._recorded.token_ids:
            raise RuntimeError("the replayed reply differs from the recorded one")
        return replace(timing, facts={"vocabulary": self._replay.vocab_size})

    def _wrap(self, backend_class: Any) -> Any:
        def build(files: Any) -> Replay:
            self._replay = Replay(backend_class(files))
            return self._replay

        return build
