"""Tokenpace as a contender. Replies go through its public API and are timed by the caller, as the peers' are."""

import copy
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.peers.task import Arrivals, Task, Timing, Unavailable
from tokenpace import Delta, Engine, EvalRequest, Finished, Request, Run, Settings, Target
from tokenpace.engine.core.policy import GENERATE, LOAD, RunPolicy
from tokenpace.engine.core.stream import Job
from tokenpace.engine.decoding import model as decoding_model
from tokenpace.engine.decoding.scoring import score
from tokenpace.engine.measures.bandwidth import bytes_per_token, measure_bandwidth
from tokenpace.engine.models import loading


class Tokenpace:
    def __init__(self, target: str, threads: int | None, kernels: bool = True) -> None:
        os.environ["TOKENPACE_KERNELS"] = str(int(kernels))
        self._engine, self._target, self._threads = Engine(), target, threads
        self._local = self._engine.router.local
        self._placed = self._local.placer.place(Job(), target, threads=threads)  # This waits for the kernel's build.
        self._last: Run | None = None

    def run(self, task: Task, reuse_key: str | None = None, policy: RunPolicy = GENERATE, **settings: Any) -> Timing:
        """Writes a greedy reply, without speculation unless `settings` ask for it."""
        plain = {"temperature": 0, "repetition_penalty": 1, "speculate": False, "json_schema": task.schema}
        request = Request(
            target=self._target,
            messages=task.messages,
            settings=Settings(max_tokens=task.tokens, ignore_eos=task.ignore_eos, **plain | settings),
            threads=self._threads,
            reuse_key="task" if task.reuses_prompt else reuse_key,
        )
        arrivals = Arrivals()
        with self._engine.stream(request, policy=policy) as stream:
            for event in stream:
                if isinstance(event, Delta):
                    arrivals.add(list(event.token_ids))
                elif isinstance(event, Finished):
                    run = self._last = event.run
        if run.error:
            raise RuntimeError(run.error)
        if run.prompt_token_ids != task.prompt_ids or (run.cached_tokens and request.reuse_key is None):
            raise RuntimeError("it did not read the same prompt tokens as the peers")
        facts = {"prompt_tokens": run.prompt_tokens, "cached_tokens": run.cached_tokens, "kernel": run.runtime.kernel}
        return arrivals.timing(**facts, **(run.speculation.model_dump() if run.speculation else {}))

    def batch(self, tasks: list[Task], reuse_key: str | None) -> Timing:
        """Starts the rows of a batch together, and returns the mean time to their first tokens."""
        settings = Settings(max_tokens=1, temperature=0)
        shared = {"target": self._target, "settings": settings, "threads": self._threads, "reuse_key": reuse_key}
        began = time.perf_counter()
        stream = self._engine.stream_batch([Request(messages=task.messages, **shared) for task in tasks])
        times_s = [time.perf_counter() - began for event in stream if isinstance(event, Finished)]
        return Timing(statistics.fmean(times_s), None)

    def together(self, tasks: list[Task]) -> Timing:
        """Sends the tasks at once, and returns all their tokens over all the time, with the reading of the prompts."""
        began = time.perf_counter()
        with ThreadPoolExecutor(len(tasks)) as pool:
            timings = list(pool.map(lambda task: self.run(task, policy=LOAD), tasks))
        return Timing(None, sum(len(timing.token_ids) for timing in timings) / (time.perf_counter() - began))

    def choose(self, texts: list[str], labels: list[str]) -> Timing:
        """Evaluates with the check `choice`, and returns the mean time of a case once the prompts' start is read."""
        cases = [{"text": text, "label": labels[number % len(labels)]} for number, text in enumerate(texts)]
        prompt = f"Which of these topics is the message about? {', '.join(labels)}\n\nMessage: {{{{text}}}}"
        request = EvalRequest(
            targets=self._target, cases=cases, prompts=prompt, expected="label", check="choice", choices=labels
        )
        row = self._engine.evaluate(request.model_copy(update={"fresh": True})).rows[0]
        if row.error or row.errors:
            raise RuntimeError(row.error or "some cases failed")
        return Timing(None, None, total_s=statistics.fmean(case.total_s or 0 for case in row.cases[1:]))

    def limit(self, task: Task) -> Timing:
        """Returns the speed if a token cost only the reading of its weights and KV cache, at the present bandwidth."""
        if self._last is None or self._last.completion_tokens != task.tokens:
            self.run(task)
        assert self._last
        source = self._local.placer.library.find(Target.parse(self._target).model)
        bandwidth, size = measure_bandwidth(), bytes_per_token(source, self._last)
        if not bandwidth or not size:
            raise Unavailable("unknown: too little memory is free, or the model does not read all of its weights")
        return Timing(None, bandwidth / size, facts={"bytes_per_s": bandwidth, "bytes_per_token": size})

    def logits(self, ids: list[int]) -> np.ndarray:
        """Returns the logits before each token but the first."""

        def read(lease: decoding_model.Lease) -> np.ndarray:
            return np.concatenate([part.copy() for part in score(lease.model, ids[:1], ids[1:], threading.Event())])

        return self._local.use(Job(), self._placed, read)


class Replay:
    """Wraps a backend, records its logits during one reply, and then gives them again without computing."""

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
    """Times everything but the model's step. The seed is fixed, so the recorded logits stay those of the reply."""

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
