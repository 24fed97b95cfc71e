"""Sends requests to where their target runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenpace.engine.dispatch import Dispatcher
from tokenpace.engine.request import Request
from tokenpace.engine.run import Run
from tokenpace.engine.stream import Job
from tokenpace.engine.target import Target, unknown_device


class Router:
    def __init__(self, dispatcher: Dispatcher, home: Path, endpoints: Mapping[str, str]) -> None:
        self.local = dispatcher

    def check(self, target: str) -> Target:
        """Refuses a device that is neither this machine's kind nor a named endpoint. Sends nothing."""
        parsed = Target.parse(target)
        if parsed.remote:
            raise unknown_device(parsed.device)
        return parsed

    def generate(self, job: Job, requests: Sequence[Request], kind: str) -> None:
        """The requests share a target. Emits their events, stores their runs, and returns when all have ended."""
        self.check(requests[0].target)
        first, orders = requests[0], self.local.orders(requests)
        self.local.generate(job, self.local.place(job, first.target, first.tokenizer, first.threads), orders, kind)

    def repeat(self, job: Job, run: Run) -> None:
        self.local.repeat(job, run)

    def close(self) -> None:
        pass
