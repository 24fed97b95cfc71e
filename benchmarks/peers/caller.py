"""Tokenpace through its public API alone, timed by the caller as the peers are. So any version of it will do."""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.peers.task import Arrivals, Task, Timing
from tokenpace.engine.core.policy import GENERATE, LOAD, RunPolicy


class Caller:
    def __init__(self, target: str, threads: int | None) -> None:
        import tokenpace

        self._api = tokenpace
        self._engine = tokenpace.Engine()
        self._target, self._threads = target, threads
        self._last: tokenpace.Run | None = None

    def run(self, task: Task, reuse_key: str | None = None, policy: RunPolicy = GENERATE, **settings: Any) -> Timing:
        plain = {"temperature": 0, "repetition_penalty": 1, "speculate": False}
        request = self._api.Request(
            target=self._target,
            messages=task.messages,
            settings=self._api.Settings(max_tokens=task.tokens, ignore_eos=task.ignore_eos, **plain | settings),
            threads=self._threads,
            reuse_key=reuse_key,
        )
        arrivals = Arrivals()
        with self._engine.stream(request, policy=policy) as stream:
            for event in stream:
                if isinstance(event, self._api.Delta):
                    arrivals.add(list(event.token_ids))
                elif isinstance(event, self._api.Finished):
                    run = self._last = event.run
        if run.error:
            raise RuntimeError(run.error)
        if run.prompt_token_ids != task.prompt_ids or (run.cached_tokens and reuse_key is None):
            raise RuntimeError("it did not read the same prompt tokens as the peers")
        guesses = run.speculation.model_dump() if run.speculation else {}
        return arrivals.timing(prompt_tokens=run.prompt_tokens, cached_tokens=run.cached_tokens, **guesses)

    def batch(self, tasks: list[Task], reuse_key: str | None) -> Timing:
        """Rows of a batch, which start together. The time is the mean to their first tokens."""
        settings = self._api.Settings(max_tokens=1, temperature=0)
        shared = {"target": self._target, "settings": settings, "threads": self._threads, "reuse_key": reuse_key}
        began = time.perf_counter()
        stream = self._engine.stream_batch([self._api.Request(messages=task.messages, **shared) for task in tasks])
        times_s = [time.perf_counter() - began for event in stream if isinstance(event, self._api.Finished)]
        return Timing(statistics.fmean(times_s), None)

    def together(self, tasks: list[Task]) -> Timing:
        """All tokens over all the time, the reading of the prompts included."""
        began = time.perf_counter()
        with ThreadPoolExecutor(len(tasks)) as pool:
            timings = list(pool.map(lambda task: self.run(task, policy=LOAD), tasks))
        tokens = sum(len(timing.token_ids) for timing in timings)
        return Timing(max(timing.first_s or 0 for timing in timings), tokens / (time.perf_counter() - began))


class Earlier(Caller):
    """Another checkout. It reads this one's conversions, and keeps a history of its own."""

    def __init__(self, checkout: Path, supplied: Path, home: Path, target: str, threads: int | None) -> None:
        sys.path.insert(0, str(checkout.resolve()))
        os.environ.update(TOKENPACE_HOME=str(home), TOKENPACE_SUPPLIED=str(supplied))
        super().__init__(target, threads)
        if not Path(self._api.__path__[0]).is_relative_to(checkout.resolve()):
            raise RuntimeError(f"{checkout} is not a checkout of Tokenpace")
