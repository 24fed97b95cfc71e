"""Sends requests to where their target runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenpace.engine.dispatch import Dispatcher
from tokenpace.engine.request import Request
from tokenpace.engine.run import Run
from tokenpace.engine.stream import Job


class Router:
    def __init__(self, dispatcher: Dispatcher, home: Path, endpoints: Mapping[str, str]) -> None:
        self.local = dispatcher

    def generate(self, job: Job, requests: Sequence[Request], kind: str) -> None:
        """The requests share a target. Emits their events, stores their runs, and returns when all have ended."""
        first, orders = requests[0], self.local.orders(requests)
        self.local.generate(job, self.local.place(job, first.target, first.tokenizer, first.threads), orders, kind)

    def repeat(self, job: Job, run: Run) -> None:
        self.local.repeat(job, run)

    def close(self) -> None:
        pass
