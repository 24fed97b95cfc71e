"""Tokenpace through its public API, timed by the caller as the peers are."""

import copy
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.peers.task import Arrivals, Task, Timing, Unavailable
from tokenpace import Delta, Engine, Finished, Request, Run, Settings, Target
from tokenpace.engine.decoding import model as decoding_model
from tokenpace.engine.models import loading
from tokenpace.engine.studies.bench.bandwidth import bytes_per_token, measure_bandwidth


class Tokenpace:
    def __init__(self, target: str, threads: int | None) -> None:
        self._engine = Engine()
        self._target, self._threads = target, threads
        self._last: Run | None = None

    def run(self, task: Task, reuse_key: str | None = None, kind: str = "generate", **settings: Any) -> Timing:
        plain = {"temperature": 0, "repetition_penalty": 1, "speculate": False}
        request = Request(
            target=self._target,
            messages=task.messages,
            settings=Settings(max_tokens=task.tokens, ignore_eos=task.ignore_eos, **plain | settings),
            threads=self._threads,
            reuse_key=reuse_key,
        )
        arrivals = Arrivals()
        with self._engine.stream(request, kind=kind) as stream:
            for event in stream:
                if isinstance(event, Delta):
                    arrivals.add(list(event.token_ids))
                elif isinstance(event, Finished):
                    run = self._last = event.run
        if run.error:
            raise RuntimeError(run.error)
        if run.prompt_token_ids != task.prompt_ids or (run.cached_tokens and reuse_key is None):
            raise RuntimeError("it did not read the same prompt tokens as the peers")
        guesses = run.speculation.model_dump() if run.speculation else {}
        return arrivals.timing(prompt_tokens=run.prompt_tokens, cached_tokens=run.cached_tokens, **guesses)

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

    def together(self, tasks: list[Task]) -> Timing:
        """All tokens over all the time, the reading of the prompts included."""
        began = time.perf_counter()
        with ThreadPoolExecutor(len(tasks)) as pool:
            timings = list(pool.map(lambda task: self.run(task, kind="load"), tasks))
        tokens = sum(len(timing.token_ids) for timing in timings)
        return Timing(max(timing.first_s or 0 for timing in timings), tokens / (time.perf_counter() - began))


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
